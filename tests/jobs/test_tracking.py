"""What MLflow is told, and how a run says to open it. cluster/test_dashboard.py has the browser."""

import json
import subprocess
import sys

import pytest

from gigamil.jobs import run
from gigamil.jobs.config import load_config
from gigamil.jobs.tracking import tracking
from gigamil.jobs.tracking_store import mlflow_client
from gigamil.jobs.tracking_view import opening_lines, view_tags
from support.cohorts import feature_cohort
from support.tracked import train_here


def test_a_models_row_has_its_settings_figures_and_model(tmp_path, monkeypatch):
    train_here(monkeypatch)
    config = feature_cohort(tmp_path) | {"train": {"epochs": 1}, "sweep": {"select.top_k": [2, 4]}}
    config["models"] = ["abmil", {"name": "abmil", "id": "top", "bag": "selected"}]
    (figures := tmp_path / "out" / "results" / "figures").mkdir(parents=True)
    (figures / "mine.svg").write_text("<svg/>")
    summary = run(config).summary

    client = mlflow_client(uri := f"sqlite:///{tmp_path}/out/mlflow.db")
    runs = {each.info.run_name: each for each in client.search_runs(["1"])}
    chosen = {label: runs[label].data.params.get("select.top_k") for label in summary["models"]}
    assert chosen == {"abmil": None, "top.top_k_2": "2", "top.top_k_4": "4"} | {
        "top.best": "fold's best"
    }
    assert runs["top.best"].data.params["cv.folds"] == "2"
    for label, model in summary["models"].items():
        metrics = runs[label].data.metrics
        assert [metrics["f1_low"], metrics["f1_high"]] == model["metrics"]["f1"]["interval"]
    attached = client.list_artifacts(runs["out"].info.run_id, "figures")
    assert "figures/mine.svg" in [file.path for file in attached]

    from mlflow import pyfunc

    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    model = pyfunc.load_model(f"runs:/{runs['top.top_k_4'].info.run_id}/model")
    found = model.predict([str(tmp_path / "features" / "s01.h5")])
    assert found["slide_id"].tolist() == ["s01"] and len(client.search_logged_models(["1"])) == 3

    monkeypatch.setitem(sys.modules, "mlflow", None)  # A run with nothing to do never imports it.
    with tracking(load_config(config), print) as tracker:
        assert "/#/experiments/1/runs?" in tracker.how_to_open()


def test_the_view_shows_what_the_models_name_does_not_tell():
    rows = [
        {"model.name": "a", "model.width": "1", "encoder.name": "x", "cv.folds": "4"},
        {"model.name": "b", "model.width": "2", "encoder.name": "y", "select.top_k": "9"},
        {"model.name": "b", "model.width": "2", "encoder.name": "y", "select.top_k": "9"}
        | {"weak.method": "probe"},
    ]
    view = json.loads(view_tags(["auc"], rows)["mlflow.sharedViewState.gigamil"])
    shown = [column.split("`")[1] for column in json.loads(view["state"])["selectedColumns"]]
    assert shown == ["auc", "auc_low", "auc_high", "model.name", "encoder.name", "weak.method"]


def configured(**settings):
    cohort = {"table": "table.csv", "features": "features"}
    return load_config(
        {"output": "out", "cohort": cohort, "task": {"type": "classification"}} | settings
    )


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:a/hunter2@lab.example/ml/", " https://lab.example/ml/#/experiments/7/runs?"),
        ("http://lab.example:5000?token=hunter2", " http://lab.example:5000/#/experiments/7/"),
        ("postgresql://me@db.example/mlflow?password=hunter2", '--backend-store-uri "$URI"'),
    ],
)
def test_no_password_is_shown(uri, shown):
    lines = opening_lines(configured(tracking={"uri": uri}), "7")
    assert shown in lines and "hunter2" not in lines


def test_a_remote_database_is_fetched_before_it_is_served(tmp_path, monkeypatch):
    python = tmp_path / "my env" / "python"
    python.parent.mkdir()
    python.write_text('#!/bin/sh\nprintf "%s\\n" "$AWS_EC2_METADATA_DISABLED" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    command = opening_lines(configured(output="s3://lab/Zoë's run"), "1").splitlines()[1]
    words = subprocess.check_output(command, shell=True, text=True, env={}).splitlines()
    assert (words[0], words[3]) == ("true", "s3://lab/Zoë's run/mlflow.db")
    assert words[-1] == f"sqlite:///{words[4]}"
