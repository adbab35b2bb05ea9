"""Config, command line, the stages of a run, MLflow and reports."""

from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gigamil.jobs.pipeline import RunResult
    from gigamil.jobs.prediction import Given, Prediction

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


def predict(
    model: "Given",
    inputs: "Given | Iterable[Given]",
    out: "Given",
    *,
    heatmaps: bool = False,
    slide_mpp: float | None = None,
    ray: bool | None = None,
    device: str = "auto",
    cpus: int | None = None,
    quiet: bool = False,
) -> "Prediction":
    """Applies a run's `models/MODEL` folder to slides, feature files or folders of them.

    `slide_mpp` is for inputs that record no resolution. Unless `ray` says otherwise, Ray is used
    only for many inputs. Raises InputError for bad input, or if no slide can be used.
    """
    from gigamil.data.paths import store_access
    from gigamil.jobs.prediction import Options, run_prediction

    paths = (
        list(inputs) if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs]
    )
    options = Options(heatmaps, slide_mpp, ray, device, cpus, quiet)
    with store_access():
        return run_prediction(model, paths, out, options)
