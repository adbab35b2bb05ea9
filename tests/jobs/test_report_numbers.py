"""What the report draws and tabulates, on made-up results."""

from collections import defaultdict
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import percentileofscore
from sklearn.metrics import average_precision_score, confusion_matrix, roc_auc_score
from sksurv.nonparametric import kaplan_meier_estimator

from gigamil.jobs.inference import each_once
from gigamil.jobs.mistakes import worst_mistakes
from gigamil.jobs.report import curves, task_figures, variants
from gigamil.jobs.report.canvas import drawing, svg
from gigamil.jobs.report.figures import draw_figures
from gigamil.jobs.report.main_table import latex
from gigamil.jobs.report.markup import MOST_ROWS, table_or_fold
from gigamil.jobs.results import by_model, prediction_rows
from support.made_up import made_up_folds, summary_of

TWO_SEEDS = {"models": ["abmil"], "cv": {"folds": 2, "seeds": [0, 1]}}


def texts(drawn):
    return [each.text for each in ElementTree.fromstring(drawn).findall(".//{*}text")]


@pytest.mark.parametrize("decimals", [0, 6])
def test_curves_enclose_scikit_learns_areas(rng, decimals):
    truth = rng.random(300) < 0.3
    scores = (truth + rng.normal(size=300)).round(decimals)
    for curve, score in (
        (curves.roc(truth, scores), roc_auc_score),
        (curves.precision_recall(truth, scores), average_precision_score),
    ):
        assert curve.area == pytest.approx(score(truth, scores))
        assert np.trapezoid(curve.heights, curves.GRID) == pytest.approx(curve.area, abs=2e-3)


@pytest.mark.parametrize("classes", [("a", "b"), ("a", "b", "c")])
def test_a_slide_is_called_once_and_the_surest_errors_come_first(tmp_path, classes):
    _, folds = made_up_folds(tmp_path, 240, classes, **TWO_SEEDS)
    tests, labels = defaultdict(list), {}
    for fold in folds:
        for row in prediction_rows([fold]):
            chances = [row[f"prob_{name}"] for name in classes]
            tests[row["slide_id"]].append([*chances, fold.calibration["threshold"] or 0])
            labels[row["slide_id"]] = classes.index(row["label"])
    means = {slide: np.mean(theirs, axis=0) for slide, theirs in tests.items()}
    is_binary = len(classes) == 2
    called = {s: int(m[1] > m[2] if is_binary else m[:-1].argmax()) for s, m in means.items()}
    expected = confusion_matrix(list(labels.values()), list(called.values()))
    assert curves.confusion(each_once(folds)).tolist() == expected.tolist()

    wrong = sorted(
        (s for s in labels if labels[s] != called[s]), key=lambda s: -means[s][called[s]]
    )
    shown = [each.result.test.cases[each.place].slide_id for each in worst_mistakes(folds)]
    for label in range(len(classes)):
        theirs = [slide for slide in shown if labels[slide] == label]
        assert theirs and theirs == [s for s in wrong if labels[s] == label][: len(theirs)]


def test_the_mean_roc_of_many_classes_has_the_tables_auc(tmp_path):
    classes = tuple("abcdefg")
    plan, folds = made_up_folds(tmp_path, 140, classes, **TWO_SEEDS)
    auc = summary_of(plan, folds)["models"]["abmil"]["metrics"]["auc"]["mean"]
    with drawing():
        drawn = svg(dict(task_figures.curves(by_model(folds), classes))["roc"])
    assert f"abmil (AUC {auc:.3f})" in texts(drawn)


