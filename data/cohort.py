"""From the tables and the folder of files to the cases of a run."""

from collections import defaultdict
from dataclasses import dataclass, field, replace

from gigamil.data.errors import InputError, Problems, some_of
from gigamil.data.files import FEATURE_SUFFIXES, NameIndex, bare_name, list_files
from gigamil.data.grid import PLAUSIBLE_MPP
from gigamil.data.outcomes import ClassificationConfig, NoOutcome, Outcome, TaskConfig
from gigamil.data.paths import AnyPath
from gigamil.data.rows import CohortConfig, JoinedTables, Row
from gigamil.data.slides.discovery import Source, index_slides
from gigamil.data.tables import Cell, fold
from gigamil.data.values import class_key, commonest_spellings, is_missing, parse_number

_TEST = ("test", "testing")
_NOT_TEST = ("train", "training", "val", "valid", "validation", "dev", "tune")


@dataclass(frozen=True)
class Case:
    slide_id: str
    patient_id: str
    outcome: Outcome
    source: Source | None = None
    fixed_test: bool = False
    site: str | None = None
    mpp: float | None = None


@dataclass
class Cohort:
    slide_ids: list[str] = field(default_factory=list)
    """Every slide of the table, in its order."""
    cases: dict[str, Case] = field(default_factory=dict)
    """The slides with an outcome, whether or not their file was found."""
    unlabelled: dict[str, str] = field(default_factory=dict)
    """The others, with the reason."""
    classes: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)


def read_cohort(config: CohortConfig, task: TaskConfig, problems: Problems) -> Cohort:
    """Raises if the tables cannot be read; adds the faults of single rows to `problems`."""
    optional = {getattr(config, name): f"cohort.{name}" for name in ("split", "site", "mpp")}
    columns = task.columns() | {name: setting for name, setting in optional.items() if name}
    files: NameIndex[Source] = NameIndex([])
    with problems.gathering():
        files = _index(config)
    tables = JoinedTables(config, columns)
    rows = list(tables.rows(problems))
    has_patients = bool(tables.patient_column) or any(row.patient_id for row in rows)
    cohort = Cohort(notes=_patient_note(config, tables.patient_column, has_patients))
    seen: dict[Source | str, tuple[Row, Case | str]] = {}
    for row in rows:
        with problems.gathering():
            source = _source(row.slide, files)
            try:
                if tables.patient_column and not row.patient_id:
                    raise NoOutcome(f"it has no patient in column '{tables.patient_column}'")
                found: Case | str = _case(row, source, config, task)
            except NoOutcome as reason:
                found = str(reason)
            first, earlier = seen.setdefault(source or bare_name(row.slide.text), (row, found))
            if first is not row:
                _refuse_disagreement(first, earlier, row, found)
            elif isinstance(found, Case):
                cohort.cases[row.slide.text] = found
            else:
                cohort.unlabelled[row.slide.text] = found
    cohort.slide_ids = [row.slide.text for row, _ in seen.values()]
    _settle_patients(cohort)
    with problems.gathering():
        if isinstance(task, ClassificationConfig):
            _settle_classes(cohort, task, rows)
        else:
            _check_survival(cohort, config.table)
    return cohort


def _index(config: CohortConfig) -> NameIndex[Source]:
    if config.slides:
        return index_slides(config.slides)
    assert config.features
    files = list_files(config.features, FEATURE_SUFFIXES, "cohort.features")
    return NameIndex((str(path), Source(path, (path,))) for path in files)


def _patient_note(config: CohortConfig, column: str | None, has_patients: bool) -> list[str]:
    if column:
        return [] if config.patient else [f"Patients come from the column '{column}'."]
    if has_patients:
        return ["No patient column: patients come from the TCGA barcodes in the slide ids."]
    return ["No patient column: each slide counts as a patient. If not so, set cohort.patient."]


def _source(slide: Cell, files: NameIndex[Source]) -> Source | None:
    if not slide.text:
        raise InputError(f"{slide.place}: the slide id is empty; fill it in or delete the row")
    found = files.find(slide.text)
    if len(found) > 1:
        raise InputError(
            f"{slide.place}: '{slide.text}' fits {len(found)} files "
            f"({some_of(source.path for source in found)}); keep one, or spell out which"
        )
    return found[0] if found else None


def _case(row: Row, source: Source | None, config: CohortConfig, task: TaskConfig) -> Case:
    if row.cells is None:
        raise NoOutcome(f"its patient '{row.patient_id}' is not in {config.patients}")
    given = {name: cell for name, cell in row.cells.items() if not is_missing(cell.text)}
    split, site, mpp = (given.get(name or "") for name in (config.split, config.site, config.mpp))
    if split and fold(split.text) not in _TEST + _NOT_TEST:
        raise InputError(f"{split.place}: '{split.text}' is not train, val or test")
    microns = parse_number(mpp) if mpp else None
    if mpp and not PLAUSIBLE_MPP[0] <= (microns or 0) <= PLAUSIBLE_MPP[1]:
        raise InputError(f"{mpp.place}: {mpp.text} µm/px cannot be right; 40× is about 0.25")
    fixed_test = bool(split and fold(split.text) in _TEST)
    outcome = task.outcome(row.cells)
    site_name = fold(site.text) if site else None
    return Case(row.slide.text, row.patient_id, outcome, source, fixed_test, site_name, microns)


def _refuse_disagreement(first: Row, earlier: Case | str, row: Row, found: Case | str) -> None:
    def facts(case: Case | str) -> Case | None:
        if isinstance(case, str):
            return None
        return replace(case, slide_id="", patient_id=fold(case.patient_id))

    if facts(earlier) != facts(found):
        raise InputError(
            f"{row.slide.place}: '{row.slide.text}' is also on line {first.slide.line}, and the "
            "two rows disagree; keep one"
        )


def _settle_patients(cohort: Cohort) -> None:
    """`P1` and `p1` are one patient, or that patient could be on both sides of a split."""
    spellings: dict[str, str] = {}
    for slide_id, case in cohort.cases.items():
        name = case.patient_id
        patient_id = spellings.setdefault(fold(name), name) if name else slide_id
        cohort.cases[slide_id] = replace(case, patient_id=patient_id)


def _settle_classes(cohort: Cohort, task: ClassificationConfig, rows: list[Row]) -> None:
    used = {case.outcome.label for case in cohort.cases.values()}
    texts = (row.cells[task.label].text for row in rows if row.cells)
    spellings = commonest_spellings(text for text in texts if class_key(text) in used)
    for slide_id, case in cohort.cases.items():
        label = spellings[case.outcome.stratum]
        cohort.cases[slide_id] = replace(case, outcome=Outcome(label=label))
    cohort.classes = task.ordered_classes(spellings)


def _check_survival(cohort: Cohort, table: AnyPath) -> None:
    outcomes: dict[str, set[Outcome]] = defaultdict(set)
    for case in cohort.cases.values():
        outcomes[case.patient_id].add(case.outcome)
    if torn := [patient for patient, theirs in outcomes.items() if len(theirs) > 1]:
        raise InputError(
            f"{table}: the slides of patient {some_of(torn)} disagree on time or event; "
            "give a patient one outcome"
        )
    timeless = sum("no time" in reason for reason in cohort.unlabelled.values())
    events = [case.outcome.event for case in cohort.cases.values()]
    if events and all(events) and timeless > 0.1 * len(events):
        raise InputError(
            f"{table}: only patients with an event have a time; add the column of the others, "
            "as in 'time: [days_to_death, days_to_last_follow_up]'"
        )
