"""Classification and survival."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gigamil.data.cohort import Case
from gigamil.data.outcomes import Outcome, SurvivalConfig, TaskConfig
from gigamil.models import metrics, reliability
from gigamil.models.forecasts import ClassForecast, Forecast, SurvivalForecast
from gigamil.models.task_base import Row, Scored, Task


def fit_task(config: TaskConfig, classes: tuple[str, ...], training: Sequence[Case]) -> Task:
    if not isinstance(config, SurvivalConfig):
        return Classification(classes)
    outcomes = {case.patient_id: case.outcome for case in training}.values()
    times = np.array([outcome.time for outcome in outcomes if outcome.event])
    ends = np.quantile(times, np.arange(1, config.bins + 1) / config.bins)
    return Survival(tuple(ends.tolist()), float(np.median(times)))


@dataclass(frozen=True)
class Classification(Task):
    headline = ("auc", "accuracy", "balanced_accuracy", "f1")
    per_site = ("auc", "accuracy")
    classes: tuple[str, ...]

    @property
    def outputs(self) -> int:
        return len(self.classes)

    @property
    def groups(self) -> int:
        return len(self.classes)

    def target(self, outcome: Outcome) -> tuple[int, ...]:
        return (self.group(outcome),)

    def group(self, outcome: Outcome) -> int:
        return self.classes.index(outcome.stratum)

    def loss(self, logits_BC: Tensor, targets_BT: Tensor) -> Tensor:
        return functional.cross_entropy(logits_BC, targets_BT[:, 0], reduction="none")

    def rows(self, scored: Scored) -> list[dict[str, Any]]:
        return [
            {"label": case.outcome.label} | self._named("prob", row)
            for case, row in zip(scored.cases, _chances(scored.logits), strict=True)
        ]

    def predictions(self, logits: np.ndarray, calibration: Mapping[str, Any]) -> list[Row]:
        return [self._called(row, calibration["threshold"]) for row in _chances(logits)]

    def combined(self, folds: Sequence[Row]) -> Row:
        chances = np.array([[fold[f"prob_{name}"] for name in self.classes] for fold in folds])
        threshold = fmean(fold["threshold"] for fold in folds) if self.outputs == 2 else None
        row = self._called(chances.mean(axis=0), threshold)
        agreement = fmean(fold["predicted"] == row["predicted"] for fold in folds)
        return row | self._named("sd", _spread(chances)) | {"agreement": agreement}

    def _called(self, chances: np.ndarray, threshold: float | None) -> Row:
        (call,) = metrics.calls(chances[None], threshold)
        row = self._named("prob", chances) | {"predicted": self.classes[call]}
        return row if threshold is None else row | {"threshold": threshold}

    def _named(self, prefix: str, values: np.ndarray) -> Row:
        return {f"{prefix}_{c}": v for c, v in zip(self.classes, values.tolist(), strict=True)}

    def calibrate(self, train: Scored, val: Scored) -> dict[str, Any]:
        if self.outputs > 2:
            return {"threshold": None}
        labels, chances = self._unpack(val)
        return {"threshold": metrics.best_threshold(labels, chances[:, 1])}

    def metrics(
        self, scored: Scored, train: Scored, calibration: Mapping[str, Any]
    ) -> dict[str, float | None]:
        return metrics.classification(*self._unpack(scored), calibration["threshold"])

    def forecast(self, scored: Scored, train: Scored, calibration: Mapping[str, Any]) -> Forecast:
        slides = np.array([case.slide_id for case in scored.cases])
        thresholds = np.full(len(slides), calibration["threshold"], float)
        return ClassForecast(slides, *self._unpack(scored), thresholds)

    @classmethod
    def reliability(cls, folds: Sequence[tuple[Self, Scored]]) -> dict[str, Any]:
        labels, chances = zip(*(task._unpack(scored) for task, scored in folds), strict=True)
        return reliability.of_classes(np.concatenate(labels), np.concatenate(chances))

    def tally(self, outcome: Outcome) -> np.ndarray:
        return 1.0 * (np.arange(self.outputs) == self.group(outcome))

    def logits_of(self, tally: np.ndarray) -> np.ndarray:
        return np.log(tally / tally.sum())

    def _unpack(self, scored: Scored) -> tuple[np.ndarray, np.ndarray]:
        labels = np.array([self.group(case.outcome) for case in scored.cases])
        return labels, _chances(scored.logits)


@dataclass(frozen=True)
class Survival(Task):
    """Discrete time (Zadeh and Schmid): output j is the logit of the hazard in bin j."""

    headline = ("c_index", "uno_c_index", "integrated_brier")
    per_site = ("c_index",)
    bin_ends: tuple[float, ...]
    """The last bin also takes all later times."""
    median_event_time: float

    @property
    def outputs(self) -> int:
        return len(self.bin_ends)

    @property
    def groups(self) -> int:
        return 2

    def target(self, outcome: Outcome) -> tuple[int, ...]:
        return int(np.searchsorted(self.bin_ends[:-1], outcome.time or 0)), int(outcome.event or 0)

    def group(self, outcome: Outcome) -> int:
        time = outcome.time or 0
        if outcome.event and time < self.median_event_time:
            return 1
        return 0 if time > self.median_event_time else -1

    def loss(self, logits_BC: Tensor, targets_BT: Tensor) -> Tensor:
        bins, last_B1 = torch.arange(self.outputs, device=logits_BC.device), targets_BT[:, :1]
        happened_BC = ((bins == last_B1) * targets_BT[:, 1:]).to(logits_BC.dtype)
        per_bin = functional.binary_cross_entropy_with_logits(
            logits_BC, happened_BC, reduction="none"
        )
        return (per_bin * (bins <= last_B1)).sum(dim=1)

    def rows(self, scored: Scored) -> list[dict[str, Any]]:
        return [
            {"time": case.outcome.time, "event": int(case.outcome.event or 0)} | row
            for case, row in zip(scored.cases, self._risks(scored.logits), strict=True)
        ]

    def predictions(self, logits: np.ndarray, calibration: Mapping[str, Any]) -> list[Row]:
        rows = self._risks(logits)
        ranks = _ranks(np.array([row["risk"] for row in rows]), calibration).tolist()
        return [{"rank": rank} | row for rank, row in zip(ranks, rows, strict=True)]

    def combined(self, folds: Sequence[Row]) -> Row:
        ranks = np.array([fold["rank"] for fold in folds])
        return {"risk": ranks.mean().item(), "sd_risk": _spread(ranks).item()}

    def _risks(self, logits: np.ndarray) -> list[Row]:
        return [
            {"risk": -sum(curve)}
            | {f"survival_{j}": chance for j, chance in enumerate(curve, 1)}
            | {f"survival_time_{j}": end for j, end in enumerate(self.bin_ends, 1)}
            for curve in _curves(logits).tolist()
        ]

    def calibrate(self, train: Scored, val: Scored) -> dict[str, Any]:
        return {"training_risks": np.sort(-_patients(train)[1].sum(axis=1)).tolist()}

    def metrics(
        self, scored: Scored, train: Scored, calibration: Mapping[str, Any]
    ) -> dict[str, float | None]:
        median_risk = float(np.median(calibration["training_risks"]))
        return metrics.survival(*_patients(scored), self.bin_ends, _patients(train)[0], median_risk)

    def forecast(self, scored: Scored, train: Scored, calibration: Mapping[str, Any]) -> Forecast:
        slides = {case.patient_id: case.slide_id for case in scored.cases}
        rows = np.array([slides[patient] for patient in sorted(slides)])
        outcomes, curves = _patients(scored)
        risks = -curves.sum(axis=1)
        terms = metrics.survival_terms(outcomes, curves, self.bin_ends, _patients(train)[0])
        return SurvivalForecast(rows, outcomes, risks, _ranks(risks, calibration), *terms)

    @classmethod
    def reliability(cls, folds: Sequence[tuple[Self, Scored]]) -> dict[str, Any]:
        time = float(np.median([task.median_event_time for task, _ in folds]))
        outcomes, curves = zip(*(_patients(scored) for _, scored in folds), strict=True)
        chances = [
            metrics.curves_at(theirs, task.bin_ends, np.array([time]))[:, 0]
            for theirs, (task, _) in zip(curves, folds, strict=True)
        ]
        return reliability.of_survival(np.concatenate(outcomes), np.concatenate(chances), time)

    def tally(self, outcome: Outcome) -> np.ndarray:
        """For each bin, events and survivals, as the loss counts them."""
        (last, event), bins = self.target(outcome), np.arange(self.outputs)
        happened = (bins == last) * float(event)
        return np.stack([happened, (bins <= last) - happened])

    def logits_of(self, tally: np.ndarray) -> np.ndarray:
        happened, survived = np.log(tally.clip(1e-12))
        return happened - survived


def _chances(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(logits).double().softmax(dim=1).numpy()


def _spread(by_fold: np.ndarray) -> np.ndarray:
    return by_fold.std(axis=0, ddof=min(1, len(by_fold) - 1))


def _ranks(risks: np.ndarray, calibration: Mapping[str, Any]) -> np.ndarray:
    """The share of the fold's training patients with a lower risk; ties count half."""
    known = np.array(calibration["training_risks"])
    lower = np.searchsorted(known, risks, "left") + np.searchsorted(known, risks, "right")
    return lower / (2 * len(known))


def _curves(logits: np.ndarray) -> np.ndarray:
    return torch.tensor(-logits).double().sigmoid().cumprod(dim=1).numpy()


def _patients(scored: Scored) -> tuple[np.ndarray, np.ndarray]:
    """Each patient's (event, time), and the mean of their slides' survival curves."""
    ids = [case.patient_id for case in scored.cases]
    _, first, owner = np.unique(ids, return_index=True, return_inverse=True)
    curves = np.zeros((len(first), scored.logits.shape[1]))
    np.add.at(curves, owner, _curves(scored.logits))
    outcomes = [(scored.cases[i].outcome.event, scored.cases[i].outcome.time) for i in first]
    fields = [("event", bool), ("time", float)]
    return np.array(outcomes, fields), curves / np.bincount(owner)[:, None]
