"""One fold over two processes with DeepSpeed, for each ZeRO stage."""

from dataclasses import replace

import pytest
import torch

from gigamil.data.store import Entry
from gigamil.models.mil import DGRMILConfig, TODMILConfig
from gigamil.models.training import train_fold
from support.folds import PlainEngine, TwoWaysConfig, fold_job, train_in_two_processes, weights_of

# With 23 bags, shares are uneven at 3 a step, and at 2 the last step leaves a worker idle.
MODELS = {
    "tod": (TODMILConfig(width=16, layers=1), {"preset": "paper", "batch": 3, "average_epochs": 1}),
    "dgr": (
        DGRMILConfig(width=16, landmarks=8, dropout=0, tile_dropout=0),
        {"batch": 2, "optimizer": "sgd", "site_shift": 1},
    ),
    "two ways": (TwoWaysConfig(name="two_ways"), {"batch": 2}),
}
CASES = [(name, stage) for name in MODELS for stage in (0, 1, 2)]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("teams"), {}
    for name, stage in CASES:
        model, own = MODELS[name]
        settings = own | {"workers_per_fold": 2, "zero_stage": stage}
        jobs[name, stage] = fold_job(folder / f"{name}{stage}", model, epochs=3, **settings)
    train_in_two_processes(list(jobs.values()), folder)
    return jobs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_two_workers_that_are_stopped_once_match_one(case, trained, tmp_path):
    job = trained[case]
    alone = replace(job, entry=Entry(tmp_path))
    train_fold(alone, PlainEngine, torch.device("cpu"))
    ours, theirs = job.entry.record(), alone.entry.record()
    assert ours["resumed_after"] == 1
    assert ours["history"] == [pytest.approx(epoch, abs=1e-5) for epoch in theirs["history"]]
    torch.testing.assert_close(weights_of(job.entry), weights_of(alone.entry), rtol=0, atol=2e-6)
    torch.testing.assert_close(job.entry.arrays(), alone.entry.arrays(), rtol=0, atol=1e-5)
