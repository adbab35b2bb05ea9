"""What gigamil's training adds to the papers'."""

import dataclasses

import numpy as np
import pytest
import torch

from gigamil.data.features import Bag
from gigamil.models.averaging import Averaged
from gigamil.models.mil import MODEL_CONFIGS, Bags, Sizes
from gigamil.models.recipe import TrainConfig
from gigamil.models.site_shifts import shifted, site_offsets
from gigamil.models.training import train_fold
from support.folds import PlainEngine, fold_job

MEAN = MODEL_CONFIGS["mean_pool"](name="mean_pool", width=8)


@pytest.mark.parametrize(
    ("tiles", "settings", "expected"),
    [
        ([50] * 600, {}, (8, 3, 3)),
        ([200] * 14, {}, (2, 20, 20)),
        ([200] * 14, {"epochs": 6, "workers_per_fold": 4}, (4, 20, 3)),
        ([50] * 199 + [60_000], {}, (1, 8, 8)),
        ([50] * 600, {"batch": 3, "patience": None, "min_epochs": 7}, (3, None, 7)),
    ],
)
def test_auto_follows_the_cohort(tiles, settings, expected):
    train = TrainConfig(**settings).suited_to(tiles)
    assert (train.batch, train.patience, train.min_epochs) == expected
    assert train.site_shift == 0 < TrainConfig().suited_to(tiles, True).site_shift


def test_a_bad_value_gets_one_message():
    with pytest.raises(ValueError, match=r"1 validation error(.|\n)*auto or a whole number"):
        TrainConfig(batch="0")


def test_the_average_is_exponential_after_a_short_start():
    model = MEAN.build(Sizes(6, 2))
    averaged, expected = Averaged(model, 4), 0
    for step in range(1, 30):
        model.classifier.bias.data.fill_(step**2)
        averaged.follow(step)
        expected += (step**2 - expected) / max(1, min(4, step / 3))
    model.feature_mean += 1
    assert averaged.model().classifier.bias[0].item() == pytest.approx(expected)
    assert averaged.model().feature_mean.all() and Averaged(model, 0).model() is model


@pytest.mark.parametrize("name", MODEL_CONFIGS)
def test_every_model_can_start_at_the_base_rates(rng, name):
    model, logits = MODEL_CONFIGS[name](name=name).build(Sizes(6, 2)).eval(), torch.tensor([1, 2.0])
    model.start_from(logits)
    found = model(Bags.of([Bag(rng.normal(size=(9, 6)).astype("f4"))])).logits_BC[0]
    # DSMIL averages its classifier with the best tile's.
    assert name == "dsmil" or found.tolist() == logits.tolist()


def test_no_epoch_before_the_least_is_kept(tmp_path):
    job = fold_job(tmp_path, MEAN, epochs=20, min_epochs=6, patience=2, learning_rate=0.02)
    val = job.examples["val"]
    swapped = [
        dataclasses.replace(a, outcome=b.outcome) for a, b in zip(val, val[::-1], strict=True)
    ]
    job = dataclasses.replace(job, examples=job.examples | {"val": swapped})
    train_fold(job, PlainEngine, torch.device("cpu"))
    record = job.entry.record()
    assert (record["best_epoch"], len(record["history"])) == (6, 8)


def test_shifts_follow_the_sites_and_not_the_classes():
    def slide(label, site):
        return Bags.of([Bag(np.array([[10 * label, site % 2, 7]] * 3, "f4"))]), label, str(site)

    # Each site has one class only.
    slides = [slide(site // 2, site) for site in range(4) for _ in range(6)]
    offsets, single = site_offsets(slides), slides[0][0]
    moves = [
        shifted(single, offsets, 2, [n]).features_BND - single.features_BND for n in range(400)
    ]
    assert torch.cat(moves).std(0)[0].tolist() == pytest.approx([0, 1, 0], abs=0.1)
    assert torch.cat(moves).std(1).max() == 0
    assert site_offsets([(single, "a", None)]) is None
