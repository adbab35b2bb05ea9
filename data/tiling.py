"""What is done to an open slide: inspect it, find its tissue, picture it, and cut its tiles."""

import math
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import cv2
import numpy as np
import simplejpeg

from gigamil.data.grid import BLOCK_PIXELS, Grid, TilingConfig, lay_grid
from gigamil.data.jpeg import encode_tile, resize, resize_tile
from gigamil.data.slides.opening import open_slide
from gigamil.data.slides.reader import Box, Reader
from gigamil.data.tissue import OVERVIEW_MPP, tissue_cells

PICTURE_SIDE = 768
cv2.setNumThreads(0)  # Each worker has one core.


@dataclass(frozen=True)
class Survey:
    grid: Grid
    cells: np.ndarray
    """[n, 2] (column, row) of the tiles that hold tissue, ordered by row and then column."""
    picture: bytes


def inspect_slide(path: Path, config: TilingConfig, listed_mpp: float | None) -> Grid:
    """Reads headers only."""
    with open_slide(path) as slide:
        return lay_grid(slide, config, listed_mpp)


def survey_slide(path: Path, config: TilingConfig, listed_mpp: float | None) -> Survey:
    with open_slide(path) as slide:
        grid = lay_grid(slide, config, listed_mpp)
        cell = max(2, round(config.size * config.mpp / OVERVIEW_MPP))
        overview = _overview(slide, grid, cell)
        absent = slide.absent(grid.level)
    kept = tissue_cells(overview, cell, config.min_tissue)
    for x, y, width, height in absent:
        columns = _cells_touched(x - grid.x, width, grid.span)
        kept[_cells_touched(y - grid.y, height, grid.span), columns] = False
    return Survey(grid, np.argwhere(kept)[:, ::-1], _picture(overview, kept))


def photograph(path: Path, grid: Grid, cell: int) -> np.ndarray:
    """The grid's area at `cell` pixels a tile."""
    with open_slide(path) as slide:
        return _overview(slide, grid, cell)


def cut_tiles(path: Path, grid: Grid, cells: np.ndarray, device: str = "cpu") -> list[bytes]:
    """The JPEG of each (column, row) cell. What the device cannot read, the CPU does."""
    boxes = [grid.box(column, row, 1, 1) for column, row in cells.tolist()]
    blocks = cells // grid.block
    tiles: dict[int, bytes] = {}
    with open_slide(path) as slide:
        if device != "cpu":
            from gigamil.data.device_tiles import tiles_from_device  # It imports torch.

            # A row of blocks is a short stretch of the file.
            for row in np.unique(blocks[:, 1]):
                members = np.flatnonzero(blocks[:, 1] == row).tolist()
                theirs = [boxes[member] for member in members]
                for at, pixels in tiles_from_device(slide, grid.level, theirs, grid.size, device):
                    tiles[members[at]] = encode_tile(pixels)
        # Block by block, so that neighbours find the file's own tiles still decoded.
        for index in np.lexsort((*cells.T, *blocks.T)).tolist():
            if index not in tiles:
                pixels = slide.read(grid.level, boxes[index])
                tiles[index] = encode_tile(resize_tile(pixels, grid.size))
    return [tiles[index] for index in range(len(cells))]


def _cells_touched(start: int, length: int, span: int) -> slice:
    return slice(max(0, start // span), max(0, math.ceil((start + length) / span)))


def _overview(slide: Reader, grid: Grid, cell: int) -> np.ndarray:
    """The grid's area at `cell` pixels a tile, read in blocks: there may be no pyramid."""
    level = slide.coarsest_level(grid.span_level0 / cell * 1.25)
    scale = grid.downsample / slide.levels[level].downsample
    step = max(1, int(BLOCK_PIXELS / (grid.span * scale)))
    overview = np.empty((grid.rows * cell, grid.columns * cell, 3), np.uint8)
    for row, column in product(range(0, grid.rows, step), range(0, grid.columns, step)):
        rows, columns = min(step, grid.rows - row), min(step, grid.columns - column)
        box = grid.box(column, row, columns, rows)
        pixels = slide.read(level, Box(*(round(value * scale) for value in box)))
        target = overview[row * cell :, column * cell :][: rows * cell, : columns * cell]
        target[:] = resize(pixels, columns * cell, rows * cell)
    return overview


def _picture(overview: np.ndarray, kept: np.ndarray) -> bytes:
    """The overview with what was left out dimmed, and what was kept outlined."""
    scale = PICTURE_SIDE / max(overview.shape)
    width, height = (max(1, round(side * scale)) for side in overview.shape[1::-1])
    picture = resize(overview, width, height)
    mask = cv2.resize(kept.view(np.uint8), (width, height), interpolation=cv2.INTER_NEAREST_EXACT)
    picture = cv2.copyTo(picture, mask, cv2.convertScaleAbs(picture, alpha=0.75))
    outlines, _ = cv2.findContours(mask, cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(picture, outlines, -1, (0, 150, 60), 2)
    return simplejpeg.encode_jpeg(picture, quality=80)
