"""The DeepSpeed engine behind every training step, on CPU as on GPU."""

import os

import torch
import torch.distributed as dist
from torch import Tensor

from gigamil.models.training import Objective


def join_process_group(device: torch.device) -> None:
    """A world of this worker alone, with no TCP rendezvous: that would listen on all interfaces."""
    os.environ.update(
        RANK="0", WORLD_SIZE="1", LOCAL_RANK=str(device.index or 0), DS_ACCELERATOR=device.type
    )
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)


class DeepSpeedEngine:
    def __init__(self, objective: Objective, optimizer: torch.optim.Optimizer) -> None:
        import deepspeed

        # Training does not need this op, and building it takes a compiler and 40 s.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        config = {
            "train_micro_batch_size_per_gpu": 1,
            "gradient_clipping": 0.0,  # The default is 1.
            "steps_per_print": 10**9,
        }
        self._engine, *_ = deepspeed.initialize(model=objective, optimizer=optimizer, config=config)
        self._engine.enable_backward_allreduce = dist.get_world_size() > 1
        self._optimizer = optimizer
        self.device: torch.device = self._engine.device

    def __call__(self, *inputs: object) -> dict[str, Tensor]:
        return self._engine(*inputs)

    def descend(self, loss: Tensor, rate: float) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = rate
        self._engine.backward(loss)
        self._engine.step()
