from types import SimpleNamespace

import pytest

from gigamil.data.paths import parse_url
from gigamil.distributed.local import environment
from support.cohorts import read_table, slide_cohort
from support.nodes import driver, ends_with
from support.servers import object_store


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory):
    """A run through every stage, on one machine."""
    folder = tmp_path_factory.mktemp("cohort")
    config = slide_cohort(folder) | {"name": "faults", "train": {"epochs": 5}}
    config["select"] |= {"rule": "cohort"}
    with driver(folder, config) as started:
        ends_with(0, started)
    predictions = read_table(folder / "out" / "results" / "predictions.csv")
    return SimpleNamespace(folder=folder, config=config, predictions=predictions)


@pytest.fixture(scope="session")
def bucket(tmp_path_factory):
    with object_store(tmp_path_factory.mktemp("s3")) as keys, environment(keys):
        root = parse_url("s3://lab")
        root.fs.mkdir("lab")
        yield root
