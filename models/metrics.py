"""Metrics, from scikit-learn and scikit-survival. One that the data leave undefined is None."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np

BRIER_TIMES = 50
HORIZON_QUANTILE = 0.75


def best_threshold(labels: np.ndarray, chances: np.ndarray) -> float:
    """Of the cuts with the best balanced accuracy, the one nearest to one half."""
    positive, negative = np.sort(chances[labels == 1]), np.sort(chances[labels == 0])
    if not len(positive) or not len(negative):
        return 0.5
    values = np.unique(chances)
    cuts = np.append((values[1:] + values[:-1]) / 2, 0.5)
    merit = np.searchsorted(negative, cuts, "right") * len(positive)
    merit -= np.searchsorted(positive, cuts, "right") * len(negative)
    return float(min(cuts[merit == merit.max()], key=lambda cut: abs(cut - 0.5)))


def classification(
    labels: np.ndarray, chances: np.ndarray, threshold: float | None
) -> dict[str, float | None]:
    from sklearn.metrics import f1_score, recall_score, roc_auc_score

    classes = range(chances.shape[1])
    called = chances.argmax(axis=1) if threshold is None else (chances[:, 1] > threshold) * 1
    accuracy = float(np.mean(called == labels))
    if len(set(labels)) < len(classes):
        return {"auc": None, "accuracy": accuracy, "balanced_accuracy": None, "f1": None}
    scored = [1] if len(classes) == 2 else classes
    return {
        "auc": float(np.mean([roc_auc_score(labels == c, chances[:, c]) for c in scored])),
        "accuracy": accuracy,
        "balanced_accuracy": float(recall_score(labels, called, average="macro")),
        "f1": float(f1_score(labels, called, average="macro")),
    }


def survival(
    outcomes: np.ndarray,
    curves: np.ndarray,
    curve_times: Sequence[float],
    training: np.ndarray,
    median_risk: float,
) -> dict[str, float | None]:
    """`outcomes` and `training` are arrays of (event, time), a row per patient."""
    from sksurv.compare import compare_survival
    from sksurv.metrics import (
        concordance_index_censored,
        concordance_index_ipcw,
        integrated_brier_score,
    )

    risks = -curves.sum(axis=1)
    horizon = float(np.quantile(training["time"][training["event"]], HORIZON_QUANTILE))
    # Later times count only as "beyond the horizon", where censoring weights may not exist.
    cut = outcomes.copy()
    cut[outcomes["time"] > horizon] = (False, np.nextafter(horizon, np.inf))
    times = np.linspace(cut["time"].min(), min(horizon, cut["time"].max()), BRIER_TIMES, False)
    at_times = [np.interp(times, [0, *curve_times], [1, *curve]) for curve in curves]
    return {
        "c_index": _if_defined(
            lambda: concordance_index_censored(outcomes["event"], outcomes["time"], risks)[0]
        ),
        "uno_c_index": _if_defined(
            lambda: concordance_index_ipcw(training, cut, risks, horizon)[0]
        ),
        "integrated_brier": _if_defined(
            lambda: integrated_brier_score(training, cut, np.array(at_times), times)
        ),
        "logrank_p": _if_defined(lambda: compare_survival(outcomes, risks > median_risk)[1]),
    }


def _if_defined(metric: Callable[[], float]) -> float | None:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            value = float(metric())
    except ValueError:  # No events, no comparable pair, or one group only.
        return None
    return value if np.isfinite(value) else None
