"""A value for each tile, as a picture over the slide and as GeoJSON for QuPath."""

import io
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gigamil.data.paths import AnyPath
from gigamil.data.shards import SlideTiles
from gigamil.data.store import write_bytes, writing

PICTURE_SIDE, LARGEST_TILE = 1600, 64
LEGEND_WIDTH, LEGEND_HEIGHT, MARGIN, BAR_WIDTH = 800, 116, 12, 400
OPACITY, BLANK_TILE = 0.6, 215
# RGB, from blue to red.
COLOURS = cv2.applyColorMap(np.arange(16, 240, dtype="u1")[None], cv2.COLORMAP_TURBO)[0, :, ::-1]


@dataclass(frozen=True)
class Heatmap:
    name: str
    """Of its picture, and of its measurement in QuPath."""
    title: str
    values: np.ndarray
    limits: tuple[float, float]
    """The values at the two ends of the colours."""
    shown: np.ndarray | None = None
    """The tiles to colour, if not all."""

    def colours(self) -> np.ndarray:
        low, high = self.limits
        shares = ((self.values - low) / (high - low)).clip(0, 1)
        return COLOURS[np.rint(shares * (len(COLOURS) - 1)).astype(int)]


@dataclass(frozen=True)
class Canvas:
    pixels: np.ndarray
    boxes: np.ndarray
    """[n, 4]: each tile's left, top, right and bottom among the pixels."""

    @classmethod
    def over(cls, tiles: SlideTiles) -> Self:
        grid = tiles.grid()
        cell = min(LARGEST_TILE, math.ceil(PICTURE_SIDE / max(grid.columns, grid.rows)))
        corners = (tiles.coords() - grid.origin) / grid.span_level0 * cell
        return cls(tiles.photograph(cell), _boxes(corners, cell))

    @classmethod
    def blank(cls, places: np.ndarray, side: float) -> Self:
        """Grey tiles on white, where there is no slide to show."""
        corners = places - places.min(axis=0)
        scale = min(LARGEST_TILE / side, PICTURE_SIDE / (corners.max() + side))
        boxes = _boxes(corners * scale, side * scale)
        width, height = boxes[:, 2:].max(axis=0)
        canvas = cls(np.full((height, width, 3), 255, np.uint8), boxes)
        canvas.pixels[canvas._tile_at < len(boxes)] = BLANK_TILE
        return canvas

    @cached_property
    def _tile_at(self) -> np.ndarray:
        """For each pixel; one past the last tile where there is none."""
        tiles = np.full(self.pixels.shape[:2], len(self.boxes), np.intp)
        for tile, (left, top, right, bottom) in enumerate(self.boxes.tolist()):
            tiles[top:bottom, left:right] = tile
        return tiles

    def painted(self, heatmap: Heatmap) -> np.ndarray:
        shown = np.ones(len(self.boxes), bool) if heatmap.shown is None else heatmap.shown
        colours = heatmap.colours().take(self._tile_at, axis=0, mode="clip")
        # Over the stain's own pink, a colour would not be that of the legend.
        grey = cv2.cvtColor(cv2.cvtColor(self.pixels, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
        blended = cv2.addWeighted(colours, OPACITY, grey, 1 - OPACITY, 0)
        mask = np.append(shown, False)[self._tile_at]
        return cv2.copyTo(blended, mask.view(np.uint8), self.pixels.copy())


def _boxes(corners: np.ndarray, side: float) -> np.ndarray:
    starts = np.rint(corners)
    return np.c_[starts, np.maximum(np.rint(corners + side), starts + 1)].astype(int)


def write_picture(path: AnyPath, canvas: Canvas, heatmap: Heatmap, heading: str) -> None:
    """The slide starts in the top left corner, and the legend is below it."""
    import matplotlib

    font = ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts/ttf/DejaVuSans.ttf"), 16)
    height, width, _ = canvas.pixels.shape
    lines = " ".join(heading.split()), heatmap.title
    needed = max(LEGEND_WIDTH, *(round(font.getlength(line)) + 2 * MARGIN for line in lines))
    picture = Image.new("RGB", (max(width, needed), height + LEGEND_HEIGHT), "white")
    picture.paste(Image.fromarray(canvas.painted(heatmap)))
    bar = Image.fromarray(np.ascontiguousarray(COLOURS[None])).resize((BAR_WIDTH, 18))
    picture.paste(bar, (MARGIN, height + 64))
    pen = ImageDraw.Draw(picture)
    for line, down in zip(lines, (10, 36), strict=True):
        pen.text((MARGIN, height + down), line, "black", font)
    low, high = heatmap.limits
    for share, anchor in ((0, "la"), (0.5, "ma"), (1, "ra")):
        place = MARGIN + share * BAR_WIDTH, height + 86
        pen.text(place, f"{low + share * (high - low):.3g}", "black", font, anchor)
    encoded = io.BytesIO()
    picture.save(encoded, "JPEG", quality=90, subsampling=0)
    write_bytes(path, encoded.getvalue())


def write_geojson(
    path: AnyPath, corners: np.ndarray, side: float, heatmaps: Sequence[Heatmap]
) -> None:
    """QuPath's tile objects, coloured by the first map and with a measurement for each.

    `corners` are in level-0 pixels from the corner of the scanned area. A template is filled in,
    since encoding as many objects takes several times as long.
    """
    measurements = ",".join(f"{json.dumps(each.name)}:%.5g" for each in heatmaps)
    template = (
        '{"type":"Feature","geometry":{"type":"Polygon","coordinates":[['
        + ",".join(["[%d,%d]"] * 5)
        + ']]},"properties":{"objectType":"tile","color":[%d,%d,%d],"measurements":{'
        + measurements
        + "}}}"
    )
    ring = _boxes(corners, side)[:, [0, 1, 2, 1, 2, 3, 0, 3, 0, 1]]
    columns = [*ring.T, *heatmaps[0].colours().T, *(each.values for each in heatmaps)]
    rows = zip(*(column.tolist() for column in columns), strict=True)
    with writing(path) as scratch, scratch.open("w") as file:
        file.write('{"type":"FeatureCollection","features":[\n')
        file.write(",\n".join(template % row for row in rows))
        file.write("\n]}\n")
