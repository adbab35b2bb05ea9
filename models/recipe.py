"""The `train` section: its defaults, optimizers and the schedule of their rate."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, ValidationError, WrapValidator

from gigamil.data.settings import Settings
from gigamil.models.optimizers import Ranger

PLAIN_TRAINING = {
    **{"epochs": 200, "min_epochs": 1, "patience": None, "batch": 1, "learning_rate": 1e-4},
    **{"warmup": 0, "weight_decay": 0, "standardise": False, "neutral_start": False},
    **{"average_epochs": 0, "site_shift": 0},
}
"""Under `preset: paper`, for whatever the model's paper does not set."""

# An automatic batch leaves an epoch this many steps, and stays within this many tiles.
BATCH_RANGE, EPOCH_STEPS, BATCH_TILES = (2, 8), 32, 20_000
# Automatic patience lasts this many bags, within this range of epochs.
PATIENCE_BAGS, PATIENCE_RANGE = 1500, (3, 20)
SITE_SHIFT = 4.0


def _or_auto(expected: str) -> WrapValidator:
    def validate(given: Any, handle: Callable[[Any], Any]) -> Any:
        try:
            return handle(given)
        except ValidationError:
            raise ValueError(f"should be auto or {expected}, not '{given}'") from None

    return WrapValidator(validate)


Count = Annotated[
    Annotated[int, Field(ge=1)] | Literal["auto"], _or_auto("a whole number from 1 up")
]
Amount = Annotated[Annotated[float, Field(ge=0)] | Literal["auto"], _or_auto("a number from 0 up")]


class TrainConfig(Settings):
    preset: Literal["gigamil", "paper"] = "gigamil"
    """With `paper`, keys that are left out take their values from each model's paper."""
    epochs: int = Field(100, ge=1)
    """At most."""
    min_epochs: Count = "auto"
    """No earlier epoch is kept."""
    patience: Count | None = "auto"
    """Epochs without a lower validation loss before stopping; null never stops."""
    batch: Count = "auto"
    """Bags a step, over all of a fold's workers."""
    optimizer: Literal["ranger", "sgd", "adamw"] = "adamw"
    """`sgd` has a momentum of 0.9."""
    learning_rate: float = Field(3e-4, gt=0)
    """After the warm-up."""
    final_learning_rate: float | None = Field(None, ge=0)
    """The end of a cosine decay."""
    warmup: float | None = Field(None, ge=0, lt=1)
    """The share of `epochs` over which the rate rises. By default one epoch."""
    weight_decay: float = Field(0.01, ge=0)
    """Decoupled, except with `sgd`."""
    standardise: bool = True
    """Scale features by the training slides' mean and spread."""
    neutral_start: bool = True
    """Start by predicting the training slides' base rates for every bag."""
    average_epochs: float = Field(1, ge=0)
    """The span of the running average of the weights; 0 for none."""
    site_shift: Amount = "auto"
    """The size of random shifts along the sites' differences; 0 for none."""
    max_tiles: int = Field(100_000, ge=1)
    """Larger bags are sampled in training."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` takes bfloat16 where the hardware has it; on a CPU, only for a median bag of 1,000
    tiles or more. Scoring is always float32."""
    workers_per_fold: int = Field(1, ge=1)
    """Workers that share a fold's batch."""
    zero_stage: int = Field(0, ge=0, le=2)
    """DeepSpeed's ZeRO stage."""

    def suited_to(self, tiles: Sequence[int], holds_out_sites: bool = False) -> Self:
        """With a number for each `auto` but the precision. `tiles`: of each training bag."""
        fitting = BATCH_TILES // min(max(tiles), self.max_tiles)
        batch = min(_within(BATCH_RANGE, len(tiles) // EPOCH_STEPS), fitting)
        patience = _within(PATIENCE_RANGE, math.ceil(PATIENCE_BAGS / len(tiles)))
        automatic = {
            "batch": max(batch, self.workers_per_fold),
            "patience": patience,
            "min_epochs": min(patience, math.ceil(self.epochs / 2)),
            "site_shift": SITE_SHIFT * holds_out_sites,
        }
        chosen = {name: value for name, value in automatic.items() if getattr(self, name) == "auto"}
        return self.model_copy(update=chosen)

    @property
    def skipped_epochs(self) -> int:
        """None of them may be chosen as the best."""
        return max(self.warmup_epochs, min(int(self.min_epochs), self.epochs) - 1)

    @property
    def warmup_epochs(self) -> int:
        asked = 1 if self.warmup is None else math.ceil(round(self.warmup * self.epochs, 6))
        return min(asked, self.epochs - 1)

    def likely_epochs(self, done: int) -> int:
        """For a progress bar: the whole length, if no later epoch were better."""
        waited = max(done, self.skipped_epochs + 1) + int(self.patience or self.epochs)
        return min(self.epochs, waited)

    def rate_at(self, epoch: float) -> float:
        warmup, final = self.warmup_epochs, self.final_learning_rate
        if epoch < warmup:
            return self.learning_rate * epoch / warmup
        if final is None:
            return self.learning_rate
        cosine = math.cos(math.pi * (epoch - warmup) / (self.epochs - warmup))
        return final + (self.learning_rate - final) * (1 + cosine) / 2

    def make_optimizer(self, parameters: Iterable[torch.Tensor]) -> torch.optim.Optimizer:
        rate, decay = self.learning_rate, self.weight_decay
        if self.optimizer == "ranger":
            return Ranger(parameters, rate, decay)
        if self.optimizer == "sgd":
            return torch.optim.SGD(parameters, rate, momentum=0.9, weight_decay=decay, fused=True)
        return torch.optim.AdamW(parameters, rate, weight_decay=decay, fused=True)


def _within(ends: tuple[int, int], value: int) -> int:
    return min(max(value, ends[0]), ends[1])
