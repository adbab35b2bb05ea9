"""A fold's bank in the store. It is laid out from tile counts alone, and built shard by shard."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gigamil.data.paths import AnyPath
from gigamil.data.store import Entry, Store, read_arrays, write_arrays
from gigamil.models.bank import Shard, lower_median, sample_counts
from gigamil.models.scoring import ScoredSlide

SHARD_BYTES = 1 << 26


class Donor(NamedTuple):
    """A training slide."""

    slide: ScoredSlide
    patient: int
    tiles: int


class Slice(NamedTuple):
    """Part of a donor's sample of `drawn` tiles."""

    donor: Donor
    drawn: int
    seed: tuple[int, ...]
    start: int
    end: int


@dataclass(frozen=True)
class StoredBank:
    entry: Entry
    shards: int

    def path(self, shard: int, kind: str = "features") -> AnyPath:
        return self.entry.folder / f"{shard:05}-{kind}.safetensors"

    def build_shard(self, shard: int, first_row: int, slices: Sequence[Slice]) -> None:
        if self.path(shard, "scores").exists():
            return
        parts = []
        for donor, drawn, seed, start, end in slices:
            sample = np.sort(np.random.default_rng(seed).permutation(donor.tiles)[:drawn])
            bag = donor.slide.load().take(sample[start:end])
            parts.append((bag.features, bag.scores, np.full(end - start, donor.patient)))
        features, scores, patients = map(np.concatenate, zip(*parts, strict=True))
        write_arrays(self.path(shard), {"features": features})
        rest = {"scores": scores, "patients": patients, "first_row": np.array(first_row)}
        write_arrays(self.path(shard, "scores"), rest)

    def finish(self) -> None:
        shards = range(self.shards)
        scores = np.concatenate([read_arrays(self.path(s, "scores"))["scores"] for s in shards])
        self.entry.commit(shards=self.shards, tiles=len(scores), median=lower_median(scores))

    def load(self, shard: int) -> Shard:
        arrays = read_arrays(self.path(shard)) | read_arrays(self.path(shard, "scores"))
        first_row = int(arrays.pop("first_row"))
        return Shard(**arrays, first_row=first_row)


def plan_bank(
    store: Store, donors: Sequence[Donor], width: int, size: int | None, seed: Sequence[int]
) -> tuple[StoredBank, Mapping[int, list[Slice]]]:
    """The bank, and each shard's slices by the shard's first row."""
    donors = sorted(donors, key=lambda donor: donor.patient)
    rows, row = max(1, SHARD_BYTES // (4 * width)), 0
    layout: dict[int, list[Slice]] = {}
    counts = sample_counts([donor.tiles for donor in donors], size, seed)
    for number, (donor, drawn) in enumerate(zip(donors, counts, strict=True)):
        cuts = sorted({0, *range(-row % rows, drawn, rows), drawn})
        for start, end in pairwise(cuts):
            part = Slice(donor, drawn, (*seed, number), start, end)
            layout.setdefault((row + start) // rows * rows, []).append(part)
        row += drawn
    sources = [(donor.slide.identity, donor.patient) for donor in donors]
    entry = store.entry("banks", donors=sources, size=size, seed=seed, rows=rows)
    return StoredBank(entry, len(layout)), layout
