"""MLflow: a parent run, a child per model, and under it one per fold and seed.

Runs are found again by a key in their tags, so starting a run again adds no second copy.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

from gigamil.data.errors import InputError
from gigamil.data.store import digest
from gigamil.jobs.plan import Plan
from gigamil.jobs.results import public_config, versions
from gigamil.jobs.training_stage import FoldResult, FoldRun

KEY_TAG, OUTPUT_TAG = "gigamil.key", "gigamil.output"
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "1",
}


def tracking_uri(plan: Plan) -> str:
    return plan.config.tracking.uri or f"sqlite:///{quote(str(plan.config.output))}/mlflow.db"


def mlflow_client(uri: str) -> Any:
    os.environ.update(QUIET_MLFLOW)  # Before the import, which would contact both services.
    from mlflow import MlflowClient

    return MlflowClient(uri)


class Tracker:
    def __init__(self, plan: Plan, runs: Sequence[FoldRun]) -> None:
        config, self._plan = plan.config, plan
        tests = [[plan.cohort.cases[s].outcome for s in run.fold.slides("test")] for run in runs]
        folds = [(run.job.title, run.job.entry.key) for run in runs]
        self._key = digest([str(config.output), folds, tests])
        try:
            self._client = mlflow_client(tracking_uri(plan))
            self._experiment = self._find_experiment()
        except Exception as error:
            if not config.tracking.uri:
                raise
            # The message could repeat a password from the URI.
            raise InputError(
                f"tracking.uri: MLflow cannot use it ({type(error).__name__})"
            ) from None
        self._models: dict[str, str] = {}
        self._known = self._runs_of_this_output()
        self._parent = self._open(config.title, "run", None)

    def _find_experiment(self) -> str:
        config = self._plan.config
        experiment = self._client.get_experiment_by_name(config.title)
        if experiment is None:
            artifacts = None if config.tracking.uri else (config.output / "mlartifacts").as_uri()
            return self._client.create_experiment(config.title, artifacts)
        if experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def _runs_of_this_output(self) -> dict[str, Any]:
        query = f"tags.`{OUTPUT_TAG}` = '{digest(str(self._plan.config.output))}'"
        known: dict[str, Any] = {}
        token = None
        while True:
            page = self._client.search_runs([self._experiment], query, page_token=token)
            known |= {run.data.tags[KEY_TAG]: run.info for run in page}
            if not (token := page.token):
                return known

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Whatever happens inside, no run of this output is left running."""
        try:
            yield
        finally:
            for info in self._runs_of_this_output().values():
                if info.status == "RUNNING":
                    self._client.set_terminated(info.run_id, "KILLED")

    def log_fold(self, result: FoldResult) -> None:
        job, fold = result.job, result.fold
        label = job.model.label
        settings = job.model.model_dump(exclude={"id"}) | {"train": job.train.model_dump()}
        if label not in self._models:
            self._models[label] = self._open(label, "model", self._parent)
            self._log(self._models[label], params=settings)
        run = self._open(job.title, "fold", self._models[label])
        metrics = result.metrics | {f"val_{k}": v for k, v in result.val_metrics.items()}
        params = settings | {"seed": fold.seed, "fold": fold.index}
        self._log(run, params, metrics | {"best_epoch": result.best_epoch}, result.history)
        self._close(run)

    def finish(self, summary: Mapping[str, Any], files: Sequence[Path]) -> None:
        for label, model in summary["models"].items():
            metrics = {name: spread["mean"] for name, spread in model["metrics"].items()}
            metrics |= {f"{name}_sd": spread["sd"] for name, spread in model["metrics"].items()}
            self._log(self._models[label], metrics=metrics)
            self._close(self._models[label])
        if self._parent not in self._finished:
            config = public_config(self._plan)
            self._client.log_dict(self._parent, config, "config.json")
            params = {k: v for k, v in config.items() if k not in ("models", "cluster")}
            slides = {"slides": summary["slides"], "slides_left_out": len(summary["left_out"])}
            self._log(self._parent, params | {"version": versions()}, slides)
            for path in files:
                self._client.log_artifact(self._parent, str(path))
            self._close(self._parent)

    @property
    def _finished(self) -> set[str]:
        return {info.run_id for info in self._known.values() if info.status == "FINISHED"}

    def _open(self, name: str, level: str, parent: str | None) -> str:
        key = digest([self._key, level, name])
        if key not in self._known:
            output = digest(str(self._plan.config.output))
            tags = {KEY_TAG: key, OUTPUT_TAG: output, "gigamil.level": level}
            tags |= {"mlflow.parentRunId": parent} if parent else {}
            self._known[key] = self._client.create_run(
                self._experiment, tags=tags, run_name=name
            ).info
        elif self._known[key].status != "FINISHED":
            self._client.update_run(self._known[key].run_id, status="RUNNING")
        return self._known[key].run_id

    def _log(
        self,
        run: str,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float | None] | None = None,
        history: Sequence[Mapping[str, float]] = (),
    ) -> None:
        from mlflow.entities import Metric, Param

        if run in self._finished:
            return
        # MLflow drops a metric that it has seen, timestamp and all, and refuses a changed param.
        existing = self._client.get_run(run)
        when, fixed = existing.info.start_time, existing.data.params
        points = [(0, metrics or {}), *enumerate(history, 1)]
        self._client.log_batch(
            run,
            [
                Metric(k, v, when, step)
                for step, row in points
                for k, v in row.items()
                if v is not None
            ],
            [Param(k, str(v)) for k, v in _flat(params or {}).items() if k not in fixed],
        )

    def _close(self, run: str) -> None:
        if run not in self._finished:
            self._client.set_terminated(run)


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat
