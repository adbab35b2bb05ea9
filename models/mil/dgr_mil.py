"""DGR-MIL (Zhu et al., ECCV 2024): learned global vectors query the tiles.

X = Encoder(Project(tiles))                                      [N, W]
G = Project(global vectors);  Q = Encoder([class token; G])      [1 + K, W]
logits = Classifier(LN(Linear(CrossAttention(Q, X)))[0])         [C]
centre ← m · centre + (1 − m) · mean of that class's projected tiles
alignment = mean over k of [d(G_k, own centre) − d(G_k, other centre) + 1]₊,  d = 1 − cos
diversity = −log det(Ĝ Ĝᵀ),  Ĝ = G at unit length
"""

from collections.abc import Iterable
from typing import Any, ClassVar, Literal, cast

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from gigamil.models.mil.base import Bags, HeadedConfig, MILModel, Output, Sizes, Step, split_heads
from gigamil.models.mil.nystrom import NystromAttention

MARGIN = 1.0
RIDGE = 1e-4


class DGRMILConfig(HeadedConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "optimizer": "sgd",
        "learning_rate": 5e-4,
        "final_learning_rate": 1e-5,
        "warmup": 0.05,
        "weight_decay": 1e-4,
        "batch": 1,
    }

    name: Literal["dgr_mil"] = "dgr_mil"
    global_vectors: int = Field(5, ge=1)
    """Learned queries."""
    landmarks: int = Field(256, ge=1)
    """Of Nyström attention."""
    tile_dropout: float = Field(0.1, ge=0, lt=1)
    """Of whole tiles in the projection."""
    dropout: float = Field(0.4, ge=0, lt=1)
    """In the attention layers."""
    momentum: float = Field(0.4, ge=0, lt=1)
    """Of the centres."""
    alignment_weight: float = Field(0.1, ge=0)
    """Of the triplet loss."""
    diversity_weight: float = Field(0.1, ge=0)
    """Of the log-determinant loss."""

    def build(self, sizes: Sizes) -> "DGRMIL":
        return DGRMIL(sizes, self)


def draw_kept(tokens: int, dropout: float) -> Tensor:
    """Drawn on the host and ahead of the work, so that what is dropped is never computed."""
    return torch.rand(tokens, device="cpu") >= dropout


def _rows(chosen_N: Tensor, device: torch.device) -> Tensor:
    return chosen_N.nonzero()[:, 0].to(device, non_blocking=True)


class EncoderLayer(nn.Module):
    def __init__(self, config: DGRMILConfig) -> None:
        super().__init__()
        self.before, self.after = nn.LayerNorm(config.width), nn.LayerNorm(config.width)
        self.attention = NystromAttention(config.width, config.heads, config.landmarks)
        self.dropout = config.dropout

    def forward(self, x_NW: Tensor) -> Tensor:
        if not self.training:
            return self.after(x_NW + self.attention(self.before(x_NW)))
        kept = _rows(draw_kept(len(x_NW), self.dropout), x_NW.device)
        mixed = self.attention(self.before(x_NW), kept).to(x_NW.dtype)
        return self.after(x_NW.index_add(0, kept, mixed, alpha=1 / (1 - self.dropout)))


class CrossAttention(nn.Module):
    """With a handful of queries, projecting them costs far less than projecting every tile."""

    def __init__(self, config: DGRMILConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.drop = nn.Dropout(config.dropout)
        self.out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))

    def forward(self, queries_QW: Tensor, bags: Iterable[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Each bag's output for the first query, and every query's attention over its tiles."""
        key, value = (part.weight.unflatten(0, (self.heads, -1)) for part in (self.key, self.value))
        q = split_heads(self.query(queries_QW), self.heads)
        folded_HQW = q / q.shape[-1] ** 0.5 @ key
        pooled, attention = [], []
        for x_NW in bags:
            weights_HQN = functional.linear(folded_HQW, x_NW).softmax(dim=-1)
            pooled.append(self.drop(weights_HQN[:, 0]) @ x_NW)
            attention.append(weights_HQN.mean(dim=0))
        mixed_WB = (value @ torch.stack(pooled, dim=-1)).flatten(0, 1)
        return self.out(mixed_WB.T), attention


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
        self.register_buffer("owners", owners.long()[:, None], persistent=False)

    def forward(self, bags: Bags) -> Output:
        # One bag at a time: its landmarks must not depend on its neighbours or its padding.
        sized = zip(bags.features_BND, bags.tile_counts(), strict=True)
        tiles = [self._project_tiles(features_ND[:n]) for features_ND, n in sized]
        vectors = self._project(self.global_vectors)
        queries_QW = self.global_encoder(torch.cat([self.token, vectors]))
        bag_BW, attention = self.cross(queries_QW, map(self.tile_encoder, tiles))
        longest = bags.mask_BN.shape[1]
        return Output(
            self.classifier(bag_BW),
            torch.stack([functional.pad(each, (0, longest - each.shape[1])) for each in attention]),
            torch.stack([x_NW.detach().sum(dim=0, dtype=torch.float32) for x_NW in tiles]),
            vectors,
        )

    def _project(self, x: Tensor) -> Tensor:
        for layer in self.project:
            x = layer(x).relu_()
        return x

    def _project_tiles(self, features_ND: Tensor) -> Tensor:
        """In training, whole tiles are zeroed after each of the two layers."""
        if not self.training:
            return self._project(self.standardised(features_ND))
        first, second = (draw_kept(len(features_ND), self.config.tile_dropout) for _ in range(2))
        whole = _rows(first & second, features_ND.device)
        projected = self._project(self.standardised(features_ND.index_select(0, whole)))
        # Of a tile that only the first layer zeroed, the second layer's bias is left.
        blank_N1 = (second & ~first)[:, None].to(projected, non_blocking=True)
        bias = cast(nn.Linear, self.project[1]).bias
        return (blank_N1 @ bias.relu()[None]).index_add_(0, whole, projected)

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        self._move_centres(output.summary_BW, bags.mask_BN.sum(dim=1), step)
        if not step.warmed_up:
            return {}
        assert output.shared is not None
        unit = functional.normalize(output.shared.float(), dim=1)
        distances = 1 - unit @ functional.normalize(self.centres, dim=1).T
        own = distances.gather(1, self.owners)
        nearest_other = distances.scatter(1, self.owners, torch.inf).amin(dim=1, keepdim=True)
        gram = unit @ unit.T + RIDGE * torch.eye(len(unit), device=unit.device)
        # Unlike logdet, this checks nothing on the host, forwards or backwards.
        log_det = 2 * torch.linalg.cholesky_ex(gram).L.diagonal().log().sum()
        return {
            "alignment": self.config.alignment_weight
            * (own - nearest_other + MARGIN).relu().mean(),
            "diversity": -self.config.diversity_weight * log_det,
        }

    @torch.no_grad()
    def _move_centres(self, tile_sums_BW: Tensor, tiles_B: Tensor, step: Step) -> None:
        groups = torch.arange(len(self.centres), device=tiles_B.device)
        members = (step.groups_B == groups[:, None]).float()
        totals = step.sum_over_workers(members @ torch.cat([tile_sums_BW, tiles_B[:, None]], dim=1))
        sums, tiles = totals[:, :-1], totals[:, -1:]
        self.centres.lerp_(sums / tiles.clamp(min=1), (1 - self.config.momentum) * (tiles > 0))
