"""What a worker computes on."""

import ctypes
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

Precision = Literal["float32", "bfloat16", "float16"]
_MALLOC_TRIM_THRESHOLD, _MALLOC_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Hardware:
    device: Literal["cpu", "cuda"]
    precision: Precision
    """The narrowest type that is fast here."""


def detect_hardware(device: str = "auto") -> Hardware:
    if device != "cpu" and torch.cuda.is_available():
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return Hardware("cuda", "bfloat16" if native else "float16")
    # Without these instructions bfloat16 is emulated, and slower than float32.
    return Hardware("cpu", "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32")


def common_hardware(nodes: Sequence[Hardware]) -> Hardware:
    """A run settles on one precision, so that no result depends on the node that made it."""
    if len(set(nodes)) == 1:
        return nodes[0]
    return Hardware("cuda", "float16") if nodes[0].device == "cuda" else Hardware("cpu", "float32")


def prepare_worker() -> None:
    """One thread, so that no result depends on the core count, and no page faults per batch."""
    torch.set_num_threads(1)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MALLOC_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_MALLOC_TRIM_THRESHOLD, 512 << 20)
