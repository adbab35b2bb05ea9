"""Where a training bag is stored."""

from dataclasses import dataclass

import numpy as np

from gigamil.data.cache import Cache
from gigamil.data.features import Bag, read_bag
from gigamil.data.paths import AnyPath
from gigamil.data.store import Entry


@dataclass(frozen=True)
class FeatureFile:
    """All of a slide's tiles."""

    key: str
    path: AnyPath
    mpp: float | None = None
    cache: Cache = Cache()

    def load(self) -> Bag:
        with self.cache.file(self.key, self.path) as path:
            return read_bag(path, self.mpp)


@dataclass(frozen=True)
class Selection:
    """A slide's chosen tiles, stored with their features so that training reads little."""

    entry: Entry

    @property
    def key(self) -> str:
        return self.entry.key

    def save(self, bag: Bag, indices: np.ndarray, dropped: np.ndarray | None = None) -> None:
        """`bag` holds the chosen tiles, and `indices` their places in the whole slide.

        `dropped` are the places of those that SP-LNPL rejected.
        """
        chosen = {k: v for k, v in vars(bag).items() if isinstance(v, np.ndarray)}
        if dropped is not None:
            chosen["dropped"] = dropped.astype(np.int32)
        self.entry.commit(chosen | {"indices": indices}, tiles=len(indices))

    def load(self) -> Bag:
        arrays = self.entry.arrays()
        return Bag(*(arrays.get(name) for name in ("features", "coords", "microns", "scores")))  # type: ignore[arg-type]


StoredBag = FeatureFile | Selection
