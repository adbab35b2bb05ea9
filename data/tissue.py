"""Tells tissue from glass, ink and unscanned areas on an overview of about 7 µm per pixel.

Tissue is whatever is coloured relative to the slide's own glass. No threshold is fitted to the
tissue itself, so dark tissue cannot push pale tissue out, and a blank slide stays blank.
"""

import cv2
import numpy as np

from gigamil.data.errors import SlideError

OVERVIEW_MPP = 7.0
MIN_STAIN_CHROMA = 7
FAT_CELL_MICRONS = 110
THINNEST_PEN_MICRONS = 35
MAX_INK_SHARE = 0.05
GLASS_SAMPLES = 250_000


def tissue_cells(overview: np.ndarray, cell: int, min_share: float) -> np.ndarray:
    """Which cell × cell squares of an RGB overview to keep."""
    share = _tissue_share(overview, cell)
    # A fragment that would fill enough of one tile is not lost for lying across several.
    count, numbered = cv2.connectedComponents((share > 0).view(np.uint8))
    fragments = numbered.astype(np.intp)
    total, best = np.bincount(fragments.ravel(), share.ravel()), np.zeros(count)
    np.maximum.at(best, fragments, share)
    needed = np.where((best < min_share) & (total >= min_share), best / 2, min_share)
    return share >= needed[fragments]


def _tissue_share(overview: np.ndarray, cell: int) -> np.ndarray:
    """Zero where there is ink."""
    _refuse_dark_field(overview)
    ink_coloured = _ink(overview)
    ink = _morph(ink_coloured, cv2.MORPH_OPEN, THINNEST_PEN_MICRONS)
    ink = _morph(ink, cv2.MORPH_DILATE, THINNEST_PEN_MICRONS)  # A stroke has a pale fringe.
    gains = np.arange(256)[:, None, None] * (255 / _glass_colour(overview))
    balanced = cv2.LUT(overview, np.rint(gains).clip(max=255).astype(np.uint8))
    stained = (_chroma(balanced) >= MIN_STAIN_CHROMA) & (ink_coloured == 0) & (ink == 0)
    # Fat is a net of thin membranes around empty cells: closing fills them in.
    tissue = _morph(stained.view(np.uint8), cv2.MORPH_CLOSE, FAT_CELL_MICRONS)
    return np.where(_cell_means(ink, cell) > MAX_INK_SHARE, 0, _cell_means(tissue, cell))


def _chroma(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = (plane.reshape(rgb.shape[:-1]) for plane in cv2.split(rgb.reshape(1, -1, 3)))
    return np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)


def _glass_colour(overview: np.ndarray) -> np.ndarray:
    """The brightest common near-grey. Pure white is not it: readers fill gaps with that."""
    pixels = overview.reshape(-1, 3)
    pixels = pixels[:: len(pixels) // GLASS_SAMPLES + 1]
    darkest = np.minimum.reduce(np.ascontiguousarray(pixels.T))
    # Lamps and mountant may tint glass yellow or blue, but pink means eosin.
    greyish = _chroma(pixels) <= np.where(pixels[:, 1] == darkest, 12, 30)
    scanned = (darkest > 20) & (darkest < 253)
    candidates = pixels[greyish & scanned & (darkest > 170)]
    if len(candidates) <= 0.05 * scanned.sum():
        return np.full(3, 255.0)
    brightness = candidates.mean(axis=1)
    near_top = np.abs(brightness - np.quantile(brightness, 0.75, method="nearest")) <= 3
    return np.median(candidates[near_top], axis=0)


def _ink(overview: np.ndarray) -> np.ndarray:
    """Colours that neither haematoxylin, eosin nor DAB gives. Black covers unscanned areas too."""
    red, green, blue = cv2.split(overview)
    above = cv2.subtract  # Saturates at zero.
    black = (cv2.max(cv2.max(red, green), blue) < 100) & (_chroma(overview) < 22)
    greens = (above(green, red) > 25) | ((above(green, red) > 10) & (above(green, blue) > 10))
    blues = (above(blue, red) > 70) & (above(red, green) < 8)
    reds = (above(red, green) > 120) & (above(blue, green) < 22)
    return (black | greens | blues | reds).view(np.uint8)


def _refuse_dark_field(overview: np.ndarray) -> None:
    red, green, blue = cv2.split(overview)
    darkest = cv2.min(cv2.min(red, green), blue)
    # A brightfield scan on a black canvas still has some pale pixels, of glass or of tissue.
    if np.mean(darkest <= 40) > 0.5 and np.mean((darkest > 120) & (darkest < 255)) < 0.001:
        raise SlideError("it is dark all over, like fluorescence; only brightfield scans are read")


def _morph(mask: np.ndarray, operation: int, microns: float) -> np.ndarray:
    side = round(microns / OVERVIEW_MPP) | 1
    return cv2.morphologyEx(mask, operation, np.ones((side, side), np.uint8))


def _cell_means(mask: np.ndarray, cell: int) -> np.ndarray:
    rows, columns = mask.shape[0] // cell, mask.shape[1] // cell
    return mask.reshape(rows, cell, columns, cell).mean(axis=(1, 3))
