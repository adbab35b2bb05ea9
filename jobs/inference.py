"""The statistics of summary.json: intervals, comparisons, calibration and ensembles."""

import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gigamil.jobs.training_stage import FoldResult
from gigamil.models.forecasts import Forecast, ensemble
from gigamil.models.resampling import Bootstrap, Estimate, interval, or_none

Models = Mapping[str, Sequence[FoldResult]]


def spread(values: Iterable[float | None]) -> dict[str, Any]:
    defined = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(defined) if defined else None,
        "sd": statistics.stdev(defined) if len(defined) > 1 else None,
        "folds": len(defined),
    }


def figure(estimate: Estimate) -> dict[str, Any]:
    return spread(map(or_none, estimate.folds)) | interval(estimate.draws)


def describe(
    folds: Sequence[FoldResult], forecasts: Sequence[Forecast], bootstrap: Bootstrap
) -> dict[str, Any]:
    """Other predictions for the test sets of `folds`, measured as a model's own are."""
    estimates, names = bootstrap.estimate(forecasts), folds[0].job.task.headline
    return {
        "metrics": {name: figure(estimates[name]) for name in names},
        "folds": [
            {"seed": each.fold.seed, "fold": each.fold.index}
            | {"metrics": {name: or_none(estimates[name].folds[place]) for name in names}}
            for place, each in enumerate(folds)
        ],
    }


def calibration(folds: Sequence[FoldResult], estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    found = folds[0].job.task.reliability([(each.job.task, each.test) for each in folds])
    return found | ({"brier": figure(estimates["brier"])} if "brier" in estimates else {})


def by_seed(folds: Iterable[FoldResult]) -> list[list[FoldResult]]:
    grouped: dict[int, list[FoldResult]] = {}
    for each in folds:
        grouped.setdefault(each.fold.seed, []).append(each)
    return list(grouped.values())


def share_test_slides(folds: Sequence[FoldResult]) -> bool:
    slides = [case.slide_id for each in folds for case in each.test.cases]
    return len(set(slides)) < len(slides)


def each_once(folds: Sequence[FoldResult]) -> Forecast:
    """A row for each slide or patient, however many folds tested it. Risks become mean ranks."""
    parts = ensemble([each.forecast for each in folds])
    columns = {name: np.concatenate([vars(p)[name] for p in parts]) for name in vars(parts[0])}
    firsts = np.unique(columns["rows"], return_index=True)[1]
    return type(parts[0])(**{name: column[firsts] for name, column in columns.items()})


def ensembles(models: Models, bootstrap: Bootstrap) -> dict[str, Any]:
    found = {}
    for name, labels, groups in _memberships(models):
        # Models share their test sets, so the first one's stand for all.
        own = [[each for each in group if each.job.model.label == labels[0]] for group in groups]
        forecasts = [
            forecast
            for group, theirs in zip(groups, own, strict=True)
            for forecast in ensemble([each.forecast for each in group])[: len(theirs)]
        ]
        folds = [each for theirs in own for each in theirs]
        found[name] = {"models": labels} | describe(folds, forecasts, bootstrap)
    return found


def _memberships(models: Models) -> Iterator[tuple[str, list[str], Sequence[Sequence[FoldResult]]]]:
    """Each ensemble's name, its models, and the groups of folds that are averaged."""
    for label, folds in models.items():
        seeds = by_seed(folds)
        if over_folds := share_test_slides(seeds[0]):
            yield f"{label} over folds", [label], seeds
        if len(seeds) > 1:
            yield f"{label} over seeds{' and folds' * over_folds}", [label], [folds]
    if len(models) > 1:
        yield "all models", list(models), [[each for folds in models.values() for each in folds]]
