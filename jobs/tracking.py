"""MLflow: a parent run, a child per model, and under it one per fold and seed.

Runs are found again by a key in their tags, so anything here can be repeated: after a restart,
or once a server is back. Training never waits for MLflow.
"""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from gigamil.data.errors import InputError
from gigamil.data.store import digest
from gigamil.distributed.local import environment
from gigamil.jobs.config import Config
from gigamil.jobs.flat_settings import differing, flat
from gigamil.jobs.pyfunc import save_pyfunc
from gigamil.jobs.report.main_table import metric_columns
from gigamil.jobs.tracking_runs import Runs
from gigamil.jobs.tracking_store import ONE_TRY, is_refusal, stored_experiment, tracking_uri
from gigamil.jobs.tracking_view import opening_lines
from gigamil.jobs.training_stage import FoldResult

RETRY_SECONDS = 5
CHOSEN_IN_EACH_FOLD = "fold's best"


@contextmanager
def tracking(config: Config, tell: Callable[[str], None]) -> Iterator["Tracker"]:
    """Whatever happens inside, no run of this output is left running."""
    patient = {name: value for name, value in ONE_TRY.items() if name not in os.environ}
    with environment(patient), tracking_uri(config) as uri:
        tracker = Tracker(config, uri, tell)
        try:
            yield tracker
        finally:
            tracker.close()


class Tracker:
    def __init__(self, config: Config, uri: str, tell: Callable[[str], None]) -> None:
        self._config, self._uri, self._tell = config, uri, tell
        self._variants = {
            m.label: v.config for v in config.variants for m in v.config.chosen_models
        }
        # For each model of the config, the settings of its variants.
        self._rivals: dict[str, dict[str, dict[str, str]]] = {}
        self._runs: Runs | None = None
        self._waiting: list[Callable[[Runs], None]] = []
        self._next_try, self._key, self._used = 0.0, "", False
        if config.tracking.uri:
            self._send(lambda runs: None, strict=True)  # A wrong address shows before any work.

    def begin(self, key: str) -> None:
        """`key` stands for all that is trained and tested."""
        self._key = digest([str(self._config.output), key])

    def log_fold(self, result: FoldResult) -> None:
        label = result.stands_for or result.job.model.label
        settings = of_model = _settings(result, self._variants[label])
        rivals = self._rivals.setdefault(result.swept.model if result.swept else label, {})
        rivals[label] = settings
        if result.stands_for:
            swept = differing(list(rivals.values()))
            of_model = settings | dict.fromkeys(swept, CHOSEN_IN_EACH_FOLD)
        self._send(partial(self._log_fold, result, settings, of_model))

    def finish(self, summary: Mapping[str, Any]) -> None:
        """Call it once `results/` and `models/` are whole."""
        for label, model in summary["models"].items():
            with tempfile.TemporaryDirectory() as scratch:
                saved = None
                if label in self._variants:  # A sweep's winner has no folder.
                    saved = Path(scratch, "model")
                    save_pyfunc(self._config.output / "models" / label, saved)
                self._deliver(partial(self._finish_model, label, model, saved))
        self._deliver(partial(self._finish, summary))

    def how_to_open(self) -> str:
        """The closing lines of a run."""
        experiment = self._runs.experiment if self._runs else None
        if not experiment and not self._config.tracking.uri:
            experiment = stored_experiment(self._uri, self._config.title)
        return opening_lines(self._config, experiment)

    def close(self) -> None:
        self._waiting, self._next_try = [], 0
        if self._used:
            self._send(Runs.end_running)

    def _deliver(self, step: Callable[[Runs], None]) -> None:
        self._send(step)
        deadline = time.monotonic() + 60 * self._config.tracking.wait_minutes
        while self._waiting:
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"MLflow did not take the results, which are in {self._config.output}; "
                    "check tracking.uri, and run it again to record them"
                )
            time.sleep(1)
            self._send()

    def _send(self, *steps: Callable[[Runs], None], strict: bool = False) -> None:
        self._waiting += steps
        self._used, start = True, time.monotonic()
        try:
            while self._waiting and start >= self._next_try:
                self._runs = self._runs or Runs(self._config, self._uri)
                self._waiting[0](self._runs)
                del self._waiting[0]
        except Exception as error:
            uri = self._config.tracking.uri
            if not uri:
                raise
            # Only its type is shown: the message could repeat a password from the URI.
            cause = getattr(error, "error_code", type(error).__name__)
            if strict and (is_refusal(error) or not uri.startswith("http")):
                raise InputError(f"tracking.uri: MLflow cannot use it ({cause})") from None
            if not self._next_try:
                self._tell(f"MLflow does not answer ({cause}); results are kept until it does.")
            # A request may have arrived without its answer, so the runs are looked up again.
            self._runs, end = None, time.monotonic()
            self._next_try = end + RETRY_SECONDS + 4 * (end - start)

    def _parent(self, runs: Runs) -> str:
        return runs.open(self._key, "run", self._config.title, None)

    def _log_fold(
        self, result: FoldResult, settings: dict[str, str], of_model: dict[str, str], runs: Runs
    ) -> None:
        job, fold = result.job, result.fold
        model = runs.open(self._key, "model", job.model.label, self._parent(runs))
        runs.log(model, params=of_model)
        run = runs.open(self._key, "fold", job.title, model)
        metrics = result.metrics | {f"val_{k}": v for k, v in result.val_metrics.items()}
        params = settings | {"seed": fold.seed, "fold": fold.index, "won": result.stands_for}
        runs.log(run, params, metrics | {"best_epoch": result.best_epoch}, result.history)
        runs.end(run)

    def _finish_model(
        self, label: str, model: Mapping[str, Any], saved: Path | None, runs: Runs
    ) -> None:
        metrics = {f"val_{name}": each["mean"] for name, each in model["val_metrics"].items()}
        run = runs.open(self._key, "model", label, self._parent(runs))
        runs.log(run, metrics=metric_columns(model) | metrics)
        if saved:
            runs.attach_model(run, saved)
        runs.end(run)

    def _finish(self, summary: Mapping[str, Any], runs: Runs) -> None:
        parent, config = self._parent(runs), summary["config"]
        params = {k: v for k, v in config.items() if k not in ("models", "cluster")}
        slides = {"slides": summary["slides"], "slides_left_out": len(summary["left_out"])}
        runs.log(parent, params | {"version": summary["versions"]}, slides)
        runs.attach(parent, config, self._config.output / "results")
        runs.save_view(list(next(iter(summary["models"].values()))["metrics"]))
        runs.end(parent)


def _settings(result: FoldResult, config: Config) -> dict[str, str]:
    """All that can have changed this model, from the cohort on."""
    job, sections = result.job, {"cohort", "task", "cv"}
    if job.model.bag == "selected":
        sections |= {"weak", "select"}
    if config.cohort.slides or ("weak" in sections and config.weak and config.weak.patches):
        sections |= {"tiling", "encoder"}
    tree: dict[str, Any] = {"tiling": {"slide_mpp": config.tiling.slide_mpp}}
    tree |= config.model_dump(mode="json", include=sections)
    tree["model"] = job.model.model_dump(mode="json", exclude={"id", "train"})
    return flat(tree | {"train": job.train.model_dump()})
