"""Gated attention MIL (Ilse et al., ICML 2018).

H = ReLU(Linear(features))                              [N, W]
a = softmax over tiles of wᵀ(tanh(V h) ⊙ sigmoid(U h))  [N]
logits = Classifier(Σ a H)                              [C]
"""

from typing import Any, ClassVar, Literal

from pydantic import Field
from torch import Tensor, nn

from gigamil.models.mil.bagwise import BagOutput, BagwiseModel
from gigamil.models.mil.base import ModelConfig, Sizes


class ABMILConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = {"epochs": 20, "learning_rate": 5e-4, "weight_decay": 1e-4}

    name: Literal["abmil"] = "abmil"
    width: int = Field(500, ge=1)
    """The width of its layers."""
    attention_width: int = Field(128, ge=1)
    """The width of the gated attention."""

    def build(self, sizes: Sizes) -> "ABMIL":
        return ABMIL(sizes, self)


class GatedAttention(nn.Module):
    def __init__(self, width: int, hidden: int, queries: int = 1, dropout: float = 0) -> None:
        super().__init__()
        self.content, self.gate = nn.Linear(width, hidden), nn.Linear(width, hidden)
        self.drop = nn.Dropout(dropout)
        self.score = nn.Linear(hidden, queries, bias=False)  # The softmax would cancel a bias.

    def forward(self, x_NW: Tensor) -> Tensor:
        """[Q, N] scores, before the softmax. A leading batch axis is kept."""
        gated = self.drop(self.content(x_NW).tanh()) * self.drop(self.gate(x_NW).sigmoid())
        return self.score(gated).mT.float()


class ABMIL(BagwiseModel):
    def __init__(self, sizes: Sizes, config: ABMILConfig | None = None) -> None:
        super().__init__(sizes)
        config = config or ABMILConfig()
        self.project = nn.Linear(sizes.features, config.width)
        self.attention = GatedAttention(config.width, config.attention_width)
        self.classifier = nn.Linear(config.width, sizes.outputs)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        x_NW = self.project(features_ND).relu_()
        attention_1N = self.attention(x_NW).softmax(dim=1)
        return BagOutput(self.classifier(attention_1N @ x_NW)[0], attention_1N)
