"""The MLflow runs of one output. A run that has finished is never touched again."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from gigamil.data.paths import AnyPath, file_sizes
from gigamil.data.store import copy_whole, digest, write_json
from gigamil.jobs.config import Config
from gigamil.jobs.flat_settings import flat
from gigamil.jobs.tracking_store import mlflow_client
from gigamil.jobs.tracking_view import LEVEL_TAG, MODEL_ROWS, view_tags

KEY_TAG, OUTPUT_TAG = "gigamil.key", "gigamil.output"
MODEL_NAME = "model"


class Runs:
    def __init__(self, config: Config, uri: str) -> None:
        self._client, self._output = mlflow_client(uri), digest(str(config.output))
        self.experiment = self._find_experiment(config)
        self._ids: dict[str, str] = {}
        self._statuses: dict[str, str] = {}
        for run in self._search(f"tags.`{OUTPUT_TAG}` = '{self._output}'"):
            self._ids[run.data.tags[KEY_TAG]] = run.info.run_id
            self._statuses[run.info.run_id] = run.info.status

    def _search(self, query: str) -> Iterator[Any]:
        token = None
        while True:
            page = self._client.search_runs([self.experiment], query, page_token=token)
            yield from page
            if not (token := page.token):
                return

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
            tags = {KEY_TAG: key, OUTPUT_TAG: self._output, LEVEL_TAG: level}
            tags |= {"mlflow.parentRunId": parent} if parent else {}
            run = self._client.create_run(self.experiment, tags=tags, run_name=name).info.run_id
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
        new = [Param(k, v) for k, v in flat(params or {}).items() if k not in fixed]
        self._client.log_batch(run, points, new)

    def attach(self, run: str, config: Mapping[str, Any], results: AnyPath) -> None:
        if self._statuses[run] != "FINISHED":
            with tempfile.TemporaryDirectory() as folder:
                write_json(Path(folder, "config.json"), config)
                for name in file_sizes(results):
                    copy_whole(results / name, Path(folder, name))
                self._client.log_artifacts(run, folder)

    def attach_model(self, run: str, folder: Path) -> None:
        """As a logged model, which the UI lists and `runs:/RUN/model` finds."""
        from mlflow.entities import LoggedModelOutput

        if self._statuses[run] == "FINISHED":
            return
        outputs = self._client.get_run(run).outputs.model_outputs
        if outputs:  # An upload that was cut short.
            model = outputs[0].model_id
        else:
            model = self._client.create_logged_model(self.experiment, MODEL_NAME, run).model_id
            self._client.log_outputs(run, [LoggedModelOutput(model, step=0)])
        self._client.log_model_artifacts(model, str(folder))
        self._client.finalize_logged_model(model, "READY")

    def save_view(self, metrics: Sequence[str]) -> None:
        """Of all the experiment's models, whichever output they belong to."""
        models = [run.data.params for run in self._search(MODEL_ROWS)]
        for name, value in view_tags(metrics, models).items():
            self._client.set_experiment_tag(self.experiment, name, value)

    def end(self, run: str, status: str = "FINISHED") -> None:
        if self._statuses[run] == "RUNNING":
            self._client.set_terminated(run, status)
            self._statuses[run] = status

    def end_running(self) -> None:
        for run in self._statuses:
            self.end(run, "KILLED")
