"""What every slide reader offers."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

WHITE = 255


class Level(NamedTuple):
    width: int
    height: int
    downsample: float


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int


class Reader(ABC):
    """The pyramid of one slide. Label and macro images are never among its levels."""

    levels: dict[int, Level]
    mpp: tuple[float, float] | None = None
    """Microns per level-0 pixel along x and y, as recorded, plausible or not."""

    @property
    def bounds(self) -> Box:
        """The scanned part, in level-0 pixels."""
        return Box(0, 0, self.levels[0].width, self.levels[0].height)

    @abstractmethod
    def read(self, level: int, box: Box) -> np.ndarray:
        """RGB [height, width, 3] of a box in that level's own pixels; unscanned parts are white.

        Raises where the data is corrupt.
        """

    def absent(self, level: int) -> list[Box]:
        """The level's own tiles that the file leaves out."""
        return []

    def coarsest_level(self, max_downsample: float) -> int:
        fitting = [i for i, level in self.levels.items() if level.downsample <= max_downsample]
        return max(fitting, key=lambda i: self.levels[i].downsample, default=0)


def shows_same_area(width: int, height: int, base_width: int, base_height: int) -> bool:
    """Whether an image could be a level of this base, which a label or macro image cannot."""
    return abs(height - base_height * width / base_width) <= 0.02 * height + 2


def on_white(rgba: np.ndarray) -> np.ndarray:
    if rgba[..., 3].min() == WHITE:
        return np.ascontiguousarray(rgba[..., :3])
    darkness = (WHITE - rgba[..., :3]).astype(np.uint16) * rgba[..., 3:] // WHITE
    return (WHITE - darkness).astype(np.uint8)


def paste(canvas: np.ndarray, box: Box, pixels: np.ndarray, x: int, y: int) -> None:
    """Copy `pixels`, whose corner is at (x, y), to the canvas of `box` where the two overlap."""
    left, top = max(x, box.x), max(y, box.y)
    right = min(x + pixels.shape[1], box.x + box.width)
    bottom = min(y + pixels.shape[0], box.y + box.height)
    if right > left and bottom > top:
        overlap = pixels[top - y : bottom - y, left - x : right - x]
        canvas[top - box.y : bottom - box.y, left - box.x : right - box.x] = overlap


def blank(box: Box) -> np.ndarray:
    return np.full((box.height, box.width, 3), WHITE, np.uint8)
