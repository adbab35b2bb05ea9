import dataclasses

import numpy as np
import pytest
import torch

from gigamil.data.errors import InputError
from gigamil.data.outcomes import Outcome
from gigamil.models.mil import DGRMILConfig, TODMILConfig
from gigamil.models.recipe import Ranger, TrainConfig
from gigamil.models.training import train_fold
from support.folds import PlainEngine, fold_job, weights_of

TOD = TODMILConfig(width=16, layers=1, heads=2, mlp_width=16)
DGR = DGRMILConfig(width=16, heads=2, landmarks=8)


def trained(job):
    train_fold(job, PlainEngine, torch.device("cpu"))
    return job.entry


@pytest.mark.parametrize("kind", ["two classes", "three classes", "survival"])
@pytest.mark.parametrize("model", [TOD, DGR])
def test_every_model_learns_every_task(tmp_path, model, kind):
    job = fold_job(tmp_path, model, kind, epochs=12, batch=4, optimizer="adamw", learning_rate=0.01)
    losses = [epoch["val_loss"] for epoch in trained(job).record()["history"]]
    assert min(losses) < 0.7 * losses[0]


@pytest.mark.parametrize(
    ("model", "term"), [(TOD, "ida_weight"), (DGR, "alignment_weight"), (DGR, "diversity_weight")]
)
def test_each_loss_term_changes_the_shared_weights(tmp_path, model, term):
    plain = {"preset": "paper", "epochs": 1, "optimizer": "sgd", "learning_rate": 0.05}
    jobs = [
        fold_job(tmp_path / str(index), config, **plain)
        for index, config in enumerate([model, model, model.model_copy(update={term: 0})])
    ]
    name = "project.weight" if model is TOD else "project.0.weight"
    with_it, again, without = (weights_of(trained(job))[name] for job in jobs)
    assert (with_it == again).all()
    assert np.abs(with_it - without).max() > 1e-6


def test_the_best_epoch_is_kept_and_is_never_in_the_warm_up(tmp_path):
    job = fold_job(
        tmp_path, DGR, preset="paper", epochs=20, warmup=0.25, patience=2, learning_rate=0.002
    )
    flipped = [
        dataclasses.replace(each, outcome=Outcome("ba"["ab".index(each.outcome.label)]))
        for each in job.examples["val"]
    ]
    job = dataclasses.replace(job, examples=job.examples | {"val": flipped})
    record = trained(job).record()
    losses, best = [epoch["val_loss"] for epoch in record["history"]], record["best_epoch"]
    assert np.argmin(losses) < 5 and best == 6 + np.argmin(losses[5:])
    assert len(losses) == best + 2
    assert ["train_alignment_loss" in epoch for epoch in record["history"]][4:6] == [False, True]
    targets = torch.tensor([job.task.target(each.outcome) for each in flipped])
    stored = job.task.loss(torch.tensor(job.entry.arrays()["val"]), targets).mean()
    assert stored.item() == pytest.approx(losses[best - 1])


def test_test_slides_reach_no_weight(tmp_path):
    job = fold_job(tmp_path / "a", DGR, epochs=2, standardise=True, max_tiles=5)
    other = fold_job(tmp_path / "b", DGR, epochs=2, standardise=True, max_tiles=5)
    other.examples["test"].pop()
    first, second = weights_of(trained(job)), weights_of(trained(other))
    assert all((first[name] == second[name]).all() for name in first)
    assert first["feature_mean"].any()


def test_divergence_is_an_error_and_stores_nothing(tmp_path):
    job = fold_job(tmp_path, TOD, epochs=3, optimizer="sgd", learning_rate=1e12)
    with pytest.raises(InputError, match="not finite"):
        trained(job)
    assert not job.entry.exists()


def test_the_papers_schedule_and_the_order_of_settings():
    recipe = DGRMILConfig().training(TrainConfig(preset="paper"))
    rates = [recipe.rate_at(epoch) for epoch in (0, 5, 10, 105, 200)]
    assert rates == pytest.approx([0, 2.5e-4, 5e-4, 2.55e-4, 1e-5])
    shared = TrainConfig(preset="paper", epochs=9, patience=None)
    own = TODMILConfig(train={"epochs": 3}).training(shared)
    assert (own.epochs, own.patience, own.batch) == (3, None, 2)


def test_ranger_is_lookahead_over_radam(rng):
    weights = torch.nn.Parameter(torch.randn(5))
    fast, slow, mean, square = weights.detach().clone(), weights.detach().clone(), 0, 0
    optimizer, limit = Ranger([weights], 0.1, 0.01), 2 / (1 - 0.999) - 1
    for step in range(1, 20):
        weights.grad = gradient = torch.randn(5)
        optimizer.step()
        mean, square = 0.95 * mean + 0.05 * gradient, 0.999 * square + 0.001 * gradient**2
        length = limit - 2 * step * 0.999**step / (1 - 0.999**step)
        move = mean / (1 - 0.95**step)
        if length > 5:
            trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
            move = move * (trust * (1 - 0.999**step)) ** 0.5 / (square.sqrt() + 1e-5)
        fast = fast * (1 - 0.1 * 0.01) - 0.1 * move
        if step % 6 == 0:
            fast = slow = slow + 0.5 * (fast - slow)
        torch.testing.assert_close(weights.detach(), fast)
