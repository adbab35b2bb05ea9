"""A model's test predictions, and their metrics under many weightings at once.

Weights are [rows, weightings]: a bootstrap draw's counts, or a site's indicator. A metric that a
weighting leaves undefined is NaN. With weights of one they equal those of `metrics`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import ClassVar, Self

import numpy as np

from gigamil.models.metrics import calls

EVENT_BLOCK = 96
WIDE = 100
# As in scikit-survival.
TIED_RISKS = 1e-8

Measures = dict[str, np.ndarray]


@dataclass(frozen=True)
class Forecast(ABC):
    """Every field has a row for each slide, or for survival each patient."""

    averaged: ClassVar[tuple[str, ...]]
    """The fields that an ensemble takes the mean of."""
    rows: np.ndarray
    """The slide id that stands for each row."""

    @abstractmethod
    def measure(self, weights: np.ndarray) -> Measures:
        """The main metric first."""

    def comparable(self) -> Self:
        """On a scale that other folds and models share."""
        return self

    @classmethod
    def pooled(cls, parts: Sequence[Self]) -> Self:
        shared = [part.comparable() for part in parts]
        names = [field.name for field in fields(cls)]
        return cls(*(np.concatenate([getattr(each, name) for each in shared]) for name in names))


@dataclass(frozen=True)
class ClassForecast(Forecast):
    averaged = ("chances", "thresholds")
    labels: np.ndarray
    chances: np.ndarray
    thresholds: np.ndarray
    """Only two classes use them."""

    def measure(self, weights: np.ndarray) -> Measures:
        classes = np.arange(self.chances.shape[1])
        is_binary = len(classes) == 2
        truth = self.labels[:, None] == classes
        called = calls(self.chances, self.thresholds if is_binary else None)[:, None] == classes
        errors = np.square(self.chances - truth).sum(axis=1) / (1 + is_binary)
        sums = np.c_[truth, called, truth & called, errors].T.astype(weights.dtype) @ weights
        (actual, said, right), total = np.split(sums[:-1], 3), sums[classes].sum(axis=0)
        scored = [1] if is_binary else classes
        aucs = [_auc(truth[:, c], self.chances[:, c], weights) for c in scored]
        f1 = ratio(2 * right, actual + said).mean(axis=0)
        return {
            "auc": np.mean(aucs, axis=0),
            "accuracy": ratio(right.sum(axis=0), total),
            "balanced_accuracy": ratio(right, actual).mean(axis=0),
            "f1": np.where(actual.all(axis=0), f1, np.nan),
            "brier": ratio(sums[-1], total),
        }


@dataclass(frozen=True)
class SurvivalForecast(Forecast):
    averaged = ("risks",)
    outcomes: np.ndarray
    risks: np.ndarray
    ranks: np.ndarray
    """The share of the fold's training patients with a lower risk."""
    uno_weights: np.ndarray
    brier_terms: np.ndarray

    def comparable(self) -> Self:
        """A rank is no survival curve, so it has no Brier score."""
        return replace(self, risks=self.ranks, brier_terms=np.full(len(self.rows), np.nan))

    def measure(self, weights: np.ndarray) -> Measures:
        # In this order an event is comparable with everyone from `firsts` on.
        order = np.lexsort((~self.outcomes["event"], self.outcomes["time"]))
        times, risks, theirs = self.outcomes["time"][order], self.risks[order], weights[order]
        events = np.flatnonzero(self.outcomes["event"][order])
        firsts = events[np.searchsorted(times[events], times[events], "right") - 1] + 1
        before = _running_sums(theirs)
        pairs, agreeing = before[-1] - before[firsts], _outranked(risks, theirs, events, firsts)
        kinds = np.stack([np.ones(len(events)), self.uno_weights[order][events]])
        harrell, uno = ratio(kinds @ (theirs[events] * agreeing), kinds @ (theirs[events] * pairs))
        brier = ratio(self.brier_terms.astype(weights.dtype) @ weights, before[-1])
        return {"c_index": harrell, "uno_c_index": uno, "integrated_brier": brier}


def ensemble(members: Sequence[Forecast]) -> list[Forecast]:
    """Each member, its predictions replaced by the mean of all members that tested the row.

    A forecast holds test rows only, so no model speaks for a patient that it has seen.
    """
    everyone = type(members[0]).pooled(members)
    _, owner, counts = np.unique(everyone.rows, return_inverse=True, return_counts=True)
    means = {}
    for name in everyone.averaged:
        values = getattr(everyone, name)
        sums = np.zeros((len(counts), *values.shape[1:]))
        np.add.at(sums, owner, values)
        means[name] = (sums.T / counts).T
    places = np.split(owner, np.cumsum([len(member.rows) for member in members])[:-1])
    return [
        replace(member.comparable(), **{name: mean[theirs] for name, mean in means.items()})
        for member, theirs in zip(members, places, strict=True)
    ]


def ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return above / np.where(below > 0, below, np.nan)


def _running_sums(weights: np.ndarray) -> np.ndarray:
    """Row i is the sum of the first i rows."""
    sums = np.zeros((len(weights) + 1, weights.shape[1]), weights.dtype)
    if weights.shape[1] < WIDE:
        np.cumsum(weights, axis=0, out=sums[1:])
        return sums
    # Wide rows add up several times faster one by one than by cumsum down the columns.
    for index, row in enumerate(weights):
        np.add(sums[index], row, out=sums[index + 1])
    return sums


def _outranked(
    risks: np.ndarray, weights: np.ndarray, events: np.ndarray, firsts: np.ndarray
) -> np.ndarray:
    """For each event, the weight of lower risks in the rows from its `firsts` on; ties count half.

    Only the rows among a block's own events are compared pair by pair. The later ones count for
    the whole block, so they are summed between its events' risks.
    """
    from scipy.sparse import csc_array

    found = np.zeros((len(events), weights.shape[1]), weights.dtype)
    for start in range(0, len(events), EVENT_BLOCK):
        block = slice(start, start + EVENT_BLOCK)
        begin, end = firsts[block][[0, -1]]
        bounds = risks[events[block]] + np.array([[-TIED_RISKS], [TIED_RISKS]])
        credit = (risks[begin:end] < bounds[..., None]).sum(axis=0, dtype=weights.dtype)
        credit *= np.arange(begin, end) >= firsts[block, None]
        cuts, later = np.sort(bounds.ravel()), len(risks) - end
        gaps = np.searchsorted(cuts, risks[end:], "right")
        ones = np.ones(later, weights.dtype)
        between = csc_array((ones, gaps, np.arange(later + 1)), shape=(len(cuts) + 1, later))
        below = _running_sums(between @ weights[end:])[np.searchsorted(cuts, bounds) + 1]
        found[block] = (credit @ weights[begin:end] + below.sum(axis=0)) / 2
    return found


def _auc(is_positive: np.ndarray, scores: np.ndarray, weights: np.ndarray) -> np.ndarray:
    negatives = np.flatnonzero(~is_positive)
    negatives = negatives[np.argsort(scores[negatives])]
    below, positive = _running_sums(weights[negatives]), weights[is_positive]
    beaten = below[np.searchsorted(scores[negatives], scores[is_positive], "left")]
    beaten += below[np.searchsorted(scores[negatives], scores[is_positive], "right")]
    return ratio(np.einsum("ij,ij->j", positive, beaten) / 2, positive.sum(axis=0) * below[-1])
