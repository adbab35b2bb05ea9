"""A whole run: the stages in order, then the files under `output`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from gigamil.data.errors import InputError
from gigamil.data.output_lock import holding
from gigamil.data.paths import AnyPath
from gigamil.data.splits import Fold
from gigamil.data.store import digest, working_copy, write_json
from gigamil.distributed.cluster import Cluster
from gigamil.jobs import results as tables
from gigamil.jobs.check import print_left_out, print_notes
from gigamil.jobs.clean import References
from gigamil.jobs.config import Config
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.export import export_model
from gigamil.jobs.feature_stages import SlideResults, prepare_feature_files, prepare_slides
from gigamil.jobs.finished import Finished
from gigamil.jobs.instance_stage import score_from_labels
from gigamil.jobs.mistakes import explain_mistakes, top_tiles_entry
from gigamil.jobs.planning import make_plans
from gigamil.jobs.report.tables import metric_table
from gigamil.jobs.report.variants import explained_models
from gigamil.jobs.report.writing import write_report
from gigamil.jobs.selection_stages import FoldTiles, score_tiles, select_tiles
from gigamil.jobs.terminal import Meter, chatter_to, print_table
from gigamil.jobs.timing import Timesheet
from gigamil.jobs.tracking import Tracker, tracking
from gigamil.jobs.training_stage import plan_folds, train
from gigamil.jobs.winners import winners

LOG_NAME = "run.log"
TABLE_TITLE = "\nTest metrics, mean ± sd over folds and seeds"
RESULT_NAMES = (
    *("slides.csv", "splits.csv", "predictions.csv", "summary.json"),
    *("report.html", "table.csv", "table.tex"),
)


@dataclass(frozen=True)
class RunResult:
    output: AnyPath
    left_out: dict[str, str]
    """The reason for each slide that was not used."""
    seconds: dict[str, float]
    """For each stage that had work to do."""
    summary: dict[str, Any] | None
    """As in summary.json; None if the run stopped before training."""


@dataclass
class Branch:
    """One variant's way through the stages. Without a sweep there is one."""

    dispatcher: Dispatcher
    results: SlideResults = field(default_factory=SlideResults)
    views: list[FoldTiles] = field(default_factory=list)


def run_pipeline(config: Config, until: str) -> RunResult:
    plans = make_plans(config, until)
    plan, folder, summary = plans[0], config.output / "results", None
    with holding(config.output) as confirm_held, ExitStack() as stack:
        plan.identities.save()
        references = References(plan.store.root, config.output)
        log = stack.enter_context(working_copy(config.output / LOG_NAME))
        console = stack.enter_context(chatter_to(log))
        print_notes(console, plan)
        trains, meter = plan.reaches("train"), Meter(console)
        timesheet = Timesheet(config.output, meter.seconds)
        stack.callback(timesheet.save)
        tracker = stack.enter_context(tracking(config, console.print)) if trains else None
        needs = tuple(dict.fromkeys(need for each in plans for need in each.needs))
        cluster = Cluster(config.cluster, needs, console.print, digest(str(config.output)))
        stack.enter_context(cluster)
        branches = [Branch(Dispatcher(each, cluster, meter)) for each in plans]
        slides = _prepare(branches, folder / "slides.csv")
        finished = None
        if tracker:
            summary, finished = _train(config, branches, slides, tracker, timesheet, confirm_held)
            mistakes = [each for theirs in summary["mistakes"].values() for each in theirs]
            branches[0].results.entries += [top_tiles_entry(plan.store, m) for m in mistakes]
            print_table(console, TABLE_TITLE, metric_table(summary))
        entries = [entry for branch in branches for entry in branch.results.entries]
        entries += [files.entry for p in plans for files in (p.encoder, p.backbone) if files]
        references.settle(entries, replaces_earlier=trains)
        print_left_out(console, plan)
        if not meter.seconds:
            console.print("Everything was stored already; nothing was computed.")
        console.print(f"Results: {folder}")
        if tracker and summary and finished:
            tracker.finish(summary)
        if tracker:
            console.print(tracker.how_to_open())
        if finished:
            stack.close()  # Only now has a remote output got its MLflow database.
            finished.note()
    return RunResult(config.output, plan.left_out, meter.seconds, summary)


