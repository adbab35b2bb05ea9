"""Folds from a folder of CLAM's `splits_K.csv` or LNPL-MIL's `foldK.csv`."""

import re
from collections import defaultdict
from collections.abc import Sequence

from gigamil.data.cohort import Cohort
from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.files import NameIndex, list_files
from gigamil.data.paths import AnyPath
from gigamil.data.splits import ROLES, Fold, draw_validation, patient_strata
from gigamil.data.tables import fold as folded
from gigamil.data.tables import read_table
from gigamil.data.values import is_missing

_FILE_NAME = re.compile(r"(?:splits_|fold_?)(\d+)\.csv", re.IGNORECASE)


def read_folds(folder: AnyPath, cohort: Cohort, seeds: Sequence[int]) -> list[Fold]:
    files: dict[int, AnyPath] = {}
    for path in list_files(folder, [".csv"], "cv.splits"):
        match = _FILE_NAME.fullmatch(path.name)
        if match and files.setdefault(int(match[1]), path) != path:
            raise InputError(f"cv.splits: {path} and {files[int(match[1])]} are one fold; keep one")
    if not files:
        raise InputError(f"cv.splits: {folder} has no splits_K.csv or foldK.csv")
    folds, problems = [], Problems()
    for index, path in sorted(files.items()):
        with problems.gathering():
            roles = _read_roles(path, cohort)
            folds += [_with_validation(Fold(seed, index, roles), cohort) for seed in seeds]
    problems.raise_any()
    return sorted(folds, key=lambda fold: seeds.index(fold.seed))


def _read_roles(path: AnyPath, cohort: Cohort) -> dict[str, str]:
    table = read_table(path, ["train"], "cv.splits")
    if not table.find("test"):
        raise InputError(f"{path}: no 'test' column; if 'val' is the test set, rename it")
    slides = NameIndex((slide_id, slide_id) for slide_id in cohort.slide_ids)
    of_patient: dict[str, list[str]] = defaultdict(list)
    for case in cohort.cases.values():
        of_patient[folded(case.patient_id)].append(case.slide_id)
    roles, unknown, problems = {}, [], Problems()
    sides: dict[str, set[str]] = defaultdict(set)
    for role in ROLES:
        column = table.find(role)
        for cell in table.cells(column) if column else []:
            if is_missing(cell.text):
                continue
            found = slides.find(cell.text)
            if len(found) > 1:
                problems.append(f"{cell.place}: '{cell.text}' fits {some_of(found)}; say which")
            found = found or of_patient.get(folded(cell.text), [])
            if not found:
                unknown.append(cell.text)
            for slide_id in cohort.cases.keys() & found:
                roles[slide_id] = role
                sides[cohort.cases[slide_id].patient_id].add(role)
    if torn := [f"{p} ({' and '.join(sorted(s))})" for p, s in sides.items() if len(s) > 1]:
        problems.append(
            f"{path}: {len(torn)} patients are on both sides of the split: {some_of(torn)}; "
            "put all of a patient's slides on one side, or drop cv.splits"
        )
    if unknown:
        problems.append(f"{path}: {some_of(unknown)} not in the table; add or remove them")
    problems.raise_any()
    return roles


def _with_validation(fold: Fold, cohort: Cohort) -> Fold:
    if fold.slides("val"):
        return fold
    training = [cohort.cases[slide_id] for slide_id in fold.slides("train")]
    drawn = set(draw_validation(patient_strata(training), fold.seed, fold.index))
    moved = {case.slide_id: "val" for case in training if case.patient_id in drawn}
    return Fold(fold.seed, fold.index, {**fold.roles, **moved})
