"""TOD-MIL (Shao et al., ICCV 2023), on the K selected tiles in order of falling score.

H = ReLU(Linear(features)) + 0.01 · position code                            [K, W]
C-Trans, L times:  H += Conv(H);  H += MSA(LN(H));  H += MLP(LN(H))          (2)
IOA-MLP:           H += MLP(LN(H)ᵀ)ᵀ;  H += MLP(LN(H))                       (3)
BG-Attn:           a = softmax over tiles of logsumexp(Classifier(H))        (6)
logits = Classifier(Σ a H)                                                   [C]
IDA task: predict from Σ a H which quarter the share of positive tiles is in (4, 5)
"""

from typing import Any, ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from gigamil.models.mil.abmil import GatedAttention
from gigamil.models.mil.base import (
    Bags,
    HeadedConfig,
    MILModel,
    Output,
    Sizes,
    Step,
    attend,
    zero_padding,
)

POSITION_CELL_MICRONS = 300.0
POSITION_WEIGHT = 0.01
IDA_BINS = 4
ABMIL_WIDTH = 128


class TODMILConfig(HeadedConfig):
    recipe: ClassVar[dict[str, Any]] = {
        "optimizer": "ranger",
        "learning_rate": 2e-4,
        "weight_decay": 1e-5,
        "batch": 2,
        "patience": 10,
    }

    name: Literal["tod_mil"] = "tod_mil"
    bag: Literal["selected"] = "selected"
    width: int = Field(256, ge=4, multiple_of=4)
    layers: int = Field(4, ge=0)
    """Of C-Trans."""
    mlp_width: int = Field(1024, ge=1)
    """Of C-Trans's MLP."""
    channel_mlp_width: int = Field(128, ge=1)
    """Of IOA-MLP's second MLP."""
    ida_weight: float = Field(0.001, ge=0)
    """Of the IDA task's loss."""
    # The ablations of the paper's table 6.
    ioa_mlp: bool = True
    """False leaves IOA-MLP out."""
    shuffle: bool = False
    """Shuffle the tiles at each training step."""
    l1_weight: float = Field(0, ge=0)
    """Of the parameters' L1 norm."""
    l2_weight: float = Field(0, ge=0)
    """Of their L2 norm."""
    pooling: Literal["bg_attn", "mean", "abmil"] = "bg_attn"
    """Over the tiles."""

    def build(self, sizes: Sizes) -> "TODMIL":
        return TODMIL(sizes, self)


