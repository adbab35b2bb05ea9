"""Workers that are threads of this process, for work that would not repay Ray's start-up."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from gigamil.distributed.cluster import Cluster, Outcomes
from gigamil.distributed.worker import Work, attempt, slide_failure


class Threads(Cluster):
    """Each computes on one core, as a Ray worker does, so the results are the same.

    For applying models only: fitting draws on the process's one random state and pool of bags.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.is_private = True

    def slots(self, share: float) -> int:
        if share:
            return 1
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()
        return self.config.cpus or len(allowed) or os.cpu_count() or 1

    def run(self, works: Sequence[Work], gpu: bool = False) -> Outcomes:
        pool, before = ThreadPoolExecutor(self.slots(self.gpu_share(gpu))), torch.get_num_threads()
        try:
            started = {pool.submit(attempt, work): index for index, work in enumerate(works)}
            for done in as_completed(started):
                yield started[done], slide_failure(done.result())
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(before)
