"""Reads CSV, TSV and xlsx files as rows of text, from the row that holds the wanted header."""

import csv
import io
import unicodedata
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

import python_calamine
import webencodings

from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.paths import AnyPath
from gigamil.data.settings import did_you_mean

MAX_TABLE_BYTES = 200_000_000
MAX_TABLE_ROWS = 1_000_000
HEADER_WITHIN_ROWS = 100
DELIMITERS = ",;\t|"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls")

Rows = Iterator[tuple[int, list[str]]]


@dataclass(frozen=True)
class Cell:
    text: str
    table: "Table"
    line: int
    column: str

    @property
    def place(self) -> str:
        return f"{self.table.path}, line {self.line}, column '{self.column}'"


@dataclass(frozen=True, eq=False)
class Table:
    path: AnyPath
    header: list[str]
    rows: dict[int, list[str]]
    """By line number."""
    delimiter: str | None
    """None for a workbook."""

    def find(self, *names: str) -> str | None:
        """The header of the first of these columns that is there, in whatever letter case."""
        for name in names:
            exact = [column for column in self.header if column == name]
            found = exact or [column for column in self.header if fold(column) == fold(name)]
            if len(found) > 1:
                raise InputError(f"{self.path}: {len(found)} columns are named '{name}'; keep one")
            if found:
                return found[0]
        return None

    def cell(self, line: int, column: str) -> Cell:
        return Cell(self.rows[line][self.header.index(column)], self, line, column)

    def cells(self, column: str) -> list[Cell]:
        return [self.cell(line, column) for line in self.rows]


def fold(text: str) -> str:
    """Equal for spellings that differ in letter case, spacing or Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def no_such_column(name: str, setting: str, *tables: Table) -> InputError:
    header = [column for table in tables for column in table.header if column]
    return InputError(
        f"{' and '.join(str(table.path) for table in tables)}: no column '{name}' for {setting}"
        f"{did_you_mean(name, header)}; the columns are {some_of(header, 12)}"
    )


def read_table(path: AnyPath, key: Sequence[str], setting: str, sheet: str | None = None) -> Table:
    """The table whose header has one of the `key` columns, which `setting` names.

    With no `key`, the header is the first of the longest rows.
    """
    if _is_workbook(path):
        return _read_workbook(path, key, setting, sheet)
    try:
        text, _ = webencodings.decode(path.read_bytes(), "utf-8", errors="strict")
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {line}: not UTF-8; save it as 'CSV UTF-8'") from None
    tops = {mark: _top_lines(text, mark) for mark in DELIMITERS}
    headers = {mark: found for mark, top in tops.items() if (found := _header(top, key))}
    if not headers:
        raise _no_header(path, [row for top in tops.values() for row in top], key, setting)
    delimiter = max(headers, key=lambda mark: len(headers[mark][1]))
    line, header = headers[delimiter]
    return _table(path, header, _text_rows(path, text, delimiter, after=line), delimiter)


def sheet_names(path: AnyPath) -> list[str]:
    """A text table has none."""
    if not _is_workbook(path):
        return []
    with _workbook(path) as book:
        return book.sheet_names


def _is_workbook(path: AnyPath) -> bool:
    """Refuses what can be no table."""
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    _refuse_large(path, path.stat().st_size)
    return path.suffix.lower() in WORKBOOK_SUFFIXES


def _refuse_large(path: AnyPath, size: int) -> None:
    if size > MAX_TABLE_BYTES:
        raise InputError(
            f"{path}: {size:,} bytes is past the limit of {MAX_TABLE_BYTES:,} for a table; "
            "keep only the rows and columns that you need"
        )


def _text_rows(path: AnyPath, text: str, mark: str, after: int = 0) -> Rows:
    lines = islice(io.StringIO(text, newline=""), after, None)
    reader = csv.reader(lines, delimiter=mark, skipinitialspace=True, strict=True)
    line = after + 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line = after + reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, line {line}: {error}; check the quotes there") from None


def _top_lines(text: str, mark: str) -> list[tuple[int, list[str]]]:
    """The row that would start on each line, and the line on which it ends.

    A header may hold line breaks, and a stray quote in a title must not swallow it.
    """
    lines = islice(io.StringIO(text, newline=""), HEADER_WITHIN_ROWS)
    short, found = [line[: csv.field_size_limit()] for line in lines], []
    for start, line in enumerate(short):
        reader = csv.reader(short[start:], delimiter=mark, skipinitialspace=True, strict=True)
        try:
            row, length = next(reader), reader.line_num
        except csv.Error:
            row, length = next(csv.reader([line], delimiter=mark, skipinitialspace=True)), 1
        found.append((start + length, [cell.strip() for cell in row]))
    return found


@contextmanager
def _workbook(path: AnyPath) -> Iterator[python_calamine.CalamineWorkbook]:
    try:
        content = io.BytesIO(path.read_bytes())
        if zipfile.is_zipfile(content):
            _refuse_large(path, sum(part.file_size for part in zipfile.ZipFile(content).filelist))
        content.seek(0)
        yield python_calamine.load_workbook(content)
    except (python_calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: not a readable workbook ({error}); save it again") from None


def _read_workbook(path: AnyPath, key: Sequence[str], setting: str, sheet: str | None) -> Table:
    with _workbook(path) as book:
        names = [sheet] if sheet in book.sheet_names else book.sheet_names
        sheets = {name: _sheet_values(book, name) for name in names if name}
    tops = {name: list(_sheet_rows(values[:HEADER_WITHIN_ROWS])) for name, values in sheets.items()}
    headers = {name: found for name, top in tops.items() if (found := _header(top, key))}
    if not headers:
        raise _no_header(path, [row for top in tops.values() for row in top], key, setting)
    if len(headers) > 1:
        raise InputError(f"{path}: sheets {some_of(headers)} all fit; name one in cohort.sheet")
    ((name, (line, header)),) = headers.items()
    return _table(path, header, islice(_sheet_rows(sheets[name]), line, None), None)


def _sheet_values(book: python_calamine.CalamineWorkbook, name: str) -> list[list]:
    """A cell merged down over a patient's rows holds for each of them."""
    sheet = book.get_sheet_by_name(name, load_merged_cells=True)
    values = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or ():
        for row in values[top + 1 : bottom + 1]:
            row[left : left + 1] = values[top][left : left + 1]
    return values


