"""Folds × seeds × models: their keys, their training and their metrics."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from gigamil.data.cohort import Case
from gigamil.data.splits import ROLES, Fold
from gigamil.data.store import Entry
from gigamil.distributed.folds import train_folds
from gigamil.jobs.clean import SCRATCH
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults
from gigamil.jobs.selection_stages import FoldTiles
from gigamil.jobs.sweep import Swept
from gigamil.models.forecasts import Forecast
from gigamil.models.instance_scorer import InstanceFitting
from gigamil.models.mil import ModelConfig, Sizes
from gigamil.models.stored_bank import StoredBank
from gigamil.models.tasks import Scored, fit_task
from gigamil.models.training import Example, FoldJob
from gigamil.models.weak_fitting import WeakFitting

# On a CPU, smaller bags are not bound by matrix products, which is all that bfloat16 speeds up.
LARGE_BAG_TILES = 1000


@dataclass(frozen=True)
class FoldRun:
    fold: Fold
    job: FoldJob
    fitting: WeakFitting | InstanceFitting | None
    bank: StoredBank | None
    detections: Mapping[str, Entry]
    swept: Swept | None


@dataclass(frozen=True)
class FoldResult(FoldRun):
    test: Scored
    forecast: Forecast
    metrics: dict[str, float | None]
    val_metrics: dict[str, float | None]
    calibration: dict[str, Any]
    history: list[dict[str, float]]
    best_epoch: int
    stands_for: str | None = None
    """For a sweep's winner, the variant that won."""


def title_of(model: ModelConfig, fold: Fold) -> str:
    return f"{model.label}, seed {fold.seed}, fold {fold.index}"


def plan_folds(
    dispatcher: Dispatcher, results: SlideResults, views: list[FoldTiles]
) -> list[FoldRun]:
    models = dispatcher.plan.models
    runs = [_fold_run(dispatcher, results, view, model) for model in models for view in views]
    results.entries += [run.job.entry for run in runs]
    return runs


def _fold_run(
    dispatcher: Dispatcher, results: SlideResults, view: FoldTiles, model: ModelConfig
) -> FoldRun:
    plan, config, cases = dispatcher.plan, dispatcher.plan.config, dispatcher.plan.cases
    fold, selected = view.fold.without(plan.failed), model.bag == "selected"
    task = fit_task(config.task, plan.cohort.classes, [cases[s] for s in fold.slides("train")])
    top_k = config.select.top_k if selected else 0
    sizes = Sizes(plan.descriptions[next(iter(cases))]["width"], task.outputs, task.groups, top_k)

    def example(slide: str) -> Example:
        tiles, case = results.tile_counts[slide], cases[slide]
        if selected:
            return Example(view.selections[slide], min(tiles, top_k), case.outcome, case.site)
        return Example(results.features[slide], tiles, case.outcome, case.site)

    examples = {role: [example(slide) for slide in fold.slides(role)] for role in ROLES}
    tiles = [each.tiles for each in examples["train"]]
    train = model.training(config.train).suited_to(tiles, config.cv.hold_out == "site")
    if train.precision == "auto":
        hardware = dispatcher.cluster.hardware
        pays = hardware.device == "cuda" or statistics.median(tiles) >= LARGE_BAG_TILES
        narrow = pays and hardware.precision == "bfloat16"
        train = train.model_copy(update={"precision": "bfloat16" if narrow else "float32"})
    entry = plan.store.entry(
        "folds",
        model=model.model_dump(exclude={"id", "train"}),
        sizes=sizes,
        train=train,
        task=task,
        seed=[fold.seed, fold.index],
        bags={role: [each.bag.key for each in examples[role]] for role in ROLES},
        outcomes=[each.outcome for role in ("train", "val") for each in examples[role]],
        sites=[each.site for each in examples["train"] if train.site_shift],
    )
    title, swept = title_of(model, fold), plan.swept.get(model.label)
    job = FoldJob(entry, title, model, sizes, train, task, (fold.seed, fold.index), examples)
    if not selected:
        return FoldRun(fold, job, None, None, {}, swept)
    detections = {slide: each for slide, each in view.detections.items() if slide in fold.roles}
    return FoldRun(fold, job, view.fitting, view.bank, detections, swept)


def train(dispatcher: Dispatcher, runs: list[FoldRun]) -> Iterator[FoldResult]:
    """Gives each result as it is ready: the stored ones first."""
    plan, missing = dispatcher.plan, dispatcher.plan.store.missing(run.job.entry for run in runs)
    yield from (_evaluate(run, plan.cases) for run in runs if run.job.entry not in missing)
    by_team_size: dict[int, list[FoldRun]] = defaultdict(list)
    for run in runs:
        if run.job.entry in missing:
            by_team_size[run.job.train.workers_per_fold].append(run)
    # The largest first, so that a request which cannot be met fails at once.
    for size in sorted(by_team_size, reverse=True):
        yield from _train_together(dispatcher, by_team_size[size])


def _train_together(dispatcher: Dispatcher, runs: list[FoldRun]) -> Iterator[FoldResult]:
    plan, jobs, shown = dispatcher.plan, [run.job for run in runs], 0.0
    reported: set[int] = set()
    with dispatcher.meter.stage("train", len(jobs), "folds") as advance:
        for standing in train_folds(dispatcher.cluster, jobs, plan.store.root / SCRATCH):
            shares = {
                i: done / jobs[i].train.likely_epochs(done) for i, done in standing.epochs.items()
            }
            progress = sum((shares | dict.fromkeys(standing.finished, 1)).values())
            advance(progress - shown)
            shown = progress
            for index in sorted(standing.finished - reported):
                reported.add(index)
                yield _evaluate(runs[index], plan.cases)


def _evaluate(run: FoldRun, cases: Mapping[str, Case]) -> FoldResult:
    task, logits, record = run.job.task, run.job.entry.arrays(), run.job.entry.record()
    train, val, test = (
        Scored([cases[slide] for slide in run.fold.slides(role)], logits[role]) for role in ROLES
    )
    calibration = task.calibrate(train, val)
    return FoldResult(
        **vars(run),
        test=test,
        forecast=task.forecast(test, train, calibration),
        metrics=task.metrics(test, train, calibration),
        val_metrics=task.metrics(val, train, calibration),
        calibration=calibration,
        history=record["history"],
        best_epoch=record["best_epoch"],
    )
