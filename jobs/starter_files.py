"""For `gigamil init`: which files a table names, by which column, and at what resolution."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gigamil.data.errors import InputError, Problems, SlideError, some_of
from gigamil.data.files import FEATURE_SUFFIXES, SLIDE_SUFFIXES, NameIndex, list_files
from gigamil.data.grid import PLAUSIBLE_MPP
from gigamil.data.isolation import isolated
from gigamil.data.paths import AnyPath
from gigamil.data.rows import PATIENT_COLUMNS, SLIDE_COLUMNS
from gigamil.data.slides.discovery import Source, index_slides
from gigamil.data.slides.opening import open_slide
from gigamil.data.tables import Table, fold, read_table, sheet_names

SLIDES_SAMPLED = 12


@dataclass(frozen=True)
class Match:
    kind: str
    """`slides` or `features`."""
    sheet: str | None
    """None unless the workbook has several."""
    table: Table
    column: str
    files: dict[int, Source]
    """By the line of the row that names it."""
    ambiguous: dict[str, list[Source]]

    @property
    def named(self) -> int:
        return len(set(self.files.values())) + len(self.ambiguous)


def find_matches(folder: AnyPath, path: AnyPath) -> list[Match]:
    """Each way to tie the table to the folder, the one that names most files first."""
    files = list_files(folder, SLIDE_SUFFIXES + FEATURE_SUFFIXES, "FOLDER")
    if not files:
        raise InputError(f"{folder}: no slides or feature files (.h5, .pt) at any depth")
    features = [file for file in files if file.suffix.lower() in FEATURE_SUFFIXES]
    # In a tie features come first, since the images beside them are often only thumbnails.
    indexes = {"features": NameIndex((str(file), Source(file, (file,))) for file in features)}
    indexes["slides"] = index_slides(folder)
    matches = [
        _match(kind, index, sheet, table, column)
        for sheet, table in _tables(path)
        for kind, index in indexes.items()
        for column in nameable_columns(table)
    ]
    matches.sort(key=lambda each: (-each.named, fold(each.column) not in SLIDE_COLUMNS))
    if not matches or not matches[0].named:
        raise InputError(
            f"{path}: no column names the files in {folder}, such as "
            f"{some_of((file.name for file in files[:2]), 2)}; give a table with a row per slide. "
            "One with a row per patient can be joined to it afterwards, as cohort.patients"
        )
    for name, sources in matches[0].ambiguous.items():
        raise InputError(
            f"{path}: '{name}' fits {len(sources)} files ({some_of(s.path for s in sources)}); "
            "give a folder that has only one of them"
        )
    return [each for each in matches if each.named]


def nameable_columns(table: Table) -> list[str]:
    return [column for column in table.header if column and table.header.count(column) == 1]


def _tables(path: AnyPath) -> Iterator[tuple[str | None, Table]]:
    sheets, problems, any_read = sheet_names(path), Problems(), False
    for sheet in sheets if len(sheets) > 1 else [None]:
        # A customary name is the surest sign of the header.
        for key in (SLIDE_COLUMNS, PATIENT_COLUMNS, ()):
            try:
                table = read_table(path, key, "cohort.slide", sheet)
            except InputError as error:
                problems += () if key else error.args
                continue
            any_read = True
            yield sheet, table
            break
    if not any_read:
        problems.raise_any()


def _match(
    kind: str, index: NameIndex[Source], sheet: str | None, table: Table, column: str
) -> Match:
    cells = table.cells(column)
    fits = {text: index.find(text) for text in {cell.text: None for cell in cells} if text}
    files = {cell.line: found[0] for cell in cells if len(found := fits.get(cell.text, [])) == 1}
    ambiguous = {text: found for text, found in fits.items() if len(found) > 1}
    return Match(kind, sheet, table, column, files, ambiguous)


def sampled_resolutions(match: Match) -> dict[str, float | SlideError | None]:
    """In µm/px, by file name; None where a slide records no plausible one."""
    paths = sorted({Path(str(source.path)) for source in match.files.values()})
    found: dict[str, float | SlideError | None] = {}
    for path in paths[:: -(-len(paths) // SLIDES_SAMPLED)]:
        try:
            found[path.name] = isolated(_resolution, path)
        except SlideError as error:
            found[path.name] = error
    return found


def _resolution(path: Path) -> float | None:
    with open_slide(path) as slide:
        mpp = sum(slide.mpp or ()) / 2
    return mpp if PLAUSIBLE_MPP[0] <= mpp <= PLAUSIBLE_MPP[1] else None
