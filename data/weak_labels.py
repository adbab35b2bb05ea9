"""The `weak` section, and which tiles of an annotated slide are positive or negative."""

from collections.abc import Mapping, Sequence
from typing import Literal, Self

import numpy as np
import shapely
from pydantic import Field, model_validator

from gigamil.data.annotations import Shape
from gigamil.data.grid import PLAUSIBLE_MPP
from gigamil.data.paths import AnyPath
from gigamil.data.settings import Location, Names, Settings
from gigamil.data.tables import fold

POSITIVE, NEGATIVE, UNKNOWN = 1, 0, -1
MIN_COVER = 0.5


class WeakConfig(Settings):
    patches: Location | None = None
    """The folder of class folders. Give this or `annotations`."""
    annotations: Location | None = None
    """The folder of annotation files."""
    test_annotations: Location | None = None
    """With `patches`: annotation files that only measure the selection."""
    positive: Names = Field(min_length=1)
    """The classes whose probability is a tile's score."""
    method: Literal["finetune", "probe"] = "finetune"
    """Train a network, or fit a linear layer on the features."""
    mpp: float | None = Field(None, ge=PLAUSIBLE_MPP[0], le=PLAUSIBLE_MPP[1])
    """The patches' µm/px; required with `patches`."""
    table: Location | None = None
    """Ties patches to this cohort's slides or patients."""
    per_class: int = Field(2800, ge=1, le=100_000)
    """Annotated tiles drawn for each of positive and negative."""
    exclude: Names = ("negative", "exclusion", "exclude", "_2")
    """Outlines with these names are holes in the positive ones."""
    negative_slides: Names | None = None
    """Labels whose slides have no positive tissue. By default, with `task.positive` and two
    classes, the other one."""
    exhaustive: bool = False
    """Whether tissue outside an annotated slide's positive outlines is negative."""
    backbone: str = "resnet18.tv_in1k"
    """For `finetune`. If it is `encoder.name`, `encoder.weights` serves for it too."""
    epochs: int = Field(5, ge=1)
    """For `finetune`."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.patches is None) == (self.annotations is None):
            raise ValueError("give one of 'patches' and 'annotations'")
        if self.patches and self.mpp is None:
            raise ValueError("give 'mpp', the µm/px of the labelled patches")
        if self.test_annotations and self.annotations:
            raise ValueError("'annotations' already measure the selection; drop 'test_annotations'")
        return self

    @property
    def outlines(self) -> AnyPath | None:
        return self.annotations or self.test_annotations


def label_tiles(
    coords: np.ndarray, span: float, shapes: Sequence[Shape], config: WeakConfig, negative: bool
) -> np.ndarray:
    """POSITIVE, NEGATIVE or UNKNOWN for each tile. `negative`: the slide has no positive tissue."""
    positive_names = {fold(name) for name in config.positive}
    excluded_names = {fold(name) for name in config.exclude} - positive_names
    excluded = shapely.union_all([s.geometry for s in shapes if s.name in excluded_names])
    positives = [s.geometry.difference(excluded) for s in shapes if s.name in positive_names]
    others = [s.geometry for s in shapes if s.name not in positive_names]
    tiles = shapely.box(*coords.T, *(coords + span).T)
    positive_cover, other_cover = (_cover(tiles, span, each) for each in (positives, others))
    labels = np.full(len(coords), UNKNOWN, np.int8)
    # Without outlines, a slide that is not known to be negative says nothing.
    rest_is_negative = negative or (config.exhaustive and bool(positives))
    labels[(positive_cover == 0) & (rest_is_negative | (other_cover >= MIN_COVER))] = NEGATIVE
    labels[positive_cover >= MIN_COVER] = POSITIVE
    return labels


def _cover(tiles: np.ndarray, span: float, geometries: list[shapely.Geometry]) -> np.ndarray:
    """The share of each tile that is outlined, or 1 under a point."""
    parts = shapely.get_parts(np.array(geometries, object))
    cover, tree = np.zeros(len(tiles)), shapely.STRtree(tiles)
    for area in shapely.get_parts(shapely.union_all(parts[shapely.get_dimensions(parts) == 2])):
        inside = tree.query(area, "contains")
        edge = np.setdiff1d(tree.query(area, "intersects"), inside)
        cover[inside] = 1
        cover[edge] += shapely.area(shapely.intersection(tiles[edge], area)) / span**2
    # The nudge puts a point on a border into the tile that starts there.
    points = shapely.points(
        shapely.get_coordinates(parts[shapely.get_dimensions(parts) == 0]) + 1e-3
    )
    cover[tree.query(points, "intersects")[1]] = 1
    return cover


def draw_tiles(labels: Mapping[str, np.ndarray], per_class: int) -> dict[str, np.ndarray]:
    """A seeded sample of at most `per_class` tile indices of each label, by slide."""
    starts = np.cumsum([0, *map(len, labels.values())])
    every, rng = np.concatenate(list(labels.values())), np.random.default_rng(0)
    pools = (np.flatnonzero(every == label) for label in (NEGATIVE, POSITIVE))
    drawn = np.sort(np.concatenate([rng.permutation(pool)[:per_class] for pool in pools]))
    per_slide = np.split(drawn, np.searchsorted(drawn, starts[1:-1]))
    return {
        slide: indices - start
        for slide, indices, start in zip(labels, per_slide, starts, strict=False)
        if len(indices)
    }
