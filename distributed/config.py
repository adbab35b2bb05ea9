"""The `cluster` section."""

import re
from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gigamil.data.settings import Settings

_PART = r"[a-z0-9]([-a-z0-9]*[a-z0-9])?"
_DOTTED = rf"{_PART}(\.{_PART})*"
_LABEL = r"[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?"
_UNITS = {"M": 10**6, "G": 10**9, "T": 10**12, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
# What the image and the manifest put in every pod.
_TAKEN = ("/dev", "/etc", "/home/gigamil", "/opt/gigamil", "/proc", "/sys", "/tmp", "/usr")


def _like(pattern: str, what: str) -> AfterValidator:
    """Its message leaves the value out, which may be a secret put in place of a Secret's name."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"should be {what}")
        return text

    return AfterValidator(check)


def _memory(text: str) -> str:
    amount = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([MGT]i?)", text)
    if not amount or float(amount[1]) * _UNITS[amount[2]] < 2 * _UNITS["G"]:
        raise ValueError(f"should be 2Gi or more, in Mi, Gi, Ti, M, G or T, not '{text}'")
    return text


def _one_or_more(given: Any) -> Any:
    return given if isinstance(given, list | tuple) else [given]


_NAMING = "lower-case letters, digits and '-'"
Namespace = Annotated[str, _like(rf"(?=.{{1,63}}$){_PART}", f"at most 63 {_NAMING}")]
Name = Annotated[str, _like(rf"(?=.{{1,253}}$){_DOTTED}", f"a Kubernetes name: {_NAMING}")]
Names = Annotated[tuple[Name, ...], BeforeValidator(_one_or_more)]
LabelKey = Annotated[str, _like(rf"({_DOTTED}/)?{_LABEL}", "a key such as nvidia.com/gpu.product")]
LabelValue = Annotated[str, _like(f"({_LABEL})?", "at most 63 letters, digits, '-', '_' and '.'")]
Variable = Annotated[str, _like(r"[A-Za-z_]\w*", "a variable's name: letters, digits and '_'")]
Memory = Annotated[str, AfterValidator(_memory)]


class Pod(Settings):
    cpus: int = Field(2, ge=1, le=4096)
    """Of a pod."""
    memory: Memory = "16Gi"
    """Of a pod, with its `/dev/shm`."""
    node_selector: dict[LabelKey, LabelValue] = Field(default_factory=dict)
    """Labels that its node must have."""
    tolerate: Annotated[tuple[LabelKey, ...], BeforeValidator(_one_or_more)] = ()
    """The keys of taints."""


class Workers(Pod):
    cpus: int = Field(8, ge=1, le=4096)
    memory: Memory = "32Gi"
    min: int = Field(0, ge=0)
    """Pods at least."""
    max: int = Field(4, ge=0, le=10_000)
    """Pods at most; 0 leaves the group out."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min is {self.min} but max is {self.max}; raise max")
        return self


class GPUWorkers(Workers):
    gpus: int = Field(1, ge=1, le=64)
    """Of a pod."""


class Volume(Settings):
    claim: Name
    """An existing claim. Every pod mounts it, so it must allow many nodes."""
    path: str
    """Where it is mounted."""
    read_only: bool = False
    """For inputs."""

    @field_validator("path")
    @classmethod
    def _mountable(cls, text: str) -> str:
        path = PurePosixPath(text)
        if path.root != "/" or ".." in path.parts or ":" in text:
            raise ValueError("should be an absolute path without '..' or ':', such as /data")
        for taken in map(PurePosixPath, _TAKEN):
            if path.is_relative_to(taken) or taken.is_relative_to(path):
                raise ValueError(f"the pods need {taken} themselves; use a path such as /data")
        return str(path)


class ClusterConfig(Settings):
    cpus: int | None = Field(None, ge=1)
    """Cores for a private Ray. By default all."""
    workers_per_gpu: int = Field(4, ge=1, le=64)
    """Workers that share a GPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` looks at the nodes there are, so a cluster that scales GPUs from zero needs `cuda`."""
    wait_minutes: float = Field(20, gt=0)
    """How long to wait for an autoscaler when no worker fits."""
    cache_gb: float = Field(20, gt=0)
    """Each node's disk for copies of slides and features from an object store."""

    # The rest shapes the manifest of `gigamil k8s`.
    namespace: Namespace = "gigamil"
    """The network policies hold only where `infra/namespace` was applied."""
    head: Pod = Pod()
    """The pod of the driver."""
    cpu_workers: Workers = Workers()
    """An autoscaling group."""
    gpu_workers: GPUWorkers = GPUWorkers()
    """Another, which tolerates `nvidia.com/gpu`. `device: cpu` leaves it out."""
    volumes: tuple[Volume, ...] = ()
    """A list."""
    secrets: Names = ("object-store",)
    """Secrets whose keys become variables in every pod, such as `HF_TOKEN`. The default one need
    not exist."""
    env: dict[Variable, str] = Field(default_factory=dict)
    """Variables that are not secret."""
    pull_secrets: Names = ()
    """For a private registry."""
    service_account: Name | None = None
    """An existing account for the pods."""
    user: int = Field(1000, ge=1, lt=2**31)
    """The id that the pods run as."""
    group: int = Field(1000, ge=1, lt=2**31)
    """The same. Kubernetes may give a writable volume's files to it."""
    retries: int = Field(2, ge=0, le=100)
    """How often a failed run is started again."""

    @field_validator("volumes")
    @classmethod
    def _apart(cls, volumes: tuple[Volume, ...]) -> tuple[Volume, ...]:
        for path, count in Counter(volume.path for volume in volumes).items():
            if count > 1:
                raise ValueError(f"{count} are mounted at {path}; give each its own path")
        return volumes
