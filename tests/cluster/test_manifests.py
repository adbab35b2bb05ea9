"""infra/ and `gigamil k8s`, as a real API server with KubeRay's CRDs judges them."""

import gzip
from pathlib import Path

import pytest
import yaml

from gigamil.distributed.config import ClusterConfig
from gigamil.jobs.k8s import ray_job_manifest
from gigamil.jobs.kuberay import cluster_spec
from support.kube import api_server

INFRA = Path(__file__).resolve().parents[2] / "infra"
IMAGE = "gigamil:0.1.0-gpu"
CONFIG = """
name: 2027 "Lymph nodes" at $(HOME), with a title that is far too long for a RayJob's name
output: /data/runs/nodes
cohort: {table: /data/cohort.csv, slides: /slides}
task: {type: classification}
cluster:
  head: {cpus: 1, memory: 7.5G, node_selector: {pool: y, size: 1e3, spot: no, octal: 0o17}}
  cpu_workers: {min: 1, max: 30, tolerate: example.org/spot}
  gpu_workers: {gpus: 8, cpus: 64, memory: 1Ti, node_selector: {nvidia.com/gpu.product: H100}}
  volumes:
    - {claim: work.2027, path: /data}
    - {claim: work.2027, path: /again, read_only: true}
    - {claim: archive, path: /slides, read_only: true}
  secrets: [object-store, hub]
  env: {NCCL_DEBUG: WARN, N: 1, EMPTY: ""}
  pull_secrets: registry
  service_account: runner
  user: 4321
"""


@pytest.fixture(scope="module")
def kubectl(tmp_path_factory, shared):
    with api_server(tmp_path_factory.mktemp("kube")) as kubectl:
        for plural in ("rayclusters", "rayjobs"):
            text = gzip.decompress((shared / f"kuberay/{plural}.yaml.gz").read_bytes()).decode()
            kubectl.install(text, f"/apis/ray.io/v1/{plural}")
        kubectl.output("apply", "--server-side", "--kustomize", INFRA / "namespace")
        yield kubectl


@pytest.fixture(scope="module")
def standing(kubectl):
    return kubectl.dry_run(kubectl.output("kustomize", INFRA))


@pytest.fixture(scope="module")
def job_text(tmp_path_factory):
    path = tmp_path_factory.mktemp("job") / "run.yaml"
    path.write_text(CONFIG)
    return ray_job_manifest(path, [], IMAGE)


def mappings(tree):
    if isinstance(tree, dict):
        yield tree
    if isinstance(tree, dict | list):
        for part in tree.values() if isinstance(tree, dict) else tree:
            yield from mappings(part)


def templates(tree):
    return [each for each in mappings(tree) if "containers" in each.get("spec", {})]


def as_pods(tree):
    """The CRDs check little of a template, so each is also tried as the pod it will become."""
    pods = []
    for number, template in enumerate(templates(tree)):
        metadata = template["metadata"] | {"name": f"pod-{number}", "namespace": "gigamil"}
        pods.append({**template, "apiVersion": "v1", "kind": "Pod", "metadata": metadata})
    # In quotes, which Kubernetes' reader needs for more strings than Python's does.
    return yaml.safe_dump_all(pods, default_style='"')


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def test_the_server_stores_the_job_as_we_wrote_it(kubectl, job_text):
    (stored,) = kubectl.dry_run(job_text)
    written = yaml.safe_load(job_text)
    assert stored["metadata"]["name"] == written["metadata"]["name"]
    ours, theirs = (sorted(map(yaml.safe_dump, templates(job))) for job in (written, stored))
    assert len(ours) == 4
    assert ours == theirs


def test_every_ray_pod_passes_the_restricted_standard(kubectl, job_text, standing):
    trees = [yaml.safe_load(job_text), *(each["spec"] for each in of_kind(standing, "RayCluster"))]
    assert len(kubectl.dry_run(as_pods(trees))) == 4 + 3


