"""Reaches MLflow: a server, or a SQLite file under `output`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import quote

from gigamil.data.store import working_copy
from gigamil.jobs.config import Config

DATABASE_NAME = "mlflow.db"
QUIET_MLFLOW = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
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
        yield f"sqlite:///{quote(str(database))}"


def is_refusal(error: Exception) -> bool:
    """Whether a server answered, and trying again would get the same answer."""
    status = getattr(error, "get_http_status_code", lambda: 500)()
    return 400 <= status < 500 and status not in (408, 429)
