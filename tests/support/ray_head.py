"""A real Ray head with its job server, on loopback and behind a token."""

import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from gigamil.distributed.local import LOCAL_SETTINGS, private_home

# `ray start` refuses to run with LOCAL_SETTINGS. This ends with its standard input, and so with us.
HEAD = """
import pathlib, sys
from ray.cluster_utils import Cluster
folder, cpus, port, agent_port = sys.argv[1:]
cluster = Cluster()
cluster.add_node(
    num_cpus=int(cpus), object_store_memory=200 * 2**20, include_dashboard=True,
    dashboard_host="127.0.0.1", dashboard_port=int(port),
    dashboard_agent_listen_port=int(agent_port),
)
pathlib.Path(folder, "ready").touch()
sys.stdin.read()
cluster.shutdown()
"""


@dataclass(frozen=True)
class Head:
    address: str
    environment: dict[str, str]
    """To add to a client's own."""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(ready, process, log, seconds=180):
    deadline = time.monotonic() + seconds
    while not ready():
        if process.poll() is not None or time.monotonic() > deadline:
            raise RuntimeError(f"{process.args[0]} did not start:\n{log.read_text()[-4000:]}")
        time.sleep(0.2)


@contextmanager
def ray_head(environment=None, cpus=2):
    """Jobs and workers inherit `environment`. Their HOME is a private one."""
    client = {**LOCAL_SETTINGS, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    port = free_port()
    # Not under TMPDIR: Ray's socket paths must stay within 107 bytes.
    with tempfile.TemporaryDirectory(prefix="head-", dir="/tmp", ignore_cleanup_errors=True) as tmp:
        folder = Path(tmp)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        own = {"PATH": path, "RAY_TMPDIR": tmp, **private_home(folder)}
        with (folder / "head.log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-c", HEAD, tmp, str(cpus), str(port), str(free_port())],
                env=os.environ | own | (environment or {}) | client,
                cwd=folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        try:
            wait_until((folder / "ready").exists, process, folder / "head.log")
            yield Head(f"http://127.0.0.1:{port}", client)
        finally:
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=30)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
