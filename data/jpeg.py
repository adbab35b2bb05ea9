"""The one way in which tile pixels are resized, stored and read back."""

import math
from collections.abc import Sequence

import cv2
import numpy as np
import simplejpeg

# Features keep a cosine of 0.998 to those of the raw pixels; subsampled chroma gives 0.990.
QUALITY, CHROMA = 90, "444"
# Up to this much reduction, linear interpolation is within a fraction of a grey level of averaging.
LINEAR_SLACK = 0.15


def resize(pixels: np.ndarray, width: int, height: int) -> np.ndarray:
    if pixels.shape[:2] == (height, width):
        return pixels
    method = cv2.INTER_AREA if width < pixels.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(pixels, (width, height), interpolation=method)


def oversampling(span: int, size: int) -> int:
    """A tile is reduced by interpolating to this multiple of its size, and averaging from there."""
    return math.ceil(span / size - LINEAR_SLACK)


def resize_tile(pixels: np.ndarray, size: int) -> np.ndarray:
    """Nearly `resize`, whose averaging over fractions of pixels costs more than all the rest."""
    if len(pixels) > size and len(pixels) != (side := size * oversampling(len(pixels), size)):
        pixels = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_LINEAR)
    return resize(pixels, size, size)


def encode_tile(pixels: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(pixels), QUALITY, colorsubsampling=CHROMA)


def tile_shape(tile: bytes) -> tuple[int, int, int]:
    height, width, *_ = simplejpeg.decode_jpeg_header(tile)
    return height, width, 3


def decode_tiles(tiles: Sequence[bytes], out: np.ndarray | None = None) -> np.ndarray:
    """[n, size, size, 3] RGB."""
    if out is None:
        out = np.empty((len(tiles), *tile_shape(tiles[0])), np.uint8)
    for tile, pixels in zip(tiles, out, strict=True):
        if simplejpeg.decode_jpeg(tile, buffer=pixels).shape != pixels.shape:
            raise ValueError("the tiles differ in size")
    return out
