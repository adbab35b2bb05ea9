"""The units of work between tiles and training bags. Each stores one result, and may be rerun."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from gigamil.data.bags import FeatureFile, Selection
from gigamil.data.cache import Cache
from gigamil.data.errors import SlideError
from gigamil.data.features import Bag, check_bag_size, write_features
from gigamil.data.grid import TilingConfig
from gigamil.data.paths import AnyPath, remove_tree
from gigamil.data.shards import SlideTiles, one_ahead, pieces_not_in
from gigamil.data.store import Entry, read_arrays, write_arrays
from gigamil.models import weak
from gigamil.models.bank import NOBODY
from gigamil.models.encoder import Encoder, TileRunner, load_encoder
from gigamil.models.hardware import Hardware
from gigamil.models.sp_lnpl import Candidates, Search, SelectConfig, sift, sift_by_bank

# A core takes minutes over a whole piece with a large network, while the others would stand idle.
PART_TILES = {"cpu": 32, "cuda": 1 << 16}
# The libraries change global settings while they build a network.
_LOADING = threading.Lock()


@dataclass(frozen=True)
class Network:
    """An encoder as it is, or as the backbone of a fine-tuned weak classifier."""

    encoder: Entry
    hardware: Hardware
    cache: Cache
    classifier: Entry | None = None

    def load_encoder(self) -> Encoder:
        with self.cache.entry(self.encoder) as entry:
            return load_encoder(entry)

    @property
    def identity(self) -> list[object]:
        return [self.encoder.key, self.hardware.precision, self.classifier and self.classifier.key]

    def attributes(self, tiling: TilingConfig) -> dict[str, Any]:
        """What a feature file says of how it was made."""
        return {
            "tile_mpp": tiling.mpp,
            "patch_size": tiling.size,
            "encoder": self.encoder.record()["name"],
            "encoder_key": self.encoder.key,
        }

    def __call__(self, tiles: Sequence[bytes], decoder: str = "cpu") -> np.ndarray:
        idle = _idle_runners(self)
        try:
            runner = idle.pop()
        except IndexError:
            with _LOADING:
                runner = _runner(self)
        outputs = runner(tiles, decoder)
        idle.append(runner)
        return outputs


@lru_cache(maxsize=1)
def _idle_runners(network: Network) -> list[TileRunner]:
    """Weights load once per worker. Threads cannot share a runner's buffers."""
    return []


def _runner(network: Network) -> TileRunner:
    encoder = network.load_encoder()
    if network.classifier is None:
        return TileRunner(encoder, network.hardware)
    weights = network.classifier.arrays()
    weak.restore_finetuned(encoder, weights)
    return TileRunner(encoder, network.hardware, weak.linear_head(weights))


