"""Lists input files, and matches a table's ids to them."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from typing import Generic, TypeVar

from gigamil.data.errors import InputError
from gigamil.data.paths import AnyPath, file_sizes

T = TypeVar("T")

SLIDE_SUFFIXES = (
    *(".ome.tiff", ".ome.tif", ".ome.btf", ".svs", ".tiff", ".tif", ".btf", ".ndpi", ".mrxs"),
    *(".dcm", ".scn", ".bif", ".svslide", ".png", ".jpg", ".jpeg"),
)
FEATURE_SUFFIXES = (".h5", ".hdf5", ".pt")
ANNOTATION_SUFFIXES = (".xml", ".geojson", ".json")
_KNOWN_SUFFIXES = SLIDE_SUFFIXES + FEATURE_SUFFIXES + ANNOTATION_SUFFIXES
_TCGA_UUID = re.compile(r"(?<=.)\.[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$", re.IGNORECASE)


def list_files(folder: AnyPath, suffixes: Collection[str], setting: str) -> list[AnyPath]:
    """Files at any depth with one of these suffixes in any letter case, less hidden ones."""
    if not folder.is_dir():
        raise InputError(f"{setting}: {folder} is not a folder")
    wanted = tuple(suffixes)
    names = _walk(folder) if isinstance(folder, Path) else map(PurePosixPath, file_sizes(folder))
    return [
        folder / str(name)
        for name in sorted(names)
        if name.name.lower().endswith(wanted) and not any(map(_is_hidden, name.parts))
    ]


def _is_hidden(name: str) -> bool:
    return name.startswith((".", "__MACOSX"))


def _walk(folder: Path) -> Iterator[PurePosixPath]:
    visited = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not _is_hidden(name))
        below = os.path.relpath(parent, folder)
        yield from (PurePosixPath(below, name) for name in names)


def name_below(path: AnyPath, folder: AnyPath) -> str:
    return "/".join(path.parts[len(folder.parts) :])


def bare_name(name: str) -> str:
    """A file name or id without its file suffixes. Any other dots stay."""
    while suffix := next((s for s in _KNOWN_SUFFIXES if name.lower().endswith(s)), None):
        name = name[: -len(suffix)]
    return name


def _tidy(name: str) -> str:
    return unicodedata.normalize("NFC", name.replace("\\", "/"))


def _without_uuid(name: str) -> str:
    return _TCGA_UUID.sub("", name) if name.upper().startswith("TCGA-") else name


class NameIndex(Generic[T]):
    """Finds things by id: as written, else without suffix, else by TCGA barcode."""

    def __init__(self, named: Iterable[tuple[str, T]]) -> None:
        self._exact: dict[str, list[T]] = defaultdict(list)
        self._bare: dict[str, list[T]] = defaultdict(list)
        self._barcode: dict[str, list[T]] = defaultdict(list)
        for name, thing in named:
            parts = _tidy(name).split("/")
            # An id may spell out any number of the folders above its file.
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                bare = bare_name(tail)
                if bare != tail:
                    self._exact[tail].append(thing)
                self._bare[bare].append(thing)
                if (barcode := _without_uuid(bare)) != bare:
                    self._barcode[barcode].append(thing)

    def find(self, name: str) -> list[T]:
        name = _tidy(name)
        bare = bare_name(name)
        found = self._exact.get(name) or [*self._bare.get(bare, []), *self._barcode.get(bare, [])]
        return list(dict.fromkeys(found or self._bare.get(_without_uuid(bare), [])))


def index_files(folder: AnyPath, suffixes: Collection[str], setting: str) -> NameIndex[AnyPath]:
    files = list_files(folder, suffixes, setting)
    return NameIndex((name_below(path, folder), path) for path in files)
