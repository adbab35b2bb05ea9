"""Inputs and results in a real S3-compatible store."""

import csv
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gigamil.data import output_lock
from gigamil.data.cache import Cache
from gigamil.data.errors import InputError
from gigamil.data.files import list_files
from gigamil.data.identity import Identities
from gigamil.data.paths import file_sizes, remove_tree
from gigamil.data.store import copy_whole, write_bytes
from gigamil.jobs.cli import main
from support.cohorts import feature_cohort, upload
from support.nodes import driver, ends_with, mlflow_runs, nodes
from support.servers import SECRET, free_ports

ODD_NAMES = ["a b#c.svs", "what?.svs", "[1]*.svs", "100%25.svs", "x::y.svs", "sub/é+.svs"]


def remote_table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_names_stay_text(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("GIGAMIL_CACHE", str(tmp_path))
    for name in [*ODD_NAMES, ".hidden.svs"]:
        write_bytes(bucket / "odd" / name, name.encode())
    write_bytes(bucket / "odd-one" / "out.svs", b"")
    copied = []
    for path in list_files(bucket / "odd", [".svs"], "slides"):
        with Cache().file(str(path), path) as local:
            copied.append(local.read_text())
    assert sorted(copied) == sorted(ODD_NAMES)
    remove_tree(bucket / "odd")
    assert not file_sizes(bucket / "odd") and file_sizes(bucket / "odd-one")


def test_a_copy_is_the_same_slide_and_a_replaced_one_is_not(bucket, tmp_path, rng):
    (tmp_path / "a").write_bytes(rng.bytes(5 << 20))
    copy_whole(tmp_path / "a", bucket / "a")
    identities = Identities(tmp_path / "memory")
    assert identities.sampled([bucket / "a"]) == identities.sampled([tmp_path / "a"])
    write_bytes(bucket / "a", rng.bytes(5 << 20))
    assert identities.sampled([bucket / "a"]) != identities.sampled([tmp_path / "a"])


def test_the_cache_stays_within_its_size_and_keeps_what_is_in_use(bucket, tmp_path, monkeypatch):
    monkeypatch.setenv("GIGAMIL_CACHE", str(tmp_path))
    for number in range(6):
        write_bytes(bucket / "cached" / f"{number}.mrxs", bytes([number]) * 1000)
        write_bytes(bucket / "cached" / str(number) / "data", bytes([number]) * 9000)

    def use(number):
        slide, data = bucket / "cached" / f"{number}.mrxs", bucket / f"cached/{number}/data"
        with Cache(25e-6).file(str(number), slide, [data]) as path:
            threading.Event().wait(0.05)
            with_others = len(list(tmp_path.glob("*/.size")))
            assert (path.with_suffix("") / "data").read_bytes() == bytes([number]) * 9000
            return with_others

    with ThreadPoolExecutor(4) as pool:
        assert max(pool.map(use, [0, 0, 1, 2, 3, 0, 4, 5, 1, 1, 2, 0])) == 2
    with (
        pytest.raises(InputError, match=r"cluster\.cache_gb"),
        Cache(1e-7).file("large", bucket / "cached" / "0.mrxs"),
    ):
        pass


def test_an_output_is_held_by_one_run_and_a_dead_one_lets_go(bucket, monkeypatch):
    monkeypatch.setattr(output_lock, "BEAT_SECONDS", 0.2)
    monkeypatch.setattr(output_lock, "STALE_SECONDS", 3)
    with output_lock.holding(bucket / "held") as confirm:
        with pytest.raises(InputError, match="another run"), output_lock.holding(bucket / "held"):
            pass
        confirm()
    write_bytes(bucket / "held" / ".lock", b"of a run that was killed")
    with output_lock.holding(bucket / "held") as confirm:
        confirm()
    assert not file_sizes(bucket / "held")


def test_a_store_that_fails_is_named_and_no_slide_is_blamed(bucket, tmp_path):
    config = feature_cohort(tmp_path) | {"output": "s3://lab/failing"}
    faults = {
        "no credentials": {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
        "signature": {"AWS_SECRET_ACCESS_KEY": "wrong"},
        "Could not connect": {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{free_ports(1)[0]}"},
    }
    for cause, environment in faults.items():
        environment |= {"AWS_MAX_ATTEMPTS": "1", "HOME": str(tmp_path)}
        with driver(tmp_path, config, environment=environment) as started:
            (line,) = ends_with(1, started).splitlines()
        assert cause in line
    with driver(tmp_path, config | {"output": "s3://absent/run"}) as started:
        assert "no bucket 'absent'" in ends_with(2, started)


def test_nodes_on_an_object_store_match_one_machine(bucket, undisturbed, tmp_path, capsys):
    home, out = bucket / "a cohort", bucket / "a cohort" / "out"
    upload(undisturbed.folder, home, "slides", "patches")
    private = tmp_path / "driver-only"
    upload(undisturbed.folder, private, "cohort.csv", "encoder.safetensors")
    paths = [f"cohort.slides={home}/slides", f"weak.patches={home}/patches", f"output={out}"]
    paths += [
        f"cohort.table={private}/cohort.csv",
        f"encoder.weights={private}/encoder.safetensors",
    ]
    with nodes(2) as cluster:
        environment = cluster.environment | {"GIGAMIL_CACHE": str(tmp_path / "cache")}
        with driver(tmp_path, undisturbed.config, *paths, environment=environment) as started:
            ends_with(0, started)
    assert remote_table(out / "results" / "predictions.csv") == undisturbed.predictions
    assert not (tmp_path / "cache").exists()
    with driver(tmp_path, undisturbed.config, *paths) as started:
        assert "nothing was computed" in ends_with(0, started)
    copy_whole(out / "mlflow.db", tmp_path / "mlflow.db")
    assert len(mlflow_runs(f"sqlite:///{tmp_path}/mlflow.db", "faults")) == 7
    names = file_sizes(out)
    assert any(name.startswith("mlartifacts/") for name in names)
    assert any(name.startswith("models/tod_mil/banks/") for name in names)
    assert not any(SECRET.encode() in (out / name).read_bytes() for name in names)
    assert main(["clean", str(out)]) == 0 and "Every result is in use" in capsys.readouterr().out


def test_two_runs_on_feature_files_share_a_store_at_once(bucket, tmp_path):
    config, home = feature_cohort(tmp_path), bucket / "from features"
    upload(tmp_path, home, "cohort.csv", "features")
    write_bytes(home / "features" / "s05.h5", b"cut short")
    config |= {"store": f"{home}/store", "select": {"top_k": 3, "super_patch": 2}}
    config["cohort"] = {"table": f"{home}/cohort.csv", "features": f"{home}/features"}
    with (
        driver(tmp_path, config, f"output={home}/a", "--until", "select") as first,
        driver(tmp_path, config, f"output={home}/b", "--until", "select") as second,
    ):
        for started in (first, second):
            assert "s05: its feature file cannot be read" in ends_with(3, started)
    selections = [name for name in file_sizes(home / "store" / "selections") if "result" in name]
    assert len(selections) == 2 * 23
