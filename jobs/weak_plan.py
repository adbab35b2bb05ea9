"""Which labelled patches and annotations each fold's weak classifier may see."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from gigamil.data.annotations import read_annotations
from gigamil.data.cohort import Cohort
from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.files import ANNOTATION_SUFFIXES, index_files
from gigamil.data.identity import Identities
from gigamil.data.outcomes import ClassificationConfig, TaskConfig
from gigamil.data.patches import Patch, find_patches
from gigamil.data.paths import AnyPath
from gigamil.data.settings import did_you_mean
from gigamil.data.splits import Fold
from gigamil.data.tables import fold as folded
from gigamil.data.values import class_key
from gigamil.data.weak_labels import WeakConfig


@dataclass
class WeakPlan:
    config: WeakConfig
    cohort: Cohort
    patches: list[Patch] = field(default_factory=list)
    annotations: dict[str, AnyPath] = field(default_factory=dict)
    names: dict[str, set[str]] = field(default_factory=dict)
    """The classes outlined on each annotated slide."""
    negative_labels: set[str] = field(default_factory=set)
    hashes: dict[AnyPath, str] = field(default_factory=dict)

    @property
    def positive(self) -> set[str]:
        return {folded(name) for name in self.config.positive}

    @property
    def depends_on_fold(self) -> bool:
        return bool(self.config.annotations) or any(patch.patients for patch in self.patches)

    def patches_for(self, fold: Fold) -> list[Patch]:
        allowed = {self.cohort.cases[slide].patient_id for slide in fold.slides("train")}
        return [patch for patch in self.patches if patch.patients <= allowed]

    def slides_for(self, fold: Fold) -> dict[str, bool]:
        """The training slides that label tiles, and whether each is negative throughout."""
        return self.known(fold.slides("train")) if self.config.annotations else {}

    def known(self, slides: Collection[str]) -> dict[str, bool]:
        """The same among any slides."""
        outlined = {slide for slide in slides if self.names.get(slide, set()) & self.positive}
        labels = {slide: class_key(self.cohort.cases[slide].outcome.stratum) for slide in slides}
        negative = {slide for slide in slides if labels[slide] in self.negative_labels}
        if self.config.negative_slides is None and negative & outlined:
            negative = set()  # As with two subtypes of tumour: neither class is free of it.
        negative -= outlined
        return {s: s in negative for s in slides if s in negative or s in self.annotations}

    def check(self, folds: Iterable[Fold]) -> None:
        problems = Problems()
        for fold in folds:
            slides = self.slides_for(fold)
            names = {patch.name for patch in self.patches_for(fold)}
            names = names.union(*(self.names.get(slide, ()) for slide in slides))
            if not names & self.positive:
                problems.append(
                    f"weak: the training patients of fold {fold.index} have no "
                    f"{some_of(self.config.positive)} to learn from; label more patients"
                )
            exhaustive = self.config.exhaustive and self.config.annotations
            if not (names - self.positive or any(slides.values()) or exhaustive):
                problems.append(
                    f"weak: the training patients of fold {fold.index} give no negative tissue; "
                    "label another class, or for annotations set weak.negative_slides or "
                    "weak.exhaustive"
                )
        problems.raise_any()


def plan_weak(
    config: WeakConfig, task: TaskConfig, cohort: Cohort, identities: Identities
) -> WeakPlan:
    plan = WeakPlan(config, cohort)
    if config.patches:
        plan.patches = find_patches(config, cohort.cases.values())
    if config.outlines:
        plan.negative_labels = _negative_labels(config, task, cohort.classes)
        _read_annotations(plan)
    files = [*(patch.path for patch in plan.patches), *plan.annotations.values()]
    plan.hashes = {path: identities.whole(path) for path in files}
    return plan


def _negative_labels(config: WeakConfig, task: TaskConfig, classes: tuple[str, ...]) -> set[str]:
    if config.negative_slides is None:
        has_negative = (
            isinstance(task, ClassificationConfig) and task.positive and len(classes) == 2
        )
        return {class_key(classes[0])} if has_negative else set()
    for name in config.negative_slides:
        if class_key(name) not in map(class_key, classes):
            raise InputError(
                f"weak.negative_slides: no label '{name}'{did_you_mean(name, classes)}"
            )
    return set(map(class_key, config.negative_slides))


def _read_annotations(plan: WeakPlan) -> None:
    folder, problems = plan.config.outlines, Problems()
    setting = "weak.annotations" if plan.config.annotations else "weak.test_annotations"
    assert folder
    files = index_files(folder, ANNOTATION_SUFFIXES, setting)
    for slide, case in plan.cohort.cases.items():
        found = (case.source and files.find(case.source.path.name)) or files.find(slide)
        if len(found) > 1:
            problems.append(f"{setting}: {some_of(found)} all fit '{slide}'; keep one")
        elif found:
            with problems.gathering():
                plan.names[slide] = {shape.name for shape in read_annotations(found[0])}
                plan.annotations[slide] = found[0]
    problems.raise_any()
    if not plan.annotations:
        raise InputError(f"{setting}: no file in {folder} is named after a slide")
    names = sorted(set().union(*plan.names.values()))
    # Of the patches' positive classes, one outlined is enough to measure with.
    suffices = plan.config.patches and plan.positive.intersection(names)
    for name in plan.config.positive:
        if folded(name) not in names and not suffices:
            problems.append(
                f"weak.positive: nothing in {folder} is outlined as '{name}'"
                f"{did_you_mean(name, names)}; there are {some_of(names, 12)}"
            )
    problems.raise_any()
