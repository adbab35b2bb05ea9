"""Folds under Ray Train. One worker group serves them all, since starting one takes 10 s.

The group is cut into teams of `workers_per_fold`, each a process group that takes one fold after
another. On a cluster it grows and shrinks with the nodes, and folds go on from their checkpoints.
"""

import gc
import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gigamil.data.errors import InputError, SlideError
from gigamil.data.paths import AnyPath, remove_tree
from gigamil.distributed.background import polled
from gigamil.distributed.board import Board, Standing
from gigamil.distributed.cluster import Cluster, WorkersDied
from gigamil.distributed.engine import DeepSpeedEngine, join_process_group
from gigamil.distributed.worker import attempt
from gigamil.models.team import Team
from gigamil.models.training import FoldJob, train_fold

POLL_SECONDS = 0.3
MAX_RESTARTS = 10
# Growing restarts the group, so nodes that arrive together are taken in together.
GROW_EVERY_SECONDS = 20


def train_folds(cluster: Cluster, jobs: Sequence[FoldJob], scratch: AnyPath) -> Iterator[Standing]:
    """Gives the standing every so often, until all are stored. All have one `workers_per_fold`."""
    team, share = jobs[0].train.workers_per_fold, cluster.gpu_share()
    if team > 1 and share:
        share = 1  # NCCL takes one rank a device.
    slots = cluster.require(team, share)
    import ray
    from ray.train import TrainingFailedError
    from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    from gigamil.distributed.trainer import EndsWithBoard, FoldTrainer

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
    board: Any = ray.remote(Board).options(num_cpus=0, scheduling_strategy=here).remote(len(jobs))
    name, most = uuid.uuid4().hex, team * len(jobs)  # Ray Train would resume a name it has seen.
    shared = {"board": board, "team": team, "needs": cluster.needs}
    trainer = FoldTrainer(
        _work,
        train_loop_config=shared | {"jobs": [ray.put(job) for job in jobs]},
        scaling_config=ScalingConfig(
            num_workers=min(most, slots - slots % team) if cluster.is_private else (team, most),
            elastic_resize_monitor_interval_s=GROW_EVERY_SECONDS,
            use_gpu=bool(share),
            resources_per_worker={"CPU": 1, **({"GPU": share} if share else {})},
        ),
        run_config=RunConfig(  # type: ignore[arg-type]
            name=name,
            callbacks=[EndsWithBoard(board)],  # type: ignore[list-item]
            failure_config=FailureConfig(MAX_RESTARTS, controller_failure_limit=MAX_RESTARTS),
            **_storage(scratch),
        ),
    )
    trainer.reserve_as(cluster.name)
    stop = partial(ray.kill, board)
    try:
        for ended in polled(lambda: [trainer.fit()], POLL_SECONDS, stop):
            standing = ray.get(board.standing.remote())
            if standing.error:
                raise standing.error
            yield standing
            if ended is None:
                cluster.require(team, share)
    except TrainingFailedError as error:
        raise WorkersDied(
            f"training workers died {MAX_RESTARTS} times, perhaps for lack of memory; see run.log"
        ) from error
    finally:
        stop()
        with suppress(OSError):
            remove_tree(scratch / name)


def _storage(folder: AnyPath) -> dict[str, Any]:
    if isinstance(folder, Path):
        return {"storage_path": str(folder)}
    from pyarrow.fs import FSSpecHandler, PyFileSystem

    return {
        "storage_path": folder.path,
        "storage_filesystem": PyFileSystem(FSSpecHandler(folder.fs)),
    }


def _work(shared: dict[str, Any]) -> None:
    import ray.train
    from ray.train.collective import broadcast_from_rank_zero

    from gigamil.distributed.rendezvous import BoardStore

    context, size = ray.train.get_context(), shared["team"]
    start = broadcast_from_rank_zero(uuid.uuid4().hex)
    number, rank = divmod(context.get_world_rank(), size)
    if (number + 1) * size > context.get_world_size():
        return  # Too few are left over for another team.
    device = torch.device("cpu")
    if gpus := ray.get_gpu_ids():
        visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
        device = torch.device("cuda", visible.index(str(gpus[0])))
        torch.cuda.set_device(device)
    store = BoardStore(shared["board"], f"{start}/{number}/") if size > 1 else None
    join_process_group(device, store, rank, size)
    with suppress(ray.exceptions.RayActorError):  # The driver has given up.
        _take_folds(shared, start, device)


def _take_folds(shared: dict[str, Any], start: str, device: torch.device) -> None:
    import ray

    board, team = shared["board"], Team()

    def note_epoch(index: int, epoch: int) -> None:
        ray.get(board.note_epoch.remote(index, epoch))

    while (index := team.leaders(team.leads and ray.get(board.take.remote(start)))) is not None:
        job = ray.get(shared["jobs"][index])
        work = partial(train_fold, job, DeepSpeedEngine, device, partial(note_epoch, index))
        error = attempt(work, shared["needs"])
        if isinstance(error, SlideError):
            error = InputError(f"{job.title}: a slide failed while in use: {error}")
        if team.size > 1 and isinstance(error, RuntimeError):
            raise error  # As when another of the team has died: Ray Train starts all again.
        if error or team.leads:
            ray.get(board.note_end.remote(index, error))
        if error:
            return
        gc.collect()
