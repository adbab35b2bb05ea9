"""A saved model on new slides or feature files: the stages in order, then the files."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from os import PathLike

import numpy as np
from pydantic import ValidationError
from rich.console import Console

from gigamil.data.errors import InputError, some_of
from gigamil.data.inputs import find_inputs, is_feature_file
from gigamil.data.output_lock import holding
from gigamil.data.paths import AnyPath, concurrently
from gigamil.data.settings import locate
from gigamil.data.slides.discovery import Source
from gigamil.data.store import digest, file_name, working_copy
from gigamil.distributed.cluster import Cluster
from gigamil.distributed.config import ClusterConfig
from gigamil.distributed.threads import Threads
from gigamil.jobs import prediction_folder as files
from gigamil.jobs.check import print_left_out
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults, prepare_feature_files, prepare_slides
from gigamil.jobs.prediction_plan import PredictionPlan, check_inputs, plan_prediction
from gigamil.jobs.prediction_stages import FoldWork, run_folds
from gigamil.jobs.results import slide_rows, write_csv
from gigamil.jobs.terminal import Meter, chatter_to, plain_console, print_table
from gigamil.models.drawing import Drawing
from gigamil.models.saved import open_model
from gigamil.models.task_base import Row
from gigamil.models.trained import stored_verdict

Given = str | PathLike[str] | AnyPath
# Up to this many bytes of input, Ray's start-up would be much of the time.
FEW_SLIDE_BYTES, FEW_FEATURE_BYTES = 100_000_000, 1_000_000_000
MOST_ROWS_SHOWN = 20


@dataclass(frozen=True)
class Prediction:
    out: AnyPath
    rows: list[Row]
    """As in predictions.csv."""
    left_out: dict[str, str]
    """The reason for each slide that has no row."""
    notes: list[str]
    seconds: dict[str, float]
    """For each stage that had work to do."""


@dataclass(frozen=True)
class Options:
    heatmaps: bool = False
    slide_mpp: float | None = None
    ray: bool | None = None
    device: str = "auto"
    cpus: int | None = None
    quiet: bool = False


def run_prediction(
    model: Given, inputs: Sequence[Given], given_out: Given, options: Options
) -> Prediction:
    saved, out = open_model(_located("MODEL", model)), _located("--out", given_out)
    paths = [_located("INPUT", each) for each in inputs]
    sources = find_inputs(paths, [out / files.STORE, out / files.HEATMAPS])
    check_inputs(saved, sources, options.slide_mpp)
    config = _cluster_config(options)
    files.check_folder(out)
    with holding(out) as confirm_held, ExitStack() as stack:
        files.write_record(out, model=str(saved.folder))
        files.clear_results(out)
        console, kind = plain_console(), Cluster if _uses_ray(sources, options) else Threads
        if kind is Cluster:
            log = stack.enter_context(working_copy(out / files.LOG))
            console = stack.enter_context(chatter_to(log))
        console.quiet = options.quiet
        one_a_folder = {path.parent: ("INPUT", path) for path in paths}.values()
        needs = ("--out", out / files.RECORD), ("MODEL", saved.folder), *one_a_folder
        cluster = stack.enter_context(kind(config, needs, console.print, digest(str(out))))
        plan = plan_prediction(saved, sources, out, options.slide_mpp, cluster)
        plan.identities.save()
        dispatcher = Dispatcher(plan, cluster, Meter(console))
        works = _run_stages(dispatcher, plan, options.heatmaps)
        confirm_held()
        rows, notes = _write_predictions(plan, works), plan.cohort.notes
        files.write_record(out, model=str(saved.folder), slide_mpp=options.slide_mpp, notes=notes)
        _print(console, plan, rows)
    return Prediction(out, rows, plan.left_out, notes, dispatcher.meter.seconds)


def _located(name: str, given: Given) -> AnyPath:
    try:
        return locate(given)
    except ValueError as error:
        raise InputError(f"{name}: {error}") from None


def _cluster_config(options: Options) -> ClusterConfig:
    try:
        return ClusterConfig.model_validate({"device": options.device, "cpus": options.cpus})
    except ValidationError as error:
        raise InputError(*(f"--{e['loc'][0]}: {e['msg']}" for e in error.errors())) from None


def _uses_ray(sources: Mapping[str, Source], options: Options) -> bool:
    if options.ray is not None or len(sources) == 1:
        return bool(options.ray)
    paths = [path for source in sources.values() for path in source.files]
    size = sum(concurrently(lambda path: path.exists() and path.stat().st_size, paths, paths[0]))
    return size > (FEW_FEATURE_BYTES if is_feature_file(paths[0]) else FEW_SLIDE_BYTES)


def _run_stages(dispatcher: Dispatcher, plan: PredictionPlan, heatmaps: bool) -> list[FoldWork]:
    """The slides are listed even if all of them fail."""
    results, drawn = SlideResults(), dict[str, AnyPath]()

    def list_slides() -> None:
        rows, cases = slide_rows(plan, results), plan.cohort.cases.values()
        for row, case in zip(rows, cases, strict=True):
            del row["tars"]
            row |= {"input": case.source and case.source.path, "heatmaps": drawn.get(case.slide_id)}
        write_csv(plan.config.output / files.SLIDES, rows)

    try:
        plan.check_remaining()
        (prepare_slides if plan.encoder else prepare_feature_files)(dispatcher, results)
        _note_unplaced(plan)
        works = run_folds(dispatcher, results, plan.saved)
        if heatmaps:
            drawn = _draw(dispatcher, plan, results, works)
        plan.check_remaining()
    except InputError:
        list_slides()
        raise
    list_slides()
    return works


def _lacking(plan: PredictionPlan, part: str) -> list[str]:
    """Only users' feature files can lack one."""
    return [s for s in plan.cases if not plan.encoder and part not in plan.descriptions[s]["parts"]]


