"""A convolution along the tokens with one kernel a head, as products with a banded matrix.

That is far faster than a depthwise convolution with so many taps.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gigamil.models.mil.base import split_heads

BLOCK = 32


def convolve(x_NW: Tensor, taps_HT: Tensor) -> Tensor:
    """y[n] = Σₜ taps[t] · x[n + t − T // 2], for an odd T, with zeros beyond the ends."""
    return _Convolution.apply(x_NW, taps_HT.to(x_NW.dtype))


def _windows(x_NW: Tensor, heads: int, reach: int) -> Tensor:
    """[heads, blocks, BLOCK + 2 reach, head width]: overlapping views of one padded copy."""
    padded = functional.pad(split_heads(x_NW, heads), (0, 0, reach, reach + -len(x_NW) % BLOCK))
    return padded.contiguous().unfold(1, BLOCK + 2 * reach, BLOCK).mT


def _diagonals(band: Tensor, taps: int) -> Tensor:
    """[heads, BLOCK, taps]: a view of the band, whose row i holds the taps from column i on."""
    return band.as_strided((len(band), BLOCK, taps), (band.stride(0), band.stride(1) + 1, 1))


def _slide(taps_HT: Tensor, windows: Tensor) -> Tensor:
    heads, blocks, window, width = windows.shape
    band = windows.new_zeros(heads, BLOCK, window)
    _diagonals(band, taps_HT.shape[1]).copy_(taps_HT[:, None])
    out = windows.new_empty(blocks, BLOCK, heads, width)
    for head in range(heads):
        out[:, :, head] = torch.bmm(band[head].expand(blocks, -1, -1), windows[head])
    return out.view(blocks * BLOCK, -1)


class _Convolution(torch.autograd.Function):
    """Autograd's own way back through overlapping windows costs more than the products."""

    @staticmethod
    def forward(ctx: Any, x_NW: Tensor, taps_HT: Tensor) -> Tensor:
        ctx.save_for_backward(x_NW, taps_HT)
        heads, taps = taps_HT.shape
        return _slide(taps_HT, _windows(x_NW, heads, taps // 2))[: len(x_NW)]

    @staticmethod
    def backward(ctx: Any, gradient_NW: Tensor) -> tuple[Tensor, Tensor]:
        x_NW, taps_HT = ctx.saved_tensors
        heads, taps = taps_HT.shape
        windows, blocks = _windows(gradient_NW, heads, taps // 2), _windows(x_NW, heads, 0)
        band = torch.stack([(x @ g.mT).sum(dim=0) for x, g in zip(blocks, windows, strict=True)])
        to_taps = _diagonals(band, taps).sum(dim=1).flip(1)
        return _slide(taps_HT.flip(1), windows)[: len(x_NW)], to_taps
