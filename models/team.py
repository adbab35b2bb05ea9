"""The workers that train one fold together: this process's group, or this process alone."""

from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


class Team:
    def __init__(self) -> None:
        joined = dist.is_initialized()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if joined else (0, 1)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def sum(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def leaders(self, value: T) -> T:
        """The leader's value, for a decision that all must share."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]
