"""Decodes and resizes a slide's tiles in batches on a GPU. The same code runs on a CPU."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gigamil.data.errors import SlideError
from gigamil.data.jpeg import oversampling
from gigamil.data.slides.cucim_reader import CuCimReader
from gigamil.data.slides.reader import Box, Reader

BATCH_PIXELS = 16_000_000


def tiles_from_device(
    slide: Reader, level: int, boxes: Sequence[Box], size: int, device: str
) -> Iterator[tuple[int, np.ndarray]]:
    """The place in `boxes`, and the resized pixels, of each box that the device can read."""
    if not isinstance(slide, CuCimReader):
        return
    if not slide.reads_batches(level, device, partial(_resized_on_host, None, device)):
        return
    places = np.flatnonzero(slide.batchable(level, boxes)).tolist()
    if not places:
        return
    count = max(2, BATCH_PIXELS // max(size, boxes[0].width) ** 2)
    try:
        batches = slide.batches(level, [boxes[place] for place in places], count, device)
        tiles = (tile for batch in batches for tile in _resized_on_host(size, device, batch))
        yield from zip(places, tiles, strict=True)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise SlideError(f"decoding on the GPU failed ({cause}); set tiling.decoder: cpu") from None


def resize_batch(pixels_BHWC: Tensor, size: int) -> Tensor:
    """The filter of `jpeg.resize_tile`."""
    span = pixels_BHWC.shape[1]
    if span == size:
        return pixels_BHWC
    images = pixels_BHWC.permute(0, 3, 1, 2).float()
    if span < size:
        images = functional.interpolate(images, size, mode="bicubic")
    else:
        factor = oversampling(span, size)
        images = functional.interpolate(images, size * factor, mode="bilinear")
        images = functional.avg_pool2d(images, factor)
    return images.add_(0.5).clamp_(0, 255).to(torch.uint8).permute(0, 2, 3, 1)


def _resized_on_host(size: int | None, device: str, batch: Any) -> np.ndarray:
    """Returns once the copy is done: cuCIM frees a batch when asked for the next."""
    pixels = torch.as_tensor(np.asarray(batch) if device == "cpu" else batch, device=device)
    pixels = pixels.view(-1, *pixels.shape[-3:])  # A batch of one has lost its first axis.
    pixels = resize_batch(pixels, size or pixels.shape[1]).contiguous()
    host = torch.empty(pixels.shape, dtype=torch.uint8, pin_memory=pixels.is_cuda)
    return host.copy_(pixels).numpy()
