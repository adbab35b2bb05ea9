"""What a worker computes on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

Precision = Literal["float32", "bfloat16", "float16"]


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
