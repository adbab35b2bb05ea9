"""Finds the slides in a folder. One slide may be many files."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import pydicom

from gigamil.data.errors import SlideError, as_slide_error
from gigamil.data.files import SLIDE_SUFFIXES, NameIndex, list_files


@dataclass(frozen=True)
class Source:
    """The file to open, and every file whose content is part of the slide."""

    path: Path
    files: tuple[Path, ...]


def index_slides(folder: Path) -> NameIndex[Source]:
    named: list[tuple[Path, Source]] = []
    dicoms: dict[Path, list[Path]] = defaultdict(list)
    for path in list_files(folder, SLIDE_SUFFIXES, "cohort.slides"):
        if path.suffix.lower() == ".dcm":
            dicoms[path.parent].append(path)
        elif path.suffix.lower() == ".mrxs":
            data = sorted(file for file in path.with_suffix("").glob("[!.]*") if file.is_file())
            named.append((path, Source(path, (path, *data))))
        else:
            named.append((path, Source(path, (path,))))
    for parent, files in dicoms.items():
        series, unreadable = _dicom_series(files)
        named += [(path, source) for source in series + unreadable for path in source.files]
        named += [(parent, source) for source in series or unreadable[:1]]
    return NameIndex((path.relative_to(folder.parent).as_posix(), s) for path, s in named)


def _dicom_series(files: list[Path]) -> tuple[list[Source], list[Source]]:
    """The slides among these files, and each file that cannot be told to belong to one."""
    series: dict[str, list[Path]] = defaultdict(list)
    unreadable = []
    for path in files:
        try:
            with as_slide_error("not DICOM"):
                header = pydicom.dcmread(path, stop_before_pixels=True)
                series[header.SeriesInstanceUID].append(path)
        except SlideError:
            unreadable.append(Source(path, (path,)))
    return [Source(paths[0], tuple(paths)) for paths in series.values()], unreadable
