"""Calibration: predicted chances against what happened, in bins of equal width."""

from collections.abc import Callable
from typing import Any

import numpy as np

CLASS_BINS, SURVIVAL_BINS = 10, 5


def of_classes(labels: np.ndarray, chances: np.ndarray) -> dict[str, Any]:
    """Of the positive class, or among more than two of the likeliest."""
    named = np.ones_like(labels) if chances.shape[1] == 2 else chances.argmax(axis=1)
    predicted, happened = chances[np.arange(len(labels)), named], labels == named
    return _binned(predicted, lambda inside: float(happened[inside].mean()), CLASS_BINS)


def of_survival(outcomes: np.ndarray, chances: np.ndarray, time: float) -> dict[str, Any]:
    """`chances` of living past `time`, against each bin's Kaplan-Meier estimate."""
    from sksurv.nonparametric import kaplan_meier_estimator

    def observed(inside: np.ndarray) -> float | None:
        theirs = outcomes[inside]
        times, curve = kaplan_meier_estimator(theirs["event"], theirs["time"])
        if times[-1] < time and curve[-1] > 0:
            return None  # Nobody was followed that long.
        return float(np.r_[1, curve][np.searchsorted(times, time, "right")])

    return {"time": time} | _binned(chances, observed, SURVIVAL_BINS)


def _binned(
    predicted: np.ndarray, observed: Callable[[np.ndarray], float | None], count: int
) -> dict[str, Any]:
    places = np.searchsorted(np.arange(1, count) / count, predicted)
    bins: list[dict[str, Any]] = [
        {
            "from": place / count,
            "to": (place + 1) / count,
            "share": float(np.mean(places == place)),
            "predicted": float(predicted[places == place].mean()),
            "observed": observed(places == place),
        }
        for place in np.unique(places).tolist()
    ]
    if any(each["observed"] is None for each in bins):
        return {"ece": None, "bins": bins}
    error = sum(each["share"] * abs(each["predicted"] - each["observed"]) for each in bins)
    return {"ece": error, "bins": bins}
