"""Chooses the reader for a slide file."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import openslide
import tifffile

from gigamil.data.errors import SlideError, as_slide_error
from gigamil.data.slides.cucim_reader import CUCIM_VENDORS, CuCimReader
from gigamil.data.slides.image_reader import ImageReader
from gigamil.data.slides.openslide_reader import OpenSlideReader
from gigamil.data.slides.reader import Reader
from gigamil.data.slides.tiff_reader import TiffReader


@contextmanager
def open_slide(path: Path) -> Iterator[Reader]:
    """The slide's reader. Whatever goes wrong while it is in use becomes a SlideError."""
    try:
        with as_slide_error("it is corrupt or not a slide"):
            stat = path.stat()
            if not stat.st_size:
                raise SlideError("the file is empty; copy it again")
            yield _reader(path, stat.st_ctime_ns)
    except SlideError:
        _reader.cache_clear()  # After one error, an OpenSlide handle fails for good.
        raise


@lru_cache(maxsize=1)
def _reader(path: Path, _changed_at: int) -> Reader:
    if path.suffix.lower() in (".png", ".jpg", ".jpeg"):
        return ImageReader(path)
    vendor = openslide.OpenSlide.detect_format(path)
    if vendor is None and path.suffix.lower() == ".mrxs":
        raise SlideError(f"its data folder '{path.stem}' is missing or has no Slidedat.ini")
    if vendor is None or (vendor == "generic-tiff" and _needs_tifffile(path)):
        return TiffReader(path)
    return CuCimReader(path) if vendor in CUCIM_VENDORS else OpenSlideReader(path)


def _needs_tifffile(path: Path) -> bool:
    """OpenSlide sees only the first plane, and neither OME metadata nor sub-IFD pyramids."""
    with tifffile.TiffFile(path) as tiff:
        first = tiff.pages.first
        plain_rgb = first.shape[-1] in (3, 4) and first.bitspersample == 8
        further_planes = any(page.shape == first.shape for page in tiff.pages[1:])
        return tiff.is_ome or bool(first.subifds) or further_planes or not plain_rgb
