"""Scanner formats, through OpenSlide."""

from pathlib import Path

import numpy as np
import openslide

from gigamil.data.slides.reader import Box, Level, Reader, on_white, shows_same_area


class OpenSlideReader(Reader):
    def __init__(self, path: Path) -> None:
        self._slide = openslide.OpenSlide(path)
        sizes, properties = self._slide.level_dimensions, self._slide.properties
        self.levels = {
            index: Level(*size, self._slide.level_downsamples[index])
            for index, size in enumerate(sizes)
            if shows_same_area(*size, *sizes[0])
        }
        if "openslide.mpp-x" in properties and "openslide.mpp-y" in properties:
            self.mpp = float(properties["openslide.mpp-x"]), float(properties["openslide.mpp-y"])

    @property
    def bounds(self) -> Box:
        recorded = self._slide.properties
        whole = super().bounds._asdict()
        return Box(*(int(recorded.get(f"openslide.bounds-{n}", v)) for n, v in whole.items()))

    def read(self, level: int, box: Box) -> np.ndarray:
        downsample = self.levels[level].downsample
        corner = round(box.x * downsample), round(box.y * downsample)
        return on_white(np.asarray(self._slide.read_region(corner, level, box[2:])))
