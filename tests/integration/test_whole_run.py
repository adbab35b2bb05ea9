"""One run of the real command, traced in a network namespace, and what it leaves behind."""

import ipaddress
import json
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
import yaml

from gigamil.data.features import read_bag
from gigamil.data.store import read_arrays
from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.jobs import run
from gigamil.jobs.tracking_store import mlflow_client
from gigamil.models.mil import MODEL_CONFIGS, Bags, Sizes
from support import formats
from support.cohorts import read_table, row, slide_cohort, write_table

HOSTILE = {"s00": "=1+1", "s01": "<b>[red]x.y", "s02": "../up"}
BAD = {"blank": "no tissue", "corrupt": "corrupt", "empty": "empty", "lost": "no file"}
# A route to the outside, so that anything that tried to take it would get as far as its socket.
NETWORK = (
    "ip link set lo up && ip link add out type veth peer name end && ip link set out up && "
    'ip address add 192.0.2.1/24 dev out && ip route add default dev out && exec "$@"'
)


def tracing(trace):
    namespace = ["unshare", "--map-root-user", "--net", "sh", "-c", NETWORK, "sh"]
    calls = "trace=bind,listen,connect,sendto,sendmsg,sendmmsg"
    command = [*namespace, "strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", trace]
    works = shutil.which("unshare") and not subprocess.run([*command, "true"]).returncode
    return command if works else []


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a run 100%")
    config, slides = slide_cohort(folder, 14), folder / "slides"
    rows = [row(number) for number in range(18)]
    for each, name in zip(rows, [*HOSTILE.values(), *[None] * 11, *BAD], strict=True):
        if each["slide_id"] in ("s00", "s01"):
            (slides / f"{each['slide_id']}.svs").rename(slides / f"{name}.svs")
        each["slide_id"] = name or each["slide_id"]
    rows.append(row(2))
    rows[2]["label"] = ""
    write_svs(slides / "blank.svs", np.full((512, 512, 3), 240, np.uint8), 0.5)
    write_svs(slides / "corrupt.svs", draw_slide(512, True, np.random.default_rng(1)), 0.5)
    formats.damage_tile(slides / "corrupt.svs", 1)
    (slides / "empty.svs").touch()
    write_table(folder / "cohort.csv", rows)
    (folder / "run.yaml").write_text(yaml.safe_dump(config))
    command = [Path(sys.executable).with_name("gigamil"), "run", folder / "run.yaml"]
    tracer = tracing(folder / "trace")
    done = subprocess.run([*tracer, *command], capture_output=True, text=True, timeout=600)
    assert done.returncode == 3, done.stderr + (folder / "out" / "run.log").read_text()
    # Later runs leave out the corrupt slide, which every run tries again.
    mended = write_table(folder / "mended.csv", [r for r in rows if r["slide_id"] not in BAD])
    shutil.copytree(folder / "out", folder / "first")
    return SimpleNamespace(
        folder=folder,
        out=folder / "first",
        done=done,
        traced=bool(tracer),
        config=config | {"cohort": config["cohort"] | {"table": str(mended)}},
    )


def results(out, name):
    return read_table(out / "results" / name)


