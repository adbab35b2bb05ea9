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
        for source in _dicom_series(files):
            named += [(path, source) for path in (parent, *source.files)]
    return NameIndex((path.relative_to(folder.parent).as_posix(), s) for path, s in named)


def _dicom_series(files: list[Path]) -> list[Source]:
    series: dict[str, list[Path]] = defaultdict(list)
    for path in files:
        try:
            with as_slide_error("not DICOM"):
                header = pydicom.dcmread(path, stop_before_pixels=True)
                series[header.SeriesInstanceUID].append(path)
        except SlideError:
            # It may be the finest level of any slide here, so none of them can be trusted.
            return [Source(path, tuple(files))]
    return [Source(paths[0], tuple(paths)) for paths in series.values()]
