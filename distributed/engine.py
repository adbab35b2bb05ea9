"""The DeepSpeed engine behind every training step, on CPU as on GPU."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from gigamil.models.training import Objective

ZERO_BUCKET_VALUES = 10_000_000


def join_process_group(
    device: torch.device, store: dist.Store | None = None, rank: int = 0, size: int = 1
) -> None:
    """By default a world of this worker alone."""
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), LOCAL_RANK=str(device.index or 0))
    os.environ["DS_ACCELERATOR"] = device.type
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store or dist.HashStore(), rank=rank, world_size=size)


class _AllAtOnce(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, *parameters: Tensor) -> tuple[Tensor, ...]:
        return parameters

    @staticmethod
    def backward(_: Any, *gradients: Tensor) -> tuple[Tensor, ...]:
        return gradients


class _GradientsInOrder(torch.nn.Module):
    """ZeRO-2 pairs the workers' gradients by the order in which they are ready.

    That order depends on the path that a bag takes through the model, and where it differs,
    gradients of different parameters are added up without any error.
    """

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, *inputs: object) -> dict[str, Tensor]:
        named = dict(self.objective.named_parameters())
        gated = dict(zip(named, _AllAtOnce.apply(*named.values()), strict=True))
        return torch.func.functional_call(self.objective, gated, inputs)


class DeepSpeedEngine:
    def __init__(
        self, objective: Objective, optimizer: torch.optim.Optimizer, zero_stage: int = 0
    ) -> None:
        import deepspeed

        # Training does not need this op, and building it takes a compiler and 40 s.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,  # The default is 1.
            "steps_per_print": 10**9,
            # The default buckets take 2 GB each.
            "zero_optimization": {"stage": zero_stage, "reduce_bucket_size": ZERO_BUCKET_VALUES},
            "zero_allow_untested_optimizer": True,
        }
        model = _GradientsInOrder(objective) if zero_stage == 2 else objective
        self._engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        self._engine.enable_backward_allreduce = dist.get_world_size() > 1 or zero_stage > 0
        self._optimizer = optimizer
        self.device: torch.device = self._engine.device

    def __call__(self, *inputs: object) -> dict[str, Tensor]:
        return self._engine(*inputs)

    def descend(self, loss: Tensor, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._engine.backward(loss)
        self._engine.step()
