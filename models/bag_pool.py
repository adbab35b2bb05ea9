"""Training bags as tensors, of which as many as fit stay on the device."""

from collections.abc import Collection, Iterable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from gigamil.data.bags import StoredBag
from gigamil.models.mil.base import Bags

HOST_BYTES = 1 << 30
# Of a GPU's free memory, at the time of asking: several folds may share the device.
GPU_SHARE = 0.1


class BagPool:
    """Keeps the first bags that fit: under shuffled epochs, evicting would gain nothing."""

    def __init__(self, device: torch.device, room: int | None = None) -> None:
        on_gpu = device.type == "cuda"
        default = int(GPU_SHARE * torch.cuda.mem_get_info(device)[0]) if on_gpu else HOST_BYTES
        self.device, self._room = device, default if room is None else room
        self._kept: dict[str, Bags] = {}

    def __call__(self, stored: StoredBag) -> Bags:
        """A batch of that one bag."""
        if stored.key in self._kept:
            return self._kept[stored.key]
        bags = Bags.of([stored.load()], self.device)
        if bags.features_BND.nbytes <= self._room:
            self._room -= bags.features_BND.nbytes
            self._kept[stored.key] = bags
        return bags

    def keep_only(self, keys: Collection[str]) -> None:
        for key in self._kept.keys() - keys:
            self._room += self._kept.pop(key).features_BND.nbytes


@cache
def pool_of(device: torch.device) -> BagPool:
    """One for a worker, whose next fold mostly reads the same bags."""
    return BagPool(device)


def join(singles: Sequence[Bags]) -> Bags:
    if len(singles) == 1:
        return singles[0]
    columns = zip(*(_tensors(each) for each in singles), strict=True)
    features, mask, microns, scores = (
        nn.utils.rnn.pad_sequence([each[0] for each in column], True) for column in columns
    )
    return Bags(features, mask, microns, scores, tuple(s.mask_BN.shape[1] for s in singles))


def at_most(single: Bags, tiles: int, seed: Sequence[int]) -> Bags:
    if (count := single.mask_BN.shape[1]) <= tiles:
        return single
    rows = torch.from_numpy(np.sort(np.random.default_rng(seed).permutation(count)[:tiles]))
    rows = rows.to(single.mask_BN.device, non_blocking=True)
    features, mask, microns, scores = (each[:, rows] for each in _tensors(single))
    return Bags(features, mask, microns, scores, (tiles,))


def feature_moments(singles: Iterable[Bags]) -> tuple[Tensor, Tensor]:
    """The mean and the scale that standardise. Each bag counts the same, however large."""
    moments = [torch.var_mean(each.features_BND[0], 0, correction=0) for each in singles]
    variances, means = (torch.stack(each).double() for each in zip(*moments, strict=True))
    spread = (means.var(0, correction=0) + variances.mean(0)).sqrt()
    return means.mean(0).float(), (1 / spread.clamp(min=0.1 * spread.mean() + 1e-12)).float()


def _tensors(bags: Bags) -> list[Tensor]:
    return [each for each in bags if isinstance(each, Tensor)]
