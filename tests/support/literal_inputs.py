"""What holding a model against its literal version takes."""

import torch

from gigamil.data.features import Bag

CLOSE = {"atol": 2e-5, "rtol": 1e-3}


def bag_of(rng, tiles, placed=True):
    features, microns, scores = (
        rng.normal(size=(tiles, 12)),
        rng.uniform(0, 90_000, (tiles, 2)),
        rng.normal(size=tiles),
    )
    microns = microns.astype("f4") if placed else None
    return Bag(features.astype("f4"), microns=microns, scores=scores.astype("f4"))


def gradients(model, loss):
    found = torch.autograd.grad(
        loss, list(model.parameters()), retain_graph=True, materialize_grads=True
    )
    return torch.cat([gradient.flatten() for gradient in found])
