"""MLflow: a parent run, a child per model, and under it one per fold and seed.

Runs are found again by a key in their tags, so anything here can be repeated: after a restart,
or once a server is back. Training never waits for MLflow.
"""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from gigamil.data.errors import InputError
from gigamil.data.paths import AnyPath
from gigamil.data.store import digest
from gigamil.distributed.local import environment
from gigamil.jobs.config import Config
from gigamil.jobs.tracking_runs import Runs
from gigamil.jobs.tracking_store import ONE_TRY, is_refusal, tracking_uri
from gigamil.jobs.training_stage import FoldResult

RETRY_SECONDS = 5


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
        self._runs: Runs | None = None
        self._waiting: list[Callable[[Runs], None]] = []
        self._next_try, self._key, self._used = 0.0, "", False
        if config.tracking.uri:
            self._send(lambda runs: None, strict=True)  # A wrong address shows before any work.

    def begin(self, key: str) -> None:
        """`key` stands for all that is trained and tested."""
        self._key = digest([str(self._config.output), key])

    def log_fold(self, result: FoldResult) -> None:
        self._send(partial(self._log_fold, result))

    def finish(self, summary: Mapping[str, Any], files: Sequence[AnyPath]) -> None:
        self._send(partial(self._finish, summary, files))
        deadline = time.monotonic() + 60 * self._config.tracking.wait_minutes
        while self._waiting:
            if time.monotonic() > deadline:
                raise ConnectionError(
                    f"MLflow did not take the results, which are in {self._config.output}; "
                    "check tracking.uri, and run it again to record them"
                )
            time.sleep(1)
            self._send()

    def close(self) -> None:
        self._waiting, self._next_try = [], 0
        if self._used:
            self._send(Runs.end_running)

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

    def _log_fold(self, result: FoldResult, runs: Runs) -> None:
        job, fold = result.job, result.fold
        settings = job.model.model_dump(exclude={"id"}) | {"train": job.train.model_dump()}
        settings |= {"sweep": result.swept and result.swept.settings, "won": result.stands_for}
        model = runs.open(self._key, "model", job.model.label, self._parent(runs))
        if not result.stands_for:  # A winner's settings differ from fold to fold.
            runs.log(model, params=settings)
        run = runs.open(self._key, "fold", job.title, model)
        metrics = result.metrics | {f"val_{k}": v for k, v in result.val_metrics.items()}
        params = settings | {"seed": fold.seed, "fold": fold.index}
        runs.log(run, params, metrics | {"best_epoch": result.best_epoch}, result.history)
        runs.end(run)

    def _finish(self, summary: Mapping[str, Any], files: Sequence[AnyPath], runs: Runs) -> None:
        parent = self._parent(runs)
        for label, model in summary["models"].items():
            metrics = {name: spread["mean"] for name, spread in model["metrics"].items()}
            metrics |= {f"{name}_sd": spread["sd"] for name, spread in model["metrics"].items()}
            run = runs.open(self._key, "model", label, parent)
            runs.log(run, metrics=metrics)
            runs.end(run)
        config = summary["config"]
        params = {k: v for k, v in config.items() if k not in ("models", "cluster")}
        slides = {"slides": summary["slides"], "slides_left_out": len(summary["left_out"])}
        runs.log(parent, params | {"version": summary["versions"]}, slides)
        runs.attach(parent, config, files)
        runs.end(parent)
