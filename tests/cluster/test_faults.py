"""On three nodes, something is killed in every stage, just as a result is about to appear."""

import json
import os
import signal
import sqlite3
import tarfile
from contextlib import closing, suppress

import pytest

from support.cohorts import read_table
from support.nodes import driver, ends_with, nodes
from support.servers import wait_for

STAGES = {
    "tissue": "*/surveys/*/result.json",
    "tile": "*/tiles/*.tar",
    "embed": "*/features/*/parts-*",
    "weak": "*/weak/*/result.json",
    "score": "*/scores/*/parts-*",
    "select": "*/selections/*/result.json",
    "train": "*/folds/*/checkpoint.safetensors",
}


@pytest.fixture(scope="module")
def cluster():
    with nodes(2) as started:
        yield started


def tile_keys(store):
    keys = []
    for path in store.glob("tiles/*/*.tar"):
        with tarfile.open(path) as tar:
            keys += tar.getnames()
    return sorted(keys)


def statuses(out):
    with closing(sqlite3.connect(out / "mlflow.db")) as database, suppress(sqlite3.Error):
        return [status for (status,) in database.execute("SELECT status FROM runs")]
    return []


def assert_nothing_was_lost(out, undisturbed):
    assert read_table(out / "results" / "predictions.csv") == undisturbed.predictions
    assert tile_keys(out) == sorted(set(tile_keys(undisturbed.folder / "out")))
    assert statuses(out) == ["FINISHED"] * 7
    folds = [json.loads(path.read_text()) for path in out.glob("folds/*/result.json")]
    assert any(fold["resumed_after"] for fold in folds)
    assert not list(out.glob("folds/*/checkpoint*"))


@pytest.mark.parametrize("victim", ["worker", "node"])
def test_a_run_outlives_its_workers(victim, cluster, undisturbed, tmp_path):
    config = undisturbed.config | {"output": str(tmp_path / "out")}
    # A piece is tiled before it is embedded, so that trap is set once the first has sprung.
    for stage in STAGES.keys() - {"embed"}:
        cluster.set_trap(stage, STAGES[stage])
    with driver(tmp_path, config, environment=cluster.environment) as started:
        for stage in STAGES:
            worker = cluster.caught(stage, started)
            if stage == "tile":
                cluster.set_trap("embed", STAGES["embed"])
            if victim == "worker":
                os.kill(worker, signal.SIGKILL)
            else:
                cluster.kill_node_of(worker)
                cluster.add()
        ends_with(0, started)
    for stage in STAGES:
        cluster.release(stage)
    assert_nothing_was_lost(tmp_path / "out", undisturbed)


def test_a_killed_driver_goes_on_where_it_was(cluster, undisturbed, tmp_path):
    config = undisturbed.config | {"output": str(tmp_path / "out")}
    for stage, pattern in STAGES.items():
        cluster.set_trap(stage, pattern)
        with driver(tmp_path, config, environment=cluster.environment) as started:
            cluster.caught(stage, started)
            if stage == "train":  # The other worker's folds open the runs.
                wait_for(lambda: "RUNNING" in statuses(tmp_path / "out"))
            started.kill()
        cluster.release(stage)
    with driver(tmp_path, config, environment=cluster.environment) as started:
        assert "embed" not in ends_with(0, started)
    assert_nothing_was_lost(tmp_path / "out", undisturbed)
