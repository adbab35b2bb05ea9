"""The statistics of whole runs, against their own predictions.csv. Work is done in process."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console
from sklearn.metrics import roc_auc_score
from sksurv.metrics import concordance_index_censored

from gigamil.jobs import run
from gigamil.jobs.check import print_plan
from gigamil.jobs.config import load_config
from gigamil.jobs.planning import make_plan
from support.cohorts import (
    SMALL_DGR,
    SMALL_TOD,
    feature_cohort,
    read_table,
    slide_cohort,
    write_outline,
    write_table,
)

SITES = ("<b>north</b>", "=south", "east", "west")


@pytest.fixture
def config(tmp_path, without_ray):
    config = feature_cohort(tmp_path, 48)
    table = Path(config["cohort"]["table"])
    # The first two sites have one class each.
    rows = [
        row | {"site": SITES[n % 2 if n < 24 else 2 + n // 2 % 2]}
        for n, row in enumerate(read_table(table))
    ]
    write_table(table, rows)
    config["cohort"]["site"] = "site"
    return config | {"train": {"epochs": 1}, "cv": {"folds": 2, "seeds": [0, 1]}}


def results(config):
    summary, folder = run(config).summary, Path(config["output"], "results")
    assert json.loads((folder / "summary.json").read_text()) == json.loads(
        json.dumps(summary, allow_nan=False)
    )
    return summary, read_table(folder / "predictions.csv"), (folder / "report.html").read_text()


def grouped(rows, *columns):
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return list(groups.values())


def auc(rows):
    return roc_auc_score([r["label"] for r in rows], [float(r["prob_tumor"]) for r in rows])


def averaged(rows):
    chances = {
        theirs[0]["slide_id"]: np.mean([float(row["prob_tumor"]) for row in theirs])
        for theirs in grouped(rows, "slide_id")
    }
    return [row | {"prob_tumor": chances[row["slide_id"]]} for row in rows]


def mean_auc(rows):
    return pytest.approx(np.mean([auc(each) for each in grouped(rows, "model", "seed", "fold")]))


def test_classification_with_sites(config):
    config["models"] = [SMALL_DGR | {"id": "a"}, SMALL_DGR | {"id": "b", "width": 8}]
    summary, rows, report = results(config)
    first, _ = grouped(rows, "model")
    a, b = (summary["models"][label]["metrics"]["auc"] for label in "ab")
    assert a["interval"][0] < a["mean"] < a["interval"][1] and a["mean"] == mean_auc(first)
    (pair,) = summary["comparisons"]["pairs"]
    assert pair["difference"] == pytest.approx(a["mean"] - b["mean"])
    ensembles = {name: e["metrics"]["auc"]["mean"] for name, e in summary["ensembles"].items()}
    assert list(ensembles) == ["a over seeds", "b over seeds", "all models"]
    assert ensembles["a over seeds"] == mean_auc(averaged(first))
    assert ensembles["all models"] == mean_auc(averaged(rows))

    site_of = {row["slide_id"]: row["site"] for row in read_table(Path(config["cohort"]["table"]))}
    sites = {each["site"]: each["models"]["a"] for each in summary["sites"]["per_site"]}
    assert sites[SITES[0]]["auc"] is None and sites[SITES[0]]["accuracy"] is not None
    east = [row for row in first if site_of[row["slide_id"]] == "east"]
    assert sites["east"]["auc"] == pytest.approx(np.mean(list(map(auc, grouped(east, "seed")))))
    assert "&lt;b&gt;north" in report and "<b>" not in report

    alone = []
    for fold in grouped(read_table(Path(config["output"], "results/splits.csv")), "seed", "fold"):
        odd = [(site_of[r["slide_id"]], int(r["slide_id"][1:]) % 2, r["role"]) for r in fold]
        seen = {s: [y for at, y, role in odd if (at, role) == (s, "train")] for s in SITES}
        overall = np.mean([y for theirs in seen.values() for y in theirs])
        tested = [(y, np.mean([*seen[s], overall])) for s, y, role in odd if role == "test"]
        alone.append(roc_auc_score(*np.round(tested, 9).T))
    found = summary["sites"]["site_alone"]["folds"]
    assert [fold["metrics"]["auc"] for fold in found] == pytest.approx(alone)


def test_survival_with_sites_held_out(config):
    config["task"] = {"type": "survival", "event": "event"}
    shared, _, _ = results(config)
    assert shared["sites"]["site_alone"]["metrics"]["c_index"]["mean"] > 0.55
    config["cv"] |= {"folds": 4, "hold_out": "site"}
    summary, rows, report = results(config)
    assert summary["sites"]["held_out"] and summary["sites"]["site_alone"] is None
    assert "the site alone predicts nothing here" in report and "living past time" in report
    within = []
    for fold in grouped(rows, "seed", "fold"):
        event, time, risk = np.array([[r["event"], r["time"], r["risk"]] for r in fold], float).T
        within.append(concordance_index_censored(event > 0, time, risk)[0])
    found = summary["models"]["dgr_mil"]["metrics"]["c_index"]
    assert found["interval"][0] < found["mean"] == pytest.approx(np.mean(within))
    joint = summary["ensembles"]["dgr_mil over seeds"]["metrics"]
    assert joint["c_index"]["interval"] and joint["integrated_brier"]["mean"] is None


def test_a_fixed_test_set_with_annotations(config, tmp_path):
    config["cohort"] |= {"split": "split", "site": None}
    config["task"]["positive"] = "tumor"
    weak = {"annotations": str(tmp_path / "annotations"), "positive": "Tumor", "method": "probe"}
    config |= {"weak": weak, "select": {"top_k": 4, "super_patch": 3}, "models": [SMALL_TOD]}
    summary, rows, report = results(config)
    assert summary["sites"] is None
    ensembles = {name: e["metrics"]["auc"]["mean"] for name, e in summary["ensembles"].items()}
    assert ensembles == {
        "tod_mil over folds": mean_auc([r for s in grouped(rows, "seed") for r in averaged(s)]),
        "tod_mil over seeds and folds": mean_auc(averaged(rows)),
    }
    # A tumour slide has one lesion of three tiles, which outscore all others.
    selection = summary["selection"]
    assert selection["slides"] == 12 and "with SP-LNPL" in report
    assert selection["without_sp_lnpl"]["precision"]["interval"] == pytest.approx([0.75, 0.75])
    assert selection["with_sp_lnpl"]["froc"]["mean"] == 1
    assert run(config).seconds == {}


def test_check_counts_the_sites_with_one_class(config):
    console = Console(width=200)
    with console.capture() as printed:
        print_plan(console, make_plan(load_config(config, ["cv.folds=4", "cv.hold_out=site"])))
    assert "4 sites, 2 of them with one class only; whole sites are held out" in printed.get()


def test_outlines_can_measure_a_classifier_that_learnt_from_patches(tmp_path, without_ray):
    config = slide_cohort(tmp_path, 8) | {"models": [SMALL_TOD], "train": {"epochs": 1}}
    config["task"]["positive"] = "tumor"
    config["weak"] |= {"method": "probe", "test_annotations": str(tmp_path / "outlines")}
    for each in read_table(tmp_path / "cohort.csv"):
        if each["label"] == "tumor":
            write_outline(tmp_path / "outlines" / f"{each['slide_id']}.geojson", (0, 0, 999, 999))
    selection = run(config).summary["selection"]
    assert selection["slides"] == 8 and selection["with_sp_lnpl"]["precision"]["mean"] == 1
    assert len(list((tmp_path / "out" / "weak").iterdir())) == 1  # No fold learnt from them.
