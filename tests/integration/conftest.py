import pytest

from gigamil.distributed.cluster import Cluster
from gigamil.distributed.config import ClusterConfig


@pytest.fixture(scope="module")
def ray_started():
    """One Ray for a module's runs, which then start in a fraction of the time."""
    with Cluster(ClusterConfig(cpus=2)) as cluster:
        cluster.start()
        yield cluster
