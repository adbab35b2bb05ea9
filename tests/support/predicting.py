"""Models trained without Ray or MLflow, and moved away from their runs."""

import json
import shutil
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from gigamil.distributed.threads import Threads
from gigamil.jobs import pipeline, run, training_stage
from support.cohorts import read_table
from support.tracked import folds_here

# Enough for predictions to depend on the tiles.
BRISK = {"epochs": 4, "optimizer": "adamw", "learning_rate": 0.01, "standardise": True}


def train_and_move(config, folder, overrides=()):
    """Of the run, only its models' folders and its predictions are left."""

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pipeline, "Cluster", Threads)
        patch.setattr(training_stage, "train_folds", folds_here)
        patch.setattr(pipeline, "tracking", lambda *_: nullcontext(Mock()))
        out = run(
            config | {"output": str(folder / "run"), "cluster": {"cpus": 1}}, overrides
        ).output
    rows = read_table(out / "results" / "predictions.csv")
    shutil.move(out / "models", folder / "moved")
    shutil.rmtree(out)
    return SimpleNamespace(models=folder / "moved", rows=rows)


def largest_gap(trained, model, out):
    """Between cross-validation's predictions and those of the same folds in `out`."""
    again = {
        (r["slide_id"], r["seed"], r["fold"]): r for r in read_table(out / "fold_predictions.csv")
    }
    rows = [row for row in trained.rows if row["model"] == model]
    columns = [name for name in rows[0] if name.startswith(("prob_", "risk", "survival_"))]
    values = [float(row[columns[0]]) for row in rows]
    assert max(values) - min(values) > 0.01, "the model says the same of every slide"
    return max(
        abs(float(row[name]) - float(again[row["slide_id"], row["seed"], row["fold"]][name]))
        for row in rows
        for name in columns
    )


def measured_tiles(folder):
    """The (left, top, right, bottom) of the tiles in a slide's GeoJSON, and their measurements."""
    tiles = json.loads((folder / "tiles.geojson").read_text())["features"]
    rings = np.array([tile["geometry"]["coordinates"][0] for tile in tiles])
    rows = [tile["properties"]["measurements"] for tile in tiles]
    maps = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    return np.c_[rings.min(axis=1), rings.max(axis=1)], maps
