"""The `train` section: optimizers and the schedule of their rate."""

import math
from collections.abc import Iterable
from typing import Literal

import torch
from pydantic import Field

from gigamil.data.settings import Settings
from gigamil.models.optimizers import Ranger


class TrainConfig(Settings):
    """A setting that is left out takes the value from the model's paper, if that gives one."""

    epochs: int = Field(200, ge=1)
    patience: int | None = Field(None, ge=1)
    batch: int = Field(1, ge=1)
    optimizer: Literal["ranger", "sgd", "adamw"] = "adamw"
    learning_rate: float = Field(1e-4, gt=0)
    final_learning_rate: float | None = Field(None, ge=0)
    warmup: float = Field(0, ge=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    standardise: bool = False
    max_tiles: int = Field(100_000, ge=1)
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    workers_per_fold: int = Field(1, ge=1)
    zero_stage: int = Field(0, ge=0, le=2)

    @property
    def warmup_epochs(self) -> int:
        return min(math.ceil(round(self.warmup * self.epochs, 6)), self.epochs - 1)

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
