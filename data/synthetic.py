"""Draws H&E-like tissue and writes it as slides, for the demo and the tests."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

GLASS = (243, 243, 243)
# The colour of the ground, and the nuclei's count per 10,000 px, radius and colour.
TEXTURES = {
    "stroma": ((232, 168, 204), 6, 3, (130, 80, 160)),
    "lymphocytes": ((214, 170, 214), 55, 4, (70, 40, 130)),
    "tumor": ((206, 140, 196), 16, 9, (118, 62, 150)),
}


def draw_texture(kind: str, side: int, rng: np.random.Generator) -> np.ndarray:
    ground, density, radius, nucleus = TEXTURES[kind]
    fibres = cv2.resize(rng.normal(0, 9, (side // 4, side // 16)), (side, side))
    pixels = np.add(ground, fibres[..., None]).clip(0, 255).astype(np.uint8)
    for _ in range(rng.poisson(density * side**2 / 10_000)):
        centre = rng.integers(side, size=2).tolist()
        axes = (radius * rng.uniform(0.7, 1.4, 2)).astype(int).tolist()
        colour = np.add(nucleus, rng.normal(0, 12)).tolist()
        cv2.ellipse(pixels, centre, axes, rng.uniform(0, 180), 0, 360, colour, -1, cv2.LINE_AA)
    return pixels


def draw_slide(side: int, lesion: bool, rng: np.random.Generator) -> np.ndarray:
    """A round piece of stroma on glass, with a focus of lymphocytes and perhaps one of tumour."""
    y, x = np.mgrid[:side, :side] / side
    pixels = draw_texture("stroma", side, rng)
    for kind in ["lymphocytes", "tumor"][: 1 + lesion]:
        centre_x, centre_y = rng.uniform(0.3, 0.7, 2)
        focus = np.hypot(x - centre_x, y - centre_y) < rng.uniform(0.14, 0.2)
        pixels[focus] = draw_texture(kind, side, rng)[focus]
    pixels[np.hypot(x - 0.5, y - 0.5) > 0.46] = GLASS
    return pixels


def write_svs(
    path: Path, pixels: np.ndarray, mpp: float | None, downsamples: tuple[int, ...] = (1, 4)
) -> None:
    description = "Aperio Image Library\nsynthetic" + (f"|MPP = {mpp}" if mpp else "")
    with tifffile.TiffWriter(path) as tiff:
        for downsample in downsamples:
            size = pixels.shape[1] // downsample, pixels.shape[0] // downsample
            tiff.write(
                cv2.resize(pixels, size, interpolation=cv2.INTER_AREA),
                tile=(256, 256),
                photometric="rgb",
                compression="jpeg",
                compressionargs={"level": 90},
                description=description,
                metadata=None,
            )
