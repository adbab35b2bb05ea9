"""Config, command line, the stages of a run, MLflow and reports."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gigamil.jobs.pipeline import RunResult

STAGES = ("tile", "embed", "score", "select", "train")


def run(
    config: str | PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    until: str = "train",
) -> "RunResult":
    """Runs a config, given as a YAML file or a mapping. Raises InputError for bad input."""
    # Imported here so that `gigamil --help` does not wait for torch.
    from gigamil.data.paths import store_access
    from gigamil.jobs.config import load_config
    from gigamil.jobs.pipeline import run_pipeline

    if until not in STAGES:
        raise ValueError(f"until must be one of {STAGES}")
    with store_access():
        return run_pipeline(load_config(config, overrides), until)
