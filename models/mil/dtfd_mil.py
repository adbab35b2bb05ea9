"""DTFD-MIL (Zhang et al., CVPR 2022): attention within pseudo-bags, and then across them.

H = ReLU(Linear(features)), dealt into M pseudo-bags                             [N, W]
Tier 1, in each:  a = softmax(GatedAttention(H));  f = Σ a H                     [M, W]
                  loss = cross-entropy of Classifier₁(f) against the bag's class
Distilled from each:  f (afs), or the tile whose a · h Classifier₁'s weights find most like the
                      last class (maxs), or that and the least like it (maxmins) [M or 2 M, W]
Tier 2:  logits = Classifier₂(gated attention pooling of the distilled rows)     [C]
No gradient passes from tier 2 to tier 1. A tile's attention is a times its pseudo-bag's in tier 2.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from gigamil.models.mil.abmil import GatedAttention
from gigamil.models.mil.bagwise import BagOutput, BagwiseModel, of_own_group
from gigamil.models.mil.base import Bags, ModelConfig, Output, Sizes, Step


class DTFDMILConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "learning_rate": 1e-4,
        "final_learning_rate": 2e-5,
        "weight_decay": 1e-4,
    }

    name: Literal["dtfd_mil"] = "dtfd_mil"
    width: int = Field(512, ge=1)
    """The width of its layers."""
    attention_width: int = Field(128, ge=1)
    """The width of the gated attention."""
    pseudo_bags: int = Field(4, ge=1)
    """Of a slide."""
    distil: Literal["afs", "maxs", "maxmins"] = "afs"
    """What a pseudo-bag passes on: its attention-weighted sum, its top tile, or its top and bottom
    tiles."""

    def build(self, sizes: Sizes) -> "DTFDMIL":
        return DTFDMIL(sizes, self)


class DTFDMIL(BagwiseModel):
    def __init__(self, sizes: Sizes, config: DTFDMILConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or DTFDMILConfig()
        self.project = nn.Linear(sizes.features, config.width, bias=False)
        self.within = GatedAttention(config.width, config.attention_width)
        self.pseudo_classifier = nn.Linear(config.width, sizes.groups)
        self.across = GatedAttention(config.width, config.attention_width)
        self.classifier = nn.Linear(config.width, sizes.outputs)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        x_NW = self.project(features_ND).relu_()
        members_MN = self._deal(len(x_NW), x_NW.device)
        within_MN = self.within(x_NW).where(members_MN, -torch.inf).softmax(dim=1)
        pooled_MW = within_MN @ x_NW
        losses_G = -self.pseudo_classifier(pooled_MW).float().log_softmax(dim=1).mean(dim=0)
        if self.config.distil == "afs":
            distilled = pooled_MW.detach()
        else:
            distilled = self._extremes(x_NW, within_MN, members_MN)
        across = self.across(distilled).softmax(dim=1)
        shares_1M = across.view(-1, len(members_MN)).sum(dim=0, keepdim=True)
        attention_1N = (shares_1M.T * within_MN).sum(dim=0, keepdim=True)
        return BagOutput(self.classifier(across @ distilled)[0], attention_1N, losses_G)

    def _deal(self, tiles: int, device: torch.device) -> Tensor:
        """At random in training, and otherwise in turn, so that a slide has one prediction."""
        count = min(self.config.pseudo_bags, tiles)
        turns_N = (torch.randperm if self.training else torch.arange)(tiles, device="cpu")
        hands_N = turns_N.to(device, non_blocking=True) % count
        return hands_N == torch.arange(count, device=device)[:, None]

    @torch.no_grad()
    def _extremes(self, x_NW: Tensor, within_MN: Tensor, members_MN: Tensor) -> Tensor:
        evidence_NG = within_MN.sum(dim=0)[:, None] * (x_NW @ self.pseudo_classifier.weight.T)
        # As log-odds: in a large bag the probabilities are all close to even, and tie.
        odds_N = evidence_NG[:, -1] - evidence_NG[:, :-1].logsumexp(dim=1)
        signs = (1,) if self.config.distil == "maxs" else (1, -1)
        rows = [(sign * odds_N).where(members_MN, -torch.inf).argmax(dim=1) for sign in signs]
        return x_NW.index_select(0, torch.cat(rows))

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        return {"pseudo_bag": of_own_group(output.summary_BW, step.groups_B)}