def test_a_local_run_stays_on_loopback(first):
    if not first.traced:
        pytest.skip("needs strace, ip and unprivileged network namespaces")
    trace = (first.folder / "trace").read_text()
    addresses = re.findall(r'(\w+)\(\d+, .*?inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace)
    assert {"bind", "connect"} <= {call for call, _ in addresses}
    outside = {
        (call, address)
        for call, address in addresses
        if not ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback
    }
    assert outside == set()


def test_the_terminal_shows_progress_and_results_only(first):
    assert first.done.stderr == ""
    assert re.search(r"embed +\d+ tiles, [\d.]+/(s|min)", first.done.stdout)
    assert re.search(r"tod_mil +\d\.\d{3} ± \d\.\d{3}", first.done.stdout)
    assert "out/results" in first.done.stdout and "INFO" not in first.done.stdout
    assert "Started a local Ray" in (first.out / "run.log").read_text()


def test_bad_slides_are_named_and_the_others_finish(first):
    slides = {each["slide_id"]: each for each in results(first.out, "slides.csv")}
    report = (first.out / "results" / "report.html").read_text()
    for slide, cause in (BAD | {"../up": "no label"}).items():
        assert slides[slide]["status"] == "failed" and cause in slides[slide]["reason"]
        assert f"<td>{slide}</td>" in report and f"{slide}: " in first.done.stdout
    assert sum(each["status"] == "ok" for each in slides.values()) == 14
    assert report.count('alt="The slide"') == 16


def test_ids_stay_text(first):
    assert {"'=1+1", "<b>[red]x.y"} <= {
        r["slide_id"] for r in results(first.out, "predictions.csv")
    }
    assert "<b>" not in (first.out / "results" / "report.html").read_text()


def test_each_slide_is_tested_once_by_each_model(first):
    predictions = results(first.out, "predictions.csv")
    columns = "model seed fold slide_id patient_id label prob_normal prob_tumor"
    assert list(predictions[0]) == columns.split()
    tested = [
        (r["fold"], r["slide_id"]) for r in results(first.out, "splits.csv") if r["role"] == "test"
    ]
    assert len({slide for _, slide in tested}) == len(tested) == 14
    for model in ("tod_mil", "dgr_mil"):
        assert [(r["fold"], r["slide_id"]) for r in predictions if r["model"] == model] == tested


def test_tars_and_features_agree(first):
    slide = next(each for each in results(first.out, "slides.csv") if each["slide_id"] == "s05")
    with (
        tarfile.open(Path(slide["tars"]) / "00000.tar") as tar,
        h5py.File(slide["features"]) as file,
    ):
        places = [json.load(tar.extractfile(m)) for m in tar if m.name.endswith(".json")]
        assert [[p["x"], p["y"]] for p in places] == file["coords"][()].tolist()
        assert len(file["features"]) == int(slide["tiles"])
    assert slide["features"].endswith("/s05.h5")


def test_a_saved_model_gives_its_stored_prediction(first):
    folder = first.out / "models" / "dgr_mil"
    saved = json.loads((folder / "model.json").read_text())
    model = MODEL_CONFIGS["dgr_mil"](**saved["model"]).build(Sizes(**saved["sizes"])).eval()
    weights = read_arrays(folder / saved["folds"][1]["weights"])
    model.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    last = results(first.out, "predictions.csv")[-1]
    (path,) = (
        r["features"] for r in results(first.out, "slides.csv") if r["slide_id"] == last["slide_id"]
    )
    chance = model(Bags.of([read_bag(Path(path))])).logits_BC.softmax(1)[0, 1].item()
    assert chance == pytest.approx(float(last["prob_tumor"]), abs=1e-5)
    assert (folder / saved["encoder"] / "model.safetensors").exists()


def mlflow_runs(uri, experiment):
    client = mlflow_client(uri)
    return client, client.search_runs([client.get_experiment_by_name(experiment).experiment_id])


def test_mlflow_has_the_tree_of_runs(first):
    client, runs = mlflow_runs(f"sqlite:///{first.out}/mlflow.db", "out")
    names = {each.info.run_id: each.info.run_name for each in runs}
    parents = {r.info.run_name: names.get(r.data.tags.get("mlflow.parentRunId")) for r in runs}
    assert len(runs) == 7 and {each.info.status for each in runs} == {"FINISHED"}
    assert (parents["dgr_mil, seed 0, fold 1"], parents["dgr_mil"], parents["out"]) == (
        "dgr_mil",
        "out",
        None,
    )
    by_name = {each.info.run_name: each for each in runs}
    summary = json.loads((first.out / "results" / "summary.json").read_text())
    auc = summary["models"]["tod_mil"]["metrics"]["auc"]["mean"]
    assert by_name["tod_mil"].data.metrics["auc"] == auc
    assert by_name["out"].data.params["version.deepspeed"] == summary["versions"]["deepspeed"]
    curve = client.get_metric_history(by_name["tod_mil, seed 0, fold 0"].info.run_id, "val_loss")
    assert sorted(point.step for point in curve) == [1, 2, 3]
    assert "report.html" in {
        file.path for file in client.list_artifacts(by_name["out"].info.run_id)
    }


def test_only_what_changed_is_done_again(first, ray_started, monkeypatch):
    survival = ["task={type: survival, event: event}", "weak.positive=[tumor, stroma]"]
    assert set(run(first.config, survival).seconds) - {"explain"} == {"select", "train"}
    assert 0 < float(results(first.folder / "out", "predictions.csv")[0]["survival_4"]) < 1
    uri = f"sqlite:///{first.folder}/out/mlflow.db"
    changed = run(first.config, [*survival, "models.1.train.epochs=2"])
    assert set(changed.seconds) - {"explain"} == {"train"}
    before = len(mlflow_runs(uri, "out")[1])
    # As if it were alone on this machine, where it would have to start a Ray of its own.
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.delattr("gigamil.distributed.cluster.Cluster.start")
    predictions = first.folder / "out" / "results" / "predictions.csv"
    written = predictions.read_text()
    for lost in (None, predictions):
        if lost:
            lost.unlink()
        assert run(first.config, [*survival, "models.1.train.epochs=2"]).seconds == {}
        assert len(mlflow_runs(uri, "out")[1]) == before and predictions.read_text() == written


def test_worker_count_and_keeping_tars_change_no_result(first, tmp_path):
    """In a process of its own, with one worker and no stored tars."""
    overrides = [f"output={tmp_path}", "tiling.keep=false", "cluster.cpus=1"]
    command = [
        Path(sys.executable).with_name("gigamil"),
        "run",
        first.folder / "run.yaml",
        *overrides,
    ]
    assert subprocess.run(command, capture_output=True, timeout=600).returncode == 3
    assert results(tmp_path, "predictions.csv") == results(first.out, "predictions.csv")
    assert not list(tmp_path.rglob("*.tar"))
