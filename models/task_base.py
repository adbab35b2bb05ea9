"""The one interface of tasks. A task is fitted on a fold's training patients."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from torch import Tensor

from gigamil.data.cohort import Case
from gigamil.data.outcomes import Outcome
from gigamil.models.forecasts import Forecast

Row = dict[str, Any]


@dataclass(frozen=True)
class Scored:
    """Some slides, and a model's logits for them."""

    cases: Sequence[Case]
    logits: np.ndarray


class Task(ABC):
    headline: ClassVar[tuple[str, ...]]
    """The metrics that it makes sense to average over folds, the main one first."""
    per_site: ClassVar[tuple[str, ...]]

    @property
    @abstractmethod
    def outputs(self) -> int: ...

    @property
    @abstractmethod
    def groups(self) -> int: ...

    @abstractmethod
    def target(self, outcome: Outcome) -> tuple[int, ...]: ...

    @abstractmethod
    def group(self, outcome: Outcome) -> int:
        """The bag's class, for models that keep something per class; -1 for none."""

    @abstractmethod
    def loss(self, logits_BC: Tensor, targets_BT: Tensor) -> Tensor:
        """One value a bag."""

    @abstractmethod
    def rows(self, scored: Scored) -> list[dict[str, Any]]:
        """The task's columns of predictions.csv."""

    @abstractmethod
    def predictions(self, logits: np.ndarray, calibration: Mapping[str, Any]) -> list[Row]:
        """One fold's, for slides whose outcome is not known."""

    @abstractmethod
    def combined(self, folds: Sequence[Row]) -> Row:
        """The ensemble of several folds' `predictions` for one slide, and their spread."""

    @abstractmethod
    def calibrate(self, train: Scored, val: Scored) -> dict[str, Any]:
        """What `metrics` needs of a trained model, taken without the test patients."""

    @abstractmethod
    def metrics(
        self, scored: Scored, train: Scored, calibration: Mapping[str, Any]
    ) -> dict[str, float | None]: ...

    @abstractmethod
    def forecast(self, scored: Scored, train: Scored, calibration: Mapping[str, Any]) -> Forecast:
        """What `metrics` measures, in the form that is resampled and ensembled."""

    @classmethod
    @abstractmethod
    def reliability(cls, folds: Sequence[tuple[Self, Scored]]) -> dict[str, Any]:
        """The calibration of these folds' predictions, pooled."""

    @abstractmethod
    def tally(self, outcome: Outcome) -> np.ndarray:
        """Counts that add up over a group of patients."""

    @abstractmethod
    def logits_of(self, tally: np.ndarray) -> np.ndarray:
        """The logits that predict a group's own rates."""
