"""Mean and max pooling: the embedding-level baselines of Ilse et al. (ICML 2018).

H = ReLU(Linear(features))                              [N, W]
logits = Classifier(mean or max of H over tiles)        [C]
A tile's attention is 1 / N, or the share of the W channels in which it holds the maximum.
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from gigamil.models.mil.abmil import ABMILConfig
from gigamil.models.mil.bagwise import BagOutput, BagwiseModel
from gigamil.models.mil.base import ModelConfig, Sizes


class PoolingConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = ABMILConfig.recipe

    name: Literal["mean_pool", "max_pool"] = "mean_pool"
    width: int = Field(500, ge=1)
    """The width of its layers."""

    def build(self, sizes: Sizes) -> "Pooling":
        return Pooling(sizes, self)


class Pooling(BagwiseModel):
    def __init__(self, sizes: Sizes, config: PoolingConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or PoolingConfig()
        self.project = nn.Linear(sizes.features, config.width)
        self.classifier = nn.Linear(config.width, sizes.outputs)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        x_NW = self.project(features_ND)
        if self.config.name == "mean_pool":
            bag_W, votes_N = x_NW.relu_().mean(dim=0), torch.ones(len(x_NW), device=x_NW.device)
        else:
            # Before the ReLU, whose zeros would tie and all go to the first tile.
            top_W, holders_W = x_NW.max(dim=0)
            bag_W, votes_N = top_W.relu(), torch.zeros(len(x_NW), device=x_NW.device)
            votes_N.index_add_(0, holders_W, votes_N.new_ones(len(top_W)))
        return BagOutput(self.classifier(bag_W), votes_N[None] / votes_N.sum())
