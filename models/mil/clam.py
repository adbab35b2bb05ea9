"""CLAM (Lu et al., Nature Biomedical Engineering 2021), with one branch (SB) or one a class (MB).

H = ReLU(Linear(features))                                               [N, W]
A = softmax over tiles of GatedAttention(H)                              [1 or G, N]
SB: logits = Classifier(A H);   MB: logit g = w_gᵀ (A H)_g + b_g         [C]
Clustering: each of the G classes has a two-way tile classifier s. That of the bag's class must
call the k most attended tiles positive and the k least attended negative. With `subtyping`, each
other class must call its k most attended tiles negative, and the G terms are averaged.
A tile's loss is the smooth SVM's, log(1 + exp(1 − (s_right − s_wrong))).
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from gigamil.models.mil.abmil import GatedAttention
from gigamil.models.mil.bagwise import BagOutput, BagwiseModel, led_by_prediction, of_own_group
from gigamil.models.mil.base import Bags, ModelConfig, Output, Sizes, Step

MARGIN = 1.0


class CLAMConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = {"learning_rate": 2e-4, "weight_decay": 1e-5, "patience": 20}

    name: Literal["clam_sb", "clam_mb"] = "clam_sb"
    width: int = Field(512, ge=1)
    """The width of its layers."""
    attention_width: int = Field(256, ge=1)
    """The width of the gated attention."""
    dropout: float = Field(0.25, ge=0, lt=1)
    """The dropout rate."""
    cluster_tiles: int = Field(8, ge=1)
    """The most and the least attended tiles in the SVM loss, each."""
    cluster_weight: float = Field(0.3 / 0.7, ge=0)
    """Of that loss."""
    subtyping: bool = False
    """Set it where classes exclude each other, as LUAD and LUSC do."""

    def build(self, sizes: Sizes) -> "CLAM":
        return CLAM(sizes, self)


class CLAM(BagwiseModel):
    def __init__(self, sizes: Sizes, config: CLAMConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or CLAMConfig()
        self.groups, width = sizes.groups, config.width
        branches = sizes.groups if config.name == "clam_mb" else 1
        self.project, self.drop = nn.Linear(sizes.features, width), nn.Dropout(config.dropout)
        self.attention = GatedAttention(width, config.attention_width, branches, config.dropout)
        # Hazards have no branch of their own, so each of them reads all branches.
        self.paired = branches == sizes.outputs
        self.classifier = nn.Linear(width if self.paired else branches * width, sizes.outputs)
        self.clusters = nn.Linear(width, 2 * sizes.groups)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        x_NW = self.drop(self.project(features_ND).relu_())
        scores_QN = self.attention(x_NW)
        attention_QN = scores_QN.softmax(dim=1)
        bag_QW = attention_QN @ x_NW
        if self.paired:
            logits_C = self.classifier(bag_QW).diagonal()
        else:
            logits_C = self.classifier(bag_QW.flatten())
        if len(attention_QN) > 1:
            attention_QN = led_by_prediction(attention_QN, logits_C)
        return BagOutput(logits_C, attention_QN, self._cluster_losses(x_NW, scores_QN))

    def _cluster_losses(self, x_NW: Tensor, scores_QN: Tensor) -> Tensor:
        """[G]: the loss if the bag were of each class."""
        negative_GN, positive_GN = self.clusters(x_NW).float().T.unflatten(0, (-1, 2)).unbind(1)
        margins_GN, scores_GN = positive_GN - negative_GN, scores_QN.expand(self.groups, -1)
        # In a small bag, no tile may count as both.
        k = min(self.config.cluster_tiles, len(x_NW) // 2)
        most = margins_GN.gather(1, scores_GN.topk(max(k, 1)).indices)
        least = margins_GN.gather(1, scores_GN.topk(k, largest=False).indices)
        own_G = functional.softplus(MARGIN - torch.cat([most, -least], dim=1)).mean(dim=1)
        if not self.config.subtyping:
            return own_G
        other_G = functional.softplus(MARGIN + most).mean(dim=1)
        return (own_G + other_G.sum() - other_G) / self.groups

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        loss_B = of_own_group(output.summary_BW, step.groups_B)
        return {"cluster": self.config.cluster_weight * loss_B}
