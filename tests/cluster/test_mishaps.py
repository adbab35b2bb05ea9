"""What can go wrong around a run on one machine."""

import os
import signal
import subprocess
from contextlib import ExitStack, suppress

import psutil
import pytest

from gigamil.jobs.cli import main
from support.cohorts import feature_cohort, read_table
from support.nodes import driver, ends_with, mlflow_runs
from support.servers import free_ports, mlflow_server, wait_for


def alive(processes):
    found = []
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            found += [each] if each.status() != psutil.STATUS_ZOMBIE else []
    return found


def test_a_second_run_is_refused_and_ctrl_c_leaves_no_process(undisturbed, tmp_path, capsys):
    store = undisturbed.folder / "out"
    config = undisturbed.config | {"output": str(tmp_path / "out"), "store": str(store)}
    with driver(tmp_path, config, "train={epochs: 100000, patience: 100000}") as started:
        wait_for(lambda: (tmp_path / "out" / "run.log").exists())
        with driver(tmp_path, config) as second:
            assert "another run is writing" in ends_with(2, second)
        wait_for(lambda: list(store.glob("folds/*/checkpoint.safetensors")))
        family = psutil.Process(started.pid).children(recursive=True)
        os.killpg(started.pid, signal.SIGINT)
        assert "interrupted" in ends_with(130, started)
        assert len(family) > 4 and wait_for(lambda: not alive(family), 30)
    assert main(["clean", str(store), "--remove"]) == 2
    assert "was interrupted" in capsys.readouterr().err
    with driver(tmp_path, config) as started:
        assert "nothing was computed" in ends_with(0, started)
    assert main(["clean", str(store)]) == 0 and list(store.glob("folds/*/checkpoint*"))
    assert main(["clean", str(store), "--remove"]) == 0
    assert len(list(store.glob("folds/*"))) == 4
    with driver(tmp_path, config) as started:
        assert "nothing was computed" in ends_with(0, started)
    assert read_table(tmp_path / "out" / "results" / "predictions.csv") == undisturbed.predictions


def test_a_full_disk_leaves_no_half_result(undisturbed, tmp_path):
    small, saved, namespace = tmp_path / "small", tmp_path / "saved", ["unshare", "-rm", "sh", "-c"]
    small.mkdir()
    mount = 'mount -t tmpfs -o size=3800k none "$0"'
    if subprocess.run([*namespace, mount, small]).returncode:
        pytest.skip("needs unprivileged mount namespaces")
    script = f'{mount} && saved="$1" && shift && "$@"; s=$?; cp -r "$0" "$saved"; exit $s'
    config = undisturbed.config | {"output": str(tmp_path / "out"), "store": str(small)}
    with driver(tmp_path, config, before=[*namespace, script, small, saved]) as started:
        printed = ends_with(1, started)
    assert "No space left" in printed and "Traceback" not in printed
    assert list(saved.glob("tiles/*/*.tar"))
    with driver(tmp_path, config | {"store": str(saved)}) as started:
        ends_with(0, started)
    assert read_table(tmp_path / "out" / "results" / "predictions.csv") == undisturbed.predictions


def test_an_mlflow_server_that_is_down_for_a_while_loses_nothing(tmp_path):
    (port,) = free_ports(1)
    uri, results = f"http://me:a-password@127.0.0.1:{port}", tmp_path / "out" / "results"
    config = feature_cohort(tmp_path) | {"tracking": {"uri": uri}}
    with ExitStack() as stack:
        with mlflow_server(tmp_path / "server", port):
            started = stack.enter_context(driver(tmp_path, config))
            wait_for((results / "slides.csv").exists)
        wait_for(lambda: "Results:" in started.log.read_text() or started.poll())
        assert (results / "predictions.csv").exists() and started.poll() is None
        with mlflow_server(tmp_path / "server", port):
            printed = ends_with(0, started)
            runs = mlflow_runs(uri, "out")
    assert "MLflow does not answer" in printed
    assert [run.info.status for run in runs] == ["FINISHED"] * 4
    assert sum("auc" in run.data.metrics for run in runs) == 3
    with driver(tmp_path, config, "tracking.wait_minutes=0") as started:
        printed += ends_with(1, started)
    assert "run it again to record them" in printed
    written = [path for top in ("out", "server") for path in (tmp_path / top).rglob("*.*")]
    assert not any(b"a-password" in path.read_bytes() for path in written if path.is_file())
    assert "a-password" not in printed
