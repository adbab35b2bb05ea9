"""Folds under Ray Train. One worker group serves them all, since starting one takes 10 s."""

import gc
import os
import shutil
import threading
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, wait
from functools import partial
from pathlib import Path
from typing import Any

import torch

from gigamil.data.errors import InputError
from gigamil.distributed.board import Board, Standing
from gigamil.distributed.cluster import Cluster, attempt
from gigamil.distributed.engine import DeepSpeedEngine, join_process_group
from gigamil.models.training import FoldJob, train_fold

POLL_SECONDS = 0.3
MAX_RESTARTS = 3


def train_folds(cluster: Cluster, jobs: Sequence[FoldJob], scratch: Path) -> Iterator[Standing]:
    """Gives the standing every so often, until all are stored."""
    share = cluster.gpu_share()
    workers = min(len(jobs), cluster.slots(share))
    import ray
    from ray.train import RunConfig, ScalingConfig
    from ray.train.v2.api.config import FailureConfig
    from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

    board: Any = ray.remote(num_cpus=0)(Board).remote(len(jobs))
    name = uuid.uuid4().hex  # Under a used name, Ray Train would resume that run.
    # Not TorchTrainer: it would join all workers into one world, and each fold needs its own.
    trainer = DataParallelTrainer(
        _work,
        train_loop_config={"board": board, "jobs": [ray.put(job) for job in jobs]},
        scaling_config=ScalingConfig(
            num_workers=workers,
            use_gpu=bool(share),
            resources_per_worker={"CPU": 1, **({"GPU": share} if share else {})},
        ),
        run_config=RunConfig(
            name=name,
            storage_path=str(scratch),
            failure_config=FailureConfig(MAX_RESTARTS, controller_failure_limit=MAX_RESTARTS),
        ),
    )
    fitting = _in_background(trainer.fit)
    try:
        while True:
            ended = bool(wait([fitting], POLL_SECONDS).done)
            standing = ray.get(board.standing.remote())
            if standing.error:
                raise standing.error
            yield standing
            if ended:
                fitting.result()
                return
    finally:
        shutil.rmtree(scratch / name, ignore_errors=True)


def _in_background(function: Any) -> Future[Any]:
    """On a daemon thread, so that Ctrl-C stays ours and ends the process."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def _work(shared: dict[str, Any]) -> None:
    import ray
    from ray.train.collective import broadcast_from_rank_zero

    board, device = shared["board"], torch.device("cpu")
    if gpus := ray.get_gpu_ids():
        device = torch.device(
            "cuda", os.environ["CUDA_VISIBLE_DEVICES"].split(",").index(str(gpus[0]))
        )
        torch.cuda.set_device(device)
    join_process_group(device)
    start = broadcast_from_rank_zero(uuid.uuid4().hex)
    while (index := ray.get(board.take.remote(start))) is not None:
        on_epoch = partial(board.note_epoch.remote, index)
        job = ray.get(shared["jobs"][index])
        error = attempt(partial(train_fold, job, DeepSpeedEngine, device, on_epoch))
        ray.get(board.note_end.remote(index, error and InputError(*error.args)))
        gc.collect()
