"""Prediction on a real Ray and an object store, and heatmaps of real tissue."""

import subprocess
import sys

import numpy as np
import shapely

from gigamil.data.annotations import read_annotations
from gigamil.data.paths import file_sizes
from gigamil.data.synthetic import draw_slide
from gigamil.jobs import predict
from support import formats
from support.cohorts import SMALL_TOD, read_table, slide_cohort, upload
from support.nodes import GIGAMIL
from support.predicting import BRISK, largest_gap, measured_tiles, train_and_move


def test_ray_and_an_object_store_change_no_prediction(bucket, tmp_path, rng):
    config = slide_cohort(tmp_path, 8) | {"models": [SMALL_TOD], "train": BRISK}
    config["tiling"] |= {"mpp": 0.8}
    trained = train_and_move(config, tmp_path, ["weak.method=probe", "select.rule=cohort"])
    formats.mrxs(tmp_path / "slides", draw_slide(512, True, rng), 0.5)
    formats.dicom(tmp_path, draw_slide(512, True, rng), 0.5).parent.rename(tmp_path / "slides/d")
    (tmp_path / "slides" / "empty.svs").touch()
    predict(trained.models / "tod_mil", tmp_path / "slides", tmp_path / "here", ray=False)
    home = bucket / "predicting"
    upload(tmp_path, home, "moved", "slides")
    paths = [f"{home}/moved/tod_mil", f"{home}/slides", "--out", f"{home}/out"]
    command = [GIGAMIL, "predict", *paths, "--ray", "--heatmaps"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "")
    assert "Started a local Ray" in (home / "out" / "run.log").read_text()
    rows = read_table(home / "out" / "predictions.csv")
    assert len(rows) == 10 and rows == read_table(tmp_path / "here" / "predictions.csv")
    assert largest_gap(trained, "tod_mil", home / "out") < 1e-5
    assert measured_tiles(home / "out" / "heatmaps" / "d")[1]["selected"].sum() == 6
    one = predict(f"{home}/moved/tod_mil", f"{home}/slides/d/2.dcm", f"{home}/out")
    assert one.seconds == {} and [row["slide_id"] for row in one.rows] == ["d"]
    assert not file_sizes(home / "out" / "heatmaps")


def test_the_heat_lies_on_the_known_tumour(shared, tmp_path):
    tool, cohort = shared.parent / "tools" / "mosaic.py", tmp_path / "m"
    subprocess.run([sys.executable, tool, cohort, "--slides=18", "--side=1800"], check=True)
    patches = {"patches": str(cohort / "patches"), "mpp": 0.495, "positive": "TUMOR"}
    config = {
        "cohort": {"table": str(cohort / "cohort.csv"), "slides": str(cohort / "slides")},
        "task": {"type": "classification", "positive": "tumor"},
        "tiling": {"size": 64, "mpp": 1},
        "weak": patches | {"method": "probe"},
        "select": {"top_k": 8, "super_patch": 4},
        "models": [SMALL_TOD, {"name": "abmil", "width": 32, "train": {"preset": "paper"}}],
        "cv": {"folds": 2},
        "train": BRISK | {"epochs": 20, "learning_rate": 0.002},
    }
    trained = train_and_move(config, tmp_path, ["cohort.split=split"])
    tested = sorted({row["slide_id"] for row in trained.rows if row["label"] == "tumor"})
    slides, out = [cohort / "slides" / f"{slide}.svs" for slide in tested], tmp_path / "new"
    for model in ("abmil", "tod_mil"):
        predict(trained.models / model, slides, out, heatmaps=True)
        for slide in tested:
            (outline,) = read_annotations(cohort / "annotations" / f"{slide}.geojson")
            boxes, maps = measured_tiles(out / "heatmaps" / slide)
            tiles = shapely.box(*boxes.T)
            share = shapely.area(shapely.intersection(tiles, outline.geometry)) / tiles[0].area
            for name, heat in maps.items():
                # Even heat would give 1, and heat on the tumour alone about 10.
                gain = np.average(share, weights=heat) / share.mean()
                assert gain > (2 if model == "tod_mil" else 1.5), (model, slide, name)
