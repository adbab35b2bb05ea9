"""The one way in which tile pixels are resized, stored and read back."""

from collections.abc import Sequence

import cv2
import numpy as np
import simplejpeg

# Features keep a cosine of 0.998 to those of the raw pixels; subsampled chroma gives 0.990.
QUALITY, CHROMA = 90, "444"


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    method = cv2.INTER_AREA if width < pixels.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(pixels, (width, height), interpolation=method)


def encode_tile(pixels: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), QUALITY, colorsubsampling=CHROMA)


def decode_tiles(tiles: Sequence[bytes]) -> np.ndarray:
    """[n, size, size, 3] RGB."""
    return np.stack([simplejpeg.decode_jpeg(tile) for tile in tiles])