def _note_unplaced(plan: PredictionPlan) -> None:
    description, unplaced = plan.saved.description, _lacking(plan, "microns")
    if unplaced and description.placed_share and description.select:
        plan.cohort.notes.append(
            f"No places in µm, and so no position code as in training, for {some_of(unplaced)}. "
            "Pixel coordinates need --slide-mpp."
        )


def _draw(
    dispatcher: Dispatcher, plan: PredictionPlan, results: SlideResults, works: Sequence[FoldWork]
) -> dict[str, AnyPath]:
    """Each slide's folder of maps."""
    no_pixels, no_microns = _lacking(plan, "coords"), set(_lacking(plan, "microns"))
    if nowhere := [slide for slide in no_pixels if slide in no_microns]:
        plan.cohort.notes.append(f"No heatmaps for {some_of(nowhere)}: there are no coordinates.")
    if unscaled := [slide for slide in no_pixels if slide not in no_microns]:
        plan.cohort.notes.append(
            f"No GeoJSON for {some_of(unscaled)}: coordinates in µm need --slide-mpp."
        )
    drawings = {
        slide: Drawing(
            f"{slide}, by {plan.saved.config.label}",
            results.features[slide],
            results.tiles.get(slide),
            [work.selectings[slide] for work in works if work.selectings],
            [work.judgings[slide] for work in works],
            (works[0].fold.seed, works[0].fold.fold),
            plan.config.output / files.HEATMAPS / file_name(slide),
        )
        for slide in sorted(plan.cases.keys() - nowhere)
    }
    dispatcher.per_slide("heatmaps", list(drawings.items()))
    return {slide: each.folder for slide, each in drawings.items() if slide not in plan.failed}


def _write_predictions(plan: PredictionPlan, works: Sequence[FoldWork]) -> list[Row]:
    by_slide: dict[str, list[Row]] = {slide: [] for slide in plan.cases}
    for work in works:
        fold, entries = work.fold, [work.judgings[slide].entry for slide in by_slide]
        logits = concurrently(lambda each: stored_verdict(each).logits_C, entries, plan.store.root)
        theirs = fold.task.predictions(np.array(logits), fold.calibration)
        for (slide, rows), row in zip(by_slide.items(), theirs, strict=True):
            rows.append({"slide_id": slide, "seed": fold.seed, "fold": fold.fold} | row)
    task, out = works[0].fold.task, plan.config.output
    combined = [{"slide_id": slide} | task.combined(rows) for slide, rows in by_slide.items()]
    write_csv(out / files.FOLDS, [row for rows in by_slide.values() for row in rows])
    write_csv(out / files.PREDICTIONS, combined)
    return combined


def _print(console: Console, plan: PredictionPlan, rows: Sequence[Row]) -> None:
    names = [name for name in rows[0] if not name.startswith("sd_")]
    shown = ([_cell(row, name) for name in names] for row in rows[:MOST_ROWS_SHOWN])
    print_table(console, f"\n{plan.saved.config.label}, mean ± sd over its folds", [names, *shown])
    if len(rows) > MOST_ROWS_SHOWN:
        console.print(f"and {len(rows) - MOST_ROWS_SHOWN:,} more")
    for note in plan.cohort.notes:
        console.print(note)
    print_left_out(console, plan)
    console.print(f"Results: {plan.config.output}")


def _cell(row: Row, name: str) -> str:
    value, spread = row[name], row.get(f"sd_{name.removeprefix('prob_')}")
    if isinstance(value, str):
        return value
    return f"{value:.3f}" if spread is None else f"{value:.3f} ± {spread:.3f}"
