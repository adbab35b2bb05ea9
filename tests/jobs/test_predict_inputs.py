"""What `gigamil predict` takes, what it refuses, and what it leaves alone."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest

from gigamil.data.errors import InputError
from gigamil.data.inputs import find_inputs
from gigamil.data.provenance import facts_of, misfit, seen_in
from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.jobs import predict
from gigamil.jobs.cli import main
from gigamil.jobs.prediction_plan import settle
from gigamil.models.hardware import Hardware
from gigamil.models.saved import read_description
from support import formats
from support.cohorts import feature_cohort, read_table, slide_cohort
from support.predicting import train_and_move

TRIDENT = {"encoder": "uni_v1", "patch_size": 256, "target_magnification": 20}
STAMP = {"extractor": "uni_v1-0123abcd", "tile_size_um": 128.0, "tile_size_px": 256}
OURS = {"encoder": "resnet18", "encoder_key": "a" * 32, "patch_size": 224, "tile_mpp": 0.5}
CLAM = {"patch_size": 256, "patch_level": 0}


@pytest.fixture(scope="module")
def of_slides(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slides")
    config = slide_cohort(folder, 8) | {"tiling": {"size": 160, "slide_mpp": 0.5}}
    return train_and_move(config, folder, ["train.epochs=1"]).models


@pytest.fixture(scope="module")
def of_features(tmp_path_factory):
    folder = tmp_path_factory.mktemp("features")
    config = feature_cohort(folder, 12)
    for path in (folder / "features").iterdir():
        with h5py.File(path, "a") as file:
            file["coords"].attrs.update(TRIDENT)
    return train_and_move(config, folder, ["train.epochs=1"]).models / "dgr_mil"


def write_h5(path, attributes=(), width=8, value=1.0):
    with h5py.File(path, "w") as file:
        file["features"], file["coords"] = np.full((2, width), value), [[0, 0], [256, 0]]
        file["coords"].attrs.update(attributes)
    return path


def test_bad_slides_are_listed_while_the_others_finish(of_slides, tmp_path, rng, capsys):
    pixels, out = draw_slide(512, True, rng), tmp_path / "out"
    for name, mpp in {"=good": 0.5, "copy": 0.5, "unscaled": None, "coarse": 2}.items():
        write_svs(tmp_path / f"{name}.svs", pixels, mpp)
    write_svs(tmp_path / "blank.svs", np.full_like(pixels, 240), 0.5)
    (tmp_path / "empty.svs").touch()
    command = ["predict", str(of_slides / "tod_mil"), str(tmp_path), "--out", str(out)]
    assert main([*command, "--heatmaps"]) == 3
    reasons = {row["slide_id"]: row["reason"] for row in read_table(out / "slides.csv")}
    assert reasons["'=good"] == reasons["copy"] == "" and "tiling." not in str(reasons)
    causes = {"unscaled": "--slide-mpp", "coarse": "coarse", "blank": "no tissue", "empty": "empty"}
    assert all(cause in reasons[slide] for slide, cause in causes.items())
    assert "Left out: 4 of 6" in capsys.readouterr().out

    # The first call's pictures lie among the inputs, and are none.
    assert main([*command, "--slide-mpp", "0.5"]) == 3
    assert len(read_table(out / "slides.csv")) == 6 and not (out / "heatmaps").exists()
    rows = read_table(out / "predictions.csv")
    assert [row["slide_id"] for row in rows] == ["'=good", "copy", "unscaled"]
    assert len({row["prob_tumor"] for row in rows}) == 1


def test_each_slide_is_found_once_however_it_is_named(tmp_path, rng):
    pixels = draw_slide(512, True, rng)
    (tmp_path / "m").mkdir()
    mirax, dicom = formats.mrxs(tmp_path / "m", pixels, 0.5), formats.dicom(tmp_path, pixels, 0.5)
    (dicom.parent / "3.dcm").write_text("not DICOM")
    for paths in ([mirax], [mirax.parent], [mirax.with_suffix(""), mirax]):
        assert {s: len(found.files) for s, found in find_inputs(paths).items()} == {"a": 4}
    for paths in ([dicom.parent], [dicom.with_name("2.dcm")], [dicom, dicom.with_name("2.dcm")]):
        assert {s: len(found.files) for s, found in find_inputs(paths).items()} == {"a": 2}
    with pytest.raises(InputError, match=r"a\.mrxs, .*1\.dcm would share the id 'a'"):
        find_inputs([tmp_path])
    for path in formats.dicom(tmp_path / "m" / "a", pixels, 0.5).parent.iterdir():
        path.rename(dicom.with_name(f"other{path.name}"))
    assert list(find_inputs([dicom.parent])) == ["1", "other1"]


@pytest.mark.parametrize(
    ("training", "new", "mpps", "reason"),
    [
        (TRIDENT, STAMP, (None, None), None),
        (TRIDENT, {"patch_size": np.array([512, 512]), "encoder": 7}, (None, None), None),
        (TRIDENT, TRIDENT | {"encoder": b"conch"}, (None, None), "'conch', and .* 'uni_v1'"),
        (TRIDENT, TRIDENT | {"target_magnification": 10}, (None, None), "256 µm, and .* 128 µm"),
        (STAMP, STAMP | {"tile_size_px": 224}, (None, None), "224 px, and .* 256 px"),
        (OURS, OURS | {"encoder": "resnet18.tv_in1k", "tile_mpp": 0.495}, (None, None), None),
        (OURS, OURS | {"encoder_key": "b" * 32}, (None, None), "weights bbbbbbbb, and"),
        (CLAM, CLAM | {"patch_size": 512}, (0.5, 0.25), None),
        (CLAM, CLAM, (0.5, 0.25), "64 µm"),
        (CLAM, CLAM | {"patch_size": 512}, (None, None), "512 px"),
    ],
)
def test_what_files_show_is_compared(training, new, mpps, reason):
    found = misfit(facts_of(new, mpps[1]), seen_in([facts_of(training, mpps[0])]))
    assert re.search(reason, found) if reason else found is None


def test_features_that_were_made_otherwise_are_refused(of_features, of_slides, tmp_path):
    write_h5(tmp_path / "plain.h5")
    write_h5(tmp_path / "wide.h5", width=9)
    write_h5(tmp_path / "nan.h5", value=np.nan)
    write_h5(tmp_path / "ours.h5", OURS)
    found = predict(of_features, tmp_path, tmp_path / "out")
    assert [row["slide_id"] for row in found.rows] == ["plain"]
    causes = {"wide": "9 wide, and the model's 8", "nan": "NaN", "ours": "'resnet18'"}
    assert all(cause in found.left_out[slide] for slide, cause in causes.items())

    width = read_description(of_slides / "dgr_mil").sizes.features
    coarse = write_h5(tmp_path / "coarse.h5", {"patch_size": 160, "tile_mpp": 1}, width)
    with pytest.raises(InputError, match=r"coarse: .* 160 µm, and the model's from 80 µm"):
        predict(of_slides / "dgr_mil", coarse, tmp_path / "out")
    assert not (tmp_path / "out" / "predictions.csv").exists()
    assert read_table(tmp_path / "out" / "slides.csv")[0]["status"] == "failed"


def test_bad_input_is_named_and_nothing_is_written(of_features, of_slides, tmp_path, capsys):
    features, slide = write_h5(tmp_path / "f.h5"), tmp_path / "s.svs"
    (tmp_path / "none").mkdir()
    for path in (slide, tmp_path / "notes.txt"):
        path.touch()
    model = shutil.copytree(of_features, tmp_path / "run" / "models" / "dgr_mil")

    def complaint(*arguments):
        assert main(["predict", *map(str, arguments), "--out", str(tmp_path / "out")]) == 2
        assert not (tmp_path / "out").exists()
        return capsys.readouterr().err

    for folder in (tmp_path / "run", model.parent, model.parent / "dgr"):
        assert f"name one of {model}" in complaint(folder, features)
    assert "has no model.json" in complaint(tmp_path / "none", features)
    assert "trained on feature files" in complaint(model, slide)
    assert "one kind at a time" in complaint(of_slides / "dgr_mil", slide, features)
    assert "needs their pixels" in complaint(of_slides / "tod_mil", features)
    assert "40 µm/px cannot be right" in complaint(model, features, "--slide-mpp", 40)
    assert "--cpus" in complaint(model, features, "--cpus", 0)
    assert "s3://BUCKET" in complaint(model, "gs://lab/a.h5")
    several = complaint(model, *(tmp_path / name for name in ("none", "lost.h5", "notes.txt")))
    assert all(cause in several for cause in ("holds no slide", "not exist", "not named like"))

    index, weights = model / "model.json", next(model.glob("folds/*"))
    saved = json.loads(index.read_text())
    weights.write_bytes(bytes(weights.stat().st_size))
    assert "does not load" in complaint(model, features)
    weights.write_bytes(b"cut short")
    assert f"damaged: folds/{weights.name}" in complaint(model, features)
    for text, cause in {
        json.dumps(saved | {"format": 2, "more": 1}): "upgrade gigamil",
        json.dumps(saved | {"folds": []}): "damaged (folds",
        "[]": "damaged",
        '{"form': "damaged",
    }.items():
        index.write_text(text)
        assert cause in complaint(model, features)


def test_only_an_earlier_predictions_files_are_replaced(of_features, tmp_path):
    features, out = write_h5(tmp_path / "f.h5"), tmp_path / "results"
    out.mkdir()
    (out / "predictions.csv").write_text("a run's own")
    with pytest.raises(InputError, match=r"holds predictions\.csv, which no earlier prediction"):
        predict(of_features, features, out)
    (out / "predictions.csv").rename(out / "mine.csv")
    predict(of_features, features, out, heatmaps=True)
    (out / "heatmaps" / "f" / "mine.jpg").touch()
    assert predict(of_features / "model.json", features, out).seconds == {}
    assert [path.name for path in out.glob("heatmaps/*/*")] == ["mine.jpg"]
    assert (out / "mine.csv").read_text() == "a run's own"


@pytest.mark.parametrize(
    ("trained", "here", "used", "told"),
    [
        ("cuda bfloat16", "cuda bfloat16", "bfloat16 cuda", None),
        ("cpu float32", "cpu bfloat16", "float32 cpu", None),
        ("cuda float16", "cuda bfloat16", "float16 cuda", None),
        ("cuda bfloat16", "cpu bfloat16", "bfloat16 cpu", "decoded by the CPU"),
        ("cuda bfloat16", "cuda float16", "float32 cuda", "float32 in place of bfloat16"),
        ("cpu bfloat16", "cpu float32", "float32 cpu", "float32 in place of bfloat16"),
        ("cpu float32", "cuda bfloat16", "float32 cpu", "on cuda in place of cpu"),
    ],
)
def test_other_hardware_keeps_what_it_can_and_says_the_rest(of_slides, trained, here, used, told):
    saved, hardware = read_description(of_slides / "dgr_mil"), Hardware(*trained.split())
    tiling = saved.tiling.model_copy(update={"decoder": hardware.device})
    changes = {"hardware": hardware, "precision": hardware.precision, "tiling": tiling}
    *settings, notes = settle(saved.model_copy(update=changes), Hardware(*here.split()))
    assert settings == used.split()
    assert told in notes[0] if told else not notes
