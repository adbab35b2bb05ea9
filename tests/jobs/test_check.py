import os
import shutil
import signal

import h5py
import numpy as np
import pytest
import yaml

from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.jobs.cli import main
from gigamil.jobs.config import load_config
from gigamil.jobs.demo import build_demo
from gigamil.jobs.planning import make_plan
from support.cohorts import feature_cohort, read_table, slide_cohort, write_outline, write_table


@pytest.fixture
def check(tmp_path, capsys):
    def check(config, *overrides):
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(config))
        status = main(["check", str(tmp_path / "c.yaml"), *overrides])
        assert not (tmp_path / "out").exists()
        return status, "".join(capsys.readouterr())

    handler = signal.getsignal(signal.SIGTERM)
    yield check
    signal.signal(signal.SIGTERM, handler)


def test_it_prints_the_plan(check, tmp_path):
    config = slide_cohort(tmp_path)
    status, text = check(config)
    assert status == 0
    for line in ("tumor: 6 slides, 6 patients", "at most 768 tiles", "finetune on 12 patches"):
        assert line in text
    _, text = check(config, "task={type: survival, event: event}")
    assert "10 events, 2 censored" in text and "median follow-up 55.5" in text


def test_every_problem_comes_in_one_pass(check, tmp_path, rng):
    config = slide_cohort(tmp_path)
    rows = read_table(tmp_path / "cohort.csv")
    write_table(tmp_path / "cohort.csv", [*rows, rows[0] | {"label": "tumor"}])
    write_svs(tmp_path / "slides" / "s01.svs", draw_slide(512, True, rng), None)
    os.truncate(tmp_path / "slides" / "s02.svs", 20_000)
    shutil.copy(tmp_path / "slides" / "s03.svs", tmp_path / "slides" / "s05.svs")
    status, text = check(config, "weak.positive=tumour", "encoder.weights=nowhere", "cv.folds=7")
    assert status == 2 and "Traceback" not in text
    for problem in (
        *("line 14", "s01: it records no resolution", "s02: it is ", "s03, s05 are copies"),
        *("did you mean 'tumor'", "nowhere does not exist", "too few for 7 folds"),
    ):
        assert problem in text


def test_bad_feature_files_fail_by_name(check, tmp_path):
    config = feature_cohort(tmp_path)
    bad = {"s01": np.full((3, 8), np.nan), "s02": np.zeros((0, 8)), "s04": np.ones((3, 9))}
    for slide, features in bad.items():
        with h5py.File(tmp_path / "features" / f"{slide}.h5", "w") as file:
            file["features"] = features
    status, text = check(config)
    assert status == 3
    for line in (
        "s01: its features hold NaN",
        "s02: its feature file is empty",
        "s04: its features are 9 wide",
    ):
        assert line in text
    assert check(config, "cohort.max_failed=0.1")[0] == 2
    assert "scored from each fold's training labels" in check(config, "models=[tod_mil]")[1]


def test_a_slides_resolution_may_come_from_a_column(check, tmp_path, rng):
    config = slide_cohort(tmp_path)
    write_svs(tmp_path / "slides" / "s00.svs", draw_slide(512, False, rng), None)
    rows = [row | {"mpp": ""} for row in read_table(tmp_path / "cohort.csv")]
    write_table(tmp_path / "cohort.csv", [rows[0] | {"mpp": "0,25"}, *rows[1:]])
    assert check(config)[0] == 3
    status, text = check(config, "cohort.mpp=mpp")
    assert status == 0 and "slides at 0.25 to 0.5 µm/px" in text


def test_slides_are_negative_only_where_their_class_has_no_outlines(check, tmp_path):
    config = feature_cohort(tmp_path)
    config["task"]["positive"] = "tumor"
    config["weak"] = {
        "annotations": str(tmp_path / "annotations"),
        "positive": "tumor",
        "method": "probe",
    }
    assert "5 training slides of the first fold are negative" in check(config)[1]
    for number in range(0, 24, 4):
        write_outline(tmp_path / "annotations" / f"s{number:02}.geojson", (0, 0, 300, 300))
    assert "give no negative tissue" in check(config)[1]
    assert check(config, "weak.negative_slides=normal")[0] == 0


def test_the_demo_plans_and_spares_other_folders(tmp_path, capsys):
    plan = make_plan(load_config(build_demo(tmp_path / "demo")))
    assert (len(plan.cases), len(plan.folds), plan.left_out) == (24, 4, {})
    assert main(["demo", str(tmp_path)]) == 2
    assert "holds other files" in capsys.readouterr().err
