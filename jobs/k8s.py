"""`gigamil k8s`: a run as a RayJob, on a cluster that lives as long as the run."""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from gigamil.data.errors import InputError, Problems
from gigamil.jobs.carried import carried_text, off_volumes, refuse_secrets
from gigamil.jobs.config import Config, load_config
from gigamil.jobs.kuberay import LABELS, Spec, job_spec, worker_groups

LONGEST_NAME = 47
"""KubeRay's operator refuses a longer one, after the API server has taken it."""
_IMAGE = re.compile(
    r"([\w.-]+(:\d+)?/)?[a-z0-9][a-z0-9._/-]*"
    r"(:(?P<tag>\w[\w.-]{0,127}))?(?P<digest>@sha256:[0-9a-f]{64})?",
    re.ASCII,
)
_LOOPBACK = re.compile(r"://([^/]*@)?(localhost|127(\.\d+){3}|0\.0\.0\.0|\[::1\])([:/]|$)")


def ray_job_manifest(config_path: Path, overrides: Sequence[str], image: str) -> str:
    config = load_config(config_path, overrides)
    refuse_secrets(config, config_path)
    problems = Problems(f"{config_path}: {problem}" for problem in _problems(config))
    with problems.gathering():
        _check_image(image)
    problems.raise_any()
    # The driver starts before there is a GPU worker for `auto` to find.
    device = "cuda" if "gpu" in worker_groups(config.cluster) else "cpu"
    spec = job_spec(config.cluster, image, carried_text(config, device=device))
    metadata = {
        "name": _name(config.title, spec),
        "namespace": config.cluster.namespace,
        "labels": LABELS,
    }
    return _dump({"apiVersion": "ray.io/v1", "kind": "RayJob", "metadata": metadata, "spec": spec})


def _problems(config: Config) -> Iterator[str]:
    yield from off_volumes(config)
    if _LOOPBACK.search(config.tracking.uri or ""):
        yield "tracking.uri: in a pod that is the pod itself; use a name such as http://mlflow:5000"
    for name in config.cluster.env:
        if name.startswith("RAY_AUTH_"):
            yield f"cluster.env.{name}: KubeRay sets up the token; take this out"
    cluster, groups = config.cluster, worker_groups(config.cluster)
    key = "gpu" if "gpu" in groups or cluster.device == "cuda" else "cpu"
    if key not in groups:
        yield f"cluster.{key}_workers.max: with 0 no pod could do the work; raise it"
        return
    # The workers of one fold each take a core, and a GPU of their own if there are any.
    each = min(groups[key].cpus, cluster.gpu_workers.gpus) if key == "gpu" else groups[key].cpus
    room = each * groups[key].max
    recipes = [model.training(config.train) for model in config.models or ()] or [config.train]
    if (wanted := max(recipe.workers_per_fold for recipe in recipes)) > room:
        yield (
            f"train.workers_per_fold: {wanted} is more than the {room} that cluster.{key}_workers "
            "can hold; lower it, or raise that group's max"
        )


def _check_image(image: str) -> None:
    parts = _IMAGE.fullmatch(image)
    if not parts:
        raise InputError("--image: not an image's name; write it as REGISTRY/gigamil:0.1.0-gpu")
    if not parts["digest"] and parts["tag"] in (None, "latest"):
        raise InputError(
            f"--image {image}: workers that start late could pull other code than the head did; "
            "give a version's tag or a digest"
        )


def _name(title: str, spec: Spec) -> str:
    """KubeRay runs a name once, so whatever differs gets another."""
    ending = hashlib.sha256(_dump(spec).encode()).hexdigest()[:6]
    words = "-".join(re.findall("[a-z0-9]+", title.lower()))
    start = words if words[:1].isalpha() else f"run-{words}"
    return f"{start[: LONGEST_NAME - len(ending) - 1].rstrip('-')}-{ending}"


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Kubernetes' YAML reader, unlike ours, takes `y` for true and `1e3` for a number.
        is_word = re.fullmatch(r"[A-Za-z/].+", text)
        style = "|" if "\n" in text else None if is_word else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def _dump(tree: Spec) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, width=2**31)
