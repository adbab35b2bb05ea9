"""A real Ray head with its job server, on loopback and behind a token."""

import os
import secrets
import sys
import tempfile
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import PIPE, TimeoutExpired

from gigamil.distributed.local import LOCAL_SETTINGS, private_home
from support.servers import free_ports, process, wait_for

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


@contextmanager
def ray_head(environment=None, cpus=2):
    """Jobs and workers inherit `environment`. Their HOME is a private one."""
    client = {**LOCAL_SETTINGS, "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    ports = free_ports(2)
    # Not under TMPDIR: Ray's socket paths must stay within 107 bytes.
    with tempfile.TemporaryDirectory(prefix="head-", dir="/tmp", ignore_cleanup_errors=True) as tmp:
        folder = Path(tmp)
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        own = {"PATH": path, "RAY_TMPDIR": tmp, **private_home(folder)}
        command = [sys.executable, "-c", HEAD, tmp, str(cpus), *map(str, ports)]
        variables = os.environ | own | (environment or {}) | client
        with process(command, folder / "log", env=variables, cwd=tmp, stdin=PIPE) as head:
            wait_for(lambda: (folder / "ready").exists() or head.poll() is not None)
            assert head.poll() is None, (folder / "log").read_text()
            try:
                yield Head(f"http://127.0.0.1:{ports[0]}", client)
            finally:
                with suppress(TimeoutExpired):
                    head.communicate(timeout=30)
