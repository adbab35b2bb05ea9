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


def calls(chances: np.ndarray, threshold: float | np.ndarray | None) -> np.ndarray:
    return chances.argmax(axis=1) if threshold is None else (chances[:, 1] > threshold) * 1


def classification(
    labels: np.ndarray, chances: np.ndarray, threshold: float | None
) -> dict[str, float | None]:
    from sklearn.metrics import f1_score, recall_score, roc_auc_score

    classes = range(chances.shape[1])
    called = calls(chances, threshold)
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
    horizon, cut, times = _up_to_horizon(outcomes, training)
    at_times = curves_at(curves, curve_times, times)
    return {
        "c_index": _if_defined(
            lambda: concordance_index_censored(outcomes["event"], outcomes["time"], risks)[0]
        ),
        "uno_c_index": _if_defined(
            lambda: concordance_index_ipcw(training, cut, risks, horizon)[0]
        ),
        "integrated_brier": _if_defined(
            lambda: integrated_brier_score(training, cut, at_times, times)
        ),
        "logrank_p": _if_defined(lambda: compare_survival(outcomes, risks > median_risk)[1]),
    }


def survival_terms(
    outcomes: np.ndarray, curves: np.ndarray, curve_times: Sequence[float], training: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's weight in Uno's C, and their term of the integrated Brier score's mean."""
    from sksurv.nonparametric import CensoringDistributionEstimator

    horizon, cut, times = _up_to_horizon(outcomes, training)
    censoring = CensoringDistributionEstimator().fit(training)

    def inverse_chance(when: np.ndarray) -> np.ndarray:
        uncensored = censoring.predict_proba(when.clip(max=horizon))
        return 1 / np.where(uncensored > 0, uncensored, np.inf)

    own, alive = inverse_chance(cut["time"]) * cut["event"], cut["time"][:, None] > times
    chances = curves_at(curves, curve_times, times)
    errors = np.square(alive - chances) * np.where(alive, inverse_chance(times), own[:, None])
    terms = ((errors[:, 1:] + errors[:, :-1]) / 2).mean(axis=1)
    # Defined just where scikit-survival's score is, so that an interval is of the same folds.
    has_weights = _if_defined(lambda: censoring.predict_proba(cut["time"]).max()) is not None
    is_defined = has_weights and cut["event"].any() and times[0] < times[-1] < cut["time"].max()
    return own**2 * (cut["time"] < horizon), terms if is_defined else terms * np.nan


def curves_at(curves: np.ndarray, curve_times: Sequence[float], times: np.ndarray) -> np.ndarray:
    """Straight between the curves' points, from 1 at time 0."""
    corners = np.eye(len(curve_times) + 1)
    blend = np.array([np.interp(times, [0, *curve_times], corner) for corner in corners])
    return blend[0] + curves @ blend[1:]


def _up_to_horizon(
    outcomes: np.ndarray, training: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """The horizon, the outcomes cut at it, and the times of the Brier score."""
    horizon = float(np.quantile(training["time"][training["event"]], HORIZON_QUANTILE))
    # Later times count only as "beyond the horizon", where censoring weights may not exist.
    cut = outcomes.copy()
    cut[outcomes["time"] > horizon] = (False, np.nextafter(horizon, np.inf))
    times = np.linspace(cut["time"].min(), min(horizon, cut["time"].max()), BRIER_TIMES, False)
    return horizon, cut, times


def _if_defined(metric: Callable[[], float]) -> float | None:
    try:
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            value = float(metric())
    except ValueError:  # No events, no comparable pair, or one group only.
        return None
    return value if np.isfinite(value) else None
