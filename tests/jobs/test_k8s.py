import re
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from gigamil.data.errors import InputError
from gigamil.distributed.job_client import JobClient
from gigamil.jobs.carried import carried_text
from gigamil.jobs.cli import main
from gigamil.jobs.config import load_config
from gigamil.jobs.k8s import ray_job_manifest
from gigamil.jobs.submit import entrypoint

ROOT = Path(__file__).resolve().parents[2]
IMAGE = "registry.example:5000/lab/gigamil:0.1.0"
CONFIG = """
output: /data/runs/nodes
cohort: {table: /data/cohort.csv, slides: /slides}
task: {type: classification}
cluster:
  volumes: [{claim: work, path: /data}, {claim: archive, path: /slides, read_only: true}]
"""
AWKWARD = 'it\'s "$(id)" `id` ${HOME} $$ %s \\n #: µ\n- no'


@pytest.fixture
def path(tmp_path):
    (tmp_path / "run.yaml").write_text(CONFIG)
    return tmp_path / "run.yaml"


@pytest.fixture
def job(path):
    return lambda *overrides: yaml.safe_load(ray_job_manifest(path, overrides, IMAGE))


def carried(manifest):
    head = manifest["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    return yaml.safe_load(head["metadata"]["annotations"]["gigamil/config"])


def groups(manifest):
    specs = manifest["spec"]["rayClusterSpec"]["workerGroupSpecs"]
    return {spec["groupName"]: spec for spec in specs}


def test_the_command_prints_a_job_that_scales_from_zero_and_cleans_up(path, capsys):
    assert main(["k8s", str(path), "cluster.gpu_workers={gpus: 2, max: 9}", "--image", IMAGE]) == 0
    manifest = yaml.safe_load(capsys.readouterr().out)
    spec, gpu = manifest["spec"], groups(manifest)["gpu"]
    assert spec["shutdownAfterJobFinishes"]
    assert spec["rayClusterSpec"]["enableInTreeAutoscaling"]
    assert spec["rayClusterSpec"]["authOptions"] == {"mode": "token"}
    assert (gpu["minReplicas"], gpu["maxReplicas"]) == (0, 9)
    assert gpu["template"]["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert "nvidia" not in str(groups(manifest)["cpu"])
    assert carried(manifest)["cluster"]["device"] == "cuda"


@pytest.mark.parametrize("override", ["cluster.device=cpu", "cluster.gpu_workers.max=0"])
def test_a_run_without_gpus_asks_for_none(job, override):
    assert list(groups(job(override))) == ["cpu"]
    assert carried(job(override))["cluster"]["device"] == "cpu"


def test_the_entrypoint_reads_the_file_that_the_annotation_becomes(job):
    spec = job()["spec"]
    head = spec["rayClusterSpec"]["headGroupSpec"]["template"]
    (volume,) = [each for each in head["spec"]["volumes"] if "downwardAPI" in each]
    (item,) = volume["downwardAPI"]["items"]
    mounts = {m["name"]: m["mountPath"] for m in head["spec"]["containers"][0]["volumeMounts"]}
    assert spec["entrypoint"] == f"gigamil run {mounts[volume['name']]}/{item['path']}"
    (annotation,) = head["metadata"]["annotations"]
    assert item["fieldRef"]["fieldPath"] == f"metadata.annotations['{annotation}']"


def test_workers_get_volumes_secrets_and_variables(job):
    manifest = job("cluster.secrets=[store, hub]", "cluster.env.NOTE=$(HOME) for $5")
    pod = groups(manifest)["cpu"]["template"]["spec"]
    container, volumes = pod["containers"][0], {each["name"]: each for each in pod["volumes"]}
    mounts = {m["mountPath"]: m | volumes[m["name"]] for m in container["volumeMounts"]}
    assert mounts["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert mounts["/slides"]["persistentVolumeClaim"] == {"claimName": "archive"}
    assert mounts["/slides"]["readOnly"] and not mounts["/data"]["readOnly"]
    assert container["envFrom"] == [{"secretRef": {"name": name}} for name in ("store", "hub")]
    assert container["env"] == [{"name": "NOTE", "value": "$$(HOME) for $$5"}]


def test_a_config_travels_with_absolute_paths_and_no_defaults(path, tmp_path_factory):
    overrides = [
        *("output=out", "cohort.table=../t.csv", "train.epochs=3", "train.learning_rate=1e-5"),
        "models=[dgr_mil, {name: tod_mil, layers: 2, train: {batch: 4}}]",
        "weak={annotations: outlines, positive: 010}",
        "encoder.args={init_values: 1e-5, dynamic_img_size: true, act: gelu}",
    ]
    before = load_config(path, overrides)
    elsewhere = tmp_path_factory.mktemp("pod") / "config.yaml"
    elsewhere.write_text(carried_text(before))
    after = load_config(elsewhere)
    assert after == before
    assert after.output == path.parent / "out"
    for ours, theirs in zip(after.models, before.models, strict=True):
        assert ours.training(after.train) == theirs.training(before.train)
    assert yaml.safe_load(elsewhere.read_text())["train"] == {"epochs": 3, "learning_rate": 1e-5}


@given(st.text(min_size=1, max_size=200))
@example(AWKWARD)
@example("null")
@example("9" * 200)
@example("a" * 39 + " b")
def test_any_title_stays_text_and_gives_a_legal_name(tmp_path_factory, title):
    path = tmp_path_factory.getbasetemp() / "titled.yaml"
    path.write_text(CONFIG + yaml.safe_dump({"name": title}))
    manifest = yaml.safe_load(ray_job_manifest(path, [], IMAGE))
    assert re.fullmatch(r"[a-z][-a-z0-9]{0,45}[a-z0-9]", manifest["metadata"]["name"])
    assert carried(manifest)["name"] == title
    command = entrypoint(load_config(path)).replace("| gigamil run /dev/stdin", "")
    path.write_bytes(subprocess.run(["sh", "-c", command], capture_output=True).stdout)
    assert load_config(path).name == title


def test_a_run_in_an_object_store_needs_no_cluster_section(job):
    places = {"table": "s3://lab/a b/t [1]#.csv", "slides": "s3://lab/scans:2@x"}
    manifest = job(
        "cluster=", "output=s3://lab/out", *(f"cohort.{k}={v}" for k, v in places.items())
    )
    assert carried(manifest)["cohort"] == places
    container = groups(manifest)["gpu"]["template"]["spec"]["containers"][0]
    assert container["envFrom"] == [{"secretRef": {"name": "object-store", "optional": True}}]


def test_submit_checks_paths_against_volumes_that_it_is_told_of(path, capsys):
    assert main(["submit", str(path), "output=/lost", "--address", "ray://"]) == 2
    assert "output: /lost is on no volume" in capsys.readouterr().err


def test_another_config_is_another_job(job):
    same, again, other = (job(f"train.epochs={n}")["metadata"]["name"] for n in (1, 1, 2))
    assert same == again != other
    assert same.startswith("nodes-")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("output=/home/me/out", "output: /home/me/out is on no volume, so it would be lost"),
        ("store=/database", "store: /database is on no volume"),
        ("output=/data/../out", "output: /out is on no volume"),
        ("output=/slides/out", "output: /slides/out is on the read-only volume archive"),
        ("cohort.table=cohort.csv", "cohort.csv is on no volume, so no pod can see it"),
        ("encoder.weights=/weights/a.pt", "encoder.weights: /weights/a.pt is on no volume"),
        ("tracking.uri=sqlite:///runs.db", "tracking.uri: runs.db is on no volume"),
        ("tracking.uri=http://localhost:5000", "tracking.uri: in a pod that is the pod itself"),
        ("cluster.cpu_workers.min=5", "cluster.cpu_workers: min is 5 but max is 4"),
        ("cluster.head.memory=16GB", "cluster.head.memory: should be 2Gi or more"),
        ("cluster.head.memory=16", "cluster.head.memory: should be 2Gi or more"),
        ("cluster.head.memory=16Mi", "cluster.head.memory: should be 2Gi or more"),
        ("cluster.namespace=My_Lab", "cluster.namespace: should be at most 63"),
        (f"cluster.namespace={'a' * 64}", "cluster.namespace: should be at most 63"),
        ("cluster.secrets=A b", "cluster.secrets.0: should be a Kubernetes name"),
        ("cluster.head.node_selector={a b: c}", "should be a key such as"),
        ("cluster.head.node_selector={a: b c}", "node_selector.a: should be at most 63"),
        ("cluster.volumes.0.path=data", "volumes.0.path: should be an absolute path"),
        ("cluster.volumes.0.path=/opt", "the pods need /opt/gigamil themselves"),
        ("cluster.volumes.0.path=/slides/", "2 are mounted at /slides"),
        ("cluster.user=0", "cluster.user: should be greater than or equal to 1"),
        ("cluster.env.RAY_AUTH_MODE=disabled", "KubeRay sets up the token"),
        ("cluster.device=cuda;cluster.gpu_workers.max=0", "cluster.gpu_workers.max: with 0"),
        ("cluster.device=cpu;cluster.cpu_workers.max=0", "cluster.cpu_workers.max: with 0"),
        ("train.workers_per_fold=5", "5 is more than the 4 that cluster.gpu_workers can hold"),
        ("models=[{name: dgr_mil, train: {workers_per_fold: 33}}];cluster.device=cpu", "the 32"),
    ],
)
def test_what_could_not_work_is_refused(job, overrides, message):
    with pytest.raises(InputError, match=re.escape(message)):
        job(*overrides.split(";"))


@pytest.mark.parametrize("image", ["gigamil", "host:5000/gigamil", "gigamil:latest", "a b:1", ""])
def test_an_image_must_be_pinned(path, image):
    with pytest.raises(InputError, match="--image"):
        ray_job_manifest(path, [], image)
    assert f"gigamil@sha256:{'0' * 64}" in ray_job_manifest(path, [], f"gigamil@sha256:{'0' * 64}")


@pytest.mark.parametrize("command", [["k8s", "--image", IMAGE], ["submit", "--address", "ray://"]])
@pytest.mark.parametrize(
    "override",
    [
        "tracking.uri=https://me:hunter2@mlflow.example",
        "tracking.uri=https://hunter2@mlflow.example",
        "tracking.uri=postgresql://me:a/hunter2@db.example/mlflow",
        "tracking.uri=postgresql://me@db.example/mlflow?sslmode=require&password=hunter2",
        "cluster.env.HTTPS_PROXY=http://me:hunter2@proxy.example",
        "cluster.env.HF_TOKEN=hunter2",
        "cluster.env.AWS_SECRET_ACCESS_KEY=hunter2",
        "cluster.secrets=AWS_SECRET_ACCESS_KEY=hunter2",
        "output=s3://me:hunter2@bucket/out",
    ],
)
def test_a_secret_is_refused_and_not_shown(path, capsys, command, override):
    assert main([*command, str(path), override]) == 2
    out, err = capsys.readouterr()
    assert override.partition("=")[0] in err
    assert "hunter2" not in out + err


def test_what_only_resembles_a_secret_passes(job):
    uri = "postgresql://me@db.example:5432/mlflow?sslmode=require"
    config = carried(job(f"tracking.uri={uri}", "cluster.env.TOKENIZERS_PARALLELISM=false"))
    assert config["tracking"]["uri"] == uri


@pytest.mark.parametrize("address", ["ray://head:10001", "", "head:port", "http://me:hunter2@head"])
def test_an_address_must_be_a_plain_http_url(address):
    with pytest.raises(InputError, match="--address") as refusal:
        JobClient(address)
    assert "hunter2" not in str(refusal.value)


def test_the_image_is_pinned_and_not_root():
    text = (ROOT / "infra/Dockerfile").read_text()
    assert re.search(r"^ARG BASE=python:3\.\d+\.\d+-", text, re.MULTILINE)
    assert set(re.findall(r"^FROM (\S+)", text, re.MULTILINE)) == {"${BASE}"}
    assert re.findall(r"^USER (.*)", text, re.MULTILINE) == ["1000:1000"]
    installs = re.findall(r'^ *"\$pip" install.*', (ROOT / "infra/install.sh").read_text(), re.M)
    assert installs and all("--constraint constraints.txt" in line for line in installs)


def test_the_image_gets_every_source_file():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    sent = {path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])}
    folders = ("data", "distributed", "jobs", "models")
    sources = {path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()}
    assert {path for path in sources - sent if "__pycache__" not in path.parts} == set()
