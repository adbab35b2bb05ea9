"""A Ray cluster of several nodes on loopback, and the `gigamil` command as its driver."""

import os
import sys
import tempfile
import uuid
from contextlib import contextmanager
from pathlib import Path

import psutil
import yaml

from gigamil.distributed import local
from gigamil.distributed.cluster import RAY_SETTINGS
from gigamil.jobs.tracking_store import mlflow_client
from support.servers import process, wait_for

GIGAMIL = Path(sys.executable).with_name("gigamil")
SETTINGS = {**RAY_SETTINGS, **local.LOCAL_SETTINGS, "RAY_AUTH_TOKEN": local._TOKEN}


class Nodes:
    """A head without cores, and nodes of one core, each with a cache of its own."""

    def __init__(self, folder):
        from ray._private import ray_constants
        from ray.cluster_utils import Cluster

        ray_constants.ENABLE_RAY_CLUSTER = False
        self.folder, self.traps, self.cluster = folder, folder / "traps", Cluster()
        self.traps.mkdir()
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}
        with local.environment(local.private_home(folder)):
            self.cluster.add_node(
                num_cpus=0,
                object_store_memory=100 << 20,
                include_dashboard=False,
                _system_config=quick,
            )
        self.environment = SETTINGS | {"RAY_ADDRESS": self.cluster.address}

    def add(self, traps=True, **resources):
        paths = [str(Path(__file__).with_name("trap")), *filter(None, [os.getenv("PYTHONPATH")])]
        own = {"TRAPS": str(self.traps), "PYTHONPATH": os.pathsep.join(paths)} if traps else {}
        with local.environment(own | {"GIGAMIL_CACHE": tempfile.mkdtemp(dir=self.folder)}):
            self.cluster.add_node(**{"num_cpus": 1} | resources, object_store_memory=100 << 20)

    def kill_node_of(self, worker):
        raylet = psutil.Process(worker).ppid()
        nodes = self.cluster.worker_nodes
        (node,) = (n for n in nodes if n.all_processes["raylet"][0].process.pid == raylet)
        self.cluster.remove_node(node, allow_graceful=False)

    def set_trap(self, name, pattern):
        (self.traps / f"{name}.set").write_text(pattern)

    def caught(self, name, driver):
        """Waits until a worker stands in the trap, and gives its process id."""

        def signature():
            assert driver.poll() is None, driver.log.read_text()
            return next(self.traps.glob(f"{name}.[0-9]*"), None)

        return int(wait_for(signature).suffix[1:])

    def release(self, name):
        for trap in self.traps.glob(f"{name}.*"):
            trap.unlink()


@contextmanager
def nodes(count, traps=True):
    with (
        tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder,
        local.environment(SETTINGS | {"RAY_TMPDIR": folder}),
    ):
        started = Nodes(Path(folder))
        try:
            for _ in range(count):
                started.add(traps)
            yield started
        finally:
            started.cluster.shutdown()


@contextmanager
def driver(folder, config, *words, environment=None, before=()):
    log = folder / f"{uuid.uuid4().hex}.log"
    log.with_suffix(".yaml").write_text(yaml.safe_dump(config))
    command = [*before, GIGAMIL, "run", log.with_suffix(".yaml"), *words]
    with process(command, log, env=os.environ | (environment or {})) as started:
        started.log = log
        yield started


def ends_with(status, started):
    """Gives what it printed."""
    assert started.wait(600) == status, started.log.read_text()
    return started.log.read_text()


def mlflow_runs(uri, experiment):
    client = mlflow_client(uri)
    return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
