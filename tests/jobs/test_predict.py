"""A moved model gives what it gave in cross-validation, and its folds are combined."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import yaml

from gigamil.data.features import read_bag
from gigamil.distributed.cluster import Cluster
from gigamil.jobs import predict
from gigamil.jobs.pyfunc import save_pyfunc
from gigamil.models.mil import MODEL_CONFIGS
from support.cohorts import SMALL_TOD, feature_cohort, read_table, slide_cohort
from support.predicting import BRISK, largest_gap, train_and_move

SELECTING = {"select": {"top_k": 3, "super_patch": 2}, "models": [SMALL_TOD], "train": BRISK}
OWN = """
from torch import nn
from gigamil.models.mil import BagOutput, BagwiseModel, ModelConfig

class Mean(BagwiseModel):
    def __init__(self, sizes):
        super().__init__(sizes)
        self.head = nn.Linear(sizes.features, sizes.outputs)

    def forward_bag(self, features, microns):
        from lab.parts import evenly
        return BagOutput(self.head(features.mean(0)), evenly(features))

class MeanConfig(ModelConfig):
    def build(self, sizes):
        return Mean(sizes)
"""
LOADER = """
import sys, mlflow, pandas
model, paths = mlflow.pyfunc.load_model(sys.argv[1]), sys.argv[2:]
frame = model.predict(paths)
assert frame.equals(model.predict(pandas.DataFrame({"path": paths}), {"slide_mpp": 0.5}))
assert "ray" not in sys.modules
try:
    model.predict([*paths, paths[0].replace("s03", "bad")])
except Exception as error:
    assert "bad: its feature file cannot be read" in str(error)
    frame.to_csv(sys.stdout, index=False)
