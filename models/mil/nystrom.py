"""Nyström self-attention (Xiong et al., AAAI 2021), exact for bags within the landmark count.

    softmax(Q Kᵀ) V  ≈  softmax(Q K̃ᵀ) · pinv(softmax(Q̃ K̃ᵀ)) · softmax(Q̃ Kᵀ) V

Q̃ and K̃ are the means of M consecutive runs of tokens. A convolution along V is added.
"""

from typing import Any

import torch
from torch import Tensor, nn

from gigamil.models.mil.banded import convolve
from gigamil.models.mil.base import attend, merge_heads, split_heads

PINV_ITERATIONS = 6
CONV_TAPS = 33


class _Gram(torch.autograd.Function):
    """X Xᵀ, whose gradient takes one product where autograd would take two."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x @ x.mT

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient + gradient.mT) @ ctx.saved_tensors[0]


def pinv_times(a_HMM: Tensor, b_HMW: Tensor) -> Tensor:
    """Z B, where Z starts as a scaled Aᵀ and Z ← T(Z A) Z, T(P) = (13 − 15 P + 7 P² − P³) / 4.

    Z is never formed: each factor T goes straight onto the narrow Z B. With R = −Z A, which is
    symmetric, and S = R² + 3.5 R, an iteration is
        4 T = (S + 2.75)(R + 3.5) + 3.375,    R ← T R = (S² + 2.75 S + 3.375 R) / 4
    """
    scale = a_HMM.sum(dim=-2).max()  # The largest row sum, its other factor, is 1 for a softmax.
    r, zb = _Gram.apply(a_HMM.mT) / -scale, a_HMM.mT @ b_HMW / scale
    for remaining in reversed(range(PINV_ITERATIONS)):
        s = _Gram.apply(r).add_(r, alpha=3.5)
        inner = torch.baddbmm(zb, r, zb, beta=3.5)
        zb = torch.baddbmm(inner, s, inner, beta=2.75).add_(zb, alpha=3.375).div_(4)
        if remaining:
            r = _Gram.apply(s).add_(s, alpha=2.75).add_(r, alpha=3.375).div_(4)
    return zb


def run_means(x_NW: Tensor, runs: int) -> Tensor:
    """Means of `runs` consecutive runs whose lengths differ by one at most."""
    run_N = torch.arange(len(x_NW), device=x_NW.device) * runs // len(x_NW)
    sums = x_NW.new_zeros(runs, x_NW.shape[1]).index_add(0, run_N, x_NW)
    starts = -(-torch.arange(runs + 1, device=x_NW.device) * len(x_NW) // runs)
    return sums / starts.diff()[:, None]


class NystromAttention(nn.Module):
    def __init__(self, width: int, heads: int, landmarks: int) -> None:
        super().__init__()
        self.heads, self.landmarks = heads, landmarks
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.taps = nn.Parameter(torch.empty(heads, CONV_TAPS).uniform_(-1, 1) / CONV_TAPS**0.5)
        self.out = nn.Linear(width, width)

    def forward(self, x_NW: Tensor, rows: Tensor | None = None) -> Tensor:
        """One bag's output, or only the given rows of it."""

        def wanted(all_NW: Tensor) -> Tensor:
            return all_NW if rows is None else all_NW.index_select(0, rows)

        # In this order, at most five tensors of the bag's size are held at once.
        v = self.value(x_NW)
        along = wanted(convolve(v, self.taps))
        k = self.key(x_NW)
        if len(x_NW) > self.landmarks:
            k, v = self._at_landmarks(x_NW, k, v)
        mixed = along + attend(self.query(wanted(x_NW))[None], k[None], v[None], self.heads)[0]
        return self.out(mixed)

    def _at_landmarks(self, x_NW: Tensor, k_NW: Tensor, v_NW: Tensor) -> tuple[Tensor, Tensor]:
        """K̃, and pinv(softmax(Q̃ K̃ᵀ)) · softmax(Q̃ Kᵀ) V: they stand in for K and V."""
        means = run_means(x_NW.float(), self.landmarks)
        q_MW, k_MW = self.query(means), self.key(means)
        gathered_MW = attend(q_MW[None], k_NW[None], v_NW[None], self.heads)[0]
        with torch.autocast(x_NW.device.type, enabled=False):
            q, k, gathered = (split_heads(x.float(), self.heads) for x in (q_MW, k_MW, gathered_MW))
            between = (q / q.shape[-1] ** 0.5 @ k.mT).softmax(dim=-1)
            return k_MW, merge_heads(pinv_times(between, gathered)).to(k_MW.dtype)
