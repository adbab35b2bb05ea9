"""Gathers a fold's labelled patches or annotated tiles, and fits its weak classifier."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gigamil.data.annotations import read_annotations
from gigamil.data.bags import FeatureFile
from gigamil.data.errors import InputError
from gigamil.data.features import usual_step
from gigamil.data.grid import TilingConfig
from gigamil.data.patches import Patch, patch_as_tile
from gigamil.data.paths import AnyPath
from gigamil.data.shards import SlideTiles
from gigamil.data.store import Entry
from gigamil.data.tables import fold
from gigamil.data.weak_labels import NEGATIVE, POSITIVE, WeakConfig, draw_tiles, label_tiles
from gigamil.models import weak
from gigamil.models.scoring import Network


@dataclass(frozen=True)
class AnnotatedSlide:
    features: FeatureFile
    tiles: SlideTiles | None
    annotations: AnyPath | None
    negative: bool

    def labels(self, config: WeakConfig) -> np.ndarray:
        if self.tiles:
            grid = self.tiles.grid()
            coords, span, origin = self.tiles.coords(), grid.span_level0, grid.origin
        else:
            coords, span, origin = self._places_from_features()
        shapes = read_annotations(self.annotations, origin) if self.annotations else []
        return label_tiles(coords, span, shapes, config, self.negative)

    def _places_from_features(self) -> tuple[np.ndarray, float, tuple[float, float]]:
        bag = self.features.load()
        if bag.coords is None:
            raise InputError(
                f"weak.annotations: {self.features.path} gives no level-0 coordinates; "
                "for coordinates in µm, set tiling.slide_mpp or cohort.mpp"
            )
        return bag.coords, float(bag.span or usual_step(bag.coords)), bag.origin or (0, 0)


@dataclass(frozen=True)
class WeakFitting:
    entry: Entry
    config: WeakConfig
    tiling: TilingConfig
    network: Network | None
    """The backbone to fine-tune, or the encoder that embeds patches for a probe."""
    patches: Sequence[Patch]
    slides: Mapping[str, AnnotatedSlide]

    @property
    def classes(self) -> list[str]:
        return sorted({patch.name for patch in self.patches}) or ["negative", "positive"]

    @property
    def is_positive(self) -> tuple[bool, ...]:
        """Not part of what is stored, so that choosing other classes costs no network pass."""
        positive = [fold(name) for name in self.config.positive] if self.patches else ["positive"]
        return tuple(name in positive for name in self.classes)

    def __call__(self) -> None:
        if self.patches:
            labels = np.searchsorted(self.classes, [patch.name for patch in self.patches])
            mpp = self.config.mpp or self.tiling.mpp
            tiles = [patch_as_tile(patch.path, mpp, self.tiling) for patch in self.patches]
        else:
            drawn, labels = self._draw()
        if self.config.method == "finetune":
            assert self.network
            if not self.patches:
                tiles = [tile for slide, indices in drawn for tile in _cut(slide, indices)]
            encoder, device = self.network.load_encoder(), self.network.hardware.device
            weights = weak.finetune(encoder, tiles, labels, self.config.epochs, device)
        elif self.network:
            weights = weak.fit_probe(self.network(tiles), labels)
        else:
            rows = [slide.features.load().features[indices] for slide, indices in drawn]
            weights = weak.fit_probe(np.concatenate(rows), labels)
        self.entry.commit(
            weights,
            method=self.config.method,
            patches=dict(zip(self.classes, np.bincount(labels).tolist(), strict=True)),
            width=weights["head.weight"].shape[1],
        )

    def _draw(self) -> tuple[list[tuple[AnnotatedSlide, np.ndarray]], np.ndarray]:
        labels = {name: slide.labels(self.config) for name, slide in self.slides.items()}
        for label, kind in ((POSITIVE, "positive"), (NEGATIVE, "negative")):
            if not any((theirs == label).any() for theirs in labels.values()):
                raise InputError(
                    f"weak.annotations: a fold's training slides have no {kind} tile; outlines "
                    "must cover half of a tissue tile, in level-0 pixels"
                )
        drawn = draw_tiles(labels, self.config.per_class)
        chosen = np.concatenate([labels[name][indices] for name, indices in drawn.items()])
        return [(self.slides[name], indices) for name, indices in drawn.items()], chosen


def _cut(slide: AnnotatedSlide, indices: np.ndarray) -> list[bytes]:
    assert slide.tiles
    return slide.tiles.cut(indices)
