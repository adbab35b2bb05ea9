"""The MLflow runs of one output. A run that has finished is never touched again."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gigamil.data.paths import AnyPath
from gigamil.data.store import copy_whole, digest, write_json
from gigamil.jobs.config import Config
from gigamil.jobs.tracking_store import mlflow_client

KEY_TAG, OUTPUT_TAG = "gigamil.key", "gigamil.output"


class Runs:
    def __init__(self, config: Config, uri: str) -> None:
        self._client, self._output = mlflow_client(uri), digest(str(config.output))
        self._experiment = self._find_experiment(config)
        self._ids: dict[str, str] = {}
        self._statuses: dict[str, str] = {}
        query, token = f"tags.`{OUTPUT_TAG}` = '{self._output}'", None
        while True:
            page = self._client.search_runs([self._experiment], query, page_token=token)
            self._ids |= {run.data.tags[KEY_TAG]: run.info.run_id for run in page}
            self._statuses |= {run.info.run_id: run.info.status for run in page}
            if not (token := page.token):
                break

    def _find_experiment(self, config: Config) -> str:
        experiment = self._client.get_experiment_by_name(config.title)
        if experiment is None:
            artifacts = None if config.tracking.uri else (config.output / "mlartifacts").as_uri()
            return self._client.create_experiment(config.title, artifacts)
        if experiment.lifecycle_stage == "deleted":
            self._client.restore_experiment(experiment.experiment_id)
        return experiment.experiment_id

    def open(self, tree: str, level: str, name: str, parent: str | None) -> str:
        key = digest([tree, level, name])
        if key not in self._ids:
            tags = {KEY_TAG: key, OUTPUT_TAG: self._output, "gigamil.level": level}
            tags |= {"mlflow.parentRunId": parent} if parent else {}
            run = self._client.create_run(self._experiment, tags=tags, run_name=name).info.run_id
            self._ids[key], self._statuses[run] = run, "RUNNING"
        run = self._ids[key]
        if self._statuses[run] not in ("RUNNING", "FINISHED"):
            self._client.update_run(run, status="RUNNING")
            self._statuses[run] = "RUNNING"
        return run

    def log(
        self,
        run: str,
        params: Mapping[str, Any] | None = None,
        metrics: Mapping[str, float | None] | None = None,
        history: Sequence[Mapping[str, float]] = (),
    ) -> None:
        from mlflow.entities import Metric, Param

        if self._statuses[run] == "FINISHED":
            return
        # MLflow drops a metric that it has seen, timestamp and all, and refuses a changed param.
        existing = self._client.get_run(run)
        when, fixed = existing.info.start_time, existing.data.params
        points = [
            Metric(name, value, when, step)
            for step, row in [(0, metrics or {}), *enumerate(history, 1)]
            for name, value in row.items()
            if value is not None
        ]
        new = [Param(k, str(v)) for k, v in _flat(params or {}).items() if k not in fixed]
        self._client.log_batch(run, points, new)

    def attach(self, run: str, config: Mapping[str, Any], files: Sequence[AnyPath]) -> None:
        if self._statuses[run] != "FINISHED":
            with tempfile.TemporaryDirectory() as folder:
                write_json(Path(folder, "config.json"), config)
                for path in files:
                    copy_whole(path, Path(folder, path.name))
                self._client.log_artifacts(run, folder)

    def end(self, run: str, status: str = "FINISHED") -> None:
        if self._statuses[run] == "RUNNING":
            self._client.set_terminated(run, status)
            self._statuses[run] = status

    def end_running(self) -> None:
        for run in self._statuses:
            self.end(run, "KILLED")


def _flat(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        if isinstance(value, Mapping):
            flat |= _flat(value, f"{prefix}{name}.")
        elif value is not None:
            flat[prefix + name] = value
    return flat
