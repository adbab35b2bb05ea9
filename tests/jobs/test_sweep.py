from pathlib import Path

import pytest

from gigamil.data.errors import InputError
from gigamil.jobs import run
from gigamil.jobs.config import load_config
from support.cohorts import SMALL_DGR, SMALL_TOD, feature_cohort, read_table, write_table

SWEEP = {"train.learning_rate": [1e-9, 0.02], "select.top_k": [3, 5]}


@pytest.fixture
def config(tmp_path, without_ray):
    config = feature_cohort(tmp_path, 32) | {"models": [SMALL_TOD, SMALL_DGR], "sweep": SWEEP}
    config["cohort"]["split"] = "split"
    return config | {"train": {"epochs": 3, "optimizer": "adamw"}}


def chances(config, model):
    rows = read_table(Path(config["output"], "results", "predictions.csv"))
    return [(row["fold"], row["prob_tumor"]) for row in rows if row["model"] == model]


def winners(summary):
    return {m: [f["won"] for f in s["folds"]] for m, s in summary["models"].items() if "best" in m}


def test_a_sweep_shares_work_and_picks_on_validation_patients_alone(config, tmp_path):
    summary, out = run(config).summary, Path(config["output"])
    assert list(summary["sweep"])[:2] == [
        "tod_mil.learning_rate_1e-09.top_k_3",
        "dgr_mil.learning_rate_1e-09",
    ]
    counts = {kind: len(list((out / kind).iterdir())) for kind in ("weak", "folds", "models")}
    assert counts == {"weak": 2, "folds": 2 * (4 + 2), "models": 4 + 2}
    assert winners(summary)["dgr_mil.best"] == ["dgr_mil.learning_rate_0.02"] * 2
    best = chances(config, "dgr_mil.best")

    alone = config | {"sweep": None, "output": str(tmp_path / "alone"), "store": str(out)}
    assert set(run(alone, ["train.learning_rate=0.02", "select.top_k=5"]).seconds) <= {"explain"}
    assert chances(alone, "dgr_mil") == best

    rows = read_table(tmp_path / "cohort.csv")
    for row in (row for row in rows if row["split"] == "test"):
        row["label"] = "normal" if row["label"] == "tumor" else "tumor"
    write_table(tmp_path / "cohort.csv", rows)
    flipped = run(config)
    assert set(flipped.seconds) <= {"explain"} and winners(flipped.summary) == winners(summary)


def test_a_model_is_varied_only_by_what_can_change_it(config):
    overrides = ["sweep=", "sweep.models.0.layers=[0, 1]", "sweep.select.rule=[plain]"]
    labels = [list(each.swept) for each in load_config(config, overrides).variants]
    assert labels == [["tod_mil.layers_0.rule_plain", "dgr_mil"], ["tod_mil.layers_1.rule_plain"]]


@pytest.mark.parametrize(
    ("sweep", "cause"),
    [
        ({"cv.folds": [2, 3]}, "can be compared"),
        ({"train.epochs": [1, 0]}, "sweep: train.epochs"),
        ({"train.epoch": [1]}, "did you mean 'epochs'"),
        ({"train.epochs": 5}, "sweep.train.epochs"),
        (dict.fromkeys(["train.epochs", "train.batch"], tuple(range(1, 99))), "past the limit"),
    ],
)
def test_a_bad_sweep_is_refused(config, sweep, cause):
    with pytest.raises(InputError, match=cause):
        load_config(config | {"sweep": sweep})
