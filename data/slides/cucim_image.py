"""The calls into cuCIM, and how to learn that one of them met a corrupt tile.

For such a tile cuCIM raises nothing, and gives black or the pixels of an earlier one. It does
print libjpeg's complaint, so listening for that saves parsing every tile a second time.
"""

import ctypes
import math
import os
import tempfile
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import tifffile

from gigamil.data.slides.reader import Box

_STDOUT = 1


class CuCimImage:
    def __init__(self, path: Path) -> None:
        """Raises ImportError off Linux, and RuntimeError or ValueError for an unknown layout."""
        # Or cuCIM leaves a cufile.log in the working directory.
        os.environ.setdefault("CUFILE_LOGFILE_PATH", os.devnull)
        from cucim.clara import CuImage

        self._image = CuImage(str(path))
        self.downsamples: Sequence[float] = self._image.resolutions["level_downsamples"]

    def read(self, level: int, box: Box) -> np.ndarray | None:
        """RGB, or None if cuCIM refuses or complains."""
        flush, heard, stdout = _libc().fflush, _listener(), os.dup(_STDOUT)
        flush(None)
        os.dup2(heard, _STDOUT)
        try:
            pixels = np.asarray(self._image.read_region(self._corner(level, box), box[2:], level))
        except (RuntimeError, ValueError):
            return None
        finally:
            flush(None)
            os.dup2(stdout, _STDOUT)
            os.close(stdout)
            if complained := os.fstat(heard).st_size:
                os.ftruncate(heard, 0)
                os.lseek(heard, 0, os.SEEK_SET)
        return None if complained or pixels.shape != (box.height, box.width, 3) else pixels

    def batches(self, level: int, boxes: Sequence[Box], size: int, device: str) -> Iterable[Any]:
        """Boxes of one size, as arrays on the device, while a thread decodes the next ones.

        Only this form of the call uses nvJPEG; any other decodes on the CPU and copies.
        """
        corners = [self._corner(level, box) for box in boxes]
        return self._image.read_region(
            corners, boxes[0][2:], level, num_workers=1, batch_size=size, device=device
        )

    def _corner(self, level: int, box: Box) -> list[int]:
        """cuCIM divides a level-0 corner by its own downsample, and truncates."""
        return [math.floor((value + 0.5) * self.downsamples[level]) for value in box[:2]]


@cache
def complains_of_damage() -> bool:
    """Tried on a tile that is cut short, because cuCIM does not promise it."""
    pixels = np.random.default_rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)
    whole = simplejpeg.encode_jpeg(pixels, colorsubsampling="420")
    tiles = iter([whole, whole[:-100]])
    options: dict[str, Any] = {"tile": (32, 32), "photometric": "rgb", "compression": "jpeg"}
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "probe.tif")
            tifffile.imwrite(path, tiles, shape=(32, 64, 3), dtype=np.uint8, **options)
            image = CuCimImage(path)
            sound, damaged = (image.read(0, Box(x, 0, 32, 32)) for x in (0, 32))
    except (OSError, RuntimeError, ValueError):  # No fault of the slide that is being read.
        return False
    return sound is not None and damaged is None


@cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)


@cache
def _listener() -> int:
    """In memory, so that a full disk cannot swallow a complaint."""
    return _libc().memfd_create(b"cucim", 0)  # Some builds of Python lack `os.memfd_create`.


os.register_at_fork(after_in_child=_listener.cache_clear)
