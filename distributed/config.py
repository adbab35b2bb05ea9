"""The `cluster` section."""

from typing import Literal

from pydantic import Field

from gigamil.data.settings import Settings


class ClusterConfig(Settings):
    cpus: int | None = Field(None, ge=1)
    workers_per_gpu: int = Field(4, ge=1, le=64)
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` looks at the nodes there are, so a cluster that scales GPUs from zero needs `cuda`."""
    wait_minutes: float = Field(20, gt=0)
    """For an autoscaler to bring a worker that fits."""
    cache_gb: float = Field(20, gt=0)
    """Each node's disk for copies of slides and features from an object store."""
