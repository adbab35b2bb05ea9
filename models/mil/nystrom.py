"""Nyström self-attention (Xiong et al., AAAI 2021), exact for bags within the landmark count.

    softmax(Q Kᵀ) V  ≈  softmax(Q K̃ᵀ) · pinv(softmax(Q̃ K̃ᵀ)) · softmax(Q̃ Kᵀ) V

Q̃ and K̃ are the means of consecutive runs of tokens. A convolution along V is added.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from gigamil.models.mil.base import masked_attention, merge_heads, split_heads

PINV_ITERATIONS = 6
CONV_TAPS = 33


def iterative_pinv(a_HMM: Tensor) -> Tensor:
    eye = torch.eye(a_HMM.shape[-1], device=a_HMM.device)
    z = a_HMM.mT / (a_HMM.sum(dim=-1).max() * a_HMM.sum(dim=-2).max())
    for _ in range(PINV_ITERATIONS):
        az = a_HMM @ z
        z = 0.25 * z @ (13 * eye - az @ (15 * eye - az @ (7 * eye - az)))
    return z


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

    def forward(self, x_BNW: Tensor, mask_BN: Tensor) -> Tensor:
        tokens = x_BNW.shape[1]
        if tokens <= self.landmarks:
            return self.out(self._exact(x_BNW, mask_BN))
        # One bag at a time: its landmarks must not depend on its neighbours or its padding.
        mixed = []
        for x_NW, mask_N, n in zip(x_BNW, mask_BN, mask_BN.sum(dim=1).tolist(), strict=True):
            x_1NW = x_NW[None, :n]
            bag = (
                self._exact(x_1NW, mask_N[None, :n])
                if n <= self.landmarks
                else self._nystrom(x_1NW)
            )
            mixed.append(functional.pad(bag, (0, 0, 0, tokens - n)) if n < tokens else bag)
        return self.out(mixed[0] if len(mixed) == 1 else torch.cat(mixed))

    def _exact(self, x_BNW: Tensor, mask_BN: Tensor) -> Tensor:
        v_BNW = self.value(x_BNW) * mask_BN[..., None]
        mixed = masked_attention(self.query(x_BNW), self.key(x_BNW), v_BNW, mask_BN, self.heads)
        return mixed + self._convolve(v_BNW)

    def _nystrom(self, x_1NW: Tensor) -> Tensor:
        def heads_of(layer: nn.Linear, x: Tensor) -> Tensor:
            return split_heads(layer(x), self.heads)

        # Fused attention never holds a tokens × landmarks matrix, and Q, K and V are made in turn.
        attend = functional.scaled_dot_product_attention
        means = run_means(x_1NW[0].float(), self.landmarks)[None]
        q_marks, k_marks = heads_of(self.query, means), heads_of(self.key, means)
        v_1NW = self.value(x_1NW)
        gathered = attend(q_marks, heads_of(self.key, x_1NW), split_heads(v_1NW, self.heads))
        convolved = self._convolve(v_1NW)
        del v_1NW
        with torch.autocast(x_1NW.device.type, enabled=False):
            between = (q_marks.float() @ k_marks.float().mT / q_marks.shape[-1] ** 0.5).softmax(-1)
            spread = (iterative_pinv(between) @ gathered.float()).to(k_marks.dtype)
        return convolved.add_(merge_heads(attend(heads_of(self.query, x_1NW), k_marks, spread)))

    def _convolve(self, v_BNW: Tensor) -> Tensor:
        """Along the tokens, as products with a banded matrix: far faster than a depthwise conv."""
        tokens, reach = v_BNW.shape[1], CONV_TAPS // 2
        step = min(tokens, 4 * reach)
        window = step + 2 * reach
        # Row i of the band holds the taps from column i on.
        rows = functional.pad(self.taps, (0, step)).repeat(1, step)
        band = rows[:, : step * window].view(self.heads, step, window)
        padded = functional.pad(v_BNW, (0, 0, reach, reach + -tokens % step))
        windows = padded.unflatten(-1, (self.heads, -1)).unfold(1, window, step)
        heads = [band[h] @ head.mT for h, head in enumerate(windows.unbind(2))]
        del padded, windows  # For the largest bags, each of these is about a gigabyte.
        return torch.cat(heads, dim=-1).flatten(1, 2)[:, :tokens]
