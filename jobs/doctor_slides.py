"""The doctor's checks of slide reading, on a drawn slide. They run in the reader's process."""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import openslide
import tifffile

from gigamil.data.errors import SlideError
from gigamil.data.grid import Grid, TilingConfig
from gigamil.data.jpeg import decode_tiles, encode_tile, resize
from gigamil.data.slides.cucim_reader import CuCimReader
from gigamil.data.slides.opening import open_slide
from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.data.tiling import cut_tiles, inspect_slide

TIMED_SECONDS = 0.5
# Not the tiles' own resolution, so that resizing is checked too.
SLIDE_MPP = 0.46
# Mean grey levels in the worst tile: twice what rounding gives, and half of a one-pixel shift.
PIXEL_TOLERANCE = 3.0


class Finding(NamedTuple):
    right: bool | None
    """None for a fast path that this machine does without."""
    rate: str
    agreement: str


def rate_of(work: Callable[[], object], items: int) -> float:
    """Items a second. `work` has run once already, and waits for its device."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < TIMED_SECONDS:
        work()
        calls += 1
    return calls * items / (time.perf_counter() - start)


def compare_pixels(pixels: np.ndarray, expected: np.ndarray, rate: float, source: str) -> Finding:
    worst = float(np.abs(pixels.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max())
    agreement = f"{worst:.2f} grey levels from {source}"
    return Finding(worst <= PIXEL_TOLERANCE, f"{rate:,.0f} tiles/s", agreement)


def tiling(device: str) -> Finding:
    with _slide() as (path, grid, cells):
        if not _uses_cucim(path, grid, device):
            return Finding(None, "", "cuCIM cannot read there; slower readers stand in")
        tiles = cut_tiles(path, grid, cells, device)
        rate = rate_of(lambda: cut_tiles(path, grid, cells, device), len(cells))
        with openslide.OpenSlide(path) as slide:
            regions = [slide.read_region(xy, 0, (grid.span,) * 2) for xy in grid.coords(cells)]
    plain = [encode_tile(resize(np.asarray(r)[..., :3], grid.size, grid.size)) for r in regions]
    return compare_pixels(decode_tiles(tiles), decode_tiles(plain), rate, "OpenSlide")


def corruption(device: str) -> Finding:
    with _slide() as (path, grid, cells):
        with tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            # Not the largest, on which the reader tries cuCIM out.
            index = np.argsort(page.databytecounts)[-2]
            offset, half = page.dataoffsets[index], page.databytecounts[index] // 2
        with path.open("r+b") as file:
            file.seek(offset + half)
            file.write(bytes(half))
        try:
            cut_tiles(path, grid, cells, device)
        except SlideError as error:
            if "corrupt" not in str(error):
                raise
            return Finding(True, "", "refused")
    return Finding(False, "", "a damaged tile was taken for tissue")


def _uses_cucim(path: Path, grid: Grid, device: str) -> bool:
    with open_slide(path) as slide:
        if not isinstance(slide, CuCimReader) or not slide.uses_cucim(grid.level):
            return False
        if device == "cpu":
            return True
        from gigamil.data.device_tiles import tiles_from_device

        boxes = [grid.box(column, 0, 1, 1) for column in range(2)]
        return bool(list(tiles_from_device(slide, grid.level, boxes, grid.size, device)))


@contextmanager
def _slide() -> Iterator[tuple[Path, Grid, np.ndarray]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "drawn.svs")
        write_svs(path, _pixels(), SLIDE_MPP, downsamples=(1,))
        grid = inspect_slide(path, TilingConfig(), None)
        yield path, grid, np.argwhere(np.ones((grid.columns, grid.rows)))


@cache
def _pixels() -> np.ndarray:
    """Larger than the reader's cache, so that each pass decodes it all again."""
    return np.tile(draw_slide(1024, True, np.random.default_rng(0))[12:1012, 12:1012], (4, 4, 1))
