"""Hands a stage's missing results to the workers, and notes the slides that fail."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gigamil.data.errors import InputError
from gigamil.data.paths import concurrently
from gigamil.data.shards import Piecewise, run_and_finish
from gigamil.distributed.cluster import Cluster, Outcomes
from gigamil.distributed.pieces import run_pieces
from gigamil.distributed.threads import Threads
from gigamil.distributed.worker import Work
from gigamil.jobs.plan import Plan
from gigamil.jobs.terminal import Meter

RUNS_PER_WORKER = 2
# In pieces. Handing one out takes 0.1 s, and the bar moves only when one ends.
LONGEST_RUN = 16


@dataclass(frozen=True)
class Dispatcher:
    plan: Plan
    cluster: Cluster
    meter: Meter

    def per_slide(self, stage: str, works: Sequence[tuple[str, Work]], gpu: bool = False) -> None:
        outcomes = self.cluster.run([work for _, work in works], gpu)
        self.follow(stage, "slides", [(slide, 1) for slide, _ in works], outcomes)

    def per_cohort(self, stage: str, works: Sequence[Work], unit: str, gpu: bool = False) -> None:
        with self.meter.stage(stage, len(works), unit) as advance:
            for _, failure in self.cluster.run(works, gpu):
                if failure:
                    raise InputError(f"{stage}: a slide failed while in use: {failure}")
                advance(1)

    def per_piece(self, stage: str, passes: Sequence[tuple[str, Piecewise]], gpu: bool) -> None:
        missing = concurrently(lambda each: each[1].missing_pieces(), passes, self.plan.store.root)
        left, sizes, works = sum(map(len, missing)), [], []
        workers = self.cluster.require(1, self.cluster.gpu_share(gpu)) if left else 1
        # Each node that gets a piece of a remote slide fetches all of it.
        is_near = isinstance(self.plan.config.cohort.slides, Path)
        longest = LONGEST_RUN if is_near or isinstance(self.cluster, Threads) else left
        for (slide, job), tiles in zip(passes, missing, strict=True):
            pieces = list(tiles)
            while pieces:
                # Runs of pieces get shorter towards the end, so that the workers end together.
                length = max(1, min(longest, left // (RUNS_PER_WORKER * workers)))
                run, pieces = pieces[:length], pieces[length:]
                left -= len(run)
                sizes.append((slide, sum(tiles[piece] for piece in run)))
                works.append(partial(run_and_finish, job, run))
        self.follow(stage, "tiles", sizes, run_pieces(self.cluster, works, gpu))
        unfinished = self.plan.store.missing(job.entry for _, job in passes)
        passes = [(s, job) for s, job in passes if job.entry in unfinished]
        self.per_slide("collect", [(s, j.finish) for s, j in passes if s not in self.plan.failed])

    def follow(
        self, stage: str, unit: str, sizes: Sequence[tuple[str, int]], outcomes: Outcomes
    ) -> None:
        """`sizes` gives the slide of each piece of work, and how far it moves the bar."""
        total = sum(size for _, size in sizes)
        # Closed here, or after a Ctrl-C the work would be stopped only once Ray is gone.
        with closing(outcomes), self.meter.stage(stage, total, unit) as advance:
            for index, failure in outcomes:
                slide, size = sizes[index]
                if failure:
                    self.plan.failed[slide] = str(failure)
                advance(size)
