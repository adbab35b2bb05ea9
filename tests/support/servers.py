"""A real S3-compatible store and a real MLflow server, on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress

from gigamil.jobs.tracking_store import QUIET_SERVER

KEY, SECRET = "tester", "a-secret-for-the-test-store"


def free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.05)
    return found


@contextmanager
def process(command, log, **options):
    """In a session of its own, all of which ends with the block."""
    with log.open("a") as file:
        started = subprocess.Popen(
            command, stdout=file, stderr=file, start_new_session=True, **options
        )
    try:
        yield started
    finally:
        with suppress(ProcessLookupError):
            os.killpg(started.pid, signal.SIGKILL)
        started.wait()


def await_answer(server, url, log):
    def answers():
        assert server.poll() is None, log.read_text()
        with suppress(OSError):
            return urllib.request.urlopen(url, timeout=5).status == 200

    wait_for(answers)


@contextmanager
def object_store(folder):
    """Gives the environment that a client needs."""
    identity = {"name": KEY, "actions": ["Admin", "Read", "Write", "List"]}
    identity["credentials"] = [{"accessKey": KEY, "secretKey": SECRET}]
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [
        f"{part}.port{kind}"
        for part in ("s3", "master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    ports = free_ports(len(names))
    command = [
        *("weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3", f"-s3.config={folder}/s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=256", "-volume.max=64", "-volume.minFreeSpace=10MiB"),
        *(f"-{name}={port}" for name, port in zip(names, ports, strict=True)),
    ]
    url = f"http://127.0.0.1:{ports[0]}"
    with process(command, folder / "log", cwd=folder) as server:
        await_answer(server, f"{url}/healthz", folder / "log")
        yield {
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }


@contextmanager
def mlflow_server(folder, port):
    folder.mkdir(exist_ok=True)
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    quiet = os.environ | QUIET_SERVER
    with process(command, folder / "log", cwd=folder, env=quiet) as server:
        await_answer(server, f"http://127.0.0.1:{port}/health", folder / "log")
        yield server
