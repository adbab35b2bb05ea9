"""All that can be known and checked before any compute. It writes nothing."""

import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from gigamil.data.cohort import Case, read_cohort
from gigamil.data.errors import InputError, Problems, SlideError, as_slide_error, some_of
from gigamil.data.features import describe_bag
from gigamil.data.given_splits import read_folds
from gigamil.data.grid import Grid
from gigamil.data.identity import MEMORY_NAME, Identities
from gigamil.data.isolation import isolated
from gigamil.data.paths import AnyPath, concurrently
from gigamil.data.splits import make_folds
from gigamil.data.store import Store
from gigamil.data.tiling import inspect_slide
from gigamil.jobs.config import Config
from gigamil.jobs.plan import Plan
from gigamil.jobs.weak_plan import plan_weak
from gigamil.models.encoder_files import EncoderConfig, find_encoder

# Planning reads this much of the feature files; workers check the rest before training.
FEATURE_BYTES_READ = 500_000_000
LEAST_BYTES_A_FILE = 250_000


def make_plans(config: Config, until: str = "train") -> list[Plan]:
    """One for each variant of a sweep. A slide that fails in one is left out of all."""
    plans: list[Plan] = []
    for variant in config.variants:
        plans.append(make_plan(variant.config, until, plans))
        plans[-1].swept = variant.swept
        plans[0].failed.update(plans[-1].failed)
        plans[-1].failed = plans[0].failed
    return plans


def make_plan(config: Config, until: str = "train", earlier: Sequence[Plan] = ()) -> Plan:
    """Raises one InputError with every problem that it could find.

    If failed slides are the only trouble, `check_remaining` is left to raise, so that a run can
    list them first.
    """
    store = Store(config.store or config.output)
    require_writable("output", config.output)
    require_writable("store", store.root)
    identities = earlier[0].identities if earlier else Identities(store.root / MEMORY_NAME)
    plan = Plan(config, until, store, identities)
    problems = Problems()
    with problems.gathering():
        _find_encoders(plan)
    with problems.gathering():
        plan.cohort = read_cohort(config.cohort, config.task, problems)
        if twin := next((each for each in earlier if each.config.tiling == config.tiling), None):
            plan.contents, plan.grids, plan.failed = twin.contents, twin.grids, twin.failed
            plan.descriptions = dict(twin.descriptions)
        else:
            inspect_files(plan)
        if config.weak and plan.reaches("score"):
            with problems.gathering():
                plan.weak = plan_weak(config.weak, config.task, plan.cohort, plan.identities)
        if plan.cases and plan.needs_folds:
            with problems.gathering():
                _split(plan)
            problems += _copied_files(plan)
        problems += _idle_workers(plan)
        plan.cohort.notes += _without_places(plan)
    if problems:
        with problems.gathering():
            if plan.cases:
                plan.check_remaining()
        problems += [f"{slide}: {reason}" for slide, reason in plan.failed.items()]
    problems.raise_any()
    return plan


def require_writable(setting: str, folder: AnyPath) -> None:
    if isinstance(folder, Path):
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{setting}: {nearest} is not a folder that can be written to")
    elif not folder.fs.isdir(folder.drive):
        raise InputError(f"{setting}: there is no bucket '{folder.drive}'; create it")


def _idle_workers(plan: Plan) -> list[str]:
    recipes = {model.label: model.training(plan.config.train) for model in plan.models}
    return [
        f"train.workers_per_fold: {label} takes {train.batch} bags a step, too few for "
        f"{train.workers_per_fold} workers; raise train.batch"
        for label, train in recipes.items()
        if train.batch != "auto" and train.batch < train.workers_per_fold and plan.reaches("train")
    ]


def _without_places(plan: Plan) -> list[str]:
    unplaced = sum("microns" not in each["parts"] for each in plan.descriptions.values())
    return [
        f"{unplaced:,} feature files give no places in µm, so {model.label} "
        f"{model.without_places}. Pixel coordinates need tiling.slide_mpp or cohort.mpp."
        for model in plan.models
        if unplaced and model.without_places and plan.reaches("train")
    ]


