"""DGR-MIL (Zhu et al., ECCV 2024): learned global vectors query the tiles.

X = Encoder(Project(tiles))                                      [N, W]
G = Project(global vectors);  Q = Encoder([class token; G])      [1 + K, W]
logits = Classifier(LN(Linear(CrossAttention(Q, X)))[0])         [C]
centre ← m · centre + (1 − m) · mean of that class's projected tiles
alignment = mean over k of [d(G_k, own centre) − d(G_k, other centre) + 1]₊,  d = 1 − cos
diversity = −log det(Ĝ Ĝᵀ),  Ĝ = G at unit length
"""

from typing import Any, ClassVar, Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn
from torch.nn import functional

from gigamil.models.mil.base import Bags, MILModel, ModelConfig, Output, Sizes, Step, split_heads
from gigamil.models.mil.nystrom import NystromAttention

MARGIN = 1.0
RIDGE = 1e-4


class DGRMILConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "optimizer": "sgd",
        "learning_rate": 5e-4,
        "final_learning_rate": 1e-5,
        "warmup": 0.05,
        "weight_decay": 1e-4,
        "batch": 1,
    }

    name: Literal["dgr_mil"] = "dgr_mil"
    width: int = Field(512, ge=1)
    heads: int = Field(8, ge=1)
    global_vectors: int = Field(5, ge=1)
    landmarks: int = Field(256, ge=1)
    tile_dropout: float = Field(0.1, ge=0, lt=1)
    dropout: float = Field(0.4, ge=0, lt=1)
    momentum: float = Field(0.4, ge=0, lt=1)
    alignment_weight: float = Field(0.1, ge=0)
    diversity_weight: float = Field(0.1, ge=0)

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self

    def build(self, sizes: Sizes) -> "DGRMIL":
        return DGRMIL(sizes, self)


class EncoderLayer(nn.Module):
    def __init__(self, config: DGRMILConfig) -> None:
        super().__init__()
        self.before, self.after = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.attention = NystromAttention(config.width, config.heads, config.landmarks)
        self.drop_tokens = nn.Dropout1d(config.dropout)

    def forward(self, x_BNW: Tensor, mask_BN: Tensor) -> Tensor:
        return self.after(x_BNW + self.drop_tokens(self.attention(self.before(x_BNW), mask_BN)))


class CrossAttention(nn.Module):
    """With a handful of queries, projecting them costs far less than projecting every tile."""

    def __init__(self, config: DGRMILConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.drop = nn.Dropout(config.dropout)
        self.out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def forward(self, queries_BQW: Tensor, x_BNW: Tensor, mask_BN: Tensor) -> tuple[Tensor, Tensor]:
        """The first query's output, and every query's attention averaged over the heads."""
        key, value = (part.weight.unflatten(0, (self.heads, -1)) for part in (self.key, self.value))
        q = split_heads(self.query(queries_BQW), self.heads)
        folded_BHQW = torch.einsum("bhqd,hdw->bhqw", q, key) / q.shape[-1] ** 0.5
        logits_BHQN = torch.einsum("bhqw,bnw->bhqn", folded_BHQW, x_BNW)
        weights_BHQN = logits_BHQN.masked_fill(~mask_BN[:, None, None], -torch.inf).softmax(dim=-1)
        pooled_BHW = self.drop(weights_BHQN[:, :, 0]) @ x_BNW
        mixed_BW = torch.einsum("bhw,hdw->bhd", pooled_BHW, value).flatten(1)
        return self.out(mixed_BW), weights_BHQN.mean(dim=1)


class DGRMIL(MILModel):
    centres: Tensor
    owners: Tensor

    def __init__(self, sizes: Sizes, config: DGRMILConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or DGRMILConfig()
        width, vectors = config.width, config.global_vectors
        self.project = nn.ModuleList([nn.Linear(sizes.features, width), nn.Linear(width, width)])
        self.global_vectors = nn.Parameter(torch.randn(vectors, sizes.features))
        self.token = nn.Parameter(torch.randn(1, width))
        self.tile_encoder, self.global_encoder = EncoderLayer(config), EncoderLayer(config)
        self.cross = CrossAttention(config)
        self.classifier = nn.Linear(width, sizes.outputs)
        self.register_buffer("centres", torch.zeros(sizes.groups, width))
        # With two classes every vector belongs to the positive one; with more they are dealt out.
        owners = torch.arange(vectors) % sizes.groups if sizes.groups > 2 else torch.ones(vectors)
        self.register_buffer("owners", owners.long(), persistent=False)

    def forward(self, bags: Bags) -> Output:
        mask_BN = bags.mask_BN
        x_BNW = self._project(self.inputs(bags), self.config.tile_dropout * self.training)
        tile_sums_BW = (mask_BN[:, None].to(x_BNW.dtype) @ x_BNW.detach())[:, 0]
        x_BNW = self.tile_encoder(x_BNW, mask_BN)
        queries_QW = torch.cat([self.token, self._project(self.global_vectors)])
        queries_BQW = queries_QW.expand(len(mask_BN), -1, -1)
        queries_BQW = self.global_encoder(queries_BQW, mask_BN.new_ones(queries_BQW.shape[:2]))
        bag_BW, attention_BQN = self.cross(queries_BQW, x_BNW, mask_BN)
        return Output(self.classifier(bag_BW), attention_BQN, tile_sums_BW)

    def _project(self, x: Tensor, zeroed_share: float = 0) -> Tensor:
        for layer in self.project:
            x = layer(x).relu_()
            if zeroed_share:
                x = x * (torch.rand_like(x[..., :1]) >= zeroed_share)
        return x

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        self._move_centres(output.summary_BW.float(), bags.mask_BN.sum(dim=1), step)
        if not step.warmed_up:
            return {}
        unit = functional.normalize(self._project(self.global_vectors), dim=1)
        distances = 1 - unit @ functional.normalize(self.centres, dim=1).T
        is_own = functional.one_hot(self.owners, len(self.centres)).bool()
        own = distances.gather(1, self.owners[:, None])[:, 0]
        nearest_other = distances.masked_fill(is_own, torch.inf).amin(dim=1)
        gram = unit @ unit.T + RIDGE * torch.eye(len(unit), device=unit.device)
        return {
            "alignment": self.config.alignment_weight
            * (own - nearest_other + MARGIN).relu().mean(),
            "diversity": self.config.diversity_weight * -torch.logdet(gram),
        }

    @torch.no_grad()
    def _move_centres(self, tile_sums_BW: Tensor, tiles_B: Tensor, step: Step) -> None:
        groups = torch.arange(len(self.centres), device=tiles_B.device)
        members = (step.groups_B == groups[:, None]).float()
        totals = step.sum_over_workers(members @ torch.cat([tile_sums_BW, tiles_B[:, None]], dim=1))
        sums, tiles = totals[:, :-1], totals[:, -1:]
        self.centres.lerp_(sums / tiles.clamp(min=1), (1 - self.config.momentum) * (tiles > 0))
