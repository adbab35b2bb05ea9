"""Where a slide's tiles lie: from its true resolution to a grid of whole pixels."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from gigamil.data.errors import SlideError
from gigamil.data.settings import Settings
from gigamil.data.slides.reader import Box, Reader

PLAUSIBLE_MPP = (0.08, 10.0)
MAX_UPSAMPLING = 1.25
MAX_PIXEL_ASPECT = 1.03
MAX_SLIDE_MM = 120
MAX_GRID_CELLS = 10_000_000
# A level may be this much coarser than asked: downsamples such as 2.0005 are really 2.
LEVEL_SLACK = 1.02
BLOCK_PIXELS = 2304
MEND_MPP = "give the true µm/px in tiling.slide_mpp, or per slide in the column cohort.mpp"


class TilingConfig(Settings):
    mpp: float = Field(0.5, gt=0, le=PLAUSIBLE_MPP[1])
    """A tile's µm/px."""
    size: int = Field(224, ge=32, le=2048)
    """A tile's side in pixels."""
    slide_mpp: float | None = Field(None, ge=PLAUSIBLE_MPP[0], le=PLAUSIBLE_MPP[1])
    """For slides and feature files that record no plausible resolution."""
    min_tissue: float = Field(0.25, gt=0, le=1)
    """The share of a tile that must be tissue."""
    piece_tiles: int = Field(256, ge=1, le=8192)
    """Tiles in a tar, roughly."""
    keep: bool = True
    """With false, tiles are cut when needed, and only `--until tile` stores tars."""
    decoder: Literal["auto", "cpu", "cuda"] = "auto"
    """Where slides and tiles are decoded."""


@dataclass(frozen=True)
class Grid:
    """Square cells of `span` pixels on one level, from its pixel (x, y), each resized to `size`."""

    slide_mpp: float
    level: int
    downsample: float
    x: int
    y: int
    span: int
    columns: int
    rows: int
    size: int

    @property
    def span_level0(self) -> float:
        return self.span * self.downsample

    @property
    def origin(self) -> tuple[float, float]:
        """The level-0 corner of the scanned area."""
        return self.x * self.downsample, self.y * self.downsample

    @property
    def block(self) -> int:
        """Cells along a side of the squares in which the slide is read."""
        return max(1, BLOCK_PIXELS // self.span)

    def coords(self, cells: np.ndarray) -> np.ndarray:
        """Level-0 (x, y) of the corners of [n, 2] (column, row) cells."""
        return np.rint((cells * self.span + (self.x, self.y)) * self.downsample).astype(np.int64)

    def box(self, column: int, row: int, columns: int, rows: int) -> Box:
        span = self.span
        return Box(self.x + column * span, self.y + row * span, columns * span, rows * span)


def lay_grid(slide: Reader, config: TilingConfig, listed_mpp: float | None) -> Grid:
    mpp = listed_mpp or _recorded_mpp(slide.mpp, config.slide_mpp)
    if mpp > config.mpp * MAX_UPSAMPLING:
        raise SlideError(
            f"at {mpp:.4g} µm/px it is too coarse for tiles at {config.mpp} µm/px; "
            "rescan it or raise tiling.mpp"
        )
    level = slide.coarsest_level(config.mpp / mpp * LEVEL_SLACK)
    downsample, bounds = slide.levels[level].downsample, slide.bounds
    span = round(config.size * config.mpp / mpp / downsample)
    x, y = (round(value / downsample) for value in bounds[:2])
    columns, rows = (round(value / downsample) // span for value in bounds[2:])
    extent = f"{bounds.width:,} × {bounds.height:,} px at {mpp:.4g} µm/px"
    if not columns or not rows:
        raise SlideError(f"at {extent} it is smaller than one tile; lower tiling.size")
    if max(bounds[2:]) * mpp > MAX_SLIDE_MM * 1000 or columns * rows > MAX_GRID_CELLS:
        raise SlideError(
            f"at {extent} it is past the limit of {MAX_SLIDE_MM} mm a side and "
            f"{MAX_GRID_CELLS:,} tile positions; check its resolution, or split it"
        )
    return Grid(mpp, level, downsample, x, y, span, columns, rows, config.size)


def _recorded_mpp(recorded: tuple[float, float] | None, stand_in: float | None) -> float:
    low, high = PLAUSIBLE_MPP
    if recorded and low <= min(recorded) and max(recorded) <= high:
        if max(recorded) / min(recorded) > MAX_PIXEL_ASPECT:
            x, y = recorded
            raise SlideError(f"its pixels are not square ({x:.4g} × {y:.4g} µm); resample it")
        return sum(recorded) / 2
    if stand_in:
        return stand_in
    if recorded:
        raise SlideError(f"its resolution of {recorded[0]:.4g} µm/px cannot be right; {MEND_MPP}")
    raise SlideError(f"it records no resolution; {MEND_MPP}")
