"""Labelled patches in class folders."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from PIL import Image

from gigamil.data.cohort import Case
from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.files import NameIndex, bare_name, list_files
from gigamil.data.grid import TilingConfig
from gigamil.data.jpeg import encode_tile, resize
from gigamil.data.paths import AnyPath, concurrently
from gigamil.data.rows import PATIENT_COLUMNS, SLIDE_COLUMNS, tcga_patient
from gigamil.data.settings import did_you_mean
from gigamil.data.slides.reader import on_white
from gigamil.data.tables import fold, read_table
from gigamil.data.weak_labels import WeakConfig

PATCH_SUFFIXES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp")
PATCH_COLUMNS = ("patch", "file", "path")
MAX_PATCH_SIDE = 8192


@dataclass(frozen=True)
class Patch:
    path: AnyPath
    name: str
    """Its class."""
    patients: frozenset[str]
    """The cohort's patients that it may come from; empty for another cohort's patch."""


def find_patches(config: WeakConfig, cases: Collection[Case]) -> list[Patch]:
    assert config.patches
    files = list_files(config.patches, PATCH_SUFFIXES, "weak.patches")
    files = [path for path in files if path.parent != config.patches]
    classes = {path: fold(path.parts[len(config.patches.parts)]) for path in files}
    names, problems = sorted(set(classes.values())), Problems()
    for name in config.positive:
        if fold(name) not in names:
            problems.append(
                f"weak.positive: {config.patches} has no folder '{name}' with images"
                f"{did_you_mean(name, names)}; it has {some_of(names, 12) or 'none'}"
            )
    if not problems and len(names) <= len({fold(name) for name in config.positive}):
        problems.append(f"weak.patches: {config.patches} needs a class that is not positive")

    def inspect(path: AnyPath) -> None:
        with problems.gathering():
            _open(path, decode=False)

    concurrently(inspect, files, config.patches)
    problems.raise_any()
    listed = _listed_patients(config.table, files, cases) if config.table else {}
    owners = _owners(cases)
    return [
        Patch(path, name, listed.get(path) or _named_patients(path, config.patches, owners))
        for path, name in classes.items()
    ]


def patch_as_tile(path: AnyPath, mpp: float, tiling: TilingConfig) -> bytes:
    """At the tiles' scale and size: a larger patch is cropped, a smaller one mirrored outwards."""
    pixels, size = _open(path), tiling.size
    height, width = (max(1, round(side * mpp / tiling.mpp)) for side in pixels.shape[:2])
    margins = [(-(-max(0, size - side) // 2),) * 2 for side in (height, width)]
    pixels = np.pad(resize(pixels, width, height), [*margins, (0, 0)], mode="symmetric")
    top, left = ((side - size) // 2 for side in pixels.shape[:2])
    return encode_tile(pixels[top : top + size, left : left + size])


def _open(path: AnyPath, decode: bool = True) -> np.ndarray:
    try:
        with path.open("rb") as file, Image.open(file) as image:
            if max(image.size) > MAX_PATCH_SIDE or image.mode not in ("RGB", "RGBA", "P"):
                raise InputError(f"{path}: a patch is RGB and at most {MAX_PATCH_SIDE} px a side")
            return on_white(np.asarray(image.convert("RGBA"))) if decode else np.empty(0)
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error}); replace or remove it") from None


def _words(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", text.casefold()))


def _owners(cases: Iterable[Case]) -> dict[tuple[str, ...], set[str]]:
    owners: dict[tuple[str, ...], set[str]] = {}
    for case in cases:
        for name in (bare_name(case.slide_id), case.patient_id, tcga_patient(case.slide_id)):
            owners.setdefault(_words(name), set()).add(case.patient_id)
    return owners


def _named_patients(
    path: AnyPath, root: AnyPath, owners: Mapping[tuple[str, ...], set[str]]
) -> frozenset[str]:
    """Whose id stands in the path. An id of digits alone must lead a name, or it is a counter."""
    patients: set[str] = set()
    for words in map(_words, path.parts[len(root.parts) + 1 :]):
        for start in range(len(words)):
            for end in range(start + 1, len(words) + 1):
                if not start or not "".join(words[start:end]).isdigit():
                    patients |= owners.get(words[start:end], set())
    return frozenset(patients)


def _listed_patients(
    path: AnyPath, files: list[AnyPath], cases: Collection[Case]
) -> dict[AnyPath, frozenset[str]]:
    table = read_table(path, PATCH_COLUMNS, "weak.table")
    patch_column = table.find(*PATCH_COLUMNS) or ""
    slide_column = table.find("slide_id", "slide")
    column = slide_column or table.find(*PATIENT_COLUMNS)
    if not column:
        raise InputError(f"{path}: needs a column '{SLIDE_COLUMNS[0]}' or '{PATIENT_COLUMNS[0]}'")
    patches = NameIndex((str(file), file) for file in files)
    patients = NameIndex(
        (case.slide_id if slide_column else fold(case.patient_id), case.patient_id)
        for case in cases
    )
    listed, problems = {}, Problems()
    for patch, owner in zip(table.cells(patch_column), table.cells(column), strict=True):
        found = patches.find(patch.text)
        theirs = patients.find(owner.text if slide_column else fold(owner.text))
        if len(found) != 1:
            problems.append(f"{patch.place}: '{patch.text}' fits {len(found)} patches, not one")
        elif owner.text and not theirs:
            problems.append(f"{owner.place}: '{owner.text}' is not in the cohort; mend or empty it")
        else:
            listed[found[0]] = frozenset(theirs)
    problems.raise_any()
    return listed
