"""Single stages on a real Ray."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from gigamil.data.errors import InputError
from gigamil.data.features import read_bag
from gigamil.data.store import Entry
from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.distributed.folds import train_folds
from gigamil.jobs import run
from gigamil.models.mil import DGRMILConfig, TODMILConfig
from gigamil.models.training import train_fold
from support.cohorts import (
    SMALL_TOD,
    feature_cohort,
    read_table,
    slide_cohort,
    write_outline,
    write_table,
)
from support.folds import PlainEngine, fold_job, weights_of

pytestmark = pytest.mark.usefixtures("ray_started")


def test_deepspeed_under_ray_train_equals_plain_torch(ray_started, tmp_path):
    models = [TODMILConfig(width=16, layers=1), DGRMILConfig(width=16, landmarks=8)] * 2
    ours, plain = (
        [fold_job(tmp_path / side / str(i), m, epochs=2 + i) for i, m in enumerate(models)]
        for side in "ab"
    )
    *_, standing = train_folds(ray_started, ours, tmp_path / "scratch")
    assert standing.finished == {0, 1, 2, 3}
    for job, twin in zip(ours, plain, strict=True):
        train_fold(twin, PlainEngine, torch.device("cpu"))
        torch.testing.assert_close(weights_of(job.entry), weights_of(twin.entry), rtol=0, atol=0)


def test_piece_size_and_stored_tars_change_no_feature(tmp_path, rng):
    config = slide_cohort(tmp_path, 1) | {"task": {"type": "classification"}}
    write_svs(tmp_path / "slides" / "s00.svs", draw_slide(3000, True, rng), 0.5)
    config["tiling"] = {"size": 160}

    def stored(until, output, pieces):
        run(config, [f"output={tmp_path / output}", f"tiling.piece_tiles={pieces}"], until=until)
        return read_table(tmp_path / output / "results" / "slides.csv")[0]

    tiled = stored("tile", "many", 1)
    assert len(list(Path(tiled["tars"]).glob("*.tar"))) == 4 and not tiled["features"]
    many, one = (
        read_bag(Path(stored("embed", *way)["features"])) for way in [("many", 1), ("one", 999)]
    )
    assert (many.features == one.features).all() and (many.coords == one.coords).all()


def test_a_test_patients_annotations_and_label_change_no_prediction(tmp_path):
    config = feature_cohort(tmp_path) | {
        "task": {"type": "classification", "positive": "tumor"},
        "weak": {
            "annotations": str(tmp_path / "annotations"),
            "positive": "tumor",
            "method": "probe",
        },
        "select": {"top_k": 3, "super_patch": 2},
        "models": [SMALL_TOD],
        "train": {"epochs": 20, "optimizer": "adamw", "learning_rate": 0.01},
    }
    config["cohort"]["split"] = "split"

    def chances(output):
        summary = run(config, [f"output={tmp_path / output}"]).summary
        rows = read_table(tmp_path / output / "results" / "predictions.csv")
        return [row["prob_tumor"] for row in rows], summary["models"]["tod_mil"]["metrics"]["auc"]

    before, auc = chances("before")
    assert auc["mean"] == 1
    rows = read_table(tmp_path / "cohort.csv")
    assert rows[6]["split"] == rows[7]["split"] == "test"
    rows[7]["label"] = "normal"
    write_table(tmp_path / "cohort.csv", rows)
    write_outline(tmp_path / "annotations" / "s06.geojson", (0, 0, 9999, 9999))
    write_outline(tmp_path / "annotations" / "s07.geojson", (0, 256, 768, 512))
    assert chances("after")[0] == before


def test_each_fold_fits_on_its_own_training_patients(tmp_path):
    config = slide_cohort(tmp_path, 8)
    for number in (1, 3, 5, 7):
        write_outline(tmp_path / "annotations" / f"s{number:02}.geojson", (192, 192, 320, 320))
    source = {"annotations": str(tmp_path / "annotations"), "patches": None, "per_class": 10}
    config["weak"] |= source
    run(config, until="select")
    classifiers = [Entry(path).record() for path in (tmp_path / "out" / "weak").iterdir()]
    assert [each["patches"] for each in classifiers] == [{"negative": 10, "positive": 4}] * 2

    shutil.rmtree(tmp_path / "out" / "weak")
    shutil.copy(tmp_path / "patches/stroma/0.png", tmp_path / "patches/stroma/s04_x1.png")
    patches = ["weak.annotations=", f"weak.patches={tmp_path / 'patches'}", "weak.method=probe"]
    run(config, [*patches, "cv.folds=4"], until="score")
    classifiers = [Entry(path).record() for path in (tmp_path / "out" / "weak").iterdir()]
    assert sorted(each["patches"]["stroma"] for each in classifiers) == [4, 5]


def test_lnpl_mil_files_of_three_classes_need_no_weak_section(tmp_path, rng):
    config = feature_cohort(tmp_path, classes=("a", "b", "c"))
    for path in list((tmp_path / "features").iterdir()):
        bag = read_bag(path)
        table = np.c_[rng.uniform(size=len(bag.coords)), bag.coords, bag.features]
        torch.save(torch.tensor(table), path.with_suffix(".pt"))
        path.unlink()
    summary = run(config, ["models=", "train.epochs=1", "cv.seeds=[3]"]).summary
    assert list(summary["models"]) == ["tod_mil", "dgr_mil"]
    for row in read_table(tmp_path / "out" / "results" / "predictions.csv"):
        assert sum(float(row[f"prob_{name}"]) for name in "abc") == pytest.approx(1)


def test_too_many_failures_stop_the_run_before_training(tmp_path, rng):
    config = slide_cohort(tmp_path)
    for number in range(4):
        glass = np.full((512, 512, 3), 230 + number, np.uint8)
        write_svs(tmp_path / "slides" / f"s{number:02}.svs", glass, 0.5)
    with pytest.raises(InputError, match=r"(?s)4 of 12 slides.*s03: no tissue"):
        run(config)
    slides = read_table(tmp_path / "out" / "results" / "slides.csv")
    assert [slide["status"] for slide in slides] == ["failed"] * 4 + ["ok"] * 8
    assert not (tmp_path / "out" / "features").exists()