def _prepare(branches: list[Branch], listing: AnyPath) -> list[dict[str, Any]]:
    """All stages before training. The slides are listed even if too many of them fail."""

    def list_slides() -> list[dict[str, Any]]:
        slides = tables.slide_rows(branches[0].dispatcher.plan, branches[0].results)
        tables.write_csv(listing, slides)
        return slides

    try:
        for step in (_prepare_features, _prepare_bags):
            for branch in branches:
                branch.dispatcher.plan.check_remaining()
                step(branch)
        branches[0].dispatcher.plan.check_remaining()
    except InputError:
        list_slides()
        raise
    return list_slides()


def _prepare_features(branch: Branch) -> None:
    has_slides = branch.dispatcher.plan.config.cohort.slides
    (prepare_slides if has_slides else prepare_feature_files)(branch.dispatcher, branch.results)


def _prepare_bags(branch: Branch) -> None:
    dispatcher, results, plan = branch.dispatcher, branch.results, branch.dispatcher.plan
    # A run that stops early may have no folds; then one classifier serves all slides.
    folds = plan.folds or [Fold(0, 0, dict.fromkeys(plan.cases, "test"))]
    branch.views = views = [FoldTiles(fold) for fold in folds]
    if not plan.selects:
        return
    if plan.weak:
        score_tiles(dispatcher, results, views)
    elif not plan.has_scores:
        if not plan.folds:
            raise InputError("cohort.features: only some of the files have scores; use one kind")
        score_from_labels(dispatcher, results, views)
    if plan.reaches("select"):
        select_tiles(dispatcher, results, views)


def _train(
    config: Config,
    branches: list[Branch],
    slides: list[dict[str, Any]],
    tracker: Tracker,
    timesheet: Timesheet,
    confirm_held: Callable[[], None],
) -> tuple[dict[str, Any], Finished | None]:
    """The summary and, if it is new, the mark to set once MLflow has it."""
    dispatcher, plan = branches[0].dispatcher, branches[0].dispatcher.plan
    runs = [run for b in branches for run in plan_folds(b.dispatcher, b.results, b.views)]
    outcomes = {slide: case.outcome for slide, case in plan.cases.items()}
    key = digest([[(run.job.title, run.job.entry.key) for run in runs], outcomes])
    folder, public = config.output / "results", tables.public_config(config)
    finished = Finished(plan, [key, public], [folder / name for name in RESULT_NAMES[1:]])
    if not plan.store.missing(run.job.entry for run in runs) and (summary := finished.summary()):
        return summary, None
    tracker.begin(key)
    trained = {}
    for result in train(dispatcher, runs):
        trained[result.job.title] = result
        tracker.log_fold(result)
    folds = [trained[run.job.title] for run in runs]
    for result in winners(folds):
        folds.append(result)
        tracker.log_fold(result)
    summary, by_model = tables.summarise(plan, folds, public), tables.by_model(folds)
    explained = {label: by_model[label] for label in explained_models(summary)}
    tiles = {m.label: b.results.tiles for b in branches for m in b.dispatcher.plan.models}
    summary["mistakes"] = explain_mistakes(dispatcher, explained, tiles)
    summary["seconds"] = timesheet.total()
    confirm_held()
    tables.write_csv(folder / "splits.csv", tables.split_rows(plan))
    tables.write_csv(folder / "predictions.csv", tables.prediction_rows(folds))
    write_report(folder, summary, by_model, slides, plan.store)
    for branch in branches:
        for model in branch.dispatcher.plan.models:
            export_model(branch.dispatcher, branch.results, by_model[model.label])
    write_json(folder / "summary.json", summary)
    return summary, finished
