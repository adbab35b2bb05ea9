"""The tiles of one slide that a trained model attended to most, with their pictures."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from gigamil.data.bags import Selection, StoredBag
from gigamil.data.features import Bag
from gigamil.data.paths import AnyPath
from gigamil.data.shards import PICTURE_NAME, SlideTiles
from gigamil.data.store import Entry, write_bytes
from gigamil.data.thumbnails import thumbnail
from gigamil.models.mil import ModelConfig, Sizes
from gigamil.models.trained import judge, load_trained

TOP_TILES, TILE_SIDE, OVERVIEW_SIDE = 6, 224, 384


def tile_picture(entry: Entry, place: int) -> AnyPath:
    return entry.folder / f"{place}.jpg"


@dataclass(frozen=True)
class Attending:
    """A worker's job. It stores a few small pictures, so the driver reads no bag and no slide."""

    model: ModelConfig
    sizes: Sizes
    weights: AnyPath
    bag: StoredBag
    slide: SlideTiles | None
    """None for a feature file."""
    entry: Entry

    def __call__(self, device: str) -> None:
        bag, model = self.bag.load(), load_trained(self.model, self.sizes, self.weights, device)
        attention = judge(model, bag).attention_QN[0]
        # Mean pooling prefers no tile, and its first few would pass for evidence.
        is_even = len(attention) > 1 and np.ptp(attention) == 0
        best = np.argsort(-attention, kind="stable")[: 0 if is_even else TOP_TILES]
        indices = best
        if isinstance(self.bag, Selection):
            indices = self.bag.entry.arrays()["indices"][best]
        tiles = [
            {"index": index, "attention": float(attention[row]), **_place(bag, row)}
            for index, row in zip(indices.tolist(), best, strict=True)
        ]
        if self.slide and tiles:
            assert bag.coords is not None
            for tile, at in zip(tiles, _on_overview(self.slide, bag.coords[best]), strict=True):
                tile["at"] = at
            for place, jpeg in enumerate(_pictures(self.slide, indices)):
                write_bytes(tile_picture(self.entry, place), thumbnail(jpeg, TILE_SIDE))
            overview = (self.slide.survey.folder / PICTURE_NAME).read_bytes()
            write_bytes(self.entry.folder / PICTURE_NAME, thumbnail(overview, OVERVIEW_SIDE))
        microns = self.slide and self.slide.config.size * self.slide.config.mpp
        self.entry.commit(tiles=tiles, among=len(attention), picture_microns=microns)


def _place(bag: Bag, row: int) -> dict[str, Any]:
    for unit, places in (("px", bag.coords), ("µm", bag.microns)):
        if places is not None:
            return {"place": places[row].tolist(), "unit": unit}
    return {}


def _on_overview(slide: SlideTiles, coords: np.ndarray) -> list[list[float]]:
    """The tiles' centres, as shares of the tissue picture's width and height."""
    grid = slide.grid()
    cells = (coords / grid.downsample - (grid.x, grid.y)) / grid.span
    return ((cells + 0.5) / (grid.columns, grid.rows)).tolist()


def _pictures(slide: SlideTiles, indices: np.ndarray) -> list[bytes]:
    """From the tars if they were kept, since a remote slide would be fetched whole."""
    if not slide.entry.exists():
        return slide.cut(indices)
    found: dict[int, bytes] = {}
    for piece, members in enumerate(slide.pieces()):
        if np.isin(members, indices).any():
            found.update(zip(members.tolist(), slide.read_piece(piece), strict=True))
    return [found[index] for index in indices.tolist()]
