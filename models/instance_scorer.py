"""Tile scores from slide labels alone, for a cohort with no labelled patches (our extension).

A tile's log-odds for a class against the rest are linear in its standardised features. A slide's
are their log-mean-exp, so a few tiles can decide it. Each of three scorers is fitted without a
third of the training patients and scores that third, so no slide is scored by a model that saw it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch.nn import functional

from gigamil.data.bags import FeatureFile
from gigamil.data.store import Entry
from gigamil.models.bag_pool import feature_moments, pool_of

SCORERS = 3
BATCH, LEAST_EPOCHS, LEAST_STEPS = 8, 5, 300
# Over the root of the features' width, so that a step moves the logits alike for any encoder.
RATE, PENALTY = 0.1, 0.01


class Labelled(NamedTuple):
    features: FeatureFile
    group: int
    part: int
    """The scorer that does not learn from this slide."""


@dataclass(frozen=True)
class InstanceFitting:
    network: ClassVar[None] = None

    entry: Entry
    slides: Sequence[Labelled]
    groups: int
    device: str

    @property
    def _learnt(self) -> list[int]:
        return [1] if self.groups == 2 else list(range(self.groups))

    @property
    def is_positive(self) -> tuple[bool, ...]:
        """The stored logits are 0, for a tile that shows no class, and then the learnt ones."""
        return (False, *(True for _ in self._learnt))

    def __call__(self) -> None:
        device, slides = torch.device(self.device), self.slides
        read = pool_of(device)
        read.keep_only({slide.features.key for slide in slides})
        mean, scale = feature_moments(read(slide.features) for slide in slides)
        shape = (SCORERS, len(self._learnt))
        weight_SCD = torch.zeros(*shape, len(mean), device=device, requires_grad=True)
        bias_SC = torch.zeros(shape, device=device, requires_grad=True)

        def head() -> tuple[torch.Tensor, torch.Tensor]:
            """On the features as they are."""
            return weight_SCD * scale, bias_SC - (weight_SCD * scale) @ mean

        targets_GC = torch.eye(self.groups, device=device)[:, self._learnt]
        counts, rng = np.bincount([slide.group for slide in slides]), np.random.default_rng(0)
        epochs = max(LEAST_EPOCHS, math.ceil(LEAST_STEPS * BATCH / len(slides)))
        order = np.concatenate([rng.permutation(len(slides)) for _ in range(epochs)])
        steps = np.array_split(order, len(order) // BATCH)
        optimizer = torch.optim.Adam([weight_SCD, bias_SC], RATE / len(mean) ** 0.5)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(steps))
        for batch in steps:
            weight, bias = head()
            loss = PENALTY * weight_SCD.square().sum()
            for slide in (slides[index] for index in batch):
                features_ND = read(slide.features).features_BND[0]
                tiles_NSC = (features_ND @ weight.flatten(0, 1).T).view(-1, *bias.shape) + bias
                bag_SC = tiles_NSC.logsumexp(0) - math.log(len(features_ND))
                losses_S = (functional.softplus(bag_SC) - bag_SC * targets_GC[slide.group]).sum(1)
                balance = len(slides) / self.groups / counts[slide.group] / len(batch)
                loss = loss + balance * (losses_S.sum() - losses_S[slide.part])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
        weights, biases = (np.insert(each.detach().cpu().numpy(), 0, 0, axis=1) for each in head())
        arrays = {"head.weight": weights, "head.bias": biases}
        self.entry.commit(arrays, method="instances", width=len(mean))


def scorer_of_new_slide(tiles: int) -> int:
    """Any would do. This choice spreads the slides, and needs nothing but the slide."""
    return tiles % SCORERS
