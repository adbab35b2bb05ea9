"""Finds the slides in a folder. One slide may be many files."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import pydicom

from gigamil.data.errors import SlideError, as_slide_error
from gigamil.data.files import SLIDE_SUFFIXES, NameIndex, list_files, name_below
from gigamil.data.paths import AnyPath

HEADER_BYTES = 1 << 16


@dataclass(frozen=True)
class Source:
    """The file to open, and every file whose content is part of the slide."""

    path: AnyPath
    files: tuple[AnyPath, ...]


def index_slides(folder: AnyPath) -> NameIndex[Source]:
    named = name_sources(list_files(folder, SLIDE_SUFFIXES, "cohort.slides"))
    return NameIndex((f"{folder.name}/{name_below(path, folder)}", s) for path, s in named)


def name_sources(paths: Iterable[AnyPath]) -> list[tuple[AnyPath, Source]]:
    """Each source under every path that names it: for DICOM, its files and then its folder."""
    named: list[tuple[AnyPath, Source]] = []
    dicoms: dict[AnyPath, list[AnyPath]] = defaultdict(list)
    for path in paths:
        if path.suffix.lower() == ".dcm":
            dicoms[path.parent].append(path)
        elif path.suffix.lower() == ".mrxs":
            beside = path.with_suffix("")
            data = list_files(beside, [""], "cohort.slides") if beside.is_dir() else []
            named.append((path, Source(path, (path, *data))))
        else:
            named.append((path, Source(path, (path,))))
    for parent, files in dicoms.items():
        series, unreadable = _dicom_series(files)
        named += [(path, source) for source in series + unreadable for path in source.files]
        named += [(parent, source) for source in series or unreadable[:1]]
    return named


def _dicom_series(files: list[AnyPath]) -> tuple[list[Source], list[Source]]:
    """The slides among these files, and each file that cannot be told to belong to one."""
    series: dict[str, list[AnyPath]] = defaultdict(list)
    unreadable = []
    for path in files:
        try:
            with path.open("rb", HEADER_BYTES) as file, as_slide_error("not DICOM"):
                header = pydicom.dcmread(file, stop_before_pixels=True)
                series[header.SeriesInstanceUID].append(path)
        except (SlideError, FileNotFoundError, PermissionError):
            unreadable.append(Source(path, (path,)))
    return [Source(paths[0], tuple(paths)) for paths in series.values()], unreadable
