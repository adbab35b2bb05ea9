"""TransMIL (Shao et al., NeurIPS 2021).

H = ReLU(Linear(features)), with the first tiles repeated to fill a square      [S², W]
H = [class token; H];  H += Nyström(LN(H))                                      [1 + S², W]
PPEG, on the tiles as an S × S image:  H += Conv7(H) + Conv5(H) + Conv3(H), each depthwise
H += Nyström(LN(H));  logits = Classifier(LN(H)[0])                             [C]
A tile's attention is the class token's exact softmax over the tiles in the second layer,
averaged over the heads.
"""

import math
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from gigamil.models.mil.bagwise import BagOutput, BagwiseModel
from gigamil.models.mil.base import HeadedConfig, Sizes, split_heads
from gigamil.models.mil.nystrom import NystromAttention

KERNELS = (7, 5, 3)


class TransMILConfig(HeadedConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "optimizer": "ranger",
        "learning_rate": 2e-4,
        "weight_decay": 1e-5,
        "batch": 2,
        "patience": 10,
    }

    name: Literal["transmil"] = "transmil"
    landmarks: int = Field(256, ge=1)
    """Of Nyström attention."""
    dropout: float = Field(0.1, ge=0, lt=1)
    """The dropout rate."""

    def build(self, sizes: Sizes) -> "TransMIL":
        return TransMIL(sizes, self)


class PyramidPositions(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width, width, k, groups=width) for k in KERNELS)

    def forward(self, x_NW: Tensor, side: int) -> Tensor:
        # The three convolutions add up to one with the widest kernel.
        convs: Any = self.convs
        reach = KERNELS[0] // 2
        kernels = [functional.pad(c.weight, [reach - c.kernel_size[0] // 2] * 4) for c in convs]
        kernel, bias = torch.stack(kernels).sum(0), torch.stack([c.bias for c in convs]).sum(0)
        image = x_NW.view(1, side, side, -1).permute(0, 3, 1, 2)
        mixed = functional.conv2d(image, kernel, bias, padding=reach, groups=len(kernel))
        return x_NW + mixed[0].flatten(1).T


class TransMIL(BagwiseModel):
    def __init__(self, sizes: Sizes, config: TransMILConfig | None = None) -> None:
        super().__init__(sizes)
        config = config or TransMILConfig()
        width = config.width
        self.project = nn.Linear(sizes.features, width)
        self.token = nn.Parameter(torch.randn(1, width))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.first = NystromAttention(width, config.heads, config.landmarks)
        self.second = NystromAttention(width, config.heads, config.landmarks)
        self.positions, self.drop = PyramidPositions(width), nn.Dropout(config.dropout)
        self.classifier = nn.Linear(width, sizes.outputs)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        tiles = len(features_ND)
        side = math.isqrt(tiles - 1) + 1
        repeats = side**2 - tiles
        x_NW = self.project(features_ND).relu_()
        x_NW = torch.cat([self.token, x_NW, x_NW[:repeats]])
        x_NW = x_NW + self.drop(self.first(self.norms[0](x_NW)))
        x_NW = torch.cat([x_NW[:1], self.positions(x_NW[1:], side)])
        normed_NW, only_token = self.norms[1](x_NW), x_NW.new_zeros(1, dtype=torch.long)
        token_1W = x_NW[:1] + self.drop(self.second(normed_NW, only_token))
        own_N, repeated = self._token_attention(normed_NW).split([tiles, repeats])
        attention_N = own_N + functional.pad(repeated, (0, tiles - repeats))
        return BagOutput(self.classifier(self.norms[2](token_1W))[0], attention_N[None])

    @torch.no_grad()
    def _token_attention(self, normed_NW: Tensor) -> Tensor:
        layer = self.second
        q_H1W = split_heads(layer.query(normed_NW[:1]), layer.heads)
        folded_H1W = (
            q_H1W / q_H1W.shape[-1] ** 0.5 @ layer.key.weight.unflatten(0, (layer.heads, -1))
        )
        return (folded_H1W[:, 0] @ normed_NW[1:].T).float().softmax(dim=1).mean(dim=0)
