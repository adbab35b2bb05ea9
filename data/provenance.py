"""What a feature file shows of how it was made, and whether that fits a model's training files."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any

# TRIDENT records a magnification only, which it derives from the resolution in this way.
MPP_TIMES_MAGNIFICATION = 10.0
# One tool's 20× is 0.5 µm/px, and another's is what the scanner really gave.
MICRONS_SLACK = 0.05

Facts = Mapping[str, str | float]
"""Any of `encoder`, `encoder_key`, `tile_microns` and `tile_pixels`."""
Seen = Mapping[str, Sequence[str | float]]
"""Each fact's values over a cohort."""

_WORDING = {
    "encoder": ("come from the encoder '{}'", "'{}'"),
    "tile_microns": ("come from tiles of {:.4g} µm", "{:.4g} µm"),
    "tile_pixels": ("come from tiles of {:.4g} px", "{:.4g} px"),
    "encoder_key": ("come from the encoder weights {:.8}", "{:.8}"),
}


def facts_of(attributes: Mapping[str, Any], slide_mpp: float | None = None) -> Facts:
    """From the HDF5 attributes that gigamil, TRIDENT, STAMP and CLAM write."""

    def number(name: str) -> float:
        value = attributes.get(name)
        return float(value) if isinstance(value, Real) and math.isfinite(value) else 0

    def text(name: str) -> str:
        value = attributes.get(name)
        value = value.decode(errors="replace") if isinstance(value, bytes) else value
        return value if isinstance(value, str) else ""

    pixels, mpp = number("patch_size"), number("tile_mpp")
    if magnification := number("target_magnification"):
        mpp = MPP_TIMES_MAGNIFICATION / magnification
    microns = pixels * mpp
    if slide_mpp and not mpp and "patch_level" in attributes and not number("patch_level"):
        # CLAM resizes its tiles afterwards, so 512 px at 40× are as good as 256 px at 20×.
        pixels, microns = 0, pixels * slide_mpp
    facts: Facts = {
        # STAMP may append a hash of its own code.
        "encoder": text("encoder") or re.sub(r"-[0-9a-f]{8}$", "", text("extractor")),
        "encoder_key": text("encoder_key"),
        "tile_microns": round(microns or number("tile_size_um"), 1),
        "tile_pixels": pixels or number("tile_size_px"),
    }
    return {name: value for name, value in facts.items() if value}


def seen_in(cohort: Iterable[Facts]) -> Seen:
    pairs = sorted({pair for facts in cohort for pair in facts.items()})
    return {name: [value for other, value in pairs if other == name] for name, _ in pairs}


def misfit(facts: Facts, seen: Seen) -> str | None:
    """How a file differs from all training files, in what both show."""
    shared = [name for name in _WORDING if name in facts and name in seen]
    if facts.get("encoder_key") in seen.get("encoder_key", ()):
        shared = [name for name in shared if name != "encoder"]  # It has more than one name.
    for name in shared:
        if not any(_agree(name, facts[name], value) for value in seen[name]):
            ours, theirs = _WORDING[name]
            known = " or ".join(map(theirs.format, seen[name][:3]))
            return f"its features {ours.format(facts[name])}, and the model's from {known}"
    return None


def _agree(name: str, one: str | float, other: str | float) -> bool:
    if name == "tile_microns":
        return math.isclose(float(one), float(other), rel_tol=MICRONS_SLACK)
    return one == other
