"""A slide's tiles as stored results: the survey of its tissue, and WebDataset tars in pieces."""

import io
import tarfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Protocol, TypeVar

import numpy as np

from gigamil.data.cache import Cache
from gigamil.data.grid import Grid, TilingConfig
from gigamil.data.isolation import isolated
from gigamil.data.paths import AnyPath, file_sizes
from gigamil.data.slides.discovery import Source
from gigamil.data.store import Entry, Store, digest, write_bytes, writing
from gigamil.data.tiling import cut_tiles, photograph, survey_slide

T = TypeVar("T")

PICTURE_NAME = "tissue.jpg"


class Piecewise(Protocol):
    """One slide's result, whose pieces can be made by any workers in any order."""

    @property
    def entry(self) -> Entry: ...

    def missing_pieces(self) -> dict[int, int]:
        """The number of tiles in each."""

    def run_pieces(self, pieces: Sequence[int]) -> None: ...

    def finish(self) -> None: ...


def one_ahead(
    read: Callable[[int], list[bytes]], pieces: Sequence[int]
) -> Iterator[tuple[int, list[bytes]]]:
    """Each piece's tiles, while the next are read: a disk or a GPU need not wait for a reader."""
    with ThreadPoolExecutor(1) as reader:
        reads = (reader.submit(read, piece) for piece in pieces)
        coming = next(reads, None)
        for piece in pieces:
            assert coming
            tiles, coming = coming.result(), next(reads, None)
            yield piece, tiles


def run_and_finish(job: Piecewise, pieces: Sequence[int]) -> None:
    job.run_pieces(pieces)
    if not job.missing_pieces():
        job.finish()


@dataclass(frozen=True)
class SlideTiles:
    """Names one slide's tiles. Every stage gets their pixels through `read_piece`."""

    store: Store
    source: Source
    identity: str
    config: TilingConfig
    listed_mpp: float | None = None
    decoder: str = "cpu"
    cache: Cache = Cache()

    @cached_property
    def survey(self) -> Entry:
        settings = self.config.model_dump(include={"mpp", "size", "slide_mpp", "min_tissue"})
        return self.store.entry("surveys", slide=self.identity, listed=self.listed_mpp, **settings)

    @property
    def pixels_key(self) -> str:
        """Stands for the tiles' content, however they are divided into tars."""
        return digest([self.survey.key, self.decoder])

    @property
    def entry(self) -> Entry:
        """Of the tars."""
        return self.store.entry("tiles", pixels=self.pixels_key, piece=self.config.piece_tiles)

    def run_survey(self) -> None:
        survey = self._read(survey_slide, self.config, self.listed_mpp)
        write_bytes(self.survey.folder / PICTURE_NAME, survey.picture)
        self.survey.commit({"cells": survey.cells}, grid=survey.grid, tiles=len(survey.cells))

    def grid(self) -> Grid:
        return _grid(self.survey)

    def coords(self) -> np.ndarray:
        return self.grid().coords(_cells(self.survey))

    def pieces(self) -> list[np.ndarray]:
        """The tile indices of each piece."""
        return _pieces(self.survey, self.grid().block, self.config.piece_tiles)

    def tar_path(self, piece: int) -> AnyPath:
        return self.entry.folder / f"{piece:05}.tar"

    def read_piece(self, piece: int) -> list[bytes]:
        """The piece's JPEGs, from its tar if there is one; else cut, and stored if so set."""
        if self.has_piece(piece):
            return _read_tar(self.tar_path(piece))
        tiles = self.cut(self.pieces()[piece])
        if self.config.keep:
            self._store(piece, tiles)
        return tiles

    def _store(self, piece: int, tiles: list[bytes]) -> None:
        # No slide id in a sample's key: WebDataset would split it at a dot.
        indices, prefix = self.pieces()[piece], self.pixels_key[:12]
        keys = [f"{prefix}_{index:07}" for index in indices]
        coords = self.grid().coords(_cells(self.survey)[indices])
        _write_tar(self.tar_path(piece), keys, tiles, coords)

    def cut(self, indices: np.ndarray) -> list[bytes]:
        return self._read(cut_tiles, self.grid(), _cells(self.survey)[indices], self.decoder)

    def photograph(self, cell: int) -> np.ndarray:
        return self._read(photograph, self.grid(), cell)

    def _read(self, function: Callable[..., T], *arguments: Any) -> T:
        with self.cache.file(self.identity, self.source.path, self.source.files) as path:
            return isolated(function, path, *arguments)

    def has_piece(self, piece: int) -> bool:
        return self.tar_path(piece).exists()

    def missing_pieces(self) -> dict[int, int]:
        return pieces_not_in(self.entry.folder, self.pieces())

    def run_pieces(self, pieces: Sequence[int]) -> None:
        missing = [piece for piece in pieces if not self.has_piece(piece)]
        for piece, tiles in one_ahead(lambda piece: self.cut(self.pieces()[piece]), missing):
            self._store(piece, tiles)

    def finish(self) -> None:
        if not self.missing_pieces():
            shards = [self.tar_path(piece).name for piece in range(len(self.pieces()))]
            self.entry.commit(shards=shards, tiles=self.survey.record()["tiles"])


def pieces_not_in(folder: AnyPath, pieces: list[np.ndarray]) -> dict[int, int]:
    stored = {name.removesuffix(".tar") for name in file_sizes(folder)}
    return {piece: len(tiles) for piece, tiles in enumerate(pieces) if f"{piece:05}" not in stored}


@lru_cache(maxsize=4)
def _grid(survey: Entry) -> Grid:
    return Grid(**survey.record()["grid"])


@lru_cache(maxsize=4)
def _cells(survey: Entry) -> np.ndarray:
    return survey.arrays()["cells"]


@lru_cache(maxsize=4)
def _pieces(survey: Entry, block: int, piece_tiles: int) -> list[np.ndarray]:
    """Split between read blocks, so that no block is decoded twice."""
    blocks = _cells(survey) // block
    order = np.lexsort(blocks.T)
    block_starts = np.flatnonzero(np.diff(blocks[order], axis=0).any(axis=1)) + 1
    cuts = [0]
    for start in block_starts.tolist():
        if start - cuts[-1] >= piece_tiles:
            cuts.append(start)
    return [np.sort(piece) for piece in np.split(order, cuts[1:])]


def _write_tar(path: AnyPath, keys: list[str], tiles: list[bytes], coords: np.ndarray) -> None:
    """Not through webdataset's TarWriter, whose import of torch costs each worker 2 s."""
    with writing(path) as scratch, tarfile.open(scratch, "w", format=tarfile.USTAR_FORMAT) as tar:
        for key, tile, (x, y) in zip(keys, tiles, coords.tolist(), strict=True):
            for suffix, content in (("jpg", tile), ("json", b'{"x": %d, "y": %d}' % (x, y))):
                member = tarfile.TarInfo(f"{key}.{suffix}")
                member.size = len(content)
                tar.addfile(member, io.BytesIO(content))


def _read_tar(path: AnyPath) -> list[bytes]:
    from webdataset.tariterators import tar_file_iterator

    with path.open("rb") as file:
        return [m["data"] for m in tar_file_iterator(file) if m["fname"].endswith(".jpg")]
