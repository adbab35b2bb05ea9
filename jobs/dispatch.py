"""Hands a stage's missing results to the workers, and notes the slides that fail."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from gigamil.data.errors import InputError
from gigamil.data.shards import SlideTiles
from gigamil.distributed.cluster import Cluster, Work
from gigamil.distributed.pieces import run_pieces
from gigamil.jobs.plan import Plan
from gigamil.jobs.terminal import Meter
from gigamil.models.scoring import NetworkPass


@dataclass(frozen=True)
class Dispatcher:
    plan: Plan
    cluster: Cluster
    meter: Meter

    def per_slide(self, stage: str, works: Sequence[tuple[str, Work]], gpu: bool = False) -> None:
        with self.meter.stage(stage, len(works), "slides") as advance:
            for index, failure in self.cluster.run([work for _, work in works], gpu):
                if failure:
                    self.plan.failed[works[index][0]] = str(failure)
                advance(1)

    def per_cohort(self, stage: str, works: Sequence[Work], unit: str) -> None:
        with self.meter.stage(stage, len(works), unit) as advance:
            for _, failure in self.cluster.run(works, gpu=True):
                if failure:
                    raise InputError(f"{stage}: a slide failed while in use: {failure}")
                advance(1)

    def per_piece(
        self, stage: str, passes: Sequence[tuple[str, SlideTiles | NetworkPass]], gpu: bool
    ) -> None:
        pieces = [
            (slide, partial(job.run_piece, piece), len(indices))
            for slide, job in passes
            for piece, indices in enumerate(job.pieces())
            if not job.has_piece(piece)
        ]
        with self.meter.stage(stage, sum(tiles for *_, tiles in pieces), "tiles") as advance:
            for index, failure in run_pieces(self.cluster, [work for _, work, _ in pieces], gpu):
                slide, _, tiles = pieces[index]
                if failure:
                    self.plan.failed[slide] = str(failure)
                advance(tiles)
        failed = self.plan.failed
        self.per_slide(
            "collect", [(slide, job.finish) for slide, job in passes if slide not in failed]
        )
