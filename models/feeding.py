"""Brings JPEG tiles to a device as batches of pixels, while it works on the batch before."""

import warnings
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gigamil.data.jpeg import decode_tiles, tile_shape


def batches_on(device: str, tiles: Sequence[bytes], size: int, decoder: str) -> Iterator[Tensor]:
    """[size, 3, H, W] bytes, channels last. The last batch is filled up with copies of a tile."""
    backend, feeding = torch.get_device_module(device), _feeding_stream(device)
    decode = decode_on_device if decoder == device != "cpu" else decode_on_host
    for start in range(0, len(tiles), size):
        batch = list(tiles[start : start + size])
        # Kernels are chosen by batch size, so a short batch would round differently.
        batch += batch[:1] * (size - len(batch))
        with backend.stream(feeding):
            pixels_BHWC = decode(batch, device)
        backend.current_stream().wait_stream(feeding)
        if pixels_BHWC.is_cuda:
            pixels_BHWC.record_stream(backend.current_stream())
        yield pixels_BHWC.permute(0, 3, 1, 2)


@cache
def _feeding_stream(device: str) -> Any:
    """One for good, since each stream keeps a pool of memory to itself."""
    return torch.get_device_module(device).Stream()


def decode_on_host(tiles: Sequence[bytes], device: str) -> Tensor:
    """With libjpeg, straight into pinned memory, from which the copy does not block."""
    shape = len(tiles), *tile_shape(tiles[0])
    pixels_BHWC = torch.empty(shape, dtype=torch.uint8, pin_memory=device == "cuda")
    decode_tiles(tiles, out=pixels_BHWC.numpy())
    return pixels_BHWC.to(device, non_blocking=True)


def decode_on_device(tiles: Sequence[bytes], device: str) -> Tensor:
    """With nvJPEG on a GPU, in one call: only the compressed bytes cross the bus."""
    from torchvision.io import ImageReadMode, decode_jpeg

    joined = torch.frombuffer(bytearray().join(tiles), dtype=torch.uint8)
    encoded = list(joined.split([len(tile) for tile in tiles]))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        images = decode_jpeg(encoded, ImageReadMode.RGB, device)
    pixels_BHWC = torch.stack(images).permute(0, 2, 3, 1).contiguous()
    if pixels_BHWC.is_cuda:
        # nvJPEG's own stream will reuse the memory of `images`. The network's stream runs on.
        torch.cuda.current_stream().synchronize()
    return pixels_BHWC
