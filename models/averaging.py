"""A running average of a model's weights, which is what gets validated and kept."""

import copy

import torch
from torch import nn

from gigamil.models.mil.base import MILModel

# Early on the average spans this share of the steps so far, and so forgets the random start.
EARLY_SHARE = 1 / 3


class Averaged(nn.Module):
    def __init__(self, model: MILModel, steps: float) -> None:
        """`steps`: about how many the average spans. With 0 it is the model itself."""
        super().__init__()
        self._steps, self.live = steps, model
        self.copy = copy.deepcopy(model).requires_grad_(False) if steps else None

    @torch.no_grad()
    def follow(self, step: int) -> None:
        """After the optimizer's `step`-th step."""
        if self.copy:
            weight = 1 / max(1, min(self._steps, EARLY_SHARE * step))
            torch._foreach_lerp_([*self.copy.parameters()], [*self.live.parameters()], weight)

    def model(self) -> MILModel:
        if not self.copy:
            return self.live
        for ours, theirs in zip(self.copy.buffers(), self.live.buffers(), strict=True):
            ours.copy_(theirs)
        return self.copy
