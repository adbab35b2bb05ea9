"""DSMIL (Li et al., CVPR 2021): tiles are weighed by their likeness to a critical tile.

S = Linear(features);  m(g) = the tile with the highest S for class g     [N, G]
Q = Linear(features);  V = Linear(features)                               [N, 128], [N, D]
A_g = softmax over tiles of Q q_m(g) / √128                               [G, N]
logits = Classifier(all rows of A V)                                      [C]
Max stream: the cross-entropy of each class's highest S against the bag's class.
"""

from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from gigamil.models.mil.bagwise import BagOutput, BagwiseModel, led_by_prediction, of_own_group
from gigamil.models.mil.base import Bags, ModelConfig, Output, Sizes, Step


class DSMILConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "epochs": 100,
        "learning_rate": 2e-4,
        "final_learning_rate": 0,
        "weight_decay": 5e-3,
    }

    name: Literal["dsmil"] = "dsmil"
    query_width: int = Field(128, ge=1)
    """Of the tiles' queries."""
    max_weight: float = Field(1, ge=0)
    """Of the highest-scoring tile's loss."""

    def build(self, sizes: Sizes) -> "DSMIL":
        return DSMIL(sizes, self)


class DSMIL(BagwiseModel):
    def __init__(self, sizes: Sizes, config: DSMILConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or DSMILConfig()
        self.tile_classifier = nn.Linear(sizes.features, sizes.groups)
        self.query = nn.Linear(sizes.features, config.query_width)
        self.value = nn.Linear(sizes.features, sizes.features)
        self.classifier = nn.Linear(sizes.groups * sizes.features, sizes.outputs)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        highest_G, critical_G = self.tile_classifier(features_ND).max(dim=0)
        q_NW = self.query(features_ND)
        likeness_GN = q_NW.index_select(0, critical_G) @ q_NW.T
        attention_GN = (likeness_GN.float() / q_NW.shape[1] ** 0.5).softmax(dim=1)
        # The weights sum to 1, so pooling first gives the same as projecting every tile.
        logits_C = self.classifier(self.value(attention_GN @ features_ND).flatten())
        losses_G = -highest_G.float().log_softmax(dim=0)
        return BagOutput(logits_C, led_by_prediction(attention_GN, logits_C), losses_G)

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        return {"max": self.config.max_weight * of_own_group(output.summary_BW, step.groups_B)}