def position_code(microns_BN2: Tensor, width: int) -> Tensor:
    """Sines and cosines of each tile's cell along x and y; zero where the place is unknown."""
    cells = torch.floor(microns_BN2 / POSITION_CELL_MICRONS)
    rates = 10000 ** -(torch.arange(width // 4, device=cells.device) / (width // 4))
    angles = cells[..., None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(-2).nan_to_num(0)


def _shuffled_order(bags: Bags) -> Tensor:
    """Each bag's tiles in a random order, with its padding left at the end."""
    longest = bags.mask_BN.shape[1]
    rows = [torch.cat([torch.randperm(n), torch.arange(n, longest)]) for n in bags.tile_counts()]
    return torch.stack(rows).to(bags.mask_BN.device, non_blocking=True)


def _mlp(width: int, hidden: int) -> nn.Sequential:
    return nn.Sequential(
        nn.LayerNorm(width), nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)
    )


class Packing:
    """Between padded bags and their T real tiles, so that no linear layer works on padding."""

    def __init__(self, bags: Bags) -> None:
        self.mask_BN, self._shape = bags.mask_if_padded(), bags.mask_BN.shape
        if self.mask_BN is not None:
            real_BN = torch.arange(self._shape[1]) < torch.tensor(bags.tile_counts())[:, None]
            rows_T = real_BN.flatten().nonzero()[:, 0]
            self._rows_T = rows_T.to(self.mask_BN.device, non_blocking=True)

    def pack(self, x_BNW: Tensor) -> Tensor:
        rows = x_BNW.flatten(0, 1)
        return rows if self.mask_BN is None else rows.index_select(0, self._rows_T)

    def unpack(self, x_TW: Tensor) -> Tensor:
        """Zero at padding."""
        if self.mask_BN is not None:
            blank = x_TW.new_zeros(self._shape.numel(), x_TW.shape[1])
            x_TW = blank.index_copy_(0, self._rows_T, x_TW)
        return x_TW.unflatten(0, self._shape)


class CTransLayer(nn.Module):
    def __init__(self, config: TODMILConfig) -> None:
        super().__init__()
        width, self.heads = config.width, config.heads
        # A Conv1d of kernel 3, as one matrix product over each tile and its two neighbours.
        self.conv = nn.Linear(3 * width, width)
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = _mlp(width, config.mlp_width)

    def forward(self, x_TW: Tensor, packing: Packing) -> Tensor:
        edged = functional.pad(packing.unpack(x_TW), (0, 0, 1, 1))
        before, after = packing.pack(edged[:, :-2]), packing.pack(edged[:, 2:])
        x_TW = x_TW + self.conv(torch.cat([before, x_TW, after], dim=-1))
        q, k, v = packing.unpack(self.qkv(self.norm(x_TW))).chunk(3, dim=-1)
        x_TW = x_TW + self.out(packing.pack(attend(q, k, v, self.heads, packing.mask_BN)))
        return x_TW + self.mlp(x_TW)


class OrderAwareMLP(nn.Module):
    def __init__(self, top_k: int, config: TODMILConfig) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(config.width)
        self.widen, self.narrow = nn.Linear(top_k, 2 * top_k), nn.Linear(2 * top_k, top_k)
        self.channels = _mlp(config.width, config.channel_mlp_width)

    def forward(self, x_BNW: Tensor, mask_BN: Tensor | None) -> Tensor:
        # Missing ranks count as zeros, so their weights need not be touched.
        n = x_BNW.shape[1]
        across_BWN = zero_padding(self.norm(x_BNW), mask_BN).mT
        hidden = functional.gelu(
            functional.linear(across_BWN, self.widen.weight[:, :n], self.widen.bias)
        )
        x_BNW = x_BNW + functional.linear(hidden, self.narrow.weight[:n], self.narrow.bias[:n]).mT
        return x_BNW + self.channels(x_BNW)


class TODMIL(MILModel):
    def __init__(self, sizes: Sizes, config: TODMILConfig | None = None) -> None:
        super().__init__(sizes)
        self.config = config = config or TODMILConfig()
        self.top_k = sizes.top_k
        self.project = nn.Linear(sizes.features, config.width)
        self.layers = nn.ModuleList(CTransLayer(config) for _ in range(config.layers))
        self.order = OrderAwareMLP(sizes.top_k, config) if config.ioa_mlp else None
        self.classifier = nn.Linear(config.width, sizes.outputs)
        self.distribution = nn.Linear(config.width, IDA_BINS)
        if config.pooling == "abmil":
            self.attention = GatedAttention(config.width, ABMIL_WIDTH)

    def forward(self, bags: Bags) -> Output:
        mask_BN, tiles = bags.mask_if_padded(), bags.mask_BN.shape[1]
        if tiles > self.top_k:
            raise ValueError(f"TOD-MIL reads at most {self.top_k} tiles, not {tiles}")
        x_BNW = self.project(self.inputs(bags)).relu()
        if bags.microns_BN2 is not None:
            x_BNW = x_BNW + POSITION_WEIGHT * position_code(bags.microns_BN2, self.config.width)
        order_BN = _shuffled_order(bags) if self.config.shuffle and self.training else None
        if order_BN is not None:
            x_BNW = x_BNW.take_along_dim(order_BN[..., None], dim=1)
        packing = Packing(bags)
        x_TW = packing.pack(x_BNW)
        for layer in self.layers:
            x_TW = layer(x_TW, packing)
        x_BNW = packing.unpack(x_TW)
        if self.order is not None:
            x_BNW = self.order(x_BNW, mask_BN)
        if order_BN is not None:  # Attention is reported in the bag's own order.
            x_BNW = x_BNW.take_along_dim(order_BN.argsort(dim=1)[..., None], dim=1)
        evidence_BN = self._evidence(x_BNW)
        attention_BQN = evidence_BN.where(bags.mask_BN, -torch.inf).softmax(dim=-1)[:, None]
        bag_BW = (attention_BQN @ x_BNW)[:, 0]
        return Output(self.classifier(bag_BW), attention_BQN, bag_BW)

    def _evidence(self, x_BNW: Tensor) -> Tensor:
        if self.config.pooling == "abmil":
            return self.attention(x_BNW)[:, 0]
        if self.config.pooling == "mean":
            return x_BNW.new_zeros(x_BNW.shape[:2])
        return self.classifier(x_BNW).logsumexp(dim=-1)

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        if bags.scores_BN is None:
            raise ValueError("TOD-MIL's IDA task needs the tiles' weak scores")
        positives_B = ((bags.scores_BN > 0) & bags.mask_BN).sum(dim=1)
        quarter_B = (IDA_BINS * positives_B // bags.mask_BN.sum(dim=1)).clamp(max=IDA_BINS - 1)
        logits = self.distribution(output.summary_BW.float())
        loss_B = functional.cross_entropy(logits, quarter_B, reduction="none")
        losses = {"ida": self.config.ida_weight * loss_B}
        for power, weight in ((1, self.config.l1_weight), (2, self.config.l2_weight)):
            if weight:
                every = torch.cat([parameter.flatten() for parameter in self.parameters()])
                losses[f"l{power}"] = weight * torch.linalg.vector_norm(every, power)
        return losses
