"""How well a slide's selected tiles find its annotated lesions: top-K precision and FROC."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from gigamil.data.errors import InputError
from gigamil.data.store import Entry
from gigamil.data.weak_labels import NEGATIVE, POSITIVE, WeakConfig
from gigamil.models.forecasts import Forecast, Measures, ratio
from gigamil.models.scoring import ScoredSlide
from gigamil.models.weak_fitting import AnnotatedSlide

FALSE_POSITIVE_RATES = (0.5, 1, 2, 4, 8)
WITH, WITHOUT = "with_sp_lnpl", "without_sp_lnpl"
# In tile sides: further than the next tile, nearer than the one after it.
TOUCHING = 1.5


@dataclass(frozen=True)
class Detecting:
    """A worker's job. It stores a few numbers a selected tile, so the driver reads no features."""

    slide: ScoredSlide
    annotated: AnnotatedSlide
    config: WeakConfig
    selection: Entry
    entry: Entry

    def __call__(self) -> None:
        try:
            labels = self.annotated.labels(self.config)
        except InputError:  # Without coordinates it is not measured, but can still be tested.
            self.entry.commit(measured=False)
            return
        bag, chosen = self.slide.load(), self.selection.arrays()["indices"]
        assert bag.scores is not None and bag.coords is not None
        lesions = number_lesions(bag.coords, labels)
        best = np.argsort(-bag.scores, kind="stable")[: len(chosen)]
        found = {
            name: findings(tiles, bag.scores, labels, lesions)
            for name, tiles in ((WITH, chosen), (WITHOUT, best))
        }
        self.entry.commit(measured=True, **found)


def number_lesions(coords: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Positive tiles that touch, by an edge or a corner, share a number; the others have -1."""
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    lesions = np.full(len(coords), -1)
    if (positive := labels == POSITIVE).any():
        side = np.median(KDTree(coords).query(coords, [2], p=np.inf)[0])
        tree = KDTree(coords[positive])
        touching = tree.sparse_distance_matrix(tree, TOUCHING * side, p=np.inf)
        lesions[positive] = connected_components(touching.tocsr(), directed=False)[1]
    return lesions


def findings(
    tiles: np.ndarray, scores: np.ndarray, labels: np.ndarray, lesions: np.ndarray
) -> dict[str, Any]:
    hits, count = tiles[labels[tiles] == POSITIVE], int(lesions.max()) + 1
    return {
        "precision": len(hits) / len(tiles) if count else None,
        "lesions": count,
        "found": [float(scores[hits[lesions[hits] == n]].max()) for n in np.unique(lesions[hits])],
        "false": scores[tiles[labels[tiles] == NEGATIVE]].tolist(),
    }


@dataclass(frozen=True)
class Detections(Forecast):
    averaged = ()
    precisions: np.ndarray
    lesions: np.ndarray
    found: Sequence[Sequence[float]]
    """The best score of each lesion that has a selected tile."""
    false: Sequence[Sequence[float]]

    @classmethod
    def of(cls, slides: dict[str, dict[str, Any]]) -> Self:
        """From each slide's `findings`."""
        precisions, lesions, found, false = (
            [each[name] for each in slides.values()]
            for name in ("precision", "lesions", "found", "false")
        )
        rows = np.array(list(slides))
        return cls(rows, np.array(precisions, float), np.array(lesions), found, false)

    def measure(self, weights: np.ndarray) -> Measures:
        (found, finders), (false, owners) = _best_first(self.found), _best_first(self.false)
        slides, read = weights.sum(axis=0), len(self.rows)
        # Most false positives come after the highest rate is passed, and need not be summed.
        while read < len(false):
            counts = np.bincount(owners[:read], minlength=len(self.rows))
            if (counts @ weights > max(FALSE_POSITIVE_RATES) * slides).all():
                break
            read *= 2
        running = np.zeros((len(false[:read]) + 1, len(slides)), weights.dtype)
        np.cumsum(weights[owners[:read]], axis=0, out=running[1:])
        costs = running[np.searchsorted(-false[:read], -found, "right")]
        sensitivities = {
            f"sensitivity_at_{rate:g}": ratio(
                (weights[finders] * (costs <= rate * slides)).sum(axis=0), self.lesions @ weights
            )
            for rate in FALSE_POSITIVE_RATES
        }
        precision = ratio(np.nan_to_num(self.precisions) @ weights, (self.lesions > 0) @ weights)
        froc = np.mean(list(sensitivities.values()), axis=0)
        return {"precision": precision, "froc": froc} | sensitivities


def _best_first(slides: Sequence[Sequence[float]]) -> tuple[np.ndarray, np.ndarray]:
    """All the slides' scores, and the slide of each."""
    scores = np.array([score for theirs in slides for score in theirs])
    owners = np.repeat(np.arange(len(slides)), np.array([len(each) for each in slides], int))
    order = np.argsort(-scores)
    return scores[order], owners[order]
