"""The saved view in MLflow's UI that shows a row per model, and how to open it.

The UI starts with nested runs folded and all metrics hidden. A filter makes its list flat.
"""

import json
import re
import shlex
import shutil
import socket
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gigamil.data.paths import NO_METADATA
from gigamil.data.store import digest
from gigamil.jobs.config import Config
from gigamil.jobs.flat_settings import differing
from gigamil.jobs.tracking_store import DATABASE_NAME, QUIET_SERVER, sqlite_uri

LEVEL_TAG, VIEW_ID = "gigamil.level", "gigamil"
MODEL_ROWS = f"tags.`{LEVEL_TAG}` = 'model' AND attributes.status = 'FINISHED'"
MOST_SETTINGS_SHOWN = 40
HOST, USUAL_PORT = "127.0.0.1", 5000
_DOWNLOAD = "import s3fs, sys; s3fs.S3FileSystem().get_file(*sys.argv[1:])"


def view_tags(metrics: Sequence[str], models: Sequence[Mapping[str, str]]) -> dict[str, str]:
    """The experiment's tags, given the metrics (the main one first) and each row's parameters."""
    main, *others = metrics
    columns = [f"metrics.`{name}`" for name in (main, f"{main}_low", f"{main}_high")]
    columns += [f"params.`{name}`" for name in _telling_settings(models)]
    columns += [f"metrics.`{name}`" for name in others]
    state = {"searchFilter": MODEL_ROWS, "orderByKey": columns[0], "orderByAsc": False}
    state |= {"selectedColumns": columns, "columnOrder": columns, "runsHiddenMode": "SHOW_ALL"}
    view = {"name": "Models", "createdAt": int(1000 * time.time()), "state": json.dumps(state)}
    return {
        "mlflow.experimentKind": "custom_model_development",  # Or it opens on GenAI traces.
        f"mlflow.sharedViewState.{VIEW_ID}": json.dumps(view),
    }


def _telling_settings(models: Sequence[Mapping[str, str]]) -> list[str]:
    """Those that differ between rows of one architecture. The rest follow from its name."""
    kinds: dict[str | None, list[Mapping[str, str]]] = {}
    for settings in models:
        kinds.setdefault(settings.get("model.name"), []).append(settings)
    names = dict.fromkeys(name for rows in kinds.values() for name in differing(rows))
    for name in differing(models):
        values = {each[name] for each in models if name in each}
        if len(values) > 1 and not name.startswith(("model.", "train.")):
            names[name] = None
    return ["model.name", *sorted(names)[:MOST_SETTINGS_SHOWN]]


def opening_lines(config: Config, experiment: str | None) -> str:
    """`experiment` is its id, unless a server has not answered yet."""
    page = f"/#/experiments/{experiment}/runs?workflowType=machine_learning"
    page = f"{page}&viewStateShareKey={VIEW_ID}" if experiment else ""
    uri = config.tracking.uri or ""
    if uri.startswith("http"):
        server = re.sub(r"(?<=://).*@", "", uri).partition("?")[0].rstrip("/")
        return f"Compare the models in MLflow at\n  {server}{page}"
    start, first = "start it", []
    if uri.startswith("sqlite:"):
        store = shlex.quote(uri)
    elif uri:  # A database's address may hold a password in many places.
        start, store = "set URI to your tracking.uri, start it", '"$URI"'
    elif isinstance(database := config.output / DATABASE_NAME, Path):
        store = shlex.quote(sqlite_uri(database))
    else:
        copy = f"mlflow-{digest(str(database))[:8]}.db"
        fetch = shlex.join([sys.executable, "-c", _DOWNLOAD, str(database), copy])
        start, store = "start it on a copy of its database", sqlite_uri(Path(copy))
        first = [f"export {NO_METADATA}=${{{NO_METADATA}:-true}};", fetch, "&&"]
    port = _free_port()
    command = [*first, *(f"{name}={value}" for name, value in QUIET_SERVER.items()), _program()]
    command += [f"server --host {HOST} --port {port} --workers 1 --backend-store-uri {store}"]
    return (
        f"To compare the models in MLflow, {start} with\n  {' '.join(command)}\n"
        f"and visit\n  http://{HOST}:{port}{page}"
    )


def _program() -> str:
    """Another installation's MLflow may not read this one's database."""
    own = Path(sys.executable).with_name("mlflow")
    if not own.exists():
        return shlex.join([sys.executable, "-m", "mlflow"])
    return own.name if shutil.which(own.name) == str(own) else shlex.quote(str(own))


def _free_port() -> int:
    try:
        listener = socket.create_server((HOST, USUAL_PORT))
    except OSError:
        listener = socket.create_server((HOST, 0))
    with listener:
        return listener.getsockname()[1]
