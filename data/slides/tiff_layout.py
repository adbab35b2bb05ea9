"""What a TIFF's own tile table tells, without decoding anything."""

import numpy as np
import tifffile

from gigamil.data.errors import SlideError
from gigamil.data.slides.reader import Box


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
