"""Small pictures for people to look at. No model reads them."""

import simplejpeg

from gigamil.data.jpeg import resize


def thumbnail(jpeg: bytes, side: int) -> bytes:
    """No longer than `side`, and never enlarged."""
    pixels = simplejpeg.decode_jpeg(jpeg)
    scale = min(1, side / max(pixels.shape[:2]))
    width, height = (max(1, round(length * scale)) for length in pixels.shape[1::-1])
    return simplejpeg.encode_jpeg(resize(pixels, width, height), 80, colorsubsampling="420")
