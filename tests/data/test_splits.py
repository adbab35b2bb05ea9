from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gigamil.data.cohort import Case, Cohort, read_cohort
from gigamil.data.errors import InputError, Problems
from gigamil.data.given_splits import read_folds
from gigamil.data.outcomes import ClassificationConfig, Outcome
from gigamil.data.rows import CohortConfig
from gigamil.data.splits import CVConfig, check_folds, make_folds
from gigamil.data.tables import read_table


def cases_of(*counts):
    return [
        Case(f"{label}-{patient}-{slide}", f"{label}-{patient}", Outcome(str(label)))
        for label, count in enumerate(counts)
        for patient in range(count)
        for slide in range(1 + patient % 3)
    ]


@given(st.lists(st.integers(5, 30), min_size=2, max_size=4), st.integers(2, 5), st.integers(0, 99))
def test_folds_are_by_patient_and_stratified(counts, count, seed):
    cases, config = cases_of(*counts), CVConfig(folds=count, seeds=[seed])
    folds = make_folds(cases, config)
    assert folds == make_folds(cases[::-1], config)
    check_folds(folds, {case.slide_id: case for case in cases}, map(str, range(len(counts))))
    assert sorted(s for fold in folds for s in fold.slides("test")) == sorted(folds[0].roles)
    for fold in folds:
        sides = {(c.patient_id, c.outcome.label, fold.roles[c.slide_id]) for c in cases}
        assert len(sides) == sum(counts)
        sizes = Counter((label, role) for _, label, role in sides)
        for label, patients in enumerate(counts):
            assert abs(sizes[str(label), "test"] - patients / count) < 1
            assert sizes[str(label), "val"] and sizes[str(label), "train"]


def test_a_fixed_test_set_rotates_validation_and_its_labels_move_nobody():
    cases = [replace(c, fixed_test=c.patient_id.endswith("1")) for c in cases_of(9, 9)]
    folds = make_folds(cases, CVConfig())
    tested = sorted(case.slide_id for case in cases if case.fixed_test)
    assert all(fold.slides("test") == tested for fold in folds)
    assert sorted([s for fold in folds for s in fold.slides("val")] + tested) == sorted(
        folds[0].roles
    )
    relabelled = [replace(c, outcome=Outcome("0")) if c.fixed_test else c for c in cases]
    assert make_folds(relabelled, CVConfig()) == folds


def test_impossible_folds():
    with pytest.raises(InputError, match="only 3 patients have '1', too few for 4 folds"):
        make_folds(cases_of(9, 3), CVConfig())
    torn = [replace(case, fixed_test=case.slide_id == "0-1-0") for case in cases_of(9, 9)]
    with pytest.raises(InputError, match="patient 0-1 has slides both"):
        make_folds(torn, CVConfig())


def cohort_of(cases):
    return Cohort([case.slide_id for case in cases], {case.slide_id: case for case in cases})


def test_given_splits(tmp_path):
    cohort, path = cohort_of(cases_of(4, 4)), tmp_path / "splits_3.csv"
    path.write_text(",train,test\n0,0-0-0.svs,0-1\n1,0-3-0,\n2,1-0-0,\n")
    (fold,) = read_folds(tmp_path, cohort, [0])
    assert (fold.index, fold.slides("test"), len(fold.slides("val"))) == (3, ["0-1-0", "0-1-1"], 1)
    path.write_text("train,val,test\n0-1-0,0-0-0,0-1-1\nlost,,\n")
    with pytest.raises(InputError, match=r"(?s)0-1 \(test and train\).*lost not in the table"):
        read_folds(tmp_path, cohort, [0])


def test_the_lnpl_mil_authors_splits(shared):
    folder = shared / "tables" / "lnpl_camelyon16"
    table = read_table(folder / "fold0.csv", ["train"], "")
    ids = {cell.text for role in ("train", "val", "test") for cell in table.cells(role)} - {""}
    folds = read_folds(folder, cohort_of([Case(i, i, Outcome("a")) for i in ids]), [0])
    assert [Counter(fold.roles.values()) for fold in folds] == [
        {"train": 216, "val": 54, "test": 129}
    ] * 4


def public_cohort(table, label, folder):
    task = ClassificationConfig(type="classification", label=label)
    return read_cohort(CohortConfig(table=table, features=folder), task, Problems())


def test_clams_splits(shared, tmp_path):
    folder = shared / "tables" / "clam_dummy"
    cohort = public_cohort(folder / "tumor_vs_normal_dummy_clean.csv", "label", tmp_path)
    (fold,) = read_folds(folder, cohort, [0])
    assert Counter(fold.roles.values()) == {"train": 300, "val": 51, "test": 48}


def test_hipts_leaking_splits_are_refused(shared, tmp_path):
    cohort = public_cohort(shared / "tcga/lung/cohort.csv", "oncotree_code", tmp_path)
    with pytest.raises(InputError) as refusal:
        read_folds(shared / "tcga/lung/splits", cohort, [0])
    assert sum("on both sides" in problem for problem in refusal.value.args) == 10
