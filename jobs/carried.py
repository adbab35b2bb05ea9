"""A config on its way to another machine."""

import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

import yaml

from gigamil.data.errors import InputError
from gigamil.data.settings import Settings
from gigamil.jobs.config import Config

WRITTEN = ("output", "store", "tracking.uri")
_SECRET_WORDS = "password|passwd|pwd|secret|token|key|apikey|signature|sig|credential"
_SECRET_IN_URL = re.compile(
    rf"://[^/@]*:.*@|https?://[^/]*@|://.*[?&;]([\w-]*[_-])?({_SECRET_WORDS})=", re.IGNORECASE
)
_SECRET_VARIABLE = re.compile(rf"(.*_)?({_SECRET_WORDS}|key_id)", re.IGNORECASE)


def carried_text(config: Config, *, one_line: bool = False, **cluster: Any) -> str:
    """YAML that loads as the same config from any folder, with `cluster`'s keys added.

    It has only the keys that the user set, since a default written out would overrule the
    settings of a model's paper.
    """
    tree = config.model_dump(mode="json", exclude_unset=True)
    if cluster:
        tree["cluster"] = tree.get("cluster", {}) | cluster
    if one_line:
        return yaml.safe_dump(tree, sort_keys=False, default_flow_style=True, width=2**31).strip()
    return yaml.safe_dump(tree, sort_keys=False, width=2**31)


def refuse_secrets(config: Config, where: object) -> None:
    """Whoever can list the cluster's jobs can read their configs. Call this before any echo."""
    problems = [
        f"{where}: {place}: holds a secret, which all who see the job could read; take it out, "
        "and give it to the cluster as a variable (such as MLFLOW_TRACKING_PASSWORD or "
        "AWS_SECRET_ACCESS_KEY) in a Secret named in cluster.secrets"
        for place, value in _leaves(config)
        if _SECRET_IN_URL.search(str(value))
        or (place.startswith("cluster.env.") and _SECRET_VARIABLE.fullmatch(place.split(".")[-1]))
    ]
    if problems:
        raise InputError(*problems)


def disk_paths(config: Config) -> dict[str, PurePosixPath]:
    """By key, the places that are on a disk and not in an object store."""
    paths = {
        place: PurePosixPath(value) for place, value in _leaves(config) if isinstance(value, Path)
    }
    if database := re.match(r"sqlite:///(.*)", config.tracking.uri or ""):
        paths["tracking.uri"] = PurePosixPath(database[1])
    return paths


def off_volumes(config: Config) -> Iterator[str]:
    """A problem for each path that pods with `cluster.volumes` could not read, or not keep."""
    mend = "use an s3:// URL, or a path under one of cluster.volumes"
    for place, path in disk_paths(config).items():
        holders = [each for each in config.cluster.volumes if path.is_relative_to(each.path)]
        innermost = max(holders, key=lambda volume: len(volume.path), default=None)
        if innermost is None:
            fate = "it would be lost with the pods" if place in WRITTEN else "no pod can see it"
            yield f"{place}: {path} is on no volume, so {fate}; {mend}"
        elif innermost.read_only and place in WRITTEN:
            yield f"{place}: {path} is on the read-only volume {innermost.claim}; use another"


def _leaves(value: Any, *place: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Settings | dict | tuple | list):
        parts = enumerate(value) if isinstance(value, tuple | list) else dict(value).items()
        for key, part in parts:
            yield from _leaves(part, *place, str(key))
    else:
        yield ".".join(place), value
