"""The `cohort` section, and the slide table's rows joined to the patient table's."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from pydantic import Field, model_validator

from gigamil.data.errors import InputError, Problems
from gigamil.data.settings import Location, Settings
from gigamil.data.tables import Cell, Table, fold, no_such_column, read_table
from gigamil.data.values import class_key, is_missing

SLIDE_COLUMNS = ("slide_id", "slide", "slide id", "filename", "file_name", "image_id")
PATIENT_COLUMNS = (
    *("patient_id", "patient", "patient id", "patientid", "case_submitter_id"),
    *("bcr_patient_barcode", "case_id", "case id", "caseid", "case", "subject_id"),
)
_TCGA_PATIENT = re.compile(r"TCGA-[0-9A-Z]{2}-[0-9A-Z]{4}(?![0-9A-Z])", re.IGNORECASE)


class CohortConfig(Settings):
    table: Location
    """A row per slide."""
    patients: Location | None = None
    """A second table, with a row per patient."""
    sheet: str | None = None
    """The sheet, where several of a workbook fit."""
    slides: Location | None = None
    """The folder of slides. Give this or `features`."""
    features: Location | None = None
    """The folder of feature files."""
    slide: str | None = None
    """The column of slide ids. By default one with a customary name."""
    patient: str | None = None
    """The same for patient ids."""
    split: str | None = None
    """The column whose `test` rows are a fixed test set."""
    site: str | None = None
    """The column of sites, for `cv.hold_out`, `train.site_shift` and the per-site metrics."""
    mpp: str | None = None
    """The column with a slide's µm/px, which overrides its file."""
    max_failed: float = Field(0.25, ge=0, le=1)
    """The share of slides that may fail before training is refused."""

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if (self.slides is None) == (self.features is None):
            raise ValueError("give one of 'slides' and 'features'")
        return self


@dataclass(frozen=True)
class Row:
    slide: Cell
    patient_id: str
    cells: Mapping[str, Cell] | None
    """By the config's column names. None where the patient table lacks the patient."""


class JoinedTables:
    def __init__(self, config: CohortConfig, columns: Mapping[str, str]) -> None:
        """`columns` gives the setting behind each column that is needed."""
        slide_names = [config.slide] if config.slide else SLIDE_COLUMNS
        named = [config.patient] if config.patient else []
        self._slides = read_table(config.table, slide_names, "cohort.slide", config.sheet)
        self._slide_column = self._slides.find(*slide_names) or ""
        tables, problems = [self._slides], Problems()
        self._patient_lines: dict[str, list[int]] = defaultdict(list)
        self._patients: Table | None = None
        if config.patients:
            # The two tables seldom name the patient alike, so either may use a customary name.
            names = [*named, *PATIENT_COLUMNS]
            self._patients = read_table(config.patients, names, "cohort.patient", config.sheet)
            tables.append(self._patients)
            for cell in self._patients.cells(self._patients.find(*names) or ""):
                self._patient_lines[fold(cell.text)].append(cell.line)
        self.patient_column = self._slides.find(*named, *PATIENT_COLUMNS)
        for name, setting in (dict.fromkeys(named, "cohort.patient") | dict(columns)).items():
            if not any(table.find(name) for table in tables):
                problems += no_such_column(name, setting, *tables).args
        problems.raise_any()
        self._headers = {table: {name: table.find(name) for name in columns} for table in tables}

    def rows(self, problems: Problems) -> Iterator[Row]:
        for slide in self._slides.cells(self._slide_column):
            with problems.gathering():
                patient = self._patient_of(slide)
                yield Row(slide, patient, self._cells(slide.line, patient))

    def _patient_of(self, slide: Cell) -> str:
        if self.patient_column:
            text = self._slides.cell(slide.line, self.patient_column).text
            if not is_missing(text):
                return text
        return tcga_patient(slide.text)

    def _cells(self, line: int, patient: str) -> dict[str, Cell] | None:
        places = [(self._slides, line)]
        if self._patients:
            lines = self._patient_lines.get(fold(patient), []) if patient else []
            places += [(self._patients, patient_line) for patient_line in lines]
        cells: dict[str, Cell] = {}
        for table, table_line in places:
            for name, header in self._headers[table].items():
                if header:
                    cell = table.cell(table_line, header)
                    cells[name] = _agreed(cells.get(name, cell), cell)
        return cells if len(cells) == len(self._headers[self._slides]) else None


def tcga_patient(slide_id: str) -> str:
    barcode = _TCGA_PATIENT.search(slide_id)
    return barcode[0].upper() if barcode else ""


def _agreed(first: Cell, second: Cell) -> Cell:
    if is_missing(first.text) or is_missing(second.text):
        return second if is_missing(first.text) else first
    if class_key(first.text) != class_key(second.text):
        raise InputError(
            f"{second.place} says '{second.text}' but {first.place} says '{first.text}' of the "
            "same patient; keep one"
        )
    return first
