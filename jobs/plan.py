"""All that can be known and checked before any compute. It writes nothing."""

import os
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from gigamil.data.cohort import Case, Cohort, read_cohort
from gigamil.data.errors import InputError, Problems, SlideError, as_slide_error, some_of
from gigamil.data.features import describe_bag
from gigamil.data.given_splits import read_folds
from gigamil.data.grid import Grid
from gigamil.data.identity import Identities
from gigamil.data.isolation import isolated
from gigamil.data.shards import SlideTiles
from gigamil.data.splits import Fold, check_folds, make_folds
from gigamil.data.store import Entry, Store
from gigamil.data.tiling import inspect_slide
from gigamil.jobs import STAGES
from gigamil.jobs.config import Config
from gigamil.jobs.weak_plan import WeakPlan, plan_weak
from gigamil.models.encoder_files import EncoderConfig, EncoderFiles, find_encoder
from gigamil.models.mil import MODEL_CONFIGS, ModelConfig

# Planning reads this much of the feature files; workers check the rest before training.
FEATURE_BYTES_READ = 500_000_000


@dataclass
class Plan:
    config: Config
    until: str
    store: Store
    identities: Identities
    cohort: Cohort = field(default_factory=Cohort)
    contents: dict[str, str] = field(default_factory=dict)
    """The identity of each slide's file."""
    grids: dict[str, Grid] = field(default_factory=dict)
    descriptions: dict[str, dict[str, Any]] = field(default_factory=dict)
    """What is known so far of each slide's features."""
    failed: dict[str, str] = field(default_factory=dict)
    """Slides with an outcome that cannot be used, and why. The run adds to these."""
    all_folds: list[Fold] = field(default_factory=list)
    weak: WeakPlan | None = None
    encoder: EncoderFiles | None = None
    backbone: EncoderFiles | None = None

    def reaches(self, stage: str) -> bool:
        return STAGES.index(stage) <= STAGES.index(self.until)

    @property
    def cases(self) -> dict[str, Case]:
        """The slides that are still in the run."""
        return {name: c for name, c in self.cohort.cases.items() if name not in self.failed}

    @property
    def folds(self) -> list[Fold]:
        return [fold.without(self.failed) for fold in self.all_folds]

    @property
    def left_out(self) -> dict[str, str]:
        return self.failed | self.cohort.unlabelled

    @property
    def has_scores(self) -> bool:
        parts = [
            self.descriptions[s].get("parts", ()) for s in self.cases if s in self.descriptions
        ]
        return bool(self.config.weak) or (bool(parts) and all("scores" in each for each in parts))

    @property
    def models(self) -> tuple[ModelConfig, ...]:
        every = [config(name=name) for name, config in MODEL_CONFIGS.items()]
        return self.config.models or tuple(m for m in every if m.bag == "all" or self.has_scores)

    def slide_tiles(self, case: Case, decoder: str = "cpu") -> SlideTiles:
        assert case.source
        content = self.contents[case.slide_id]
        return SlideTiles(
            self.store, case.source.path, content, self.config.tiling, case.mpp, decoder
        )

    def feature_mpp(self, case: Case) -> float | None:
        return case.mpp or self.config.tiling.slide_mpp

    def given_features(self, case: Case) -> Entry:
        """The record of a user's feature file. The file itself is read in place."""
        content = self.contents[case.slide_id]
        return self.store.entry("features", file=content, mpp=self.feature_mpp(case))

    def drop_odd_widths(self) -> None:
        widths = {s: self.descriptions[s]["width"] for s in self.cases if s in self.descriptions}
        for usual, _ in Counter(widths.values()).most_common(1):
            self.failed |= {
                slide: f"its features are {width} wide and the others' {usual}; use one encoder"
                for slide, width in widths.items()
                if width != usual
            }

    def require_scores(self) -> None:
        if not self.has_scores:
            raise InputError(
                "weak: selecting tiles, as tod_mil and 'bag: selected' do, needs their scores; "
                "add a weak section with patches or annotations"
            )

    def check_remaining(self) -> None:
        """Whether the slides that are left can still carry the run."""
        cohort, limit = self.cohort, self.config.cohort.max_failed
        too_many = len(self.failed) > limit * len(cohort.cases) and self.reaches("train")
        if too_many or not self.cases:
            reasons = self.failed or cohort.unlabelled
            total = len(cohort.cases) or len(reasons)
            raise InputError(
                f"{self.config.cohort.table}: {len(reasons)} of {total} slides cannot be used, "
                f"and cohort.max_failed allows {limit:.0%}",
                *(f"{slide}: {reason}" for slide, reason in reasons.items()),
            )
        if self.all_folds:
            check_folds(self.folds, cohort.cases, cohort.classes)
        if self.weak and self.all_folds:
            self.weak.check(self.folds)


