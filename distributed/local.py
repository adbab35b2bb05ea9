"""A private Ray on this machine that listens on loopback only and contacts nothing."""

import os
import secrets
import site
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from gigamil.data.cache import FOLDER_VARIABLE

LOCAL_SETTINGS = {
    # Despite its name, this is what keeps Ray from swapping loopback for a routable address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_AUTH_MODE": "token",
}
# Ray reads its token once per process.
_TOKEN = secrets.token_hex(32)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def private_home(folder: Path) -> dict[str, str]:
    """Without this file in its HOME, Ray's head asks cloud metadata addresses who hosts it."""
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    return {"HOME": str(folder), "PYTHONUSERBASE": site.getuserbase()}


@contextmanager
def local_ray(cpus: int | None) -> Iterator[None]:
    # Not under TMPDIR: Ray's socket paths must stay within 107 bytes.
    with (
        tempfile.TemporaryDirectory(
            prefix="gigamil-", dir="/tmp", ignore_cleanup_errors=True
        ) as tmp,
        tempfile.TemporaryDirectory(prefix="gigamil-cache-", ignore_cleanup_errors=True) as cache,
        environment({FOLDER_VARIABLE: os.environ.get(FOLDER_VARIABLE, cache)}),
        environment({"RAY_AUTH_TOKEN": _TOKEN, **LOCAL_SETTINGS}),
    ):
        import ray
        from ray._private import ray_constants

        ray_constants.ENABLE_RAY_CLUSTER = False  # The caller may have imported Ray before us.
        try:
            with environment(private_home(Path(tmp))):
                ray.init("local", num_cpus=cpus, include_dashboard=False, _temp_dir=tmp)
            yield
        finally:
            ray.shutdown()
