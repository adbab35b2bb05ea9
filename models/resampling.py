"""The patient bootstrap: intervals, and paired tests with Holm's correction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import erfc, sqrt
from typing import Any

import numpy as np

from gigamil.models.forecasts import Forecast, ratio

DRAWS, SEED, LEVEL = 1000, 0, 0.95
# Below this, draws differ by rounding only.
NO_SPREAD = 1e-6


@dataclass(frozen=True)
class Estimate:
    """A metric's mean over the folds that define it, and the same in each draw."""

    folds: np.ndarray
    draws: np.ndarray

    @property
    def mean(self) -> float:
        return float(mean_of_defined(self.folds))


class Bootstrap:
    """One set of draws serves every model, seed and fold, which is what pairs them."""

    def __init__(self, patients: Mapping[str, str], draws: int = DRAWS) -> None:
        """`patients` gives the patient of each test slide."""
        names, owners = np.unique(list(patients.values()), return_inverse=True)
        self._owners = dict(zip(patients, owners.tolist(), strict=True))
        rng, count = np.random.default_rng(SEED), len(names)
        self._counts = np.empty((count, draws), np.float32)
        for draw in range(draws):
            self._counts[:, draw] = np.bincount(rng.integers(count, size=count), minlength=count)

    def weights(self, forecast: Forecast) -> np.ndarray:
        return self._counts[[self._owners[slide] for slide in forecast.rows.tolist()]]

    def estimate(self, folds: Sequence[Forecast]) -> dict[str, Estimate]:
        seen = [fold.measure(np.ones((len(fold.rows), 1))) for fold in folds]
        drawn = [fold.measure(self.weights(fold)) for fold in folds]
        return {
            name: Estimate(
                np.concatenate([each[name] for each in seen]),
                mean_of_defined(np.stack([each[name] for each in drawn])),
            )
            for name in seen[0]
        }


def mean_of_defined(values: np.ndarray) -> np.ndarray:
    return ratio(np.nansum(values, axis=0, dtype=float), np.isfinite(values).sum(axis=0))


def or_none(value: float) -> float | None:
    return float(value) if np.isfinite(value) else None


def interval(draws: np.ndarray) -> dict[str, Any]:
    """Percentiles of the defined draws, if those are at least half."""
    defined = draws[np.isfinite(draws)]
    enough = 2 * len(defined) >= len(draws)
    ends = np.quantile(defined, [(1 - LEVEL) / 2, (1 + LEVEL) / 2]).tolist() if enough else None
    return {"interval": ends, "draws": len(defined)}


def difference(first: Estimate, second: Estimate) -> dict[str, Any]:
    """Counting draws could give no p small enough to outlast Holm's correction among many
    pairs, so p comes from the difference over its bootstrap standard error."""
    gap, draws = first.mean - second.mean, first.draws - second.draws
    found = {"difference": or_none(gap)} | interval(draws) | {"p": None}
    if found["interval"] and (error := float(np.nanstd(draws, ddof=1))) > NO_SPREAD:
        found["p"] = erfc(abs(gap) / error / sqrt(2))
    elif found["interval"] and abs(gap) < NO_SPREAD:
        found["p"] = 1.0
    return found


def compare(estimates: Mapping[str, Estimate]) -> list[dict[str, Any]]:
    rows = [
        {"first": first, "second": second} | difference(estimates[first], estimates[second])
        for first, second in combinations(estimates, 2)
    ]
    adjusted = holm([row["p"] for row in rows])
    return [row | {"p_holm": p} for row, p in zip(rows, adjusted, strict=True)]


def holm(values: Sequence[Any]) -> list[float | None]:
    """An undefined p is no test, and stays None."""
    tested = sorted((p, index) for index, p in enumerate(values) if p is not None)
    adjusted, highest = {}, 0.0
    for place, (p, index) in enumerate(tested):
        adjusted[index] = highest = min(1.0, max(highest, p * (len(tested) - place)))
    return [adjusted.get(index) for index in range(len(values))]
