"""Runs with the real MLflow and no Ray."""

from unittest.mock import Mock

import torch

from gigamil.distributed.cluster import Cluster
from gigamil.jobs import dispatch, training_stage
from gigamil.models.training import train_fold
from support.folds import PlainEngine


def folds_here(cluster, jobs, scratch):
    for job in jobs:
        train_fold(job, PlainEngine, torch.device("cpu"))
    yield Mock(epochs={}, finished=set(range(len(jobs))))


def train_here(monkeypatch):
    def run(cluster, works, gpu=False):
        return ((index, work()) for index, work in enumerate(works))

    monkeypatch.setattr(Cluster, "run", run)
    monkeypatch.setattr(dispatch, "run_pieces", run)
    monkeypatch.setattr(Cluster, "require", lambda *_: 1)
    monkeypatch.setattr(training_stage, "train_folds", folds_here)
