"""OME-TIFF and the TIFFs that OpenSlide refuses, through tifffile."""

import re
from functools import partial
from pathlib import Path

import numpy as np
import tifffile
from defusedxml import ElementTree

from gigamil.data.errors import SlideError
from gigamil.data.slides.image_reader import refuse_huge_untiled
from gigamil.data.slides.reader import Box, Level, Reader, on_white, shows_same_area
from gigamil.data.slides.tiff_layout import (
    JPEG,
    SegmentCache,
    absent_tiles,
    refuse_truncated,
    segment_size,
    sound_segment,
)

_NOT_THE_SCAN = re.compile(r"(label|macro|overview|thumbnail)( image)?", re.IGNORECASE)
_OME_UNIT_MICRONS = {"nm": 1e-3, "µm": 1.0, "μm": 1.0, "um": 1.0, "mm": 1e3, "cm": 1e4, "m": 1e6}
_TIFF_UNIT_MICRONS = {2: 25400.0, 3: 1e4, 4: 1e3, 5: 1.0}
_PHOTOMETRIC = tifffile.PHOTOMETRIC


class TiffReader(Reader):
    def __init__(self, path: Path) -> None:
        self._tiff = tifffile.TiffFile(path)
        scan = _the_scan(self._tiff)
        self._pages = [level.keyframe for level in scan.levels]
        base = self._pages[0]
        if not _is_rgb(base) or len(scan.pages) > 1:
            raise SlideError(
                f"it is not one 8-bit RGB image (axes {scan.axes}, shape {scan.shape}, "
                f"{scan.dtype}); export a brightfield scan as RGB"
            )
        refuse_huge_untiled(*segment_size(base))
        for page in self._pages:
            refuse_truncated(page)
        self.levels = {
            index: Level(page.imagewidth, page.imagelength, base.imagewidth / page.imagewidth)
            for index, page in enumerate(self._pages)
            if shows_same_area(page.imagewidth, page.imagelength, base.imagewidth, base.imagelength)
        }
        self.mpp = self._ome_mpp(self._tiff.series.index(scan)) or _tag_mpp(base)
        self._segments = SegmentCache()

    def absent(self, level: int) -> list[Box]:
        return absent_tiles(self._pages[level])

    def read(self, level: int, box: Box) -> np.ndarray:
        return self._segments.read(self._pages[level], box, partial(self._decode_segment, level))

    def _decode_segment(self, level: int, index: int) -> np.ndarray | None:
        page = self._pages[level]
        per_plane = len(page.dataoffsets) // page.shaped[0]
        planes = []
        for position in range(index, len(page.dataoffsets), per_plane):
            if not (encoded := sound_segment(page, position)):
                return None
            decoded = page.decode(encoded, position, jpegtables=page.jpegtables)[0]
            assert decoded is not None
            planes.append(decoded[0])
        pixels = np.concatenate(planes, axis=-1)
        return on_white(pixels) if pixels.shape[-1] == 4 else pixels

    def _ome_mpp(self, image: int) -> tuple[float, float] | None:
        if not self._tiff.is_ome:
            return None
        pixels = ElementTree.fromstring(self._tiff.ome_metadata).findall(".//{*}Pixels")[image]
        x, y = (
            float(pixels.get(f"PhysicalSize{axis}", 0))
            * _OME_UNIT_MICRONS.get(pixels.get(f"PhysicalSize{axis}Unit", "µm"), 0)
            for axis in "XY"
        )
        return (x, y) if x and y else None


def _the_scan(tiff: tifffile.TiffFile) -> tifffile.TiffPageSeries:
    images = [series for series in tiff.series if not _NOT_THE_SCAN.fullmatch(series.name)]
    if not images:
        raise SlideError("it holds no scan; copy or export the file again")
    scan, *others = sorted(images, key=lambda series: -series.keyframe.size)
    size = scan.keyframe.imagewidth, scan.keyframe.imagelength
    for page in (series.keyframe for series in others):
        reduced = page.size < scan.keyframe.size / 2
        is_level = reduced and shows_same_area(page.imagewidth, page.imagelength, *size)
        if not is_level and page.size > scan.keyframe.size / 10:
            raise SlideError("it holds several scans; export each as a file of its own")
    return scan


def _is_rgb(page: tifffile.TiffPage) -> bool:
    decodes_to_rgb = page.photometric == _PHOTOMETRIC.RGB or (
        page.photometric == _PHOTOMETRIC.YCBCR and page.compression == JPEG
    )
    return decodes_to_rgb and page.dtype == np.uint8 and page.samplesperpixel in (3, 4)


def _tag_mpp(page: tifffile.TiffPage) -> tuple[float, float] | None:
    unit = _TIFF_UNIT_MICRONS.get(page.resolutionunit)
    across, down = page.resolution
    if unit and across and down and "XResolution" in page.tags:
        return unit / across, unit / down
    return None
