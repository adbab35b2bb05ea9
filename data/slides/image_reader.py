"""Plain PNG and JPEG images, through Pillow."""

from functools import cached_property
from pathlib import Path

import numpy as np
import simplejpeg
from PIL import Image

from gigamil.data.errors import SlideError
from gigamil.data.slides.reader import Box, Level, Reader, blank, on_white, paste

MAX_UNTILED_PIXELS = 500_000_000
MICRONS_PER_INCH = 25400


def refuse_huge_untiled(width: int, height: int) -> None:
    if width * height > MAX_UNTILED_PIXELS:
        raise SlideError(
            f"it has {width * height:,} pixels in one piece and the limit is "
            f"{MAX_UNTILED_PIXELS:,}; convert it to a tiled TIFF"
        )


class ImageReader(Reader):
    def __init__(self, path: Path) -> None:
        self._path = path
        Image.MAX_IMAGE_PIXELS = None  # Our own limit follows.
        with Image.open(path) as image:
            refuse_huge_untiled(*image.size)
            if image.mode not in ("RGB", "RGBA", "P"):
                raise SlideError(f"it is not RGB (mode {image.mode}); export it as 8-bit RGB")
            self.levels = {0: Level(*image.size, 1.0)}
            across, down = image.info.get("dpi", (0, 0))
        if across and down:
            self.mpp = MICRONS_PER_INCH / float(across), MICRONS_PER_INCH / float(down)

    @cached_property
    def _pixels(self) -> np.ndarray:
        with Image.open(self._path) as image:
            if image.format == "JPEG":  # Pillow would paint over damaged data.
                return simplejpeg.decode_jpeg(self._path.read_bytes(), strict=True)
            return on_white(np.asarray(image.convert("RGBA")))

    def read(self, level: int, box: Box) -> np.ndarray:
        canvas = blank(box)
        paste(canvas, box, self._pixels, 0, 0)
        return canvas
