"""Runs with the real MLflow and no Ray."""

from unittest.mock import Mock

import torch

from gigamil.distributed.cluster import Cluster
from gigamil.jobs import dispatch, training_stage
from gigamil.models.training import train_fold
from support.folds import PlainEngine


def train_here(monkeypatch):
    def run(cluster, works, gpu=False):
        return ((index, work()) for index, work in enumerate(works))

    def train(cluster, jobs, scratch):
        for job in jobs:
            train_fold(job, PlainEngine, torch.device("cpu"))
        yield Mock(epochs={}, finished=set(range(len(jobs))))

    monkeypatch.setattr(Cluster, "run", run)
    monkeypatch.setattr(dispatch, "run_pieces", run)
    monkeypatch.setattr(Cluster, "require", lambda *_: 1)
    monkeypatch.setattr(training_stage, "train_folds", train)


def save_constant_model(folder, destination):
    """A pyfunc that predicts the name of the folder that it was saved from."""
    assert (folder / "model.json").exists()
    (destination / "code").mkdir(parents=True)
    (destination / "name").write_text(folder.name)
    (destination / "code" / "constant_model.py").write_text(
        "import pathlib, types\n"
        "def _load_pyfunc(path):\n"
        "    name = pathlib.Path(path).read_text()\n"
        "    return types.SimpleNamespace(predict=lambda *_, **__: name)\n"
    )
    (destination / "MLmodel").write_text(
        "flavors: {python_function: {loader_module: constant_model, code: code, data: name}}"
    )
