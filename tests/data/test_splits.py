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


def at_sites(*sites):
    """Each site is its number of patients in each class."""
    return [
        replace(c, slide_id=f"{n}:{c.slide_id}", patient_id=f"{n}:{c.patient_id}", site=f"s{n}")
        for n, counts in enumerate(sites)
        for c in cases_of(*counts)
    ]


def check_whole_sites(cases, folds):
    by_id = {case.slide_id: case for case in cases}
    check_folds(folds, by_id, {case.outcome.label for case in cases})
    for fold in folds:
        sides = {(case.site, fold.roles[case.slide_id]) for case in cases}
        assert len(sides) == len({case.site for case in cases})


@given(st.lists(st.integers(1, 25), min_size=12, max_size=20), st.integers(2, 4), st.integers(0, 9))
def test_held_out_sites_of_one_class_each_are_stratified_as_far_as_they_allow(sizes, count, seed):
    cases = at_sites(*((size, 0) if n % 2 else (0, size) for n, size in enumerate(sizes)))
    config = CVConfig(folds=count, seeds=[seed], hold_out="site")
    folds = make_folds(cases, config)
    assert folds == make_folds(cases[::-1], config)
    check_whole_sites(cases, folds)
    assert sorted(s for fold in folds for s in fold.slides("test")) == sorted(folds[0].roles)
    for fold in folds:
        for label in "01":
            roles = {c.site: fold.roles[c.slide_id] for c in cases if c.outcome.label == label}
            sites = Counter(roles.values())
            assert sites["test"] and sites["train"] and (sites["val"] or sites["train"] == 1)


def test_three_sites_are_enough_and_a_fixed_test_site_rotates_validation():
    cases = at_sites((5, 5), (9, 4), (3, 6))
    check_whole_sites(cases, make_folds(cases, CVConfig(folds=3, hold_out="site")))
    cases = [replace(case, fixed_test=case.site == "s0") for case in cases]
    folds = make_folds(cases, CVConfig(folds=2, hold_out="site"))
    check_whole_sites(cases, folds)
    assert {s[0] for fold in folds for s in fold.slides("test")} == {"0"}
    assert {fold.slides("val")[0][0] for fold in folds} == {"1", "2"}


def test_sites_that_cannot_be_held_out():
    good = at_sites(*[(4, 4)] * 4)
    refused = {
        "name the column of sites in cohort.site": cases_of(9, 9),
        "slide 0:0-0-0 has no site; fill it in": [replace(good[0], site=None), *good[1:]],
        r"patient 0:0-1 \(s0 and s3\)": [good[0], replace(good[1], site="s3"), *good[2:]],
        "site s0 has slides both in and outside": [replace(good[0], fixed_test=True), *good[1:]],
        "only 1 sites, too few for 2 folds; lower cv.folds": at_sites((9, 9)),
        "no site left to validate on": at_sites((9, 9), (9, 9)),
        "no site left with '1' to train on": at_sites((4, 9), *[(4, 0)] * 7),
    }
    for message, cases in refused.items():
        with pytest.raises(InputError, match=message):
            make_folds(cases, CVConfig(folds=2, hold_out="site"))
    with pytest.raises(ValueError, match="drop it or 'hold_out'"):
        CVConfig(splits="/splits", hold_out="site")


def test_the_lung_cohorts_sites_make_even_folds_that_differ_by_seed(shared):
    table = read_table(shared / "tcga/lung/cohort.csv", ["site"], "")
    rows = zip(*map(table.cells, ("case_id", "site", "oncotree_code")), strict=True)
    cases = {Case(p.text, p.text, Outcome(label.text), site=site.text) for p, site, label in rows}
    folds = make_folds(cases, CVConfig(seeds=[0, 1, 2], hold_out="site"))
    check_whole_sites(cases, folds)
    assert len({tuple(fold.slides("test")) for fold in folds}) == 12
    totals = Counter(case.outcome.label for case in cases)
    for fold in folds:
        sizes = Counter((case.outcome.label, fold.roles[case.slide_id]) for case in cases)
        for label, total in totals.items():
            assert sizes[label, "test"] / total == pytest.approx(0.25, abs=0.03)
            assert sizes[label, "val"] / total == pytest.approx(0.15, abs=0.03)
