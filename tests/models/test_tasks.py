import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sksurv.metrics import concordance_index_ipcw
from sksurv.util import Surv

from gigamil.data.cohort import Case
from gigamil.data.outcomes import Outcome, SurvivalConfig
from gigamil.models.metrics import best_threshold
from gigamil.models.tasks import Classification, Scored, Survival, fit_task
from support import literal

CONFIG = SurvivalConfig(type="survival", event="event")


def patients(times, events):
    pairs = enumerate(zip(times, events, strict=True))
    return [Case(f"s{i}", f"p{i:03}", Outcome(time=t, event=bool(e))) for i, (t, e) in pairs]


@given(st.lists(st.floats(-8, 8), min_size=4, max_size=4), st.integers(0, 3), st.booleans())
def test_the_survival_loss_is_the_negative_log_likelihood(logits, last_bin, event):
    task, logits = Survival((1, 2, 3, 4), 2), torch.tensor(logits)
    loss = task.loss(logits[None], torch.tensor([[last_bin, event]]))
    assert loss.item() == pytest.approx(
        literal.survival_loss(logits, last_bin, event).item(), rel=1e-3, abs=1e-4
    )


def test_bins_and_groups_come_from_the_training_patients_events():
    cases = patients([0, 10, 20, 30, 40, 999], [1, 1, 1, 1, 1, 0])
    task = fit_task(CONFIG, (), cases + cases[:1])
    assert task.bin_ends == (10, 20, 30, 40)
    assert [task.target(case.outcome)[0] for case in cases] == [0, 0, 1, 2, 3, 3]
    assert [task.group(case.outcome) for case in cases] == [1, 1, -1, 0, 0, 0]
    assert task.group(Outcome(time=5, event=False)) == -1
    (row,) = task.rows(Scored(cases[:1], np.zeros((1, 4))))
    assert (row["risk"], row["survival_2"], row["survival_time_2"]) == (-0.9375, 0.25, 20)


def test_survival_metrics(rng):
    def cohort(count):
        risk = rng.normal(size=count)
        death, censoring = rng.exponential(np.exp(-1.5 * risk)), rng.uniform(0, 4, count)
        times, events = np.minimum(death, censoring).round(2), death < censoring
        logits = np.tile(risk[:, None] - 1, 4)
        return Scored(patients(times, events), logits), Surv.from_arrays(events, times), risk

    (train, train_y, _), (test, test_y, risk) = cohort(300), cohort(100)
    task = fit_task(CONFIG, (), train.cases)
    calibration = task.calibrate(train, train)
    found = task.metrics(test, train, calibration)
    assert found["uno_c_index"] == pytest.approx(
        concordance_index_ipcw(train_y, test_y, risk, task.bin_ends[2])[0]
    )
    assert found["c_index"] > 0.7 and found["logrank_p"] < 0.001
    backwards = task.metrics(Scored(test.cases, -2 - test.logits), train, calibration)
    assert backwards["c_index"] == pytest.approx(1 - found["c_index"])
    assert backwards["integrated_brier"] > found["integrated_brier"] > 0
    repeated = Scored(test.cases + test.cases[:30], np.r_[test.logits, test.logits[:30]])
    assert task.metrics(repeated, train, calibration) == pytest.approx(found)
    no_events = Scored(patients([1, 2], [0, 0]), np.zeros((2, 4)))
    assert task.metrics(no_events, train, calibration)["c_index"] is None


def test_classification_takes_its_threshold_from_validation():
    def scored(labels, chances):
        cases = [Case("s", "p", Outcome(label)) for label in labels]
        return Scored(cases, np.log(np.c_[1 - np.array(chances), chances]))

    task, val = Classification(("a", "b")), scored("aabb", [0.6, 0.7, 0.9, 0.95])
    calibration = task.calibrate(val, val)
    assert calibration["threshold"] == pytest.approx(0.8)
    found = task.metrics(scored("aaab", [0.1, 0.75, 0.9, 0.85]), val, calibration)
    expected = {"auc": 2 / 3, "accuracy": 0.75, "balanced_accuracy": 5 / 6, "f1": 11 / 15}
    assert found == pytest.approx(expected)
    assert task.metrics(scored("aa", [0.1, 0.2]), val, calibration)["auc"] is None
    assert best_threshold(np.array([0, 1]), np.array([0.1, 0.6])) == 0.5
