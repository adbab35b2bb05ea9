"""SVS, Philips and generic tiled TIFF: pixels from cuCIM, with OpenSlide as the judge of doubt."""

import math
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from gigamil.data.slides.openslide_reader import OpenSlideReader
from gigamil.data.slides.reader import Box
from gigamil.data.slides.tiff_layout import absent_tiles, refuse_truncated

CUCIM_VENDORS = ("aperio", "philips", "generic-tiff")
# JPEG and Aperio's two JPEG 2000s. On others, such as deflate with a predictor, cuCIM can crash.
CUCIM_COMPRESSIONS = (7, 33003, 33005)
PROBE_SIDE = 256
# Decoders round and upsample chroma differently; a wrong colour space is off by far more.
PROBE_TOLERANCE = 3.0


class CuCimReader(OpenSlideReader):
    def __init__(self, path: Path, device: str = "cpu") -> None:
        super().__init__(path)
        self._path, self._device = path, device
        self._tiff = tifffile.TiffFile(path)
        self._devices: dict[int, str | None] = {}
        for page in self._tiled_pages():
            refuse_truncated(page)

    def absent(self, level: int) -> list[Box]:
        return absent_tiles(self._tiled_pages()[level])

    def read(self, level: int, box: Box) -> np.ndarray:
        width, height, _ = self.levels[level]
        inside = box.x + box.width <= width and box.y + box.height <= height
        if inside and (device := self.device_for(level)):
            pixels = self._read_with_cucim(level, box, device)
            if pixels is not None and not _has_black(pixels):
                return pixels
        # cuCIM gives black for a corrupt tile and for an absent one. OpenSlide tells which.
        return super().read(level, box)

    def device_for(self, level: int) -> str | None:
        """Where cuCIM reads this level as OpenSlide does, or None if it does so nowhere."""
        if level not in self._devices:
            probe = self._probe_box(level)
            expected = super().read(level, probe).astype(np.int16)
            self._devices[level] = None
            for device in dict.fromkeys([self._device, "cpu"]):
                pixels = self._read_with_cucim(level, probe, device)
                if pixels is not None and np.abs(pixels - expected).mean() <= PROBE_TOLERANCE:
                    self._devices[level] = device
                    break
        return self._devices[level]

    def _probe_box(self, level: int) -> Box:
        """The corner of the level's largest file tile, which shows detail and not glass."""
        page = self._tiled_pages()[level]
        across = -(-page.imagewidth // page.tilewidth)
        row, column = divmod(int(np.argmax(page.databytecounts)), across)
        width, height, _ = self.levels[level]
        side = min(PROBE_SIDE, width, height)
        x, y = column * page.tilewidth, row * page.tilelength
        return Box(min(x, width - side), min(y, height - side), side, side)

    def _tiled_pages(self) -> list[tifffile.TiffPage]:
        pages = (page.aspage() for page in self._tiff.pages)
        return sorted((page for page in pages if page.is_tiled), key=lambda p: -p.imagewidth)

    @cached_property
    def _image(self) -> Any:
        if any(page.compression not in CUCIM_COMPRESSIONS for page in self._tiled_pages()):
            return None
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


def _has_black(pixels: np.ndarray) -> bool:
    """Samples finely enough to meet every file tile, even one that only grazes an edge."""
    rows, columns = (np.r_[0:size:16, size - 1] for size in pixels.shape[:2])
    return not pixels[np.ix_(rows, columns)].any(axis=-1).all()
