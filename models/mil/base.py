"""The one interface of MIL models.

Tensor names end in their shapes: B bags, N tiles, D features, W model width, C outputs,
Q queries, H heads, G groups (see `Step`).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from gigamil.data.features import Bag
from gigamil.data.settings import Settings
from gigamil.models.recipe import PLAIN_TRAINING, TrainConfig


class Bags(NamedTuple):
    """Padded at the end. Padding may hold anything, and changes no output."""

    features_BND: Tensor
    mask_BN: Tensor
    """True for a real tile."""
    microns_BN2: Tensor | None = None
    """NaN for a bag whose tiles have no known place."""
    scores_BN: Tensor | None = None
    counts: tuple[int, ...] | None = None
    """The mask's row sums. Without them, a model on a GPU has to wait to read the mask."""

    def tile_counts(self) -> Sequence[int]:
        return self.counts or self.mask_BN.sum(dim=1).tolist()

    def mask_if_padded(self) -> Tensor | None:
        return self.mask_BN if min(self.tile_counts()) < self.mask_BN.shape[1] else None

    @classmethod
    def of(cls, bags: Sequence[Bag], device: torch.device | str = "cpu") -> "Bags":
        def padded(arrays: list[np.ndarray]) -> Tensor:
            tensors = [torch.from_numpy(array) for array in arrays]
            stacked = (
                tensors[0][None] if len(bags) == 1 else nn.utils.rnn.pad_sequence(tensors, True)
            )
            return stacked.to(device, non_blocking=True)

        def or_nan(values: np.ndarray | None, *shape: int) -> np.ndarray:
            return np.full(shape, np.nan, np.float32) if values is None else values

        return cls(
            padded([bag.features for bag in bags]),
            padded([np.ones(len(bag.features), bool) for bag in bags]),
            padded([or_nan(bag.microns, len(bag.features), 2) for bag in bags]),
            padded([or_nan(bag.scores, len(bag.features)) for bag in bags]),
            tuple(len(bag.features) for bag in bags),
        )


class Output(NamedTuple):
    logits_BC: Tensor
    attention_BQN: Tensor
    """The first query is the one behind the prediction."""
    summary_BW: Tensor
    """What the model's extra losses need to know of each bag."""
    shared: Tensor | None = None
    """What they need that is the same for every bag."""


@dataclass(frozen=True)
class Step:
    """What a model's extra losses may know of a training step."""

    groups_B: Tensor
    """Each bag's class, or for survival 1 (early event) or 0 (late). -1 for neither."""
    warmed_up: bool = True
    sum_over_workers: Callable[[Tensor], Tensor] = lambda tensor: tensor


@dataclass(frozen=True)
class Sizes:
    features: int
    outputs: int
    groups: int = 2
    top_k: int = 200


class ModelConfig(Settings):
    recipe: ClassVar[dict[str, Any]] = {}
    """The training settings of the model's paper, for `train.preset: paper`."""
    without_places: ClassVar[str] = ""
    """What a model that relies on the tiles' places does with bags that have none."""

    name: str
    """One of those below, or your own as `MODULE:CLASS`."""
    id: str | None = Field(None, pattern=r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,63}$")
    """Unique in a run. By default the name."""
    bag: Literal["all", "selected"] = "all"
    """The tiles that it reads. `tod_mil` always reads the selected ones."""
    train: TrainConfig = TrainConfig()
    """Keys of `train` for this model alone."""

    @property
    def label(self) -> str:
        return self.id or self.name.rpartition(":")[2]

    def training(self, shared: TrainConfig) -> TrainConfig:
        """The preset's settings, under the run's, under this model's own."""
        chosen = shared.model_dump(exclude_unset=True) | self.train.model_dump(exclude_unset=True)
        preset = PLAIN_TRAINING | self.recipe if chosen.get("preset") == "paper" else {}
        return TrainConfig.model_validate(preset | chosen)

    def build(self, sizes: Sizes) -> "MILModel":
        raise NotImplementedError


class HeadedConfig(ModelConfig):
    """Of a model with multi-head attention."""

    width: int = Field(512, ge=1)
    """The width of its layers."""
    heads: int = Field(8, ge=1)
    """Attention heads."""

    @model_validator(mode="after")
    def _heads_divide_width(self) -> Self:
        if self.width % self.heads:
            raise ValueError("width must be a multiple of heads")
        return self


class MILModel(nn.Module):
    feature_mean: Tensor
    feature_scale: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.register_buffer("feature_mean", torch.zeros(sizes.features))
        self.register_buffer("feature_scale", torch.ones(sizes.features))

    def standardised(self, features: Tensor) -> Tensor:
        """Unchanged, unless training set the mean and the scale."""
        return (features - self.feature_mean).mul_(self.feature_scale)

    @torch.no_grad()
    def start_from(self, logits_C: Tensor) -> None:
        """Makes every bag give these logits, if the model ends in a linear `classifier`."""
        last = getattr(self, "classifier", None)
        if isinstance(last, nn.Linear) and getattr(last.bias, "shape", None) == logits_C.shape:
            last.weight.zero_()
            last.bias.copy_(logits_C)

    def inputs(self, bags: Bags) -> Tensor:
        """The standardised features, zero at padding."""
        return zero_padding(self.standardised(bags.features_BND), bags.mask_if_padded())

    def forward(self, bags: Bags) -> Output:
        raise NotImplementedError

    def extra_losses(self, bags: Bags, output: Output, step: Step) -> dict[str, Tensor]:
        """Weighted terms by name, each a scalar or one value a bag. Called once a step."""
        return {}


def zero_padding(x_BNW: Tensor, mask_BN: Tensor | None) -> Tensor:
    return x_BNW if mask_BN is None else x_BNW.where(mask_BN[..., None], 0)


def split_heads(x_BNW: Tensor, heads: int) -> Tensor:
    return x_BNW.unflatten(-1, (heads, -1)).transpose(-2, -3)


def merge_heads(x_BHNW: Tensor) -> Tensor:
    return x_BHNW.transpose(-2, -3).flatten(-2)


def attend(
    q_BQW: Tensor, k: Tensor, v: Tensor, heads: int, mask_BN: Tensor | None = None
) -> Tensor:
    """softmax(Q Kᵀ / √d) V for each head, fused, so that the weights are never held."""
    q, k, v = (split_heads(x, heads) for x in (q_BQW, k, v))
    allowed = None if mask_BN is None else mask_BN[:, None, None]
    return merge_heads(nn.functional.scaled_dot_product_attention(q, k, v, allowed))
