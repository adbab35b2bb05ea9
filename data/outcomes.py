"""The `task` section, and the label or survival time that it finds in a row."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from gigamil.data.errors import InputError, some_of
from gigamil.data.settings import Names, Settings, did_you_mean
from gigamil.data.tables import Cell, Table
from gigamil.data.values import class_key, is_missing, parse_event, parse_number

MAX_CLASSES = 200


@dataclass(frozen=True)
class Outcome:
    label: str | None = None
    time: float | None = None
    event: bool | None = None

    @property
    def stratum(self) -> str:
        return self.label or ("event" if self.event else "censored")


class NoOutcome(Exception):
    """The row gives nothing to learn from; the argument says why."""


class ClassificationConfig(Settings):
    type: Literal["classification"]
    """Two classes or more."""
    label: str = "label"
    """The column of classes."""
    positive: str | None = None
    """The positive class. By default the last by alphabet."""
    classes: Names | None = None
    """The classes to keep. By default all."""

    def columns(self) -> dict[str, str]:
        return {self.label: "task.label"}

    def outcome(self, row: Mapping[str, Cell]) -> Outcome:
        """Its label is the class key; the cohort then settles on one spelling."""
        cell = row[self.label]
        key = class_key(cell.text)
        if self.classes and key in map(class_key, self.classes):
            return Outcome(label=key)
        if not self.classes and (
            key == "none" or (key == "-" and _has_plus(cell.table, cell.column))
        ):
            raise InputError(
                f"{cell.table.path}, column '{cell.column}': '{cell.text}' may be a class or a "
                "missing value; list the classes in task.classes"
            )
        if is_missing(cell.text):
            raise NoOutcome(f"it has no label in column '{cell.column}'")
        if self.classes:
            raise NoOutcome(f"its label '{cell.text}' is not in task.classes")
        return Outcome(label=key)

    def ordered_classes(self, spellings: Mapping[str, str]) -> tuple[str, ...]:
        """Alphabetical, but with the positive class last."""
        if len(spellings) > MAX_CLASSES:
            raise InputError(
                f"task.label: column '{self.label}' has {len(spellings)} different values and "
                f"the limit is {MAX_CLASSES} classes; is it the right column?"
            )
        named = {"task.positive": [self.positive], "task.classes": self.classes or ()}
        for setting, names in named.items():
            for name in filter(None, names):
                if class_key(name) not in spellings:
                    known = spellings.values()
                    raise InputError(
                        f"{setting}: no slide has the label '{name}'{did_you_mean(name, known)}; "
                        f"the labels are {some_of(known, 12)}"
                    )
        positive = class_key(self.positive or "")
        return tuple(spellings[k] for k in sorted(spellings, key=lambda k: (k == positive, k)))


@lru_cache(maxsize=1)
def _has_plus(table: Table, column: str) -> bool:
    return any(cell.text == "+" for cell in table.cells(column))


class SurvivalConfig(Settings):
    type: Literal["survival"]
    """The time to an event."""
    time: Names = Field(("time",), min_length=1)
    """The column of times, or a list of columns."""
    event: str | None = None
    """The column where 1 is an event. Give this or `censored`."""
    censored: str | None = None
    """The column where 1 is censored."""
    bins: int = Field(4, ge=2, le=100)
    """Time bins."""

    @model_validator(mode="after")
    def _one_status_column(self) -> Self:
        if (self.event is None) == (self.censored is None):
            raise ValueError("give one of 'event' (1 is an event) and 'censored' (1 is censored)")
        if self.event and "cens" in self.event.casefold():
            raise ValueError(
                f"the name of the event column '{self.event}' says that 1 means censored; "
                f"write 'censored: {self.event}', or rename the column if 1 is an event"
            )
        return self

    @property
    def status(self) -> str:
        return self.event or self.censored or ""

    def columns(self) -> dict[str, str]:
        setting = "task.event" if self.event else "task.censored"
        return dict.fromkeys(self.time, "task.time") | {self.status: setting}

    def outcome(self, row: Mapping[str, Cell]) -> Outcome:
        def given(cell: Cell) -> bool:
            return not is_missing(cell.text) and class_key(cell.text) != "none"

        if not given(row[self.status]):
            raise NoOutcome(f"it has no event status in column '{self.status}'")
        event = parse_event(row[self.status], one_means_censored=self.event is None)
        cell = next((row[name] for name in self.time if given(row[name])), None)
        if cell is None:
            raise NoOutcome(f"it has no time in column '{self.time[-1]}'")
        time = parse_number(cell)
        if time < 0:
            raise InputError(f"{cell.place}: the time {cell.text} is negative; mend or empty it")
        return Outcome(time=time, event=event)


TaskConfig = Annotated[ClassificationConfig | SurvivalConfig, Field(discriminator="type")]