def _find_encoders(plan: Plan) -> None:
    config, weak = plan.config, plan.config.weak if plan.reaches("score") else None
    if (config.cohort.slides and plan.reaches("embed")) or (weak and weak.patches):
        plan.encoder = find_encoder(config.encoder, plan.store, plan.identities)
    if weak and weak.method == "finetune":
        # The encoder's own local weights serve, where it is the same network.
        same = weak.backbone == config.encoder.name
        backbone = config.encoder if same else EncoderConfig(name=weak.backbone)
        plan.backbone = find_encoder(backbone, plan.store, plan.identities)


def inspect_files(plan: Plan) -> None:
    """Of an object store's files the driver reads only what names them; workers check the rest."""
    folder, cases = plan.config.cohort.slides or plan.config.cohort.features, plan.cohort.cases
    assert folder
    found = concurrently(partial(_identify, plan, folder), cases.values(), folder)
    for slide, content in zip(cases, found, strict=True):
        (plan.failed if isinstance(content, SlideError) else plan.contents)[slide] = str(content)
    if plan.config.cohort.slides:
        _inspect_slides(plan)
    else:
        _inspect_features(plan, FEATURE_BYTES_READ if isinstance(folder, Path) else 1)


def _identify(plan: Plan, folder: AnyPath, case: Case) -> str | SlideError:
    if case.source is None:
        return SlideError(f"no file under {folder} has this name")
    try:
        # An object store that fails is no fault of the slide's.
        with (
            as_slide_error("its file cannot be read") if isinstance(folder, Path) else nullcontext()
        ):
            if plan.config.cohort.slides:
                return plan.identities.sampled(case.source.files)
            return plan.identities.features(case.source.path)
    except SlideError as error:
        return error


def _inspect_slides(plan: Plan) -> None:
    tiles = {slide: plan.slide_tiles(case) for slide, case in plan.cases.items()}
    surveyed = plan.store.records({slide: each.survey for slide, each in tiles.items()})
    for slide, each in tiles.items():
        try:
            if slide in surveyed:
                plan.grids[slide] = Grid(**surveyed[slide]["grid"])
            elif isinstance(path := each.source.path, Path):
                plan.grids[slide] = isolated(inspect_slide, path, each.config, each.listed_mpp)
        except SlideError as error:
            plan.failed[slide] = str(error)


def _inspect_features(plan: Plan, unread: int) -> None:
    cases = plan.cases
    plan.descriptions = plan.store.records({s: plan.given_features(c) for s, c in cases.items()})
    for slide, case in cases.items():
        if slide not in plan.descriptions and unread > 0:
            file = plan.feature_file(case)
            try:
                plan.descriptions[slide] = describe_bag(file.load())
                unread -= max(file.path.stat().st_size, LEAST_BYTES_A_FILE)
            except SlideError as error:
                plan.failed[slide] = str(error)
    plan.drop_misfits()


def _split(plan: Plan) -> None:
    config, cohort = plan.config, plan.cohort
    if len(cohort.classes) == 1:
        raise InputError(
            f"task.label: every slide is '{cohort.classes[0]}'; two classes are needed"
        )
    if config.cv.splits:
        plan.all_folds = read_folds(config.cv.splits, cohort, config.cv.seeds)
        if unused := sorted(plan.cases.keys() - {s for f in plan.all_folds for s in f.roles}):
            cohort.unlabelled |= dict.fromkeys(unused, "it is in none of the given splits")
            cohort.cases = {s: c for s, c in cohort.cases.items() if s not in cohort.unlabelled}
        return
    # Slides that fail stay in the draw, so that mending one moves no other patient.
    found = [case for case in cohort.cases.values() if case.source]
    if config.cohort.split and not any(case.fixed_test for case in found):
        raise InputError(f"cohort.split: no slide is marked 'test' in '{config.cohort.split}'")
    plan.all_folds = make_folds(found, config.cv)


def _copied_files(plan: Plan) -> list[str]:
    sharing: dict[str, list[Case]] = defaultdict(list)
    for slide, case in plan.cases.items():
        sharing[plan.contents[slide]].append(case)
    return [
        f"{some_of(case.slide_id for case in cases)} are copies of one file under different "
        "patients, which would leak between training and test; keep one"
        for cases in sharing.values()
        if len({case.patient_id for case in cases}) > 1
    ]
