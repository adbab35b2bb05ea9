import copy

import pytest
import torch
from torch import nn

from gigamil.models import winograd
from gigamil.models.winograd import WinogradConv, use_winograd


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("height", "width", "side"), [(14, 14, 7), (8, 8, 4), (13, 27, 7), (11, 8, 4), (2, 2, None)]
)
@torch.no_grad()
def test_it_gives_what_a_direct_convolution_gives(rng, bias, height, width, side):
    direct = nn.Sequential(
        nn.Conv2d(64, 80, 3, padding=1, bias=bias), nn.Conv2d(80, 64, 3, padding=1, bias=bias)
    )
    fast = copy.deepcopy(direct)
    use_winograd(fast)
    fast(torch.full((7, 64, height, width), torch.nan))  # Nothing may linger in its buffers.
    images = torch.randn(5, 64, height, width)
    expected = direct(images)
    assert (fast(images) - expected).norm() < 2e-4 * expected.norm()
    assert list(fast[0]._weights) == ([side] if side else [])


def test_other_convolutions_are_left_alone():
    odd = [{"stride": 2}, {"groups": 2}, {"dilation": 2}, {"padding": 0}, {"kernel_size": 5}]
    odd += [{"padding_mode": "reflect"}, {"in_channels": 32}]
    plain = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    network = nn.Sequential(*(nn.Conv2d(**plain | change) for change in [{}, *odd]))
    use_winograd(network)
    assert [type(each) for each in network] == [WinogradConv] + [nn.Conv2d] * len(odd)


def test_a_deep_network_keeps_to_its_memory(monkeypatch):
    monkeypatch.setattr(winograd, "MAX_NETWORK_BYTES", 2 * 81 * 64 * 64 * 4)
    network = nn.Sequential(*(nn.Conv2d(64, 64, 3, padding=1) for _ in range(3)))
    use_winograd(network)
    assert [type(each) for each in network] == [WinogradConv, WinogradConv, nn.Conv2d]
