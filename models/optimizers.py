"""Ranger: Lookahead (Zhang et al., NeurIPS 2019) over RAdam (Liu et al., ICLR 2020).

m ← β₁ m + (1 − β₁) g;   v ← β₂ v + (1 − β₂) g²;   θ ← (1 − rate · decay) θ
θ ← θ − rate · m / (1 − β₁ᵗ) · (trust · √(1 − β₂ᵗ) / (√v + ε), or 1 while v is too young)
every k steps:  θ ← slow ← slow + share · (θ − slow)
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

BETA1, BETA2, EPSILON = 0.95, 0.999, 1e-5
LOOKAHEAD_STEPS, LOOKAHEAD_SHARE = 6, 0.5


def _trust(step: int) -> float:
    """RAdam's rectification, or 0 for the first steps, where it is not defined."""
    limit = 2 / (1 - BETA2) - 1
    length = limit - 2 * step * BETA2**step / (1 - BETA2**step)
    if length <= 5:
        return 0
    return ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)) ** 0.5


class Ranger(torch.optim.Optimizer):
    """It works value by value, so ZeRO's flat tensors suit it."""

    def __init__(self, parameters: Iterable[Tensor], rate: float, decay: float) -> None:
        super().__init__(parameters, {"lr": rate, "weight_decay": decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            # A parameter that has gone without gradients is at an earlier step than the rest.
            by_step = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_step[self._count_step(parameter)].append(parameter)
            for step, parameters in by_step.items():
                self._radam(parameters, step, group["lr"], group["weight_decay"])
                if step % LOOKAHEAD_STEPS == 0:
                    slow = self._states(parameters, "slow")
                    torch._foreach_lerp_(slow, parameters, LOOKAHEAD_SHARE)
                    torch._foreach_copy_(parameters, slow)
        return loss

    def _count_step(self, parameter: Tensor) -> int:
        if not (state := self.state[parameter]):
            state.update(
                step=torch.zeros((), device="cpu"),  # Reading it must not wait for a GPU.
                exp_avg=torch.zeros_like(parameter),
                exp_avg_sq=torch.zeros_like(parameter),
                slow=parameter.clone(),
            )
        step = int(state["step"]) + 1
        state["step"].fill_(step)
        return step

    def _states(self, parameters: list[Tensor], name: str) -> list[Tensor]:
        return [self.state[parameter][name] for parameter in parameters]

    def _radam(self, parameters: list[Any], step: int, rate: float, decay: float) -> None:
        """torch fuses AdamW but not RAdam, which is AdamW with its rate, ε and decay rescaled."""
        trust, means = _trust(step), self._states(parameters, "exp_avg")
        torch._fused_adamw_(
            parameters,
            [parameter.grad for parameter in parameters],
            means,
            self._states(parameters, "exp_avg_sq"),
            [],
            [torch.full((), float(step), device=parameters[0].device)] * len(parameters),
            lr=rate * trust,
            beta1=BETA1,
            beta2=BETA2,
            weight_decay=decay / trust if trust else 0,
            eps=EPSILON / (1 - BETA2**step) ** 0.5,
            amsgrad=False,
            maximize=False,
        )
        if not trust:  # At a rate of 0, that moved only m and v.
            torch._foreach_mul_(parameters, 1 - rate * decay)
            torch._foreach_add_(parameters, means, alpha=-rate / (1 - BETA1**step))
