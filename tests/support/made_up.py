"""The results of a run that never took place, for reports of any size."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from gigamil.data.cohort import Case
from gigamil.data.outcomes import Outcome
from gigamil.data.splits import ROLES, make_folds
from gigamil.data.store import Store
from gigamil.jobs import results
from gigamil.jobs.config import load_config
from gigamil.jobs.training_stage import FoldResult
from gigamil.jobs.winners import winners
from gigamil.models.tasks import Scored, fit_task
from gigamil.models.training import FoldJob

EPOCHS = 200


def made_up_cases(slides, classes, rng):
    """Two slides a patient. Without classes, survival. Also each slide's true logits."""
    cases, truths = {}, {}
    for patient in range(slides // 2):
        if classes:
            label = patient % len(classes)
            outcome, truth = Outcome(classes[label]), np.eye(len(classes))[label]
        else:
            risk, seen_until = rng.normal(), rng.uniform(0, 3000)
            time = rng.exponential(1500 * np.exp(-risk))
            outcome = Outcome(None, float(round(min(time, seen_until))), bool(time < seen_until))
            truth = np.full(4, risk / 2 - 1)
        for slide in (f"s{patient:05}a", f"s{patient:05}b"):
            cases[slide] = Case(slide, f"P{patient:05}", outcome, site=f"site {patient % 7}")
            truths[slide] = truth + rng.normal(0, 0.4, len(truth))
    return cases, truths


def made_up_folds(folder, slides, classes=(), **settings):
    """The plan, as far as a summary reads it, and the folds."""
    rng = np.random.default_rng(0)
    task = {"type": "classification"} if classes else {"type": "survival", "event": "event"}
    cohort = {"table": "cohort.csv", "features": "features"}
    config = load_config({"output": str(folder), "cohort": cohort, "task": task} | settings)
    cases, truths = made_up_cases(slides, classes, rng)
    splits, folds = make_folds(list(cases.values()), config.cv), []
    for variant in config.variants:
        for model in variant.config.chosen_models:
            noise, swept = rng.uniform(0.2, 0.9), variant.swept.get(model.label)
            for split in splits:
                logits = {s: 2 * t + rng.normal(0, 2 * noise, len(t)) for s, t in truths.items()}
                result = _result(config, classes, cases, logits, split, model, rng)
                folds.append(replace(result, swept=swept))
    plan = SimpleNamespace(config=config, cases=cases, left_out={}, store=Store(folder))
    return plan, folds + winners(folds)


def _result(config, classes, cases, logits, split, model, rng):
    train, val, test = (
        Scored([cases[s] for s in slides], np.array([logits[s] for s in slides], np.float32))
        for slides in map(split.slides, ROLES)
    )
    task = fit_task(config.task, classes, train.cases)
    calibration = task.calibrate(train, val)
    forecast = task.forecast(test, train, calibration)

    def measured(forecast):
        found = forecast.measure(np.ones((len(forecast.rows), 1)))
        return {n: float(found[n][0]) if np.isfinite(found[n][0]) else None for n in task.headline}

    epochs = np.arange(EPOCHS)
    falling = 0.1 + 0.6 * np.exp(-epochs / 30)
    rising = falling + epochs / 600 + rng.normal(0, 0.02, EPOCHS)
    history = [{"train_task_loss": a, "val_loss": b} for a, b in zip(falling, rising, strict=True)]
    return FoldResult(
        *(split, FoldJob(None, "", model, None, None, task, None, {}), None, None, {}, None),
        *(test, forecast, measured(forecast), measured(task.forecast(val, train, calibration))),
        *(calibration, history, int(rising.argmin()) + 1),
    )


def summary_of(plan, folds):
    summary = results.summarise(plan, folds, results.public_config(plan.config))
    return summary | {"mistakes": {}, "seconds": {"embed": 9000.0, "train": 1500.0}}
