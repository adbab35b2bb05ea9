"""Teams of workers, the sharded search and changing resources, on a cluster of several nodes."""

import os
import signal
import threading
import time
from dataclasses import replace
from functools import partial

import h5py
import numpy as np
import pytest
import torch

from gigamil.data.bags import FeatureFile
from gigamil.data.errors import InputError
from gigamil.data.store import Entry, Store
from gigamil.distributed.background import polled
from gigamil.distributed.cluster import Cluster
from gigamil.distributed.config import ClusterConfig
from gigamil.distributed.folds import train_folds
from gigamil.distributed.local import environment
from gigamil.distributed.pieces import run_pieces
from gigamil.distributed.search import select_across_nodes
from gigamil.models import stored_bank
from gigamil.models.mil import DGRMILConfig
from gigamil.models.scoring import ScoredSlide, Selecting
from gigamil.models.sp_lnpl import SelectConfig
from gigamil.models.training import train_fold
from support import literal_bank
from support.folds import PlainEngine, fold_job, weights_of
from support.nodes import nodes as start_nodes
from support.servers import wait_for

DGR = DGRMILConfig(width=16, landmarks=8, dropout=0, tile_dropout=0)


@pytest.fixture(scope="module")
def nodes():
    with start_nodes(1) as started, environment(started.environment):
        yield started


@pytest.fixture(scope="module")
def cluster(nodes):
    with Cluster(ClusterConfig(wait_minutes=0.05)) as joined:
        yield joined


def signature(nodes, name):
    return next(nodes.traps.glob(f"{name}.[0-9]*"), None)


def test_what_can_never_be_met_fails_with_the_cause(cluster, tmp_path):
    job = fold_job(tmp_path, DGR, batch=3, workers_per_fold=3)
    with pytest.raises(InputError, match="needs 3 CPU at once, and there is room for 1"):
        list(train_folds(cluster, [job], tmp_path))
    with pytest.raises(InputError, match=r"0\.25 GPU.*room for 0"):
        _ = Cluster(ClusterConfig(device="cuda", wait_minutes=0.01)).hardware
    blind = Cluster(ClusterConfig(), needs=(("store", tmp_path / "on another disk"),))
    with pytest.raises(InputError, match=r"store: the worker .* cannot see"):
        list(blind.run([int]))


def test_a_node_that_comes_late_gets_a_fold(nodes, cluster, tmp_path):
    """The first worker stands still in its fold, so only a larger group can finish."""
    jobs = [fold_job(tmp_path / str(number), DGR, epochs=4) for number in range(2)]
    nodes.set_trap("late", "*/checkpoint.safetensors")
    for _ in train_folds(cluster, jobs, tmp_path):
        if signature(nodes, "late") and len(nodes.cluster.worker_nodes) == 1:
            nodes.add()
    nodes.release("late")
    assert [job.entry.record()["resumed_after"] for job in jobs] == [1, 0]
    torch.testing.assert_close(*(weights_of(job.entry) for job in jobs), rtol=0, atol=0)


def test_a_team_across_nodes_outlives_a_death_and_matches_one_worker(nodes, cluster, tmp_path):
    while len(nodes.cluster.worker_nodes) < 2:
        nodes.add()
    # Adam would blow up the rounding of gradients that are all but zero.
    job = fold_job(tmp_path, DGR, epochs=3, optimizer="sgd", workers_per_fold=2, zero_stage=2)
    nodes.set_trap("team", "*/checkpoint.safetensors")
    for _ in train_folds(cluster, [job], tmp_path):
        if signed := signature(nodes, "team"):
            os.kill(int(signed.suffix[1:]), signal.SIGKILL)
            nodes.release("team")
    assert job.entry.record()["resumed_after"] == 1
    alone = replace(job, entry=Entry(tmp_path / "alone"))
    train_fold(alone, PlainEngine, torch.device("cpu"))
    torch.testing.assert_close(weights_of(job.entry), weights_of(alone.entry), rtol=0, atol=2e-6)


