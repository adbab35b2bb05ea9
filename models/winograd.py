"""3 × 3 convolutions in float32 on a CPU, with a third of the multiplications or fewer.

oneDNN's direct convolution already runs at the core's peak rate, so only doing less can beat it.
Winograd's method (Lavin and Gray, 2016) gets each m × m square of output from the a × a square of
input around it, a = m + 2, as Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A: a² products in place of 9m². Summed over
channels, they are a² matrix products.

Tensor names end in their shapes: B images, C channels in, K channels out, A as a, M as m,
N squares.
"""

import math
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

# Where the polynomials are evaluated, by m. Small powers of two round least.
POINTS = {4: (0, 1, -1, 2, -0.5), 7: (0, 1, -1, 2, -2, 0.5, -0.5, -0.25)}
# With fewer channels the transforms cost more than they save.
MIN_CHANNELS = 64
# Transformed weights are 4 or 9 times as large, and are read from memory once a batch.
MAX_LAYER_BYTES, MAX_NETWORK_BYTES = 40 << 20, 400 << 20
# Images are taken in groups of about this many squares, which stay in the cache.
GROUP_SQUARES = 128


class _Scratch:
    """Two buffers, handed out in turn. Fresh memory for each step would not be in the cache."""

    def __init__(self) -> None:
        self._buffers = [torch.empty(0), torch.empty(0)]

    def __call__(self, *shape: int) -> Tensor:
        self._buffers.reverse()
        if len(self._buffers[0]) < math.prod(shape):
            self._buffers[0] = torch.empty(math.prod(shape))
        return self._buffers[0][: math.prod(shape)].view(shape)


class WinogradConv(nn.Conv2d):
    """Stands in for a convolution that `suits`, for inference on one thread."""

    def __init__(self, direct: nn.Conv2d, scratch: _Scratch) -> None:
        super().__init__(direct.in_channels, direct.out_channels, 3, padding=1, device="meta")
        self.weight, self.bias, self._scratch = direct.weight, direct.bias, scratch
        self._weights: dict[int, Tensor] = {}
        sizes = {m: self.weight.nbytes // 9 * (m + 2) ** 2 for m in POINTS}
        self.bytes_by_side = {m: size for m, size in sizes.items() if size <= MAX_LAYER_BYTES}

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return (
            type(module) is nn.Conv2d
            and (module.kernel_size, module.padding) == ((3, 3), (1, 1))
            and module.stride == module.dilation == (1, 1)
            and (module.groups, module.padding_mode) == (1, "zeros")
            and min(module.in_channels, module.out_channels) >= MIN_CHANNELS
        )

    def forward(self, x_BCHW: Tensor) -> Tensor:
        images, _, height, width = x_BCHW.shape
        products = {m: -(-height // m) * -(-width // m) * (m + 2) ** 2 for m in self.bytes_by_side}
        m = min(products, key=products.__getitem__, default=None)
        if m is None or products[m] > 9 * height * width / 2:
            return super().forward(x_BCHW)
        down, across = -(-height // m), -(-width // m)
        y = x_BCHW.new_empty(images, down, m, across, m, self.out_channels)
        # Equal groups, so that an image rounds alike wherever it is in the batch.
        most = max(1, GROUP_SQUARES // (down * across))
        group = max(size for size in range(1, most + 1) if images % size == 0)
        for start in range(0, images, group):
            part = slice(start, start + group)
            self._convolve(x_BCHW[part].permute(0, 2, 3, 1), y[part])
        y_BHWK = y.view(images, down * m, across * m, -1)[:, :height, :width]
        return y_BHWK.contiguous().permute(0, 3, 1, 2)

    def _convolve(self, x_BHWC: Tensor, out: Tensor) -> None:
        """`out`: [B, squares down, m, squares across, m, K]."""
        (images, height, width, channels), (_, down, m, across, _, _) = x_BHWC.shape, out.shape
        (inward, _, outward), a, scratch = _matrices(m), m + 2, self._scratch
        padded = scratch(images, down * m + 2, across * m + 2, channels)
        padded[:, 0] = padded[:, height + 1 :] = padded[:, :, 0] = padded[:, :, width + 1 :] = 0
        padded[:, 1 : height + 1, 1 : width + 1] = x_BHWC
        squares_AANC = padded.unfold(1, a, m).unfold(2, a, m).permute(4, 5, 0, 1, 2, 3)
        spectra_ANC = _on_both_sides(inward, squares_AANC, scratch).view(a * a, -1, channels)
        products_ANK = scratch(a * a, images * down * across, self.out_channels)
        torch.bmm(spectra_ANC, self._transformed(m), out=products_ANK)
        y_MMNK = _on_both_sides(outward, products_ANK, scratch)
        placed = y_MMNK.view(m, m, images, down, across, -1).permute(2, 3, 0, 4, 1, 5)
        torch.add(placed, 0 if self.bias is None else self.bias, out=out)

    def _transformed(self, m: int) -> Tensor:
        if m not in self._weights:
            kernel_33CK = self.weight.permute(2, 3, 1, 0)
            transformed = _on_both_sides(_matrices(m)[1], kernel_33CK, _Scratch())
            self._weights[m] = transformed.view(-1, self.in_channels, self.out_channels)
        return self._weights[m]


def use_winograd(network: nn.Module) -> None:
    """Replaces the convolutions that suit, as far as the memory allowed for it goes."""
    scratch, used = _Scratch(), 0
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Conv2d) and WinogradConv.suits(module):
            replacement = WinogradConv(module, scratch)
            used += max(replacement.bytes_by_side.values(), default=0)
            if used <= MAX_NETWORK_BYTES:
                network.set_submodule(name, replacement)


def _on_both_sides(matrix: Tensor, squares: Tensor, scratch: _Scratch) -> Tensor:
    """T s Tᵀ for each square s, whose two axes come first."""
    rows, columns = matrix.shape
    count = squares.numel() // columns**2
    if not squares.is_contiguous():
        squares = scratch(*squares.shape).copy_(squares)
    half = torch.mm(matrix, squares.view(columns, -1), out=scratch(rows, columns * count))
    return torch.bmm(
        matrix.expand(rows, -1, -1), half.view(rows, columns, -1), out=scratch(rows, rows, count)
    )


@cache
def _matrices(m: int) -> tuple[Tensor, ...]:
    """Bᵀ, G and Aᵀ, by Toom and Cook's construction."""

    def evaluation(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(POINTS[m], terms, increasing=True), at_infinity])

    exact = np.linalg.inv(evaluation(m + 2)).T, evaluation(3), evaluation(m).T
    return tuple(torch.from_numpy(np.ascontiguousarray(each, np.float32)) for each in exact)