def test_risk_groups_count_a_patient_once_by_their_mean_rank(tmp_path):
    _, folds = made_up_folds(tmp_path, 160, **TWO_SEEDS)
    ranks, outcomes = defaultdict(list), {}
    for fold in folds:
        risks = defaultdict(list)
        for row in prediction_rows([fold]):
            risks[row["patient_id"]].append(row["risk"])
            outcomes[row["patient_id"]] = bool(row["event"]), row["time"]
        for patient, theirs in risks.items():
            known = fold.calibration["training_risks"]
            ranks[patient].append(percentileofscore(known, np.mean(theirs), "mean") / 100)
    rank = {patient: np.mean(theirs) for patient, theirs in ranks.items()}
    groups = curves.risk_groups(each_once(folds))
    assert sum(map(len, groups.values())) == 80
    for is_high, group in enumerate(groups.values()):
        theirs = [outcomes[patient] for patient in rank if (rank[patient] > 0.5) == is_high]
        event, time = map(np.array, zip(*theirs, strict=True))
        times, chances = kaplan_meier_estimator(event, time)
        assert curves.kaplan_meier(group).at(times).chances == pytest.approx(chances)
        assert curves.at_risk(group, times).tolist() == [(time >= t).sum() for t in times]

    median = np.median([fold.job.task.median_event_time for fold in folds])
    early = [p for p, (event, time) in outcomes.items() if event and time < median]
    late = [p for p, (_, time) in outcomes.items() if time > median]
    first, second, *_ = (m.result.test.cases[m.place].patient_id for m in worst_mistakes(folds))
    assert first in early and rank[first] == min(map(rank.get, early))
    assert second in late and rank[second] == max(map(rank.get, late))


def test_what_the_test_patients_leave_undefined_is_said_or_left_out(tmp_path):
    plan, folds = made_up_folds(tmp_path, 40, ("a", "b"), **TWO_SEEDS)
    one_class = [
        replace(
            fold,
            forecast=replace(fold.forecast, labels=0 * fold.forecast.labels),
            metrics=fold.metrics | {"auc": None},
        )
        for fold in folds
    ]
    figures = draw_figures(summary_of(plan, one_class) | {"sites": None}, by_model(one_class))
    assert "roc" not in figures and "undefined" in texts(figures["comparison"])

    _, folds = made_up_folds(tmp_path, 40, **TWO_SEEDS)
    all_low = [replace(f, forecast=replace(f.forecast, ranks=0 * f.forecast.ranks)) for f in folds]
    with drawing():
        drawn = svg(task_figures.kaplan_meiers(by_model(all_low), "os_days"))
    assert {"Log-rank p undefined", "Time (os_days)"} <= set(texts(drawn))


def test_a_sweep_is_listed_by_the_settings_that_differ(tmp_path):
    sweep = {"select.top_k": [5, 10, 20], "models.0.layers": [0, 1, 2, 3]}
    models = ["tod_mil", "abmil", {"name": "abmil", "id": "narrow", "width": 8}]
    summary = summary_of(*made_up_folds(tmp_path, 40, ("a", "b"), models=models, sweep=sweep))
    assert variants.main_models(summary) == ["abmil", "narrow", "tod_mil.best"]
    tables = dict(variants.families(summary))
    header, *rows = tables["tod_mil"]
    assert header[:4] == ["Model", "select.top_k", "layers", "Validation AUC"] and len(rows) == 12
    assert rows[-1][:3] == ["tod_mil.top_k_20.layers_3", "20", "3"]
    assert sum(int(row[-1]) for row in rows) == 4
    header, _, narrow = tables["abmil"]
    auc = {label: model["metrics"]["auc"]["mean"] for label, model in summary["models"].items()}
    assert header[1] == "width" and narrow[-1].startswith(f"{auc['narrow'] - auc['abmil']:.3f} (")


def test_long_tables_are_folded_and_cut():
    html = table_or_fold("Slides", [["Slide"]] + [["a"]] * 10_000, "slides.csv")
    assert html.startswith("<details>") and html.count("<td>") == MOST_ROWS
    assert "9,500 more rows are in slides.csv" in html


def test_latex_shows_names_as_they_are():
    lines = latex([["Model", "AUC"], ["[a_b--c", "\\input{x} 5% & $\n#"]]).splitlines()
    assert r"{[}a\_b-{}-c & \textbackslash{}input\{x\} 5\% \& \$ \# \\" in lines