def _sheet_rows(values: list[list]) -> Rows:
    for line, row in enumerate(values, 1):
        whole = (int(v) if isinstance(v, float) and v.is_integer() else v for v in row)
        yield line, [str(value).strip() for value in whole]


def _header(top: list[tuple[int, list[str]]], key: Sequence[str]) -> tuple[int, list[str]] | None:
    """The widest row that holds a key column. A row behind `#` counts only if no other does."""
    wanted, found = {fold(name) for name in key}, []
    for line, row in top:
        names = [row[0].lstrip("# "), *row[1:]] if row else []
        filled = [place for place, cell in enumerate(row) if cell]
        if filled and (not key or wanted & {fold(name) for name in (*names, row[0])}):
            rank = (not row[0].startswith("#"), len(filled) if key else filled[-1], -line)
            found.append((rank, line, row if fold(row[0]) in wanted else names))
    return max(found)[1:] if found else None


def _no_header(
    path: AnyPath, top: list[tuple[int, list[str]]], key: Sequence[str], setting: str
) -> InputError:
    widest = max((row for _, row in top), key=len, default=[])
    if not any(widest):
        return InputError(f"{path}: the table is empty")
    return no_such_column(key[0], setting, Table(path, widest, {}, None))


def _table(path: AnyPath, header: list[str], rows: Rows, delimiter: str | None) -> Table:
    kept, problems = {}, Problems()
    for line, row in rows:
        is_comment = row and row[0].startswith("#") and not any(row[1:])
        if not any(row) or is_comment or row == header:
            continue
        if any(row[len(header) :]):
            problems.append(
                f"{path}, line {line}: {len(row)} cells under {len(header)} headers; "
                f"put quotes around a value that holds '{delimiter}'"
            )
        kept[line] = row + [""] * (len(header) - len(row))
        if len(kept) > MAX_TABLE_ROWS:
            raise InputError(f"{path}: past the limit of {MAX_TABLE_ROWS:,} rows")
    problems.raise_any()
    if not kept:
        raise InputError(f"{path}: the table has a header and no rows")
    return Table(path, header, kept, delimiter)
