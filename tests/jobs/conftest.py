from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from gigamil.distributed.cluster import Cluster
from gigamil.jobs import pipeline, training_stage
from gigamil.models.training import train_fold
from support.folds import PlainEngine


@pytest.fixture
def without_ray(monkeypatch):
    """For tests of what a run computes. Those under integration/ have the real Ray and MLflow."""

    def run_here(cluster, works, gpu=False):
        return ((index, work()) for index, work in enumerate(works))

    def train_here(cluster, jobs, scratch):
        for job in jobs:
            train_fold(job, PlainEngine, torch.device("cpu"))
        yield Mock(epochs={}, finished=set(range(len(jobs))))

    monkeypatch.setattr(Cluster, "run", run_here)
    monkeypatch.setattr(Cluster, "require", lambda *_: 1)
    monkeypatch.setattr(training_stage, "train_folds", train_here)
    monkeypatch.setattr(pipeline, "tracking", lambda *_: nullcontext(Mock()))
