"""A TIFF's own tiles or strips: where they lie, and whether they are whole."""

from collections.abc import Iterator
from itertools import product

import numpy as np
import simplejpeg
import tifffile

from gigamil.data.errors import SlideError
from gigamil.data.slides.reader import Box

JPEG, JPEG_2000 = 7, (33003, 33005)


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


def sound_segment(page: tifffile.TiffPage, index: int) -> bytes:
    """Its bytes, none if it is absent. Raises on the damage that fast decoders paint over."""
    file = page.parent.filehandle
    file.seek(page.dataoffsets[index])
    encoded, tables = file.read(page.databytecounts[index]), page.jpegtables
    if encoded and page.compression == JPEG:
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
    return [Box(i % across * width, i // across * height, width, height) for i in empty.tolist()]
