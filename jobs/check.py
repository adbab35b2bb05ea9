"""`gigamil check`: a plan in words."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

from rich.console import Console

from gigamil.data.errors import MOST_PROBLEMS_SHOWN
from gigamil.data.splits import ROLES
from gigamil.jobs.plan import Plan

# Of a tar, measured on H&E tiles at 0.5 µm/px.
BYTES_PER_PIXEL = 0.72


def print_plan(console: Console, plan: Plan, others: Sequence[Plan] = ()) -> None:
    """`others` are a sweep's further variants."""
    config, cases = plan.config, plan.cases.values()
    patients = {case.patient_id: case.outcome for case in cases}
    console.print(f"{config.title}: {len(cases):,} slides of {len(patients):,} patients")
    print_notes(console, plan)
    slides_of = Counter(case.outcome.label for case in cases)
    for name in plan.cohort.classes:
        theirs = {case.patient_id for case in cases if case.outcome.label == name}
        console.print(f"  {name}: {slides_of[name]:,} slides, {len(theirs):,} patients")
    if not plan.cohort.classes:
        events = sum(bool(outcome.event) for outcome in patients.values())
        median = statistics.median(outcome.time or 0 for outcome in patients.values())
        console.print(f"  {events:,} events, {len(patients) - events:,} censored")
        console.print(f"  median follow-up {median:g} (to event or censoring)")
    if config.cohort.site:
        _print_sites(console, plan)
    (_print_tiling if config.cohort.slides else _print_features)(console, plan)
    if weak := plan.weak:
        tied = sum(bool(patch.patients) for patch in weak.patches)
        source = (
            f"{len(weak.patches):,} patches, {tied:,} of them from this cohort's patients"
            if weak.patches
            else f"the annotations of {len(weak.annotations):,} slides"
        )
        console.print(f"Weak classifier: {weak.config.method} on {source}")
        if weak.config.annotations:
            negative = sum(weak.slides_for(plan.folds[0]).values())
            console.print(
                f"  {negative:,} training slides of the first fold are negative throughout"
            )
    first = plan.folds[0]
    sizes = ", ".join(f"{len(first.slides(role)):,} {role}" for role in ROLES)
    seeds = len(config.cv.seeds)
    console.print(
        f"Folds: {len(plan.folds) // seeds} × {seeds} seeds; the first has {sizes} slides"
    )
    if plan.selects and not plan.has_scores:
        console.print("No weak section: tiles are scored from each fold's training labels")
    models = [f"{m.label} ({m.bag} tiles)" for each in (plan, *others) for m in each.models]
    console.print(f"Models: {', '.join(models)}")
    print_left_out(console, plan)


def _print_sites(console: Console, plan: Plan) -> None:
    labels = defaultdict(set)
    for case in plan.cases.values():
        if case.site:
            labels[case.site].add(case.outcome.label)
    pure = sum(len(theirs) == 1 for theirs in labels.values()) if plan.cohort.classes else 0
    console.print(
        f"  from {len(labels):,} sites"
        + f", {pure:,} of them with one class only" * bool(pure)
        + "; whole sites are held out" * (plan.config.cv.hold_out == "site")
    )


def _print_tiling(console: Console, plan: Plan) -> None:
    tiling, grids = plan.config.tiling, [plan.grids[s] for s in plan.cases if s in plan.grids]
    if unread := len(plan.cases) - len(grids):
        console.print(f"{unread:,} slides are in an object store; workers check them when it runs")
    if not grids:
        return
    mpps = [grid.slide_mpp for grid in grids]
    console.print(
        f"Tiles: {tiling.size} px at {tiling.mpp} µm/px, from slides at {min(mpps):.4g} to "
        f"{max(mpps):.4g} µm/px; encoder {plan.config.encoder.name}"
    )
    cells = sum(grid.rows * grid.columns for grid in grids)
    gigabytes = cells * tiling.size**2 * BYTES_PER_PIXEL / 1e9 * tiling.keep
    console.print(
        f"Space: at most {cells:,} tiles and about {gigabytes:,.2f} GB of tars in "
        f"{plan.store.root}, if the slides were all tissue"
    )


def _print_features(console: Console, plan: Plan) -> None:
    read = [plan.descriptions[slide] for slide in plan.cases if slide in plan.descriptions]
    if read:
        tiles = [each["tiles"] for each in read]
        console.print(
            f"Features: {read[0]['width']} wide, {min(tiles):,} to {max(tiles):,} tiles a slide"
        )
    if unread := len(plan.cases) - len(read):
        console.print(f"  {unread:,} files were not read yet; the run checks them before training")


def print_notes(console: Console, plan: Plan) -> None:
    for note in plan.cohort.notes:
        console.print(note)
    parts = [each["parts"] for each in plan.descriptions.values()]
    unplaced = sum("coords" in each and "microns" not in each for each in parts)
    if unplaced and any(model.bag == "selected" for model in plan.models):
        console.print(
            f"{unplaced:,} feature files give pixel coordinates and no resolution, so their tiles "
            "get no position code. Set tiling.slide_mpp or cohort.mpp to use one."
        )


def print_left_out(console: Console, plan: Plan) -> None:
    left_out = list(plan.left_out.items())
    if left_out:
        console.print(f"Left out: {len(left_out):,} of {len(plan.cohort.slide_ids):,} slides")
    for slide, reason in left_out[:MOST_PROBLEMS_SHOWN]:
        console.print(f"  {slide}: {reason}")
    if len(left_out) > MOST_PROBLEMS_SHOWN:
        console.print(
            f"  and {len(left_out) - MOST_PROBLEMS_SHOWN:,} more; a run lists all in slides.csv"
        )