def make_plan(config: Config, until: str = "train") -> Plan:
    """Raises one InputError with every problem that it could find.

    If failed slides are the only trouble, `check_remaining` is left to raise, so that a run can
    list them first.
    """
    store = Store(config.store or config.output)
    plan = Plan(config, until, store, Identities(store.root / "identities.json"))
    problems = Problems()
    for setting, folder in {"output": config.output, "store": store.root}.items():
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            raise InputError(f"{setting}: {nearest} is not a folder that can be written to")
    with problems.gathering():
        _find_encoders(plan)
    with problems.gathering():
        plan.cohort = read_cohort(config.cohort, config.task, problems)
        _inspect_files(plan)
        if config.weak and plan.reaches("score"):
            with problems.gathering():
                plan.weak = plan_weak(config.weak, config.task, plan.cohort, plan.identities)
        if plan.cases and (plan.reaches("train") or (plan.weak and plan.weak.depends_on_fold)):
            with problems.gathering():
                _split(plan)
            problems += _copied_files(plan)
        selects = until in ("score", "select") or any(m.bag == "selected" for m in plan.models)
        if selects and plan.cases and plan.reaches("score"):
            with problems.gathering():
                plan.require_scores()
    if problems:
        with problems.gathering():
            if plan.cases:
                plan.check_remaining()
        problems += [f"{slide}: {reason}" for slide, reason in plan.failed.items()]
    problems.raise_any()
    return plan


def _find_encoders(plan: Plan) -> None:
    config, weak = plan.config, plan.config.weak if plan.reaches("score") else None
    if (config.cohort.slides and plan.reaches("embed")) or (weak and weak.patches):
        plan.encoder = find_encoder(config.encoder, plan.store, plan.identities)
    if weak and weak.method == "finetune":
        # The encoder's own local weights serve, where it is the same network.
        same = weak.backbone == config.encoder.name
        backbone = config.encoder if same else EncoderConfig(name=weak.backbone)
        plan.backbone = find_encoder(backbone, plan.store, plan.identities)


def _inspect_files(plan: Plan) -> None:
    config, unread = plan.config, FEATURE_BYTES_READ
    for slide, case in plan.cohort.cases.items():
        try:
            if case.source is None:
                folder = config.cohort.slides or config.cohort.features
                raise SlideError(f"no file under {folder} has this name")
            path = case.source.path
            with as_slide_error("its file cannot be read"):
                plan.contents[slide] = (
                    plan.identities.sampled(case.source.files)
                    if config.cohort.slides
                    else plan.identities.features(path)
                )
            if config.cohort.slides:
                tiles = plan.slide_tiles(case)
                plan.grids[slide] = (
                    tiles.grid()
                    if tiles.survey.exists()
                    else isolated(inspect_slide, path, config.tiling, case.mpp)
                )
            elif (entry := plan.given_features(case)).exists():
                plan.descriptions[slide] = entry.record()
            elif unread > 0:
                unread -= path.stat().st_size
                plan.descriptions[slide] = describe_bag(path, plan.feature_mpp(case))
        except SlideError as error:
            plan.failed[slide] = str(error)
    plan.drop_odd_widths()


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
