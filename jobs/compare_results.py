"""A finished run, read back from the files under its `results/`."""

import csv
import io
import json
import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from gigamil.data.errors import InputError
from gigamil.data.outcomes import Outcome
from gigamil.data.paths import AnyPath
from gigamil.data.settings import locate
from gigamil.data.values import class_key
from gigamil.models.forecasts import ClassForecast, Forecast, SurvivalForecast

_GUARDED = re.compile(r"'[=@\t\r+-]")

Row = dict[str, str]


@dataclass(frozen=True)
class FinishedRun:
    output: AnyPath
    summary: dict[str, Any]
    task: str
    """In words, with its classes."""
    patients: dict[str, dict[str, Outcome]]
    """The test patients, and the outcome of each of their slides."""
    forecasts: dict[str, list[Forecast]]
    """Each model's folds. Their rows are named by patient, and give the main metric only."""


def read_run(given: str) -> FinishedRun:
    try:
        place = locate(given)
    except ValueError as error:
        raise InputError(f"RUN {error}") from None
    folder = next((f for f in (place / "results", place) if (f / "summary.json").is_file()), None)
    if folder is None or not (folder / "predictions.csv").is_file():
        raise InputError(
            f"{place}: no results/summary.json and predictions.csv; give a finished run's output"
        )
    try:
        return _read(folder)
    except (ValueError, LookupError, TypeError, csv.Error) as error:
        raise InputError(
            f"{folder}: its files are not as a run writes them ({error}); run it again"
        ) from None


def _read(folder: AnyPath) -> FinishedRun:
    summary = json.loads((folder / "summary.json").read_bytes())
    text = (folder / "predictions.csv").read_bytes().decode()
    folds: dict[str, dict[tuple[str, str], list[Row]]] = defaultdict(lambda: defaultdict(list))
    patients: dict[str, dict[str, Outcome]] = defaultdict(dict)
    reader = csv.DictReader(io.StringIO(text, newline=""))
    for written in reader:
        row = {name: cell[1:] if _GUARDED.match(cell) else cell for name, cell in written.items()}
        folds[row["model"]][row["seed"], row["fold"]].append(row)
        patients[row["patient_id"]][row["slide_id"]] = _outcome(row)
    counts = {label: len(model["folds"]) for label, model in summary["models"].items()}
    if counts != {label: len(theirs) for label, theirs in folds.items()}:
        raise ValueError("summary.json and predictions.csv list different models or folds")
    classes = [n.removeprefix("prob_") for n in reader.fieldnames or () if n.startswith("prob_")]
    forecasts = {
        label: [_classes(rows, classes) if classes else _survival(rows) for rows in theirs.values()]
        for label, theirs in folds.items()
    }
    task = f"the classes {', '.join(sorted(map(class_key, classes)))}" if classes else "survival"
    output = folder.parent if folder.name == "results" else folder
    return FinishedRun(output, summary, task, dict(patients), forecasts)


def _outcome(row: Row) -> Outcome:
    if "label" in row:
        return Outcome(label=class_key(row["label"]))
    return Outcome(time=float(row["time"]), event=bool(int(row["event"])))


def _classes(rows: list[Row], classes: list[str]) -> Forecast:
    return ClassForecast(
        np.array([row["patient_id"] for row in rows]),
        np.array([classes.index(row["label"]) for row in rows]),
        np.array([[float(row[f"prob_{name}"]) for name in classes] for row in rows]),
        thresholds=np.full(len(rows), np.nan),
    )


def _survival(rows: list[Row]) -> Forecast:
    ids = [row["patient_id"] for row in rows]
    patients, first, owner = np.unique(ids, return_index=True, return_inverse=True)
    risks = np.bincount(owner, [float(row["risk"]) for row in rows]) / np.bincount(owner)
    theirs = [_outcome(rows[index]) for index in first]
    outcomes = np.array([(o.event, o.time) for o in theirs], [("event", bool), ("time", float)])
    unknown = np.full(len(patients), np.nan)  # These need the fold's training patients.
    return SurvivalForecast(patients, outcomes, risks, unknown, unknown, unknown)