def test_rays_autoscaler_reads_the_groups_as_we_meant_them(kubectl, job_text):
    from ray.autoscaler._private.kuberay.autoscaling_config import (
        _derive_autoscaling_config_from_ray_cr,
    )

    (job,) = kubectl.dry_run(job_text)
    cluster = {"metadata": job["metadata"], "spec": job["spec"]["rayClusterSpec"]}
    kinds = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]
    assert {
        name: (kind["resources"]["CPU"], kind["resources"].get("GPU", 0), kind["max_workers"])
        for name, kind in kinds.items()
    } == {"headgroup": (0, 0, 0), "cpu": (8, 0, 30), "gpu": (64, 8, 4)}


def test_the_server_does_refuse_mistakes(kubectl, job_text):
    with pytest.raises(AssertionError, match="shutdownAfterJobEnds"):
        kubectl.dry_run(job_text.replace("shutdownAfterJobFinishes", "shutdownAfterJobEnds"))
    as_root = yaml.safe_load(job_text.replace("runAsNonRoot: true", "runAsNonRoot: false"))
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        kubectl.dry_run(as_pods(as_root))


def test_the_standing_cluster_is_the_default_one_of_a_job(kubectl):
    (cluster,) = of_kind(yaml.safe_load_all(kubectl.output("kustomize", INFRA)), "RayCluster")
    assert cluster["spec"] == cluster_spec(ClusterConfig(), IMAGE)


def test_nothing_is_exposed_unpinned_or_secret(standing):
    assert {each["kind"] for each in standing} == {
        *("Namespace", "NetworkPolicy", "Service", "Deployment", "StatefulSet", "RayCluster")
    }
    assert {each["spec"]["type"] for each in of_kind(standing, "Service")} == {"ClusterIP"}
    for each in mappings([each["spec"] for each in standing]):
        assert not {"hostPort", "hostNetwork", "hostPath", "externalIPs"} & set(each)
        if "image" in each:
            assert each["image"].partition(":")[2][:1].isdigit()
        if any(word in each.get("name", "") for word in ("PASSWORD", "KEY", "TOKEN")):
            assert set(each) == {"name", "valueFrom"}


def test_mlflow_takes_its_command_and_has_the_database_driver(standing):
    from mlflow.cli import server
    from sqlalchemy import create_engine

    (deployment,) = of_kind(standing, "Deployment")
    command = deployment["spec"]["template"]["spec"]["containers"][0]["command"]
    options = server.make_context("server", command[2:]).params
    url = create_engine(options["backend_store_uri"]).url  # Loads the driver; does not connect.
    services = of_kind(standing, "Service")
    ports = {each["metadata"]["name"]: each["spec"]["ports"][0]["port"] for each in services}
    assert (ports[url.host], ports["mlflow"]) == (url.port, options["port"])
    assert url.password is None


def test_the_policies_let_through_only_what_a_run_needs(standing, job_text):
    def selects(selector, labels):
        return selector["matchLabels"].items() <= labels.items()

    def ports(source, target):
        policies = [each["spec"] for each in of_kind(standing, "NetworkPolicy")]
        guarding = [policy for policy in policies if selects(policy["podSelector"], target)]
        assert guarding
        return {
            port["port"]
            for policy in guarding
            for rule in policy.get("ingress", [])
            if any(selects(peer["podSelector"], source) for peer in rule["from"])
            for port in rule.get("ports", [{"port": "any"}])
        }

    component = "app.kubernetes.io/component"
    specs = [each["spec"] for each in (*standing, yaml.safe_load(job_text))]
    ours = [template["metadata"]["labels"] for template in templates(specs)]
    others = [{component: "kuberay-operator"}, {component: "stranger"}]
    allowed = {
        (source[component], target[component], port)
        for source in ours + others
        for target in ours
        for port in ports(source, target)
    }
    assert allowed == {
        ("ray", "ray", "any"),
        ("kuberay-operator", "ray", 8265),
        ("ray", "mlflow", 5000),
        ("ray", "object-store", 8333),
        ("mlflow", "object-store", 8333),
        ("mlflow", "postgres", 5432),
    }
