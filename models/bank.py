"""The bank of SP-LNPL's `cohort` rule: a fold's training tiles, searched shard by shard."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import NamedTuple

import numpy as np

from gigamil.models.search import ExactIndex

NOBODY = -1
"""The patient of a query that has no tiles in the bank."""


class Neighbours(NamedTuple):
    """[queries, count] each, nearest first. Where there are too few, distances are infinite."""

    distances: np.ndarray
    rows: np.ndarray
    scores: np.ndarray


def merge(parts: Iterable[Neighbours], count: int) -> Neighbours:
    """Distances are true ones and ties go to the lower row, so no sharding changes the result."""

    def of_two(first: Neighbours, second: Neighbours) -> Neighbours:
        both = Neighbours(*map(np.hstack, zip(first, second, strict=True)))
        order = np.lexsort((both.rows, both.distances))[:, :count]
        return Neighbours(*(np.take_along_axis(values, order, 1) for values in both))

    return reduce(of_two, parts)


@dataclass(frozen=True)
class Shard:
    features: np.ndarray
    scores: np.ndarray
    patients: np.ndarray
    """Ascending, so that a patient's tiles are one run of rows."""
    first_row: int = 0

    @cached_property
    def _index(self) -> ExactIndex:
        return ExactIndex(self.features)

    def search(self, queries: np.ndarray, patients: np.ndarray, count: int) -> Neighbours:
        """Each query's nearest tiles, less those of its own patient."""
        present = np.where(np.isin(patients, self.patients), patients, NOBODY)
        shape = (len(queries), count)
        found = Neighbours(*(np.empty(shape, kind) for kind in (float, int, self.scores.dtype)))
        for patient in np.unique(present):
            theirs = present == patient
            for values, part in zip(
                found, self._search(queries[theirs], patient, count), strict=True
            ):
                values[theirs] = part
        return found

    def _search(self, queries: np.ndarray, patient: int, count: int) -> Neighbours:
        # FAISS on a GPU ignores an IDSelector, so the rows on either side are searched instead.
        start, end = np.searchsorted(self.patients, [patient, patient + 1]).tolist()
        sides = {0: self._index}
        if end > start:
            sides = {0: ExactIndex(self.features[:start]), end: ExactIndex(self.features[end:])}
        parts = []
        for offset, index in sides.items():
            distances, rows = index.search(queries, count)
            rows = np.where(np.isfinite(distances), rows + offset, 0)
            parts.append(Neighbours(distances, rows + self.first_row, self.scores[rows]))
        return merge(parts, count)


def sample_counts(tiles: Sequence[int], size: int | None, seed: Sequence[int]) -> list[int]:
    """How many of each slide's tiles a uniform sample of `size` takes. No tile is listed yet."""
    if size is None or sum(tiles) <= size:
        return list(tiles)
    return np.random.default_rng(seed).multivariate_hypergeometric(tiles, size).tolist()


def lower_median(scores: np.ndarray) -> float:
    """No score lies between it and the mean of the middle two."""
    return float(np.quantile(scores, 0.5, method="lower"))
