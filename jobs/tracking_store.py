"""Reaches MLflow: a server, or a SQLite file under `output`."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from gigamil.data.store import working_copy
from gigamil.jobs.config import Config

DATABASE_NAME = "mlflow.db"
OFFLINE = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_MODEL_CATALOG_URI": ""}
# The job runner serves GenAI features only, with several processes of its own.
QUIET_SERVER = OFFLINE | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
QUIET_MLFLOW = OFFLINE | {
    "MLFLOW_DISABLE_AGENT_HINT": "1",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # The URL may hold a password.
}
# The client would repeat a request that did arrive, and so create a run twice.
ONE_TRY = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "30"}


def mlflow_client(uri: str) -> Any:
    os.environ.update(QUIET_MLFLOW)  # Before the import, which would contact both services.
    from mlflow import MlflowClient

    return MlflowClient(uri)


@contextmanager
def tracking_uri(config: Config) -> Iterator[str]:
    if config.tracking.uri:
        yield config.tracking.uri
        return
    with working_copy(config.output / DATABASE_NAME) as database:
        yield sqlite_uri(database)


def sqlite_uri(database: Path) -> str:
    return f"sqlite:///{quote(str(database))}"


def stored_experiment(uri: str, name: str) -> str | None:
    """Its id in a database of `sqlite_uri`, without the seconds that importing MLflow takes."""
    path = Path(unquote(uri.removeprefix("sqlite:///")))
    if not path.exists():
        return None
    with closing(sqlite3.connect(path)) as database:
        found = database.execute("SELECT experiment_id FROM experiments WHERE name = ?", [name])
        return next((str(number) for (number,) in found), None)


def is_refusal(error: Exception) -> bool:
    """Whether a server answered, and trying again would get the same answer."""
    status = getattr(error, "get_http_status_code", lambda: 500)()
    return 400 <= status < 500 and status not in (408, 429)
