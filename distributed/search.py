"""SP-LNPL's `cohort` rule across nodes: actors hold the bank's shards, and queries go to all."""

import threading
from collections.abc import Sequence
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from gigamil.data.errors import InputError
from gigamil.distributed.cluster import Cluster, Outcomes
from gigamil.distributed.threads import Threads
from gigamil.distributed.worker import Failure, Needs, attempt, prepare_worker, slide_failure
from gigamil.models.bank import Neighbours, Shard, merge
from gigamil.models.scoring import Selecting, select_with_bank
from gigamil.models.stored_bank import StoredBank

HELD_BYTES = 2 << 30
SLIDES_IN_BATCH, BATCHES_IN_FLIGHT = 32, 3


class Holder:
    """Keeps as many of its shards in memory as it may, and reads the rest for each search."""

    def __init__(self, bank: StoredBank, shards: Sequence[int], room: int, needs: Needs) -> None:
        self._bank, self._shards, self._room, self._needs = bank, shards, room, needs
        self._held: dict[int, Shard] = {}
        self._one_search = threading.Lock()

    def search(self, queries: np.ndarray, patients: np.ndarray, count: int) -> Neighbours:
        with self._one_search:
            prepare_worker()
            found = (self._shard(each).search(queries, patients, count) for each in self._shards)
            return merge(found, count)

    def _shard(self, number: int) -> Shard:
        if number in self._held:
            return self._held[number]
        shard = self._bank.load(number)
        if shard.features.nbytes <= self._room:
            self._room -= shard.features.nbytes
            self._held[number] = shard
        return shard

    def select(self, slides: Sequence[Selecting], holders: list[Any]) -> Failure | None:
        """Here and not in the driver, which no feature passes through."""
        import ray

        def search(queries: np.ndarray, patients: np.ndarray, count: int) -> Neighbours:
            shared = ray.put(queries)
            asked = [holder.search.remote(shared, patients, count) for holder in holders]
            return merge((ray.get(asked.pop()) for _ in holders), count)

        def work() -> None:
            select_with_bank(slides, search, self._bank.entry.record()["median"])

        return attempt(work, self._needs)


def select_across_nodes(
    cluster: Cluster, bank: StoredBank, slides: Sequence[Selecting], room: int = HELD_BYTES
) -> Outcomes:
    """Gives each slide's index once its selection is stored."""
    if isinstance(cluster, Threads):
        return _select_here(cluster, bank, room, slides)
    return cluster.despite_deaths(partial(_select, cluster, bank, room), slides)


def _select_here(
    cluster: Threads, bank: StoredBank, room: int, slides: Sequence[Selecting]
) -> Outcomes:
    holder, median = Holder(bank, range(bank.shards), room, ()), bank.entry.record()["median"]
    works = [partial(select_with_bank, [slide], holder.search, median) for slide in slides]
    return cluster.run(works, gpu=True)


def _select(cluster: Cluster, bank: StoredBank, room: int, slides: Sequence[Selecting]) -> Outcomes:
    share = cluster.gpu_share()
    count = min(bank.shards, cluster.require(1, share))
    import ray

    actor: Any = ray.remote(Holder).options(
        num_cpus=1,
        num_gpus=share,
        scheduling_strategy="SPREAD",
        max_concurrency=2 * BATCHES_IN_FLIGHT,  # A batch may wait for its own holder's search.
    )
    holders: list[Any] = [
        actor.remote(bank, range(first, bank.shards, count), room, cluster.needs)
        for first in range(count)
    ]
    turns, every = cycle(holders), range(len(slides))
    batches = [every[start : start + SLIDES_IN_BATCH] for start in every[::SLIDES_IN_BATCH]]
    started = (next(turns).select.remote([slides[i] for i in batch], holders) for batch in batches)
    try:
        for batch, failure in cluster.completed(started, BATCHES_IN_FLIGHT, share, count):
            if slide_failure(failure):
                raise InputError(f"select: a slide failed while in use: {failure}")
            yield from ((index, None) for index in batches[batch])
    finally:
        for holder in holders:
            ray.kill(holder)