@dataclass(frozen=True)
class NetworkPass:
    """A network over one slide's tiles, part by part, giving its features or its logits."""

    tiles: SlideTiles
    network: Network
    entry: Entry
    file_name: str = ""

    def _slices(self) -> list[tuple[int, slice, np.ndarray]]:
        """The piece, the place in it and the tiles of each part."""
        size = PART_TILES[self.network.hardware.device]
        return [
            (piece, slice(start, start + size), indices[start : start + size])
            for piece, indices in enumerate(self.tiles.pieces())
            for start in range(0, len(indices), size)
        ]

    def _part(self, part: int) -> AnyPath:
        layout = f"parts-{self.tiles.config.piece_tiles}-{self.network.hardware.device}"
        return self.entry.folder / layout / f"{part:05}"

    def missing_pieces(self) -> dict[int, int]:
        return pieces_not_in(self._part(0).parent, [indices for *_, indices in self._slices()])

    def run_pieces(self, pieces: Sequence[int]) -> None:
        slices, whole = self._slices(), lru_cache(maxsize=1)(self.tiles.read_piece)

        def read(part: int) -> list[bytes]:
            piece, place, indices = slices[part]
            # The worker with a piece's first part stores its tar; no other waits for that.
            is_whole = (place.start == 0 and self.tiles.config.keep) or self.tiles.has_piece(piece)
            return whole(piece)[place] if is_whole else self.tiles.cut(indices)

        missing = [p for p in pieces if not (self.entry.exists() or self._part(p).exists())]
        for part, tiles in one_ahead(read, missing):
            outputs = self.network(tiles, self.tiles.decoder)
            if not np.isfinite(outputs).all():
                raise SlideError(
                    "the encoder gave NaN or infinite values; try encoder.precision float32"
                )
            with self._unless_finished():
                write_arrays(self._part(part), {"outputs": outputs})

    def finish(self) -> None:
        self.tiles.finish()
        with self._unless_finished():
            if not self.entry.exists():
                self._join()
            remove_tree(self._part(0).parent)

    @contextmanager
    def _unless_finished(self) -> Iterator[None]:
        """Another worker, or a run that shares the store, may finish first and tidy up."""
        try:
            yield
        except OSError:
            if not self.entry.exists():
                raise

    def _join(self) -> None:
        coords, grid = self.tiles.coords(), self.tiles.grid()
        pieces = (
            (indices, read_arrays(self._part(part))["outputs"])
            for part, (*_, indices) in enumerate(self._slices())
        )
        if self.network.classifier:
            order, logits = map(np.concatenate, zip(*pieces, strict=True))
            self.entry.commit({"logits": logits[np.argsort(order)]})
            return
        attributes = self.network.attributes(self.tiles.config) | {
            "slide_mpp": grid.slide_mpp,
            "patch_size_level0": round(grid.span_level0),
            "scan_origin": grid.origin,
        }
        width = write_features(self.entry.folder / self.file_name, pieces, coords, attributes)
        check_bag_size(len(coords), width)
        self.entry.commit(file=self.file_name, tiles=len(coords), width=width)


@dataclass(frozen=True)
class ProbeScoring:
    features: FeatureFile
    classifier: Entry
    entry: Entry
    scorer: int | None = None
    """Which one, where the classifier is several."""

    def __call__(self) -> None:
        head = self.classifier.arrays()
        if self.scorer is not None:
            head = {name: each[self.scorer] for name, each in head.items()}
        logits = weak.probe_logits(self.features.load().features, head)
        self.entry.commit({"logits": logits})


@dataclass(frozen=True)
class ScoredSlide:
    features: FeatureFile
    scores: Entry | None
    """The weak classifier's logits; None where the feature file brings its own scores."""
    is_positive: tuple[bool, ...]

    @property
    def identity(self) -> list[object]:
        return [self.features.key, self.scores and self.scores.key, self.is_positive]

    def load(self) -> Bag:
        return self.scored(self.features.load())

    def scored(self, bag: Bag) -> Bag:
        if not self.scores:
            return bag
        logits = self.scores.arrays()["logits"]
        return replace(bag, scores=weak.log_odds(logits, np.array(self.is_positive)))


@dataclass(frozen=True)
class Selecting:
    slide: ScoredSlide
    config: SelectConfig
    entry: Entry
    patient: int = NOBODY
    """The patient's number in the bank."""

    def __call__(self) -> None:
        bag = self.slide.load()
        assert bag.scores is not None
        chosen, dropped = sift(bag.features, bag.scores, self.config)
        Selection(self.entry).save(bag.take(chosen), chosen, dropped)


def select_with_bank(jobs: Sequence[Selecting], search: Search, median: float) -> None:
    """Slides share each search. Of each, only the candidates stay in memory."""
    config, bags, candidates = jobs[0].config, [], []
    for job in jobs:
        bag = job.slide.load()
        assert bag.scores is not None
        best = Candidates.of(bag.features, bag.scores, config.top_k, job.patient)
        bags.append((bag.take(best.tiles), best.tiles))
        candidates.append(Candidates(np.arange(len(best.tiles)), bags[-1][0].features, job.patient))
    places = sift_by_bank(candidates, search, median, config)
    for job, (bag, tiles), (chosen, dropped) in zip(jobs, bags, places, strict=True):
        Selection(job.entry).save(bag.take(chosen), tiles[chosen], tiles[dropped])
