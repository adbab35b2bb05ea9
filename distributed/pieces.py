"""Pieces of slides through Ray Data, on a pool of actors that keep their weights loaded.

One actor reads, stores and embeds a piece, so no pixel crosses the object store, and there is no
task stage that a full pool could starve.
"""

import pickle
from collections.abc import Iterator, Sequence
from typing import Any

from gigamil.data.errors import SlideError
from gigamil.distributed.cluster import Cluster, Work, attempt, slide_failure

# Ray Data would retry for ever a piece that runs its worker out of memory.
RETRIES = 3


class PieceWorker:
    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        failure = attempt(pickle.loads(row["work"]))
        return {"index": row["index"], "failure": pickle.dumps(failure)}


def run_pieces(
    cluster: Cluster, works: Sequence[Work], gpu: bool
) -> Iterator[tuple[int, SlideError | None]]:
    """Like `Cluster.run`, for work that is worth a warm worker."""
    if not works:
        return
    share = cluster.gpu_share(gpu)
    workers = min(len(works), cluster.slots(share))
    import ray.data

    rows = [{"index": index, "work": pickle.dumps(work)} for index, work in enumerate(works)]
    pool = ray.data.ActorPoolStrategy(size=workers, max_tasks_in_flight_per_actor=1)
    pieces = ray.data.from_items(rows, override_num_blocks=len(rows))
    results = pieces.map(
        PieceWorker, compute=pool, num_cpus=1, num_gpus=share, max_task_retries=RETRIES
    )
    for batch in results.iter_batches(batch_size=None, prefetch_batches=0):
        for index, failure in zip(batch["index"], batch["failure"], strict=True):
            yield int(index), slide_failure(pickle.loads(failure))