@pytest.mark.parametrize(("shard_rows", "room"), [(1000, 1 << 30), (17, 0)])
def test_the_search_across_nodes_equals_brute_force(
    shard_rows, room, cluster, tmp_path, rng, monkeypatch
):
    """With no room, every shard is streamed for every search."""
    monkeypatch.setattr(stored_bank, "SHARD_BYTES", shard_rows * 4 * 3)
    config = SelectConfig(rule="cohort", top_k=3, super_patch=5, roi_threshold=0.5)
    slides, patients = [], [0, 0, 1, 2, 3, 3, -1, -1]
    for number in range(len(patients)):
        with h5py.File(tmp_path / f"{number}.h5", "w") as file:
            file["features"] = rng.integers(4, size=(20 + 3 * number, 3)).astype("f4")
        scores = Entry(tmp_path / f"scores{number}")
        scores.commit({"logits": rng.integers(5, size=(20 + 3 * number, 2)).astype("f4")})
        features = FeatureFile(str(number), tmp_path / f"{number}.h5")
        slides.append(ScoredSlide(features, scores, (False, True)))
    bags = [slide.load() for slide in slides]
    donors = [stored_bank.Donor(slides[n], patients[n], len(bags[n].scores)) for n in range(6)]
    bank, layout = stored_bank.plan_bank(Store(tmp_path), donors, 3, None, (0, 0))
    list(cluster.run([partial(bank.build_shard, n, *s) for n, s in enumerate(layout.items())]))
    bank.finish()
    jobs = [
        Selecting(s, config, Entry(tmp_path / f"chosen{n}"), patients[n])
        for n, s in enumerate(slides)
    ]
    assert len(list(select_across_nodes(cluster, bank, jobs, room))) == len(jobs)
    everyone = (
        np.concatenate([bag.features for bag in bags[:6]]),
        np.concatenate([bag.scores for bag in bags[:6]]),
        np.repeat(patients[:6], [donor.tiles for donor in donors]),
    )
    for job, bag in zip(jobs, bags, strict=True):
        expected = literal_bank.select(bag.features, bag.scores, job.patient, *everyone, config)
        assert job.entry.arrays()["indices"].tolist() == expected


def test_a_node_that_comes_late_gets_pieces(nodes, cluster, tmp_path):
    """Every worker that there is stands still in a piece, and still the others get done."""
    before = len(nodes.cluster.worker_nodes)
    for number in range(before):
        nodes.set_trap(f"piece{number}", f"*/piece{number}/result.json")
    entries = [Entry(tmp_path / f"piece{number}") for number in range(before + 8)]
    done, works = 0, [entry.commit for entry in entries]
    for outcome in polled(lambda: run_pieces(cluster, works, False), 0.1, stop=int):
        if signature(nodes, "piece0") and len(nodes.cluster.worker_nodes) == before:
            nodes.add()
        if (done := done + bool(outcome)) == 4:
            for number in range(before):
                nodes.release(f"piece{number}")
    assert all(entry.exists() for entry in entries)


def assert_nothing_is_left():
    """A thread that is still in Ray when the driver leaves it would end the process."""
    import ray

    names = [thread.name for thread in threading.enumerate()]
    assert not [name for name in names if name.startswith(("polled", "StreamingExecutor"))]
    wait_for(lambda: ray.available_resources().get("CPU") == ray.cluster_resources()["CPU"], 30)


def test_a_failed_piece_ends_the_pieces_beside_it(nodes, cluster, tmp_path):
    while len(nodes.cluster.worker_nodes) < 2:
        nodes.add()
    works = [(tmp_path / "absent").read_text, *[partial(time.sleep, 600)] * 3]
    with pytest.raises(OSError, match="absent"):
        list(run_pieces(cluster, works, False))
    assert_nothing_is_left()


def test_training_that_is_given_up_ends_within_its_epoch(nodes, cluster, tmp_path):
    nodes.set_trap("stuck", "*/checkpoint.safetensors")
    for _ in train_folds(cluster, [fold_job(tmp_path, DGR, epochs=4)], tmp_path):
        if signature(nodes, "stuck"):
            break
    assert_nothing_is_left()


def test_several_workers_share_a_gpu(nodes, cluster):
    """Ray's bookkeeping only: this node's GPU is a number."""
    nodes.add(num_cpus=6, num_gpus=1)
    three = Cluster(ClusterConfig(workers_per_gpu=3))
    assert three.device == "cuda" and three.slots(three.gpu_share()) == 3
