"""Cross-validation folds, by patient and stratified by class or event."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from gigamil.data.cohort import Case
from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.settings import Location, Settings
from gigamil.data.site_splits import roles_by_site, sites_of_patients

ROLES = ("train", "val", "test")
VALIDATION_ONE_IN = 5


class CVConfig(Settings):
    folds: int = Field(4, ge=2, le=1000)
    """Stratified by class or event."""
    seeds: tuple[Annotated[int, Field(ge=0)], ...] = Field((0,), min_length=1)
    """Each seed runs all folds."""
    splits: Location | None = None
    """A folder of given splits, in place of `folds`."""
    hold_out: Literal["patient", "site"] = "patient"
    """What is never on both sides of a split."""

    @model_validator(mode="after")
    def _distinct_seeds(self) -> Self:
        if len(set(self.seeds)) < len(self.seeds):
            raise ValueError("seeds must differ")
        return self

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.splits and self.hold_out == "site":
            raise ValueError("'splits' already says who is held out; drop it or 'hold_out'")
        return self


@dataclass(frozen=True)
class Fold:
    seed: int
    index: int
    roles: Mapping[str, str]
    """The role of each slide id."""

    def slides(self, role: str) -> list[str]:
        return sorted(slide for slide, theirs in self.roles.items() if theirs == role)

    def without(self, slide_ids: Collection[str]) -> "Fold":
        kept = {slide: role for slide, role in self.roles.items() if slide not in slide_ids}
        return Fold(self.seed, self.index, kept)


def make_folds(cases: Collection[Case], config: CVConfig) -> list[Fold]:
    """With a fixed test set the folds rotate the validation set; otherwise the test set."""
    fixed = {case.patient_id for case in cases if case.fixed_test}
    if both := sorted(fixed & {case.patient_id for case in cases if not case.fixed_test}):
        raise InputError(
            f"cohort.split: patient {some_of(both)} has slides both in and outside the test set; "
            "put all of a patient's slides on one side"
        )
    strata = patient_strata(case for case in cases if not case.fixed_test)
    for stratum, count in sorted(Counter(strata.values()).items()):
        if count < config.folds and any(case.outcome.label or stratum == "event" for case in cases):
            raise InputError(
                f"only {count} patients{' outside the test set' * bool(fixed)} have '{stratum}', "
                f"too few for {config.folds} folds; lower cv.folds, or add patients"
            )
    sites = sites_of_patients(cases) if config.hold_out == "site" else None
    folds, validation = [], None if fixed else 1 / VALIDATION_ONE_IN
    for seed in config.seeds:
        if sites:
            every = roles_by_site(strata, sites, config.folds, seed, validation)
        else:
            every = _roles_by_patient(strata, config.folds, seed, bool(fixed))
        for index, roles in enumerate(every):
            roles |= dict.fromkeys(fixed, "test")
            folds.append(Fold(seed, index, {c.slide_id: roles[c.patient_id] for c in cases}))
    return folds


def _roles_by_patient(
    strata: Mapping[str, str], folds: int, seed: int, test_is_fixed: bool
) -> list[dict[str, str]]:
    order, every = shuffled_by_stratum(strata, seed), []
    for index in range(folds):
        roles = dict.fromkeys(order, "train")
        roles |= dict.fromkeys(order[index::folds], "val" if test_is_fixed else "test")
        if not test_is_fixed:
            rest = {patient: strata[patient] for patient in order if roles[patient] == "train"}
            roles |= dict.fromkeys(draw_validation(rest, seed, index), "val")
        every.append(roles)
    return every


def patient_strata(cases: Iterable[Case]) -> dict[str, str]:
    """A patient whose slides differ counts towards the rarest of their classes."""
    theirs: dict[str, set[str]] = defaultdict(set)
    for case in cases:
        theirs[case.patient_id].add(case.outcome.stratum)
    counts = Counter(stratum for strata in theirs.values() for stratum in strata)
    return {p: min(strata, key=lambda s: (counts[s], s)) for p, strata in theirs.items()}


def shuffled_by_stratum(strata: Mapping[str, str], *seed: int) -> list[str]:
    """Every n-th patient of this order is a stratified sample."""
    patients = sorted(strata)
    order = np.random.default_rng(seed).permutation(len(patients))
    return sorted((patients[i] for i in order), key=lambda patient: strata[patient].casefold())


def draw_validation(strata: Mapping[str, str], seed: int, index: int) -> list[str]:
    groups: dict[str, list[str]] = defaultdict(list)
    for patient in shuffled_by_stratum(strata, seed, index + 1):
        groups[strata[patient]].append(patient)
    return [
        patient
        for group in groups.values()
        if len(group) > 1
        for patient in group[: max(1, round(len(group) / VALIDATION_ONE_IN))]
    ]


def check_folds(folds: Iterable[Fold], cases: Mapping[str, Case], classes: Iterable[str]) -> None:
    """Each fold must be able to learn every class (or from events), choose an epoch, and test."""
    problems = Problems()
    for fold in folds:
        learnt = {cases[slide].outcome.stratum for slide in fold.slides("train")}
        lacking = [f"training slide with '{s}'" for s in classes or ["event"] if s not in learnt]
        lacking += [f"{role} slide" for role in ("val", "test") if not fold.slides(role)]
        if lacking:
            problems.append(
                f"fold {fold.index} has no {' and no '.join(lacking)}: there are too few patients "
                "for these folds"
            )
    problems.raise_any()
