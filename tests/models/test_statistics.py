"""Each statistic against a library, or an example worked by hand."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

from gigamil.data.cohort import Case
from gigamil.data.outcomes import Outcome, SurvivalConfig
from gigamil.models import forecasts, reliability
from gigamil.models.forecasts import ClassForecast, ensemble
from gigamil.models.resampling import Bootstrap, compare, holm, interval, or_none
from gigamil.models.tasks import Classification, Scored, Survival, fit_task


def binary(labels, chances, rows=None, threshold=0.5):
    chances, rows = np.array(chances), np.array(rows or [f"s{i}" for i in range(len(labels))])
    thresholds = np.full(len(rows), threshold)
    return ClassForecast(rows, np.array(labels), np.c_[1 - chances, chances], thresholds)


def bootstrap_of(forecast, draws=1000):
    return Bootstrap({slide: slide for slide in forecast.rows.tolist()}, draws)


def repeated(scored, counts):
    """The draw written out, each copy a patient of its own."""
    picks = np.repeat(np.arange(len(counts)), counts)
    cases = [replace(scored.cases[i], patient_id=f"{n:04}") for n, i in enumerate(picks)]
    return Scored(cases, scored.logits[picks])


def measured(forecast, counts):
    found = forecast.measure(counts[:, None].astype(np.float32))
    return {name: or_none(value[0]) for name, value in found.items()}


@pytest.mark.parametrize("classes", ["ab", "abc"])
def test_weighted_class_metrics_are_scikit_learns_on_the_draw_written_out(classes, rng):
    task, labels = Classification(tuple(classes)), rng.integers(len(classes), size=60)
    logits = rng.integers(3, size=(60, len(classes))) + np.eye(len(classes))[labels]
    test = Scored([Case(f"s{i}", "", Outcome(classes[c])) for i, c in enumerate(labels)], logits)
    calibration = task.calibrate(test, test)
    forecast = task.forecast(test, test, calibration)
    for counts in [*rng.poisson(1, (4, 60)), 1 * (labels > 0)]:
        found = measured(forecast, counts)
        chances = forecast.chances[:, 1] if classes == "ab" else forecast.chances
        brier = brier_score_loss(labels, chances, sample_weight=counts)
        expected = task.metrics(repeated(test, counts), test, calibration) | {"brier": brier}
        assert found == pytest.approx(expected, abs=1e-5)
    assert found["auc"] is None


def test_weighted_survival_metrics_are_scikit_survivals_on_the_draw_written_out(rng, monkeypatch):
    def cohort(count):
        risks = rng.normal(size=count).round(1)
        times = rng.exponential(np.exp(-risks)).round(1).tolist()
        outcomes = [Outcome(time=time, event=bool(rng.random() < 0.6)) for time in times]
        cases = [Case(f"s{i}", f"p{i:03}", outcome) for i, outcome in enumerate(outcomes)]
        return Scored(cases, np.tile(risks[:, None] - 1, 4))

    monkeypatch.setattr(forecasts, "EVENT_BLOCK", 16)
    monkeypatch.setattr(forecasts, "WIDE", 1)
    train, test = cohort(200), cohort(90)
    task = fit_task(SurvivalConfig(type="survival", event="event"), (), train.cases)
    calibration = task.calibrate(train, train)
    forecast = task.forecast(test, train, calibration)
    earliest = forecast.outcomes["time"] == 0  # Kept, since the Brier score's times start there.
    for counts in [*rng.poisson(1, (4, 90)) + earliest, np.ones(90, int)]:
        expected = task.metrics(repeated(test, counts), train, calibration)
        del expected["logrank_p"]
        assert measured(forecast, counts) == pytest.approx(expected, abs=1e-5)
    assert measured(forecast, 1 * ~forecast.outcomes["event"])["c_index"] is None
    ranks = stats.percentileofscore(calibration["training_risks"], forecast.risks, "mean")
    assert forecast.ranks == pytest.approx(ranks / 100)


def test_the_interval_is_scipys_and_copies_of_a_patients_slide_do_not_narrow_it(rng):
    labels = np.arange(150) % 2
    chances = stats.norm.cdf(rng.normal(labels - 0.5))
    forecast = binary(labels, chances)
    ours = interval(bootstrap_of(forecast, 4000).estimate([forecast])["accuracy"].draws)
    right = 1.0 * ((chances > 0.5) == labels)
    theirs = stats.bootstrap([right], np.mean, method="percentile", rng=rng).confidence_interval
    assert ours["interval"] == pytest.approx(list(theirs), abs=0.008)
    copies = binary(np.tile(labels, 3), np.tile(chances, 3))
    bootstrap = Bootstrap({f"s{i}": f"s{i % 150}" for i in range(450)}, 4000)
    again = interval(bootstrap.estimate([copies, copies])["accuracy"].draws)
    assert again["interval"] == pytest.approx(ours["interval"])


def test_undefined_folds_and_draws_are_left_out_and_counted():
    mixed, pure = binary([0, 1], [0.2, 0.9]), binary([1, 1], [0.2, 0.9], ["x", "y"])
    bootstrap = Bootstrap({slide: slide for slide in ("s0", "s1", "x", "y")})
    auc = bootstrap.estimate([mixed, pure])["auc"]
    assert auc.mean == 1 and np.isnan(auc.folds[1])
    both_drawn = 1 - 2 * 0.75**4 + 0.5**4
    expected = {"interval": None, "draws": pytest.approx(1000 * both_drawn, abs=50)}
    assert interval(auc.draws) == expected
    assert interval(np.array([1, np.nan, 1])) == {"interval": [1, 1], "draws": 2}
    never = bootstrap.estimate([pure])["auc"]
    assert interval(never.draws) == {"interval": None, "draws": 0}
    (pair,) = compare({"a": auc, "b": never})
    assert (pair["difference"], pair["p"], pair["p_holm"]) == (None, None, None)


def test_the_paired_test_agrees_with_delongs(rng):
    labels, shared = np.arange(400) % 2, rng.normal(size=400)
    scores = [stats.norm.cdf(gap * labels + shared + rng.normal(0, 0.4, 400)) for gap in (1, 0.8)]
    bootstrap = bootstrap_of(binary(labels, scores[0]), 4000)
    first, second = (bootstrap.estimate([binary(labels, each)])["auc"] for each in scores)
    wins = np.subtract(*(1.0 * (s[labels == 1, None] > s[labels == 0]) for s in scores))
    error = np.sqrt(sum(wins.mean(axis).var(ddof=1) / 200 for axis in (0, 1)))
    pair, same, _ = compare({"a": first, "b": second, "copy": first})
    assert pair["difference"] == pytest.approx(wins.mean())
    assert stats.norm.isf(pair["p"] / 2) == pytest.approx(abs(wins.mean()) / error, rel=0.05)
    assert pair["p_holm"] == pytest.approx(3 * pair["p"])
    assert (same["p"], same["interval"]) == (1, [0, 0])


def test_holm():
    found = holm([0.01, 0.04, None, 0.03, 0.005])
    assert found == pytest.approx([0.03, 0.06, None, 0.06, 0.02])
    assert holm([0.7, 0.6]) == [1, 1]


def test_reliability_of_classes(rng):
    chances = rng.random(500)
    labels = 1 * (rng.random(500) < chances**2)
    found = reliability.of_classes(labels, np.c_[1 - chances, chances])
    observed, predicted = calibration_curve(labels, chances, n_bins=10)
    assert [each["observed"] for each in found["bins"]] == pytest.approx(observed)
    assert [each["predicted"] for each in found["bins"]] == pytest.approx(predicted)
    shares = np.histogram(chances, 10, (0, 1))[0] / 500
    assert found["ece"] == pytest.approx(shares @ abs(observed - predicted))
    three = reliability.of_classes(np.array([0, 1]), np.array([[0.75, 0.2, 0.05]] * 2))
    assert three["ece"] == pytest.approx(0.25)


def lives(*outcomes):
    return [Case(f"s{i}", f"p{i}", Outcome(None, *each)) for i, each in enumerate(outcomes)]


FEW_LIVES = st.lists(st.tuples(st.integers(0, 4), st.booleans()), min_size=1, max_size=5)


@given(FEW_LIVES, FEW_LIVES)
def test_tiny_survival_folds_are_undefined_just_where_scikit_survival_says(trained, tested):
    train, test = (
        Scored(lives(*each), np.sin(np.arange(4 * len(each))).reshape(-1, 4))
        for each in ([(2, True), *trained], tested)
    )
    task = fit_task(SurvivalConfig(type="survival", event="event"), (), train.cases)
    calibration = task.calibrate(train, train)
    expected = task.metrics(test, train, calibration)
    found = measured(task.forecast(test, train, calibration), np.ones(len(tested)))
    assert found == pytest.approx({name: expected[name] for name in found}, abs=1e-5)


def test_reliability_of_survival():
    task, cases = Survival((2, 4), 3), lives((1, False), (2, True), (5, True), (6, False))
    found = task.reliability([(task, Scored(cases, np.zeros((4, 2))))])
    # Half way from 1/2 to 1/4, against one death among the three still followed.
    assert (found["time"], found["ece"]) == (3, pytest.approx(2 / 3 - 0.375))
    lost = task.reliability([(task, Scored(cases[:1], np.zeros((1, 2))))])
    assert (lost["ece"], lost["bins"][0]["observed"]) == (None, None)


def test_an_ensemble_averages_the_members_that_tested_each_slide():
    first = binary([0, 1], [0.2, 0.4], ["a", "b"], 0.3)
    second = binary([1, 0], [0.8, 0.1], ["b", "c"], 0.5)
    one, two = ensemble([first, second])
    assert [*one.chances[:, 1], *two.chances[:, 1]] == pytest.approx([0.2, 0.6, 0.6, 0.1])
    assert one.thresholds == pytest.approx([0.3, 0.4])


def test_a_survival_ensemble_averages_ranks_so_that_no_scale_outvotes_another():
    task, cases = Survival((2, 4), 3), lives((1, True), (2, True), (5, True))

    def member(*logits):
        scored = Scored(cases, np.tile(np.array(logits)[:, None], 2))
        return task.forecast(scored, scored, task.calibrate(scored, scored))

    timid, loud = member(0.02, 0.01, 0.0), member(-9.0, 0.0, 9.0)
    joint = ensemble([timid, timid, loud])[0]
    assert joint.risks == pytest.approx([11 / 18, 9 / 18, 7 / 18])
    found = measured(joint, np.ones(3))
    assert (found["c_index"], found["integrated_brier"]) == (1, None)
