"""Patch-GCN (Chen et al., MICCAI 2021): graph convolutions over each tile's 8 nearest tiles.

H₀ = ReLU(Linear(features))                                                      [N, W]
Conv(H)ᵢ = MLP(hᵢ + Σⱼ softmaxⱼ(t · mⱼ) ⊙ mⱼ),  mⱼ = ReLU(hⱼ) + ε,  j a neighbour, t learned
H₁ = Conv(H₀);  Hₗ₊₁ = Hₗ + ReLU(LN(Conv(Hₗ)))
H = ReLU(Linear([H₀ … H_L]))                                                     [N, (L + 1) W]
logits = Classifier(ReLU(Linear(gated attention pooling of H)))                  [C]
Neighbours are the nearest on the slide, or by their features where places are unknown.
"""

from functools import partial
from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from gigamil.models.mil.abmil import GatedAttention
from gigamil.models.mil.bagwise import BagOutput, BagwiseModel
from gigamil.models.mil.base import ModelConfig, Sizes

EPSILON = 1e-7
DISTANCES_AT_ONCE = 1 << 24


class PatchGCNConfig(ModelConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "epochs": 20,
        "learning_rate": 2e-4,
        "weight_decay": 1e-5,
        "batch": 32,
    }
    without_places: ClassVar[str] = "links their tiles by feature distance, not by place"

    name: Literal["patch_gcn"] = "patch_gcn"
    width: int = Field(128, ge=1)
    """The width of its layers."""
    layers: int = Field(3, ge=1)
    """Graph convolutions."""
    neighbours: int = Field(8, ge=1, le=64)
    """Of a tile."""
    dropout: float = Field(0.25, ge=0, lt=1)
    """The dropout rate."""
    layer_dropout: float = Field(0.1, ge=0, lt=1)
    """After the graph convolutions."""

    def build(self, sizes: Sizes) -> "PatchGCN":
        return PatchGCN(sizes, self)


@torch.no_grad()
def nearest_tiles(features_ND: Tensor, microns_N2: Tensor | None, count: int) -> Tensor:
    """[N, up to count] indices of other tiles."""
    tiles = len(features_ND)
    count = min(count, tiles - 1)
    if count and microns_N2 is not None and (places := microns_N2.cpu()).isfinite().all():
        from sklearn.neighbors import NearestNeighbors

        tree = NearestNeighbors(n_neighbors=count, algorithm="kd_tree").fit(places.numpy())
        return torch.from_numpy(tree.kneighbors(return_distance=False)).to(features_ND.device)
    found, rows = [], max(1, DISTANCES_AT_ONCE // tiles)
    with torch.autocast(features_ND.device.type, enabled=False):
        squares_N = features_ND.square().sum(dim=1)
        for start in range(0, tiles, rows):
            # A query's own square is the same for all of its distances.
            distances = squares_N.addmm(features_ND[start : start + rows], features_ND.T, alpha=-2)
            distances.diagonal(start).fill_(torch.inf)
            found.append(distances.topk(count, largest=False).indices)
    return torch.cat(found)


class GraphConv(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.temperature = nn.Parameter(torch.ones(1))
        self.widen, self.narrow = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.norm = nn.LayerNorm(2 * width)

    def forward(self, x_NW: Tensor, edges_NK: Tensor) -> Tensor:
        sent = (x_NW.relu() + EPSILON).index_select(0, edges_NK.flatten())
        sent_NKW = sent.view(*edges_NK.shape, x_NW.shape[1])
        received_NW = ((self.temperature * sent_NKW).softmax(dim=1) * sent_NKW).sum(dim=1)
        return self.narrow(self.norm(self.widen(x_NW + received_NW)).relu())


class GraphPooling(nn.Module):
    """All that is as large as the bag."""

    def __init__(self, features: int, config: PatchGCNConfig) -> None:
        super().__init__()
        width, joined = config.width, (config.layers + 1) * config.width
        self.project = nn.Linear(features, width)
        self.convs = nn.ModuleList(GraphConv(width) for _ in range(config.layers))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(config.layers - 1))
        self.join = nn.Linear(joined, joined)
        self.attention = GatedAttention(joined, joined, dropout=config.dropout)
        self.drop, self.layer_drop = nn.Dropout(config.dropout), nn.Dropout(config.layer_dropout)

    def forward(self, features_ND: Tensor, edges_NK: Tensor) -> tuple[Tensor, Tensor]:
        first, *others = self.convs
        levels = [self.drop(self.project(features_ND).relu_())]
        levels.append(first(levels[0], edges_NK))
        for conv, norm in zip(others, self.norms, strict=True):
            levels.append(self.layer_drop(levels[-1] + norm(conv(levels[-1], edges_NK)).relu()))
        x_NW = self.drop(self.join(torch.cat(levels, dim=1)).relu_())
        attention_1N = self.attention(x_NW).softmax(dim=1)
        return (attention_1N @ x_NW)[0], attention_1N


class PatchGCN(BagwiseModel):
    def __init__(self, sizes: Sizes, config: PatchGCNConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or PatchGCNConfig()
        joined = (config.layers + 1) * config.width
        self.graph = GraphPooling(sizes.features, config)
        self.head, self.drop = nn.Linear(joined, joined), nn.Dropout(config.dropout)
        self.classifier = nn.Linear(joined, sizes.outputs)

    def forward_bag(self, features_ND: Tensor, microns_N2: Tensor | None) -> BagOutput:
        edges_NK = nearest_tiles(features_ND, microns_N2, self.config.neighbours)
        if self.training:
            # A step has 32 bags, so each is computed again on the way back. The weights are
            # passed along, since a caller's functional_call has ended by then.
            weights: dict[str, Tensor] = dict(self.graph.named_parameters())
            run = partial(torch.func.functional_call, self.graph, weights)
            bag_W, attention_1N = checkpoint(run, (features_ND, edges_NK), use_reentrant=False)
        else:
            bag_W, attention_1N = self.graph(features_ND, edges_NK)
        return BagOutput(self.classifier(self.drop(self.head(bag_W).relu())), attention_1N)