"""


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    monkeypatch.delattr(Cluster, "start")


@pytest.mark.parametrize(
    "overrides",
    [
        ["weak.method=finetune", "select.rule=neighbourhood"],
        ["weak.method=probe", "select.rule=cohort", "encoder.precision=bfloat16"],
    ],
)
def test_slides_get_their_cross_validated_probabilities(tmp_path, overrides):
    config = slide_cohort(tmp_path, 8) | {"train": BRISK, "tiling": {"size": 64, "mpp": 0.8}}
    trained = train_and_move(config, tmp_path, overrides)
    shutil.rmtree(tmp_path / "patches")
    Path(config["encoder"]["weights"]).unlink()
    for model in ("dgr_mil", "tod_mil"):
        found = predict(trained.models / model, tmp_path / "slides", tmp_path / "new", cpus=3)
        assert largest_gap(trained, model, tmp_path / "new") < 1e-5
    assert "embed" not in found.seconds and not found.notes
    assert not list((tmp_path / "new").rglob("*.tar"))
    if "weak.method=probe" in overrides:
        features = [row["features"] for row in read_table(tmp_path / "new" / "slides.csv")]
        assert predict(trained.models / "tod_mil", features, tmp_path / "again").rows == found.rows


@pytest.mark.parametrize(
    ("weak", "rule", "task"),
    [
        ("annotations", "partition", "{type: classification, positive: tumor}"),
        ("labels", "cohort", "{type: classification}"),
        ("labels", "plain", "{type: survival, event: event}"),
        ("scores", "neighbourhood", "{type: classification}"),
    ],
)
def test_feature_files_get_their_cross_validated_predictions(tmp_path, rng, weak, rule, task):
    config = feature_cohort(tmp_path) | SELECTING | {"tiling": {"slide_mpp": 2}}
    if weak == "annotations":
        config["weak"] = {weak: str(tmp_path / weak), "positive": "tumor", "method": "probe"}
    for path in list((tmp_path / "features").iterdir()) if weak == "scores" else ():
        bag = read_bag(path)
        table = np.c_[rng.uniform(size=len(bag.coords)), bag.coords, bag.features]
        torch.save(torch.tensor(table), path.with_suffix(".pt"))
        path.unlink()
    trained = train_and_move(config, tmp_path, [f"select.rule={rule}", f"task={task}"])
    model, out = trained.models / "tod_mil", tmp_path / "new"
    assert not predict(model, [tmp_path / "features"], out, slide_mpp=2).notes
    assert largest_gap(trained, "tod_mil", out) < 1e-5
    assert "--slide-mpp" in predict(model, [tmp_path / "features"], out).notes[0]
    if weak == "scores":
        torch.save(torch.zeros(5, 8), tmp_path / "features" / "bare.pt")
        assert "no weak scores" in predict(model, tmp_path / "features", out).left_out["bare"]


def test_every_model_predicts_three_classes_and_is_drawn(tmp_path):
    config = feature_cohort(tmp_path, 18, ("a", "b", "c")) | {"tiling": {"slide_mpp": 2}}
    models = [
        {"name": name} | ({"width": 16} if "width" in kind.model_fields else {})
        for name, kind in MODEL_CONFIGS.items()
        if name != "tod_mil"
    ]
    trained = train_and_move(config | {"models": models, "train": BRISK | {"epochs": 2}}, tmp_path)
    out = tmp_path / "new"
    for model in trained.models.iterdir():
        rows = predict(model, tmp_path / "features", out, slide_mpp=2).rows
        assert largest_gap(trained, model.name, out) < 1e-4, model.name
        assert all(r["predicted"] == max("abc", key=lambda c: r[f"prob_{c}"]) for r in rows)
        predict(model, tmp_path / "features" / "s01.h5", out, slide_mpp=2, heatmaps=True)
        assert len(list(out.glob("heatmaps/s01/*.jpg"))) == (6 if model.name == "dgr_mil" else 1)
    with h5py.File(tmp_path / "features" / "s00.h5", "a") as file:
        file["coords"].attrs["slide_mpp"] = 2
    found = predict(trained.models / "patch_gcn", tmp_path / "features", out)
    assert len(found.rows) == 1 and "give --slide-mpp" in found.left_out["s01"]


@pytest.mark.parametrize("task", ["{type: classification}", "{type: survival, event: event}"])
def test_the_ensemble_and_its_spread(tmp_path, task):
    config = feature_cohort(tmp_path) | {"train": BRISK, "cv": {"folds": 2, "seeds": [0, 5]}}
    model = train_and_move(config, tmp_path, [f"task={task}"]).models / "dgr_mil"
    predict(model, tmp_path / "features", tmp_path / "new")
    folds = json.loads((model / "model.json").read_text())["folds"]
    by_fold = read_table(tmp_path / "new" / "fold_predictions.csv")
    rows = read_table(tmp_path / "new" / "predictions.csv")
    name = "risk" if "survival" in task else "prob_tumor"
    for row in rows:
        values = [float(r[name]) for r in by_fold if r["slide_id"] == row["slide_id"]]
        if name == "risk":
            known = [np.array(fold["calibration"]["training_risks"]) for fold in folds]
            values = [np.mean(1 + np.sign(v - k)) / 2 for v, k in zip(values, known, strict=True)]
        else:
            cuts = [fold["calibration"]["threshold"] for fold in folds]
            says_tumor = np.mean(values) > np.mean(cuts)
            assert row["predicted"] == ("tumor" if says_tumor else "normal")
            assert float(row["agreement"]) == np.mean(np.greater(values, cuts) == says_tumor)
        assert float(row[name]) == pytest.approx(np.mean(values))
        spread = row["sd_" + name.removeprefix("prob_")]
        assert float(spread) == pytest.approx(np.std(values, ddof=1))
    normal, tumor = np.reshape([float(row[name]) for row in rows], (-1, 2)).mean(axis=0)
    assert tumor > normal + 0.1  # Patients with a tumour also die sooner.


def test_a_users_own_model_predicts_through_mlflow_in_a_clean_process(tmp_path, monkeypatch):
    (tmp_path / "lab").mkdir()
    (tmp_path / "lab" / "model.py").write_text(OWN)
    (tmp_path / "lab" / "parts.py").write_text("evenly = lambda x: x.new_ones(1, len(x)) / len(x)")
    monkeypatch.chdir(tmp_path)
    config = feature_cohort(tmp_path) | {"models": ["lab.model:MeanConfig"], "train": BRISK}
    trained = train_and_move(config, tmp_path)
    shutil.rmtree(tmp_path / "lab")
    predict(trained.models / "MeanConfig", "features", "new")
    assert largest_gap(trained, "MeanConfig", tmp_path / "new") < 1e-5

    save_pyfunc(trained.models / "MeanConfig", tmp_path / "pyfunc")
    shutil.rmtree(trained.models)
    (tmp_path / "features" / "bad.h5").write_text("no features")
    command = [sys.executable, "-c", LOADER, "pyfunc", "features/s03.h5", "features/s00.h5"]
    done = subprocess.run(command, capture_output=True, text=True)
    expected = (tmp_path / "new" / "predictions.csv").read_text().splitlines()
    assert done.stdout.splitlines() == [expected[line] for line in (0, 4, 1)], done.stderr
    flavour = yaml.safe_load((tmp_path / "pyfunc" / "MLmodel").read_text())["flavors"]
    assert flavour["python_function"]["loader_module"] == "gigamil.jobs.pyfunc"
    assert not list((tmp_path / "pyfunc").rglob("*.pkl"))
