"""Pieces of slides through Ray Data, on a pool of actors that keep their weights loaded.

One actor reads, stores and embeds a piece, so no pixel crosses the object store, and there is no
task stage that a full pool could starve.
"""

import pickle
import uuid
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from gigamil.distributed.background import polled
from gigamil.distributed.cluster import POLL_SECONDS, Cluster, Outcomes
from gigamil.distributed.threads import Threads
from gigamil.distributed.worker import PieceWorker, Work, slide_failure


def run_pieces(cluster: Cluster, works: Sequence[Work], gpu: bool) -> Outcomes:
    """Like `Cluster.run`, for work that is worth a warm worker."""
    if isinstance(cluster, Threads):
        return cluster.run(works, gpu)
    return cluster.despite_deaths(partial(_on_a_pool, cluster, gpu), works)


def _on_a_pool(cluster: Cluster, gpu: bool, works: Sequence[Work]) -> Outcomes:
    share = cluster.gpu_share(gpu)
    workers = min(len(works), cluster.require(1, share))
    import ray.data

    rows = [{"index": index, "work": pickle.dumps(work)} for index, work in enumerate(works)]
    pool = ray.data.ActorPoolStrategy(
        min_size=workers,
        max_size=workers if cluster.is_private else len(works),
        max_tasks_in_flight_per_actor=1,
    )
    pieces = ray.data.from_items(rows, override_num_blocks=len(rows))
    # Actors that take one piece at a time would never reach the default for growing, and would
    # be stopped, with their loaded weights, for a moment's idleness.
    scaling = pieces.context.autoscaling_config
    scaling.actor_pool_util_upscaling_threshold = 0.9
    scaling.actor_pool_util_downscaling_threshold = 0.01
    names: list[str] = []

    def named() -> dict[str, str]:
        names.append(uuid.uuid4().hex)
        return {"name": names[-1]}

    def end_pool() -> None:
        """Ray Data would leave a failed pool's other actors holding their cores for good."""
        for name in names:
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))

    results = pieces.map(
        PieceWorker,
        fn_constructor_args=[cluster.needs],
        compute=pool,
        num_cpus=1,
        num_gpus=share,
        ray_remote_args_fn=named,
        # Or a piece would wait for ever for its actor to restart on a node that is gone.
        max_restarts=0,
        max_task_retries=0,
    )
    batches = partial(results.iter_batches, batch_size=None, prefetch_batches=0)
    for batch in polled(batches, POLL_SECONDS, end_pool):
        if batch is None:
            cluster.require(1, share)
            continue
        for index, failure in zip(batch["index"], batch["failure"], strict=True):
            yield int(index), slide_failure(pickle.loads(failure))
