"""A model's most confident mistakes, and the stage that finds their top tiles."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any

import numpy as np
import torch

from gigamil.data.shards import SlideTiles
from gigamil.data.store import Entry, Store
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.inference import Models, each_once
from gigamil.jobs.training_stage import FoldResult
from gigamil.models.forecasts import ClassForecast, SurvivalForecast
from gigamil.models.metrics import calls
from gigamil.models.resampling import or_none
from gigamil.models.tasks import Classification, Survival
from gigamil.models.top_tiles import TOP_TILES, Attending
from gigamil.models.training import WEIGHTS_NAME

KIND = "attention"
MOST_MISTAKES = 6

Facts = dict[str, Any]


@dataclass(frozen=True)
class Mistake:
    result: FoldResult
    """Of the folds that tested it, the one with the highest loss on it."""
    place: int
    """Among that fold's test slides."""
    facts: Facts


def worst_mistakes(folds: Sequence[FoldResult]) -> list[Mistake]:
    """Each kind of mistake takes its turn, so that a common one does not hide the others."""
    task, forecast = folds[0].job.task, each_once(folds)
    if isinstance(forecast, ClassForecast):
        assert isinstance(task, Classification)
        kinds, shared = list(_misclassified(forecast, task.classes)), "slide_id"
    else:
        assert isinstance(forecast, SurvivalForecast)
        tasks = [each.job.task for each in folds if isinstance(each.job.task, Survival)]
        median = float(np.median([each.median_event_time for each in tasks]))
        kinds, shared = list(_misranked(forecast, median)), "patient_id"
    chosen = list(filter(None, chain(*zip_longest(*kinds))))[:MOST_MISTAKES]
    cases = {case.slide_id: case for each in folds for case in each.test.cases}
    # A patient's risk comes from all their slides, so any of them may be the one to show.
    tests: dict[str, list[tuple[FoldResult, int]]] = {
        getattr(cases[slide], shared): [] for slide, _ in chosen
    }
    for each in folds:
        for place, case in enumerate(each.test.cases):
            if (name := getattr(case, shared)) in tests:
                tests[name].append((each, place))
    return [
        Mistake(*max(theirs, key=lambda test: _loss(*test)), facts)
        for theirs, (_, facts) in zip(tests.values(), chosen, strict=True)
    ]


def _misclassified(
    forecast: ClassForecast, classes: Sequence[str]
) -> Iterator[list[tuple[str, Facts]]]:
    called = calls(forecast.chances, forecast.thresholds if len(classes) == 2 else None)
    chances = forecast.chances[np.arange(len(called)), called]
    needed = np.where(called == 1, forecast.thresholds, 1 - forecast.thresholds)
    wrong = np.flatnonzero(called != forecast.labels)
    wrong = wrong[np.argsort(-chances[wrong], kind="stable")]
    for label in dict.fromkeys(forecast.labels[wrong].tolist()):
        yield [
            (
                str(forecast.rows[row]),
                {"label": classes[label], "called": classes[called[row]]}
                | {"chance": float(chances[row]), "threshold": or_none(needed[row])},
            )
            for row in wrong[forecast.labels[wrong] == label][:MOST_MISTAKES]
        ]


def _misranked(forecast: SurvivalForecast, median: float) -> Iterator[list[tuple[str, Facts]]]:
    """Early events ranked low, and long survivors ranked high."""
    event, time, ranks = forecast.outcomes["event"], forecast.outcomes["time"], forecast.risks
    early, late = event & (time < median) & (ranks < 0.5), (time > median) & (ranks > 0.5)
    for wrong, sign in ((early, 1), (late, -1)):
        order = np.lexsort((sign * time, sign * ranks))
        yield [
            (
                str(forecast.rows[row]),
                {"time": float(time[row]), "event": bool(event[row]), "rank": float(ranks[row])},
            )
            for row in order[wrong[order]][:MOST_MISTAKES]
        ]


def _loss(result: FoldResult, place: int) -> float:
    task, test = result.job.task, result.test
    target = torch.tensor([task.target(test.cases[place].outcome)])
    return task.loss(torch.tensor(test.logits[place : place + 1]), target).item()


def explain_mistakes(
    dispatcher: Dispatcher, models: Models, slides: Mapping[str, Mapping[str, SlideTiles]]
) -> dict[str, list[Facts]]:
    """`slides` are by model, since a sweep may tile them in several ways."""
    store, cluster = dispatcher.plan.store, dispatcher.cluster
    jobs: dict[Entry, Attending] = {}

    def describe(mistake: Mistake) -> Facts:
        result, job = mistake.result, mistake.result.job
        case, bag = result.test.cases[mistake.place], job.examples["test"][mistake.place].bag
        # A bag's key stands for its slide's pixels too.
        entry = store.entry(KIND, fold=job.entry.key, bag=bag.key, tiles=TOP_TILES)
        tiles = slides[result.stands_for or job.model.label].get(case.slide_id)
        weights = job.entry.folder / WEIGHTS_NAME
        jobs[entry] = Attending(job.model, job.sizes, weights, bag, tiles, entry)
        return {"slide_id": case.slide_id, "patient_id": case.patient_id, **mistake.facts} | {
            "seed": result.fold.seed,
            "fold": result.fold.index,
            "top_tiles": entry.key,
        }

    found = {label: list(map(describe, worst_mistakes(folds))) for label, folds in models.items()}
    works = [partial(jobs[entry], cluster.device) for entry in store.missing(jobs)]
    with dispatcher.meter.stage("explain", len(works), "slides") as advance:
        for _, failure in cluster.run(works, True):
            if failure:  # The slide was tested, so it stays in the run; only its tiles are lost.
                dispatcher.meter.console.print(f"A mistake is shown without its tiles: {failure}")
            advance(1)
    return found


def top_tiles_entry(store: Store, mistake: Mapping[str, Any]) -> Entry:
    return Entry(store.root / KIND / mistake["top_tiles"])
