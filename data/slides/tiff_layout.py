"""A TIFF's own tiles or strips: where they lie, and whether they are whole."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import product

import numpy as np
import simplejpeg
import tifffile

from gigamil.data.errors import SlideError
from gigamil.data.slides.reader import Box, blank, paste

JPEG, JPEG_2000 = 7, (33003, 33005)
# Enough for the file tiles under one block of cells, so that the next block finds its first ones.
CACHED_PIXELS, CACHED_STRIP_ROWS = 12_000_000, 4096


def segment_size(page: tifffile.TiffPage) -> tuple[int, int]:
    if page.is_tiled:
        return page.tilewidth, page.tilelength
    return page.imagewidth, page.rowsperstrip


def segments_under(page: tifffile.TiffPage, box: Box) -> Iterator[tuple[int, int, int]]:
    """The index, x and y of each tile or strip that the box touches."""
    width, height = segment_size(page)
    rows = range(box.y // height, -(-min(box.y + box.height, page.imagelength) // height))
    columns = range(box.x // width, -(-min(box.x + box.width, page.imagewidth) // width))
    for row, column in product(rows, columns):
        yield row * -(-page.imagewidth // width) + column, column * width, row * height


class SegmentCache:
    """Puts boxes together from decoded tiles or strips, and keeps the latest for the next box."""

    def __init__(self) -> None:
        self._kept: OrderedDict[tuple[int, int], np.ndarray | None] = OrderedDict()

    def read(
        self, page: tifffile.TiffPage, box: Box, decode: Callable[[int], np.ndarray | None]
    ) -> np.ndarray:
        width, height = segment_size(page)
        # A strip is as wide as the slide, so the blocks of one row all need the same strips.
        room = 4 + (CACHED_PIXELS // width if page.is_tiled else CACHED_STRIP_ROWS) // height
        canvas = blank(box)
        for index, x, y in segments_under(page, box):
            key = page.offset, index
            pixels = self._kept[key] = self._kept.pop(key) if key in self._kept else decode(index)
            while len(self._kept) > room:
                self._kept.popitem(last=False)
            if pixels is not None:
                paste(canvas, box, pixels[: page.imagelength - y, : page.imagewidth - x], x, y)
        return canvas


def tile_box(page: tifffile.TiffPage, index: int) -> Box:
    """The part of a tile that is inside the image."""
    width, height = page.tilewidth, page.tilelength
    row, column = divmod(index, -(-page.imagewidth // width))
    x, y = column * width, row * height
    return Box(x, y, min(width, page.imagewidth - x), min(height, page.imagelength - y))


def fills_its_tile(page: tifffile.TiffPage, encoded: bytes) -> bool:
    """cuCIM trusts a JPEG's own size: a smaller one leaves stale pixels, a larger one overflows."""
    if not encoded or page.compression != JPEG:
        return bool(encoded)
    return simplejpeg.decode_jpeg_header(encoded)[:2] == (page.tilelength, page.tilewidth)


def sound_segment(page: tifffile.TiffPage, index: int, parse: bool = True) -> bytes:
    """Its bytes, none if it is absent. Raises on the damage that fast decoders paint over.

    `parse`: False if the JPEG decoder will report damage itself.
    """
    file = page.parent.filehandle
    file.seek(page.dataoffsets[index])
    encoded, tables = file.read(page.databytecounts[index]), page.jpegtables
    if encoded and parse and page.compression == JPEG:
        # At 1/8 scale, all of the data is still parsed.
        whole = tables[:-2] + encoded[2:] if tables else encoded
        simplejpeg.decode_jpeg(whole, "gray", min_height=1, min_width=1, strict=True)
    elif encoded and page.compression in JPEG_2000 and b"\xff\xd9" not in encoded[-64:]:
        raise ValueError("a JPEG 2000 tile lacks its end")
    return encoded


def refuse_truncated(page: tifffile.TiffPage) -> None:
    needed = int(np.max(np.add(page.dataoffsets, page.databytecounts)))
    size = page.parent.filehandle.size
    if needed > size:
        raise SlideError(f"it is truncated ({size:,} of {needed:,} bytes); copy the file again")


def absent_tiles(page: tifffile.TiffPage) -> list[Box]:
    if not page.is_tiled:
        return []
    width, height = page.tilewidth, page.tilelength
    across, down = -(-page.imagewidth // width), -(-page.imagelength // height)
    empty = np.flatnonzero(np.equal(page.databytecounts[: across * down], 0))
    return [tile_box(page, index) for index in empty.tolist()]
