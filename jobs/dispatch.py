"""Hands a stage's missing results to the workers, and notes the slides that fail."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from gigamil.data.errors import InputError
from gigamil.data.paths import concurrently
from gigamil.data.shards import SlideTiles
from gigamil.distributed.cluster import Cluster, Outcomes
from gigamil.distributed.pieces import run_pieces
from gigamil.distributed.worker import Work
from gigamil.jobs.plan import Plan
from gigamil.jobs.terminal import Meter
from gigamil.models.scoring import NetworkPass

UNITS_PER_WORKER = 8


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

    def per_piece(
        self, stage: str, passes: Sequence[tuple[str, SlideTiles | NetworkPass]], gpu: bool
    ) -> None:
        missing = concurrently(lambda each: each[1].missing_pieces(), passes, self.plan.store.root)
        run = self._pieces_in_a_run(sum(map(len, missing)), gpu)
        sizes, works = [], []
        for (slide, job), tiles in zip(passes, missing, strict=True):
            pieces = list(tiles)
            for start in range(0, len(pieces), run):
                sizes.append((slide, sum(tiles[piece] for piece in pieces[start : start + run])))
                works.append(partial(_run_pieces, job, pieces[start : start + run]))
        self.follow(stage, "tiles", sizes, run_pieces(self.cluster, works, gpu))
        failed = self.plan.failed
        self.per_slide(
            "collect", [(slide, job.finish) for slide, job in passes if slide not in failed]
        )

    def _pieces_in_a_run(self, pieces: int, gpu: bool) -> int:
        """Each node that gets a piece fetches its whole slide, so remote ones are split less."""
        if not pieces or isinstance(self.plan.config.cohort.slides, Path):
            return 1
        workers = self.cluster.require(1, self.cluster.gpu_share(gpu))
        return max(1, pieces // (UNITS_PER_WORKER * workers))

    def follow(
        self, stage: str, unit: str, sizes: Sequence[tuple[str, int]], outcomes: Outcomes
    ) -> None:
        """`sizes` gives the slide of each piece of work, and how far it moves the bar."""
        with self.meter.stage(stage, sum(size for _, size in sizes), unit) as advance:
            for index, failure in outcomes:
                slide, size = sizes[index]
                if failure:
                    self.plan.failed[slide] = str(failure)
                advance(size)


def _run_pieces(job: SlideTiles | NetworkPass, pieces: Iterable[int]) -> None:
    for piece in pieces:
        job.run_piece(piece)
