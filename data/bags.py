"""Where a training bag is stored, and a reader that keeps as many in memory as it may."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gigamil.data.features import Bag, read_bag
from gigamil.data.store import Entry

CACHE_BYTES = 1 << 30


@dataclass(frozen=True)
class FeatureFile:
    """All of a slide's tiles."""

    key: str
    path: Path
    mpp: float | None = None

    def load(self) -> Bag:
        return read_bag(self.path, self.mpp)


@dataclass(frozen=True)
class Selection:
    """A slide's chosen tiles, stored with their features so that training reads little."""

    entry: Entry

    @property
    def key(self) -> str:
        return self.entry.key

    def save(self, bag: Bag, indices: np.ndarray) -> None:
        chosen = {k: v for k, v in vars(bag.take(indices)).items() if isinstance(v, np.ndarray)}
        self.entry.commit(chosen | {"indices": indices}, tiles=len(indices))

    def load(self) -> Bag:
        arrays = self.entry.arrays()
        return Bag(*(arrays.get(name) for name in ("features", "coords", "microns", "scores")))  # type: ignore[arg-type]


StoredBag = FeatureFile | Selection


class BagReader:
    """Keeps the first bags that fit: under shuffled epochs, evicting would gain nothing."""

    def __init__(self, budget: int = CACHE_BYTES) -> None:
        self._room = budget
        self._kept: dict[str, Bag] = {}

    def __call__(self, stored: StoredBag) -> Bag:
        if stored.key in self._kept:
            return self._kept[stored.key]
        bag = stored.load()
        if bag.features.nbytes <= self._room:
            self._room -= bag.features.nbytes
            self._kept[stored.key] = bag
        return bag
