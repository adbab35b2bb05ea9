"""Exact nearest neighbours on FAISS, with ties to the lower index.

FAISS computes |a|² + |b|² − 2ab in float32, which can misorder near neighbours and tell
duplicates apart. So it only proposes candidates; where its rounding could matter, the true
distances decide.
"""

from functools import cache
from typing import Any

import faiss
import numpy as np

MAX_GPU_NEIGHBOURS = 2048
SPARE = 16
_EPSILON = float(np.finfo(np.float32).eps)
# Up to this many query values FAISS shuns BLAS; its default makes 64 queries 8 times slower.
faiss.cvar.distance_compute_blas_threshold = 2048


@cache
def _gpu() -> Any:
    if not faiss.get_num_gpus():
        return None
    resources = faiss.StandardGpuResources()
    resources.setTempMemory(256 << 20)
    return resources


def propose(queries: np.ndarray, base: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Rounded squared distances and rows of each query's `count` nearest, nearest first."""
    count = min(count, len(base))
    if _gpu() and count <= MAX_GPU_NEIGHBOURS:
        return faiss.knn_gpu(_gpu(), queries, base, count)
    return faiss.knn(queries, base, count)


def rounding_bound(features: np.ndarray) -> float:
    """More than FAISS can be off by, in a squared distance between these rows."""
    largest = float(np.einsum("nd,nd->n", features, features).max())
    return 8 * _EPSILON * np.sqrt(features.shape[1] + 16) * largest


def true_distances(query: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return np.square(rows.astype(np.float64) - query).sum(axis=1)


def settle(
    query: np.ndarray,
    base: np.ndarray,
    distances: np.ndarray,
    rows: np.ndarray,
    count: int,
    bound: float,
    unseen_beyond: float,
) -> np.ndarray | None:
    """The `count` truly nearest of the proposed `rows`, in no order.

    Rows that were not proposed lie at `unseen_beyond` or further. None if one might belong.
    """
    if len(rows) < count or not count:
        return rows[:count] if np.isinf(unseen_beyond) or not count else None
    edge = float(distances[count - 1])
    if unseen_beyond <= edge + 2 * bound:
        return None
    sure, doubtful = np.searchsorted(distances, [edge - 2 * bound, edge + 2 * bound], "right")
    sure = min(sure, count - 1) if bound else 0
    if doubtful == count:
        return rows[:count]
    close = rows[sure:doubtful]
    ranked = close[np.lexsort((close, true_distances(query, base[close])))]
    return np.concatenate([rows[:sure], ranked[: count - sure]])


def nearest(
    query: np.ndarray,
    base: np.ndarray,
    proposal: tuple[np.ndarray, np.ndarray],
    allowed: np.ndarray,
    count: int,
    bound: float,
) -> np.ndarray:
    """The `count` nearest `allowed` rows, searching wider if the proposal does not hold them."""
    distances, rows = proposal
    while True:
        beyond = np.inf if len(rows) == len(base) else float(distances[-1])
        usable = allowed[rows]
        found = settle(query, base, distances[usable], rows[usable], count, bound, beyond)
        if found is not None:
            return found
        (distances,), (rows,) = propose(query[None], base, 4 * len(rows))


class ExactIndex:
    """Many queries against rows that stay, on the GPU if there is one."""

    def __init__(self, base: np.ndarray) -> None:
        self._base, self._on_gpu = base, None
        self._bound = rounding_bound(base) if len(base) else 0.0
        if _gpu() and len(base):
            self._on_gpu = faiss.GpuIndexFlatL2(_gpu(), base.shape[1])
            self._on_gpu.add(base)

    def search(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """True squared distances and rows, nearest first; infinite where there are too few."""
        distances = np.full((len(queries), count), np.inf)
        rows = np.zeros(distances.shape, np.int64)
        bound = max(self._bound, rounding_bound(queries))
        unsure, asked = np.arange(len(queries) if len(self._base) else 0), count + SPARE
        count = min(count, len(self._base))
        while len(unsure):
            rounded, proposed = self._propose(queries[unsure], asked)
            edges = rounded[:, count - 1] + 2 * bound
            sure = (rounded[:, -1] > edges) | (asked >= len(self._base))
            for position in np.flatnonzero(sure):
                query, close = unsure[position], proposed[position]
                close = close[rounded[position] <= edges[position]]
                true = true_distances(queries[query], self._base[close])
                order = np.lexsort((close, true))[:count]
                distances[query, :count], rows[query, :count] = true[order], close[order]
            unsure, asked = unsure[~sure], 4 * asked
        return distances, rows

    def _propose(self, queries: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        if self._on_gpu and count <= MAX_GPU_NEIGHBOURS:
            return self._on_gpu.search(queries, min(count, len(self._base)))
        return propose(queries, self._base, count)
