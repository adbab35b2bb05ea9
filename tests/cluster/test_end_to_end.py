"""The mosaic cohort from an object store, through `gigamil submit`, to an MLflow server."""

import csv
import os
import subprocess
import sys

import yaml

from gigamil.data.store import copy_whole
from gigamil.jobs.tracking_store import mlflow_client
from support.cohorts import SMALL_DGR, SMALL_TOD, small_encoder, upload
from support.nodes import GIGAMIL, mlflow_runs
from support.ray_head import ray_head
from support.servers import SECRET, free_ports, mlflow_server


def test_from_the_object_store_to_the_dashboard(shared, bucket, tmp_path):
    tool, home = shared.parent / "tools" / "mosaic.py", bucket / "mosaic"
    subprocess.run([sys.executable, tool, tmp_path / "m", "--slides=16", "--side=1800"], check=True)
    min((tmp_path / "m" / "slides").iterdir()).write_bytes(b"cut short")
    upload(tmp_path / "m", home, "cohort.csv", "slides", "patches")
    copy_whole(tmp_path / small_encoder(tmp_path)["weights"], home / "encoder.safetensors")
    (port,) = free_ports(1)
    uri = f"http://127.0.0.1:{port}"
    config = {
        "output": f"{home}/submitted",
        "cohort": {"table": f"{home}/cohort.csv", "slides": f"{home}/slides"},
        "task": {"type": "classification", "positive": "tumor"},
        "encoder": {"name": "test_resnet", "weights": f"{home}/encoder.safetensors"},
        "weak": {
            "patches": f"{home}/patches",
            "mpp": 0.495,
            "positive": "TUMOR",
            "method": "probe",
        },
        "select": {"top_k": 6, "super_patch": 4},
        "models": [SMALL_TOD, SMALL_DGR],
        "cv": {"folds": 2},
        "train": {"epochs": 2},
        "tracking": {"uri": uri},
    }
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    with mlflow_server(tmp_path / "server", port), ray_head() as head:
        done = subprocess.run(
            [GIGAMIL, "submit", tmp_path / "run.yaml", "--address", head.address],
            env=os.environ | head.environment,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        runs = {run.info.run_name: run for run in mlflow_runs(uri, "submitted")}
        client, parent = mlflow_client(uri), runs["submitted"]
        table = client.download_artifacts(parent.info.run_id, "predictions.csv", tmp_path)
    assert "Left out: 1 of 16" in done.stdout and SECRET not in done.stdout + done.stderr
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 7
    assert 0 <= runs["tod_mil"].data.metrics["auc"] <= 1 and parent.data.metrics["slides"] == 15
    rows = list(csv.DictReader((tmp_path / table).read_text().splitlines()))
    assert len(rows) == 2 * 15
