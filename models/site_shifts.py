"""A remedy for site confounding: training bags are moved as if they came from other sites.

A site's offset is its slides' mean feature less that of all slides of the same class, so it holds
nothing of what tells the classes apart. Each step adds to a bag one normal draw with the offsets'
covariance, which makes these directions useless to the model.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from gigamil.models.mil.base import Bags

# A site with this many slides counts half: the mean of a few is mostly their own noise.
HALF_WEIGHT_SLIDES = 5


def site_offsets(slides: Iterable[tuple[Bags, str | None, str | None]]) -> Tensor | None:
    """From training slides' bags, labels and sites. Its Gram matrix is the covariance."""
    means: dict[str | None, dict[str, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for single, label, site in slides:
        if site:
            means[label][site].append(single.features_BND[0].mean(0))
    offsets, weights = [], []
    for sites in means.values():
        centre = torch.stack([mean for theirs in sites.values() for mean in theirs]).mean(0)
        offsets += [torch.stack(theirs).mean(0) - centre for theirs in sites.values()]
        weights += [len(theirs) / (len(theirs) + HALF_WEIGHT_SLIDES) for theirs in sites.values()]
    if not offsets:
        return None
    shares_S1 = torch.tensor(weights, device=offsets[0].device)[:, None] / sum(weights)
    return torch.stack(offsets) * shares_S1.sqrt()


def shifted(single: Bags, offsets_SD: Tensor | None, size: float, seed: Sequence[int]) -> Bags:
    if offsets_SD is None:
        return single
    draws_S = torch.from_numpy(np.random.default_rng(seed).normal(0, size, len(offsets_SD)))
    shift_D = draws_S.to(offsets_SD, non_blocking=True) @ offsets_SD
    return single._replace(features_BND=single.features_BND + shift_D)
