"""Feature files: ours, and those of CLAM, TRIDENT, STAMP and LNPL-MIL."""

import pickle
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from gigamil.data.errors import SlideError, as_slide_error
from gigamil.data.paths import AnyPath
from gigamil.data.provenance import MPP_TIMES_MAGNIFICATION, Facts, facts_of
from gigamil.data.store import writing

MAX_BAG_TILES = 1_000_000
MAX_BAG_VALUES = 2_000_000_000


@dataclass(frozen=True)
class Bag:
    """One slide's tiles, ordered by (y, x) where their places are known."""

    features: np.ndarray
    coords: np.ndarray | None = None
    """[n, 2] (x, y) of the tiles' corners, in level-0 pixels."""
    microns: np.ndarray | None = None
    """The same in µm."""
    scores: np.ndarray | None = None
    """Weak scores as log-odds."""
    span: float | None = None
    """A tile's side in level-0 pixels."""
    origin: tuple[float, float] | None = None
    """The level-0 corner of the scanned area, from which QuPath counts."""
    facts: Facts | None = None

    def take(self, indices: np.ndarray) -> "Bag":
        rows = {k: v[indices] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return replace(self, **rows)


def read_bag(path: Path, mpp: float | None = None) -> Bag:
    """`mpp` is the slide's level-0 resolution, for files that do not record it."""
    with as_slide_error("its feature file cannot be read"):
        bag = _read_tensor(path, mpp) if path.suffix.lower() == ".pt" else _read_hdf5(path, mpp)
        places = bag.coords if bag.coords is not None else bag.microns
        if places is None:
            return bag
        order = np.lexsort(places.T)
        return bag if (np.diff(order) > 0).all() else bag.take(order)


def describe_bag(bag: Bag) -> dict[str, Any]:
    """Looks at every value, so that a bad one is found before training."""
    for name, values in vars(bag).items():
        if isinstance(values, np.ndarray) and not np.isfinite([values.min(), values.max()]).all():
            raise SlideError(f"its {name} hold NaN or infinite values; extract them again")
    tiles, width = bag.features.shape
    parts = [name for name, value in vars(bag).items() if value is not None]
    return {"tiles": tiles, "width": width, "parts": parts, "facts": bag.facts or {}}


def usual_step(places: np.ndarray) -> float:
    """For files that give no tile size: tiles are taken to touch their neighbours in a row."""
    across, down = np.diff(places, axis=0).T
    steps = across[(down == 0) & (across > 0)]
    steps = steps if len(steps) else down[down > 0]
    return float(np.median(steps)) if len(steps) else 1.0


def write_features(
    path: AnyPath,
    pieces: Iterable[tuple[np.ndarray, np.ndarray]],
    coords: np.ndarray,
    attributes: Mapping[str, Any],
) -> int:
    """Writes (tile indices, features) pieces one at a time, and gives the features' width."""
    with writing(path) as scratch, h5py.File(scratch, "w") as file:
        file.create_dataset("coords", data=coords).attrs.update(attributes)
        for indices, rows in pieces:
            features = file.require_dataset("features", (len(coords), rows.shape[1]), np.float32)
            starts = np.flatnonzero(np.diff(indices, prepend=-2) != 1)
            for first, run in zip(indices[starts], np.split(rows, starts[1:]), strict=True):
                features[first : first + len(run)] = run
        return file["features"].shape[1]


def check_bag_size(tiles: int, width: int = 1) -> None:
    if tiles > MAX_BAG_TILES or tiles * width > MAX_BAG_VALUES:
        raise SlideError(
            f"its {tiles:,} tiles are past the limit of {MAX_BAG_TILES:,} tiles and "
            f"{MAX_BAG_VALUES:,} feature values a slide; use larger or coarser tiles"
        )


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    if 0 in shape:
        raise SlideError("its feature file is empty; extract its features again")
    if len(shape) != 2 and not (len(shape) == 3 and shape[0] == 1):
        raise SlideError(f"its features have the shape {list(shape)}, not [tiles, width]")
    check_bag_size(*shape[-2:])
    return shape[-2], shape[-1]


def _read_hdf5(path: Path, mpp: float | None) -> Bag:
    with h5py.File(path, "r", locking=False) as file:
        name = next((name for name in ("features", "feats") if name in file), None)
        if name is None:
            raise SlideError(f"its file has no 'features' or 'feats', only {list(file)}")
        shape = _matrix_shape(file[name].shape)
        features = np.asarray(file[name][()], np.float32).reshape(shape)
        coords = file["coords"][()] if "coords" in file else None
        attributes = {**file.attrs, **file[name].attrs, **file.get("coords", file).attrs}
    bag = Bag(features, facts=facts_of(attributes, mpp))
    if coords is None:
        return bag
    if coords.shape[-2:] != (len(features), 2):
        raise SlideError(f"its {len(features)} tiles have coords of the shape {list(coords.shape)}")
    coords = coords.reshape(-1, 2)
    if "tile_size_um" in attributes or attributes.get("unit") in ("um", b"um"):
        if not mpp:
            return replace(bag, microns=coords.astype(np.float32))
        span = float(attributes.get("tile_size_um", 0)) / mpp or None
        microns = coords.astype(np.float32)
        return replace(bag, coords=np.rint(coords / mpp), microns=microns, span=span)
    mpp = attributes.get("slide_mpp") or mpp
    if not mpp and attributes.get("level0_magnification"):
        mpp = MPP_TIMES_MAGNIFICATION / float(attributes["level0_magnification"])
    origin = tuple(attributes.get("scan_origin", ())) or None
    bag = replace(bag, span=attributes.get("patch_size_level0"), origin=origin)
    return _placed(bag, coords, mpp)


def _read_tensor(path: Path, mpp: float | None) -> Bag:
    import torch

    try:
        with path.open("rb") as file:
            tensor = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        tensor = None
    if not isinstance(tensor, torch.Tensor):
        raise SlideError(
            "its .pt file is not a bare tensor, and pickled objects are never run; "
            "save it with torch.save(tensor) or as .h5"
        )
    table = tensor.detach().float().reshape(_matrix_shape(tuple(tensor.shape))).numpy()
    # LNPL-MIL puts a score, x and y first. No learnt feature is a large whole number throughout.
    places = table[:, 1:3]
    if table.shape[1] <= 3 or (places != np.rint(places)).any() or not places.max() >= 100:
        return Bag(table)
    chances = table[:, 0].astype(np.float64)
    if ((chances < 0) | (chances > 1)).any():
        raise SlideError("its columns look like LNPL-MIL's score, x, y, but a score is not in 0..1")
    chances = chances.clip(1e-45, 1 - 1e-9)
    scores = (np.log(chances) - np.log1p(-chances)).astype(np.float32)
    return _placed(Bag(np.ascontiguousarray(table[:, 3:]), scores=scores), places, mpp)


def _placed(bag: Bag, coords: np.ndarray, mpp: float | None) -> Bag:
    return replace(bag, coords=coords, microns=(coords * mpp).astype(np.float32) if mpp else None)
