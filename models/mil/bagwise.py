"""For models that take one bag at a time, which padding and batching then cannot reach."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gigamil.models.mil.base import Bags, MILModel, Output


class BagOutput(NamedTuple):
    logits_C: Tensor
    attention_QN: Tensor
    summary: Tensor | None = None
    """What the extra losses need: a vector of one length for all bags."""


class BagwiseModel(MILModel):
    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        """The features are standardised. The places are None or NaN where they are unknown."""
        raise NotImplementedError

    def forward(self, bags: Bags) -> Output:
        logits, attention, summaries = [], [], []
        for row, tiles in enumerate(bags.tile_counts()):
            microns = None if bags.microns_BN2 is None else bags.microns_BN2[row, :tiles]
            one = self.forward_bag(self.standardised(bags.features_BND[row, :tiles]), microns)
            logits.append(one.logits_C)
            attention.append(functional.pad(one.attention_QN, (0, bags.mask_BN.shape[1] - tiles)))
            summaries.append(one.logits_C.new_empty(0) if one.summary is None else one.summary)
        return Output(torch.stack(logits), torch.stack(attention), torch.stack(summaries))


def led_by_prediction(attention_GN: Tensor, logits_C: Tensor) -> Tensor:
    """Puts the predicted class's row in front; or the mean row, where outputs are not classes."""
    if len(logits_C) == len(attention_GN):
        first = attention_GN.index_select(0, logits_C.argmax(dim=0, keepdim=True))
    else:
        first = attention_GN.mean(dim=0, keepdim=True)
    return torch.cat([first, attention_GN])


def of_own_group(losses_BG: Tensor, groups_B: Tensor) -> Tensor:
    """Each bag's loss for its group; 0, and still in the graph, for a bag without one."""
    own_BG = groups_B[:, None] == torch.arange(losses_BG.shape[1], device=groups_B.device)
    return (losses_BG.float() * own_BG).sum(dim=1)
