"""SVS, Philips and generic tiled TIFF: pixels from cuCIM, the rest from OpenSlide."""

import math
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gigamil.data.jpeg import resize
from gigamil.data.slides.openslide_reader import OpenSlideReader
from gigamil.data.slides.reader import Box
from gigamil.data.slides.tiff_layout import (
    JPEG,
    JPEG_2000,
    absent_tiles,
    refuse_truncated,
    segments_under,
    sound_segment,
)

CUCIM_VENDORS = ("aperio", "philips", "generic-tiff")
# On others, such as deflate with a predictor, cuCIM can crash.
CUCIM_COMPRESSIONS = (JPEG, *JPEG_2000)
PROBE_SIDE = 256
# In grey levels, over 8 × 8 means. Decoders round differently, and OpenSlide interpolates where a
# downsample is not whole; a wrong colour space or place is off by far more.
PROBE_TOLERANCE = 2.0


class CuCimReader(OpenSlideReader):
    def __init__(self, path: Path, device: str = "cpu") -> None:
        super().__init__(path)
        self._path, self._device = path, device
        pages = (page.aspage() for page in tifffile.TiffFile(path).pages)
        self._pages = sorted((page for page in pages if page.is_tiled), key=lambda p: -p.imagewidth)
        self._devices: dict[int, str | None] = {}
        for page in self._pages:
            refuse_truncated(page)

    def absent(self, level: int) -> list[Box]:
        return absent_tiles(self._pages[level])

    def read(self, level: int, box: Box) -> np.ndarray:
        width, height, _ = self.levels[level]
        inside = box.x + box.width <= width and box.y + box.height <= height
        if inside and (device := self.device_for(level)) and self._is_complete(level, box):
            pixels = self._read_with_cucim(level, box, device)
            if pixels is not None:
                return pixels
        return super().read(level, box)

    def _is_complete(self, level: int, box: Box) -> bool:
        """For a corrupt tile cuCIM gives no error, but black or the pixels of an earlier tile."""
        page = self._pages[level]
        return all(sound_segment(page, index) for index, _, _ in segments_under(page, box))

    def device_for(self, level: int) -> str | None:
        """Where cuCIM reads this level as OpenSlide does, or None if it does so nowhere."""
        if level not in self._devices:
            probe = self._probe_box(level)
            expected = _coarse(super().read(level, probe))
            self._devices[level] = None
            for device in dict.fromkeys([self._device, "cpu"]):
                pixels = self._read_with_cucim(level, probe, device)
                if (
                    pixels is not None
                    and np.abs(_coarse(pixels) - expected).mean() <= PROBE_TOLERANCE
                ):
                    self._devices[level] = device
                    break
        return self._devices[level]

    def _probe_box(self, level: int) -> Box:
        """The corner of the level's largest file tile, which shows detail and not glass."""
        page = self._pages[level]
        across = -(-page.imagewidth // page.tilewidth)
        row, column = divmod(int(np.argmax(page.databytecounts)), across)
        width, height, _ = self.levels[level]
        side = min(PROBE_SIDE, width, height)
        x, y = column * page.tilewidth, row * page.tilelength
        return Box(min(x, width - side), min(y, height - side), side, side)

    @cached_property
    def _image(self) -> Any:
        if any(page.compression not in CUCIM_COMPRESSIONS for page in self._pages):
            return None
        # Or cuCIM leaves a cufile.log in the working directory.
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
        try:
            from cucim.clara import CuImage

            return CuImage(str(self._path))
        except (ImportError, RuntimeError, ValueError):  # Not Linux, or not a layout it knows.
            return None

    def _read_with_cucim(self, level: int, box: Box, device: str) -> np.ndarray | None:
        if self._image is None or level >= self._image.resolutions["level_count"]:
            return None
        # cuCIM divides a level-0 corner by its own downsample, and truncates.
        downsample = self._image.resolutions["level_downsamples"][level]
        corner = [math.floor((value + 0.5) * downsample) for value in box[:2]]
        try:
            region = self._image.read_region(corner, box[2:], level, device=device)
            pixels = np.asarray(region) if device == "cpu" else _to_host(region)
        except (RuntimeError, ValueError):
            return None
        return pixels if pixels.shape == (box.height, box.width, 3) else None


def _to_host(region: Any) -> np.ndarray:
    import cupy

    return cupy.asnumpy(cupy.asarray(region))


def _coarse(pixels: np.ndarray) -> np.ndarray:
    return resize(pixels, PROBE_SIDE // 8, PROBE_SIDE // 8).astype(np.int16)
