"""A whole run: the stages in order, then the files under `output`."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from rich.console import Console
from rich.table import Table

from gigamil.data.errors import InputError
from gigamil.data.output_lock import holding
from gigamil.data.paths import AnyPath
from gigamil.data.splits import Fold
from gigamil.data.store import digest, working_copy, write_bytes, write_json
from gigamil.distributed.cluster import Cluster
from gigamil.jobs import results as tables
from gigamil.jobs.check import print_left_out, print_notes
from gigamil.jobs.clean import References
from gigamil.jobs.config import Config
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.export import export_model
from gigamil.jobs.feature_stages import SlideResults, prepare_feature_files, prepare_slides
from gigamil.jobs.finished import Finished
from gigamil.jobs.plan import Plan, make_plan
from gigamil.jobs.report import render_report
from gigamil.jobs.report_tables import metric_table
from gigamil.jobs.selection_stages import FoldTiles, score_tiles, select_tiles
from gigamil.jobs.terminal import Meter, chatter_to
from gigamil.jobs.tracking import Tracker, tracking
from gigamil.jobs.training_stage import FoldResult, FoldRun, plan_folds, train

LOG_NAME = "run.log"
RESULT_NAMES = ("slides.csv", "splits.csv", "predictions.csv", "summary.json", "report.html")


@dataclass(frozen=True)
class RunResult:
    output: AnyPath
    left_out: dict[str, str]
    """The reason for each slide that was not used."""
    seconds: dict[str, float]
    """For each stage that had work to do."""
    summary: dict[str, Any] | None
    """As in summary.json; None if the run stopped before training."""


def run_pipeline(config: Config, until: str) -> RunResult:
    plan = make_plan(config, until)
    with ExitStack() as stack:
        confirm_held = stack.enter_context(holding(config.output))
        plan.identities.save()
        references = References(plan.store.root, config.output)
        log = stack.enter_context(working_copy(config.output / LOG_NAME))
        console = stack.enter_context(chatter_to(log))
        print_notes(console, plan)
        tracker = None
        if plan.reaches("train"):
            tracker = stack.enter_context(tracking(config, console.print))
        name = digest(str(config.output))
        cluster = stack.enter_context(Cluster(config.cluster, plan.needs, console.print, name))
        dispatcher, results = Dispatcher(plan, cluster, Meter(console)), SlideResults()
        folder, summary = config.output / "results", None
        try:
            views = _prepare_bags(dispatcher, results)
        except InputError:
            tables.write_csv(folder / "slides.csv", tables.slide_rows(plan, results))
            raise
        slides = tables.slide_rows(plan, results)
        tables.write_csv(folder / "slides.csv", slides)
        files, fresh = [folder / name for name in RESULT_NAMES], False
        if tracker:
            runs = plan_folds(dispatcher, results, views)
            key = _key(plan, runs)
            finished = Finished(plan, key, files[1:])
            summary = None if plan.store.missing(r.job.entry for r in runs) else finished.summary()
            if summary is None:
                tracker.begin(key)
                folds = _train(dispatcher, runs, tracker)
                confirm_held()
                summary, fresh = _write_results(dispatcher, results, folds, slides), True
            _print_table(console, summary)
        encoders = [files.entry for files in (plan.encoder, plan.backbone) if files]
        references.settle([*results.entries, *encoders], replaces_earlier=bool(summary))
        print_left_out(console, plan)
        if not dispatcher.meter.seconds:
            console.print("Everything was stored already; nothing was computed.")
        console.print(f"Results: {folder}")
        if tracker and summary and fresh:
            tracker.finish(summary, files)
            finished.note()
    return RunResult(config.output, plan.left_out, dispatcher.meter.seconds, summary)


def _prepare_bags(dispatcher: Dispatcher, results: SlideResults) -> list[FoldTiles]:
    plan = dispatcher.plan
    plan.check_remaining()
    (prepare_slides if plan.config.cohort.slides else prepare_feature_files)(dispatcher, results)
    plan.check_remaining()
    # A run that stops early may have no folds; then one classifier serves all slides.
    folds = plan.folds or [Fold(0, 0, dict.fromkeys(plan.cases, "test"))]
    views = [FoldTiles(fold) for fold in folds]
    if plan.reaches("train") and all(model.bag == "all" for model in plan.models):
        return views
    if plan.weak:
        score_tiles(dispatcher, results, views)
    if plan.reaches("select"):
        plan.require_scores()
        select_tiles(dispatcher, results, views)
    plan.check_remaining()
    return views


def _key(plan: Plan, runs: list[FoldRun]) -> str:
    outcomes = {slide: case.outcome for slide, case in plan.cases.items()}
    return digest([[(run.job.title, run.job.entry.key) for run in runs], outcomes])


def _train(dispatcher: Dispatcher, runs: list[FoldRun], tracker: Tracker) -> list[FoldResult]:
    trained = {}
    for result in train(dispatcher, runs):
        trained[result.job.title] = result
        tracker.log_fold(result)
    return [trained[run.job.title] for run in runs]


def _write_results(
    dispatcher: Dispatcher, results: SlideResults, folds: list[FoldResult], slides: list[dict]
) -> dict[str, Any]:
    plan, folder = dispatcher.plan, dispatcher.plan.config.output / "results"
    summary = tables.summarise(plan, folds, dispatcher.meter.seconds)
    tables.write_csv(folder / "splits.csv", tables.split_rows(plan))
    tables.write_csv(folder / "predictions.csv", tables.prediction_rows(folds))
    write_bytes(folder / "report.html", render_report(summary, slides).encode())
    for theirs in tables.by_model(folds).values():
        export_model(dispatcher, results, theirs)
    write_json(folder / "summary.json", summary)
    return summary


def _print_table(console: Console, summary: dict[str, Any]) -> None:
    header, *rows = metric_table(summary)
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    console.print("\nTest metrics, mean ± sd over folds and seeds")
    console.print(table)
    console.print()
