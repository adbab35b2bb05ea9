"""The numbers behind the figures."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gigamil.models.forecasts import ClassForecast, SurvivalForecast
from gigamil.models.metrics import calls

# Curves are read at these places, so that a figure's size does not grow with the cohort.
GRID = np.linspace(0, 1, 401)


class Curve(NamedTuple):
    heights: np.ndarray
    """At `GRID`."""
    area: float


class Survivors(NamedTuple):
    """A Kaplan-Meier curve and its 95% band. Each value holds from its time to the next."""

    times: np.ndarray
    chances: np.ndarray
    band: np.ndarray

    def at(self, times: np.ndarray) -> "Survivors":
        steps = np.searchsorted(self.times, times, "right") - 1
        return Survivors(times, self.chances[steps], self.band[:, steps])


def roc(truth: np.ndarray, scores: np.ndarray) -> Curve:
    from sklearn.metrics import roc_curve

    false, true, _ = roc_curve(truth, scores)
    return Curve(np.interp(GRID, false, true), float(np.trapezoid(true, false)))


def precision_recall(truth: np.ndarray, scores: np.ndarray) -> Curve:
    """The precision where each recall is first reached: the area is the average precision."""
    from sklearn.metrics import precision_recall_curve

    precision, recall = (each[-2::-1] for each in precision_recall_curve(truth, scores)[:2])
    area = float(np.diff(recall, prepend=0) @ precision)
    return Curve(precision[np.searchsorted(recall, GRID.clip(1e-9))], area)


def against_rest(
    folds: Sequence[ClassForecast], classes: Sequence[int]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Truth and scores for each class, in each fold that defines the AUC."""
    whole = [fold for fold in folds if len(np.unique(fold.labels)) == fold.chances.shape[1]]
    return [(fold.labels == c, fold.chances[:, c]) for fold in whole for c in classes]


def mean_curve(curves: Sequence[Curve]) -> Curve:
    """Not of pooled folds, whose chances are on different scales: its area is the table's."""
    heights, areas = zip(*curves, strict=True)
    return Curve(np.mean(heights, axis=0), float(np.mean(areas)))


def confusion(forecast: ClassForecast) -> np.ndarray:
    """Slides by [true class, called class]."""
    count = forecast.chances.shape[1]
    called = calls(forecast.chances, forecast.thresholds if count == 2 else None)
    return np.bincount(forecast.labels * count + called, minlength=count**2).reshape(count, count)


def risk_groups(forecast: SurvivalForecast) -> dict[str, np.ndarray]:
    """The outcomes on each side of the training patients' median. Its risks must be ranks."""
    is_high = forecast.risks > 0.5
    return {"Low risk": forecast.outcomes[~is_high], "High risk": forecast.outcomes[is_high]}


def kaplan_meier(outcomes: np.ndarray) -> Survivors:
    from sksurv.nonparametric import kaplan_meier_estimator

    times, chances, band = kaplan_meier_estimator(
        outcomes["event"], outcomes["time"], conf_type="log-log"
    )
    return Survivors(np.r_[0, times], np.r_[1, chances], np.c_[[1, 1], band])


def at_risk(outcomes: np.ndarray, times: np.ndarray) -> np.ndarray:
    return (outcomes["time"][:, None] >= times).sum(axis=0)


def logrank_p(low: np.ndarray, high: np.ndarray) -> float | None:
    from sksurv.compare import compare_survival

    try:
        is_high = np.arange(len(low) + len(high)) >= len(low)
        return float(compare_survival(np.concatenate([low, high]), is_high)[1])
    except ValueError:  # One group only, or no events.
        return None
