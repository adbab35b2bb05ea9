"""SVS, Philips and generic tiled TIFF: pixels from cuCIM, the rest from OpenSlide."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gigamil.data.jpeg import resize
from gigamil.data.slides.cucim_image import CuCimImage, complains_of_damage
from gigamil.data.slides.openslide_reader import OpenSlideReader
from gigamil.data.slides.reader import Box
from gigamil.data.slides.tiff_layout import (
    JPEG,
    JPEG_2000,
    SegmentCache,
    absent_tiles,
    fills_its_tile,
    refuse_truncated,
    segments_under,
    sound_segment,
    tile_box,
)

CUCIM_VENDORS = ("aperio", "philips", "generic-tiff")
# On others, such as deflate with a predictor, cuCIM can crash.
CUCIM_COMPRESSIONS = (JPEG, *JPEG_2000)
PROBE_SIDE = 256
# In grey levels, over 8 × 8 means. Decoders round differently, and OpenSlide interpolates where a
# downsample is not whole; a wrong colour space or place is off by far more.
PROBE_TOLERANCE = 2.0


class CuCimReader(OpenSlideReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._path = path
        pages = (page.aspage() for page in tifffile.TiffFile(path).pages)
        self._pages = sorted((page for page in pages if page.is_tiled), key=lambda p: -p.imagewidth)
        self._segments = SegmentCache()
        self._verdicts: dict[tuple[int, str | None], bool] = {}
        for page in self._pages:
            refuse_truncated(page)

    def absent(self, level: int) -> list[Box]:
        return absent_tiles(self._pages[level])

    def read(self, level: int, box: Box) -> np.ndarray:
        if not self.uses_cucim(level):
            return super().read(level, box)
        return self._segments.read(self._pages[level], box, partial(self._file_tile, level))

    def uses_cucim(self, level: int) -> bool:
        """Whether cuCIM reads this level as OpenSlide does."""
        if self._image is None or level >= len(self._image.downsamples):
            return False
        return self._agrees(level, None, partial(self._image.read, level))

    def reads_batches(self, level: int, device: str, to_host: Callable[[Any], np.ndarray]) -> bool:
        """Whether `batches` reads this level on the device as OpenSlide does."""

        def read(box: Box) -> np.ndarray | None:
            page = self._pages[level]
            # nvJPEG's loader reads the file from a batch's first tile to its last, and no further.
            in_order = np.all(np.diff(np.array(page.dataoffsets, np.int64)) > 0)
            if page.compression != JPEG or not in_order or not self.batchable(level, [box])[0]:
                return None
            try:
                (pair,) = map(to_host, self.batches(level, [box, box], 2, device))
            except (RuntimeError, ValueError):
                return None
            return pair[0]

        return self.uses_cucim(level) and self._agrees(level, device, read)

    def batchable(self, level: int, boxes: Sequence[Box]) -> list[bool]:
        """Which boxes lie wholly on file tiles. Raises for a corrupt one, as nvJPEG would not."""
        page, (width, height, _) = self._pages[level], self.levels[level]
        under = [{index for index, _, _ in segments_under(page, box)} for box in boxes]
        whole = {i for i in set().union(*under) if fills_its_tile(page, sound_segment(page, i))}
        return [
            box.x + box.width <= width and box.y + box.height <= height and indices <= whole
            for box, indices in zip(boxes, under, strict=True)
        ]

    def batches(self, level: int, boxes: Sequence[Box], size: int, device: str) -> Iterable[Any]:
        """`batchable` boxes. All of the file between the first and the last is loaded."""
        assert self._image
        return self._image.batches(level, boxes, size, device)

    def _file_tile(self, level: int, index: int) -> np.ndarray:
        assert self._image
        page = self._pages[level]
        box = tile_box(page, index)
        if fills_its_tile(page, sound_segment(page, index, parse=not complains_of_damage())):
            if (pixels := self._image.read(level, box)) is not None:
                return pixels
            sound_segment(page, index)  # Raises, and says what is wrong.
        return super().read(level, box)

    def _agrees(
        self, level: int, device: str | None, read: Callable[[Box], np.ndarray | None]
    ) -> bool:
        if (level, device) not in self._verdicts:
            probe = self._probe_box(level)
            expected, pixels = _coarse(super().read(level, probe)), read(probe)
            self._verdicts[level, device] = pixels is not None and bool(
                np.abs(_coarse(pixels) - expected).mean() <= PROBE_TOLERANCE
            )
        return self._verdicts[level, device]

    def _probe_box(self, level: int) -> Box:
        """The corner of the level's largest file tile, which shows detail and not glass."""
        page = self._pages[level]
        x, y, _, _ = tile_box(page, int(np.argmax(page.databytecounts)))
        width, height, _ = self.levels[level]
        side = min(PROBE_SIDE, width, height)
        return Box(min(x, width - side), min(y, height - side), side, side)

    @cached_property
    def _image(self) -> CuCimImage | None:
        if any(page.compression not in CUCIM_COMPRESSIONS for page in self._pages):
            return None
        try:
            return CuCimImage(self._path)
        except (ImportError, RuntimeError, ValueError):
            return None


def _coarse(pixels: np.ndarray) -> np.ndarray:
    return resize(pixels, PROBE_SIDE // 8, PROBE_SIDE // 8).astype(np.int16)
