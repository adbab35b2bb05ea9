import openpyxl
import pytest
from pydantic import TypeAdapter, ValidationError

from gigamil.data import tables
from gigamil.data.cohort import read_cohort
from gigamil.data.errors import InputError, Problems
from gigamil.data.outcomes import Outcome, TaskConfig
from gigamil.data.rows import CohortConfig

CLEAN = (
    "slide_id,patient_id,label,time,event\n001,A,tumor,12.5,1\n1,B,normal,0,0\nx.y,C,tumor,1300,1\n"
)
LABEL = {"type": "classification"}
SURVIVAL = {"type": "survival", "event": "event"}
UUID = "8923A151-A690-40B7-9E5A-FCBEDFC2394F"


@pytest.fixture
def read(tmp_path):
    def read(table, task=LABEL, files=(), **settings):
        if isinstance(table, str | bytes):
            (tmp_path / "t.csv").write_bytes(table.encode() if isinstance(table, str) else table)
            table = tmp_path / "t.csv"
        (tmp_path / "slides").mkdir(exist_ok=True)
        for name in files:
            (tmp_path / "slides" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "slides" / name).touch()
        config, problems = (
            CohortConfig(table=table, slides=tmp_path / "slides", **settings),
            Problems(),
        )
        cohort = read_cohort(config, TypeAdapter(TaskConfig).validate_python(task), problems)
        problems.raise_any()
        return cohort

    return read


def outcomes(cohort):
    return {slide: case.outcome for slide, case in cohort.cases.items()}


def test_a_clean_table(read):
    assert outcomes(read(CLEAN, SURVIVAL)) == {
        "001": Outcome(time=12.5, event=True),
        "1": Outcome(time=0, event=False),
        "x.y": Outcome(time=1300, event=True),
    }
    assert read(CLEAN).classes == ("normal", "tumor")
    assert read(CLEAN, LABEL | {"positive": "Normal"}).classes == ("tumor", "normal")


SAVED = {
    "mark": "\ufeff" + CLEAN,
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "european": CLEAN.replace(",", ";").replace("12.5", "12,5").replace("1300", "1.300"),
    "thousands": CLEAN.replace("1300", '"1,300"'),
    "titles": 'Study "A, 2026\nsep=,\n\n# slide_id, and so on\n' + CLEAN,
    "hash": "#" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n,,,,\n\n"),
    "spaces": CLEAN.replace(",", "\u00a0 , "),
    "case": CLEAN.replace("slide_id", "Slide_ID").replace("label", "LABEL").replace("C,t", "C,T"),
    "repeated": CLEAN + CLEAN,
    "words": CLEAN.replace(",1\n", ",Dead\n").replace(",0\n", ",alive\n"),
    "cbioportal": CLEAN.replace(",1\n", ",1:DECEASED\n").replace(",0\n", ",0:LIVING\n"),
    "flags": CLEAN.replace(",1\n", ",TRUE\n").replace(",0\n", ",0.0\n"),
}


@pytest.mark.parametrize("task", [LABEL, SURVIVAL])
@pytest.mark.parametrize("way", SAVED)
def test_as_people_save_it(read, way, task):
    assert read(SAVED[way], task).cases == read(CLEAN, task).cases


def test_a_workbook(read, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes"])
    for name in ("first", "second"):
        sheet = book.create_sheet(name)
        for row in [["Title"], [], ["Slide_id", "label"], ["001", True], [1, False], [2]]:
            sheet.append(row)
        sheet.merge_cells("B5:B6")
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match=r"first, second all fit.*cohort\.sheet"):
        read(tmp_path / "t.xlsx")
    cohort = read(tmp_path / "t.xlsx", LABEL | {"positive": "true"}, sheet="second")
    assert outcomes(cohort) == {
        "001": Outcome("True"),
        "1": Outcome("False"),
        "2": Outcome("False"),
    }


@pytest.mark.parametrize("missing", ["", "NA", "n/a", "#N/A", "NaN", "'--", "[Not Available]", "?"])
def test_a_missing_outcome_leaves_the_slide_out(read, missing):
    cohort = read(CLEAN + f"z,D,{missing},5,{missing}\n")
    assert (list(cohort.unlabelled), len(cohort.classes)) == (["z"], 2)
    assert list(read(CLEAN + f"z,D,a,{missing},1\n", SURVIVAL).unlabelled) == ["z"]


@pytest.mark.parametrize(
    ("table", "task", "message"),
    [
        ("", LABEL, "empty"),
        ("slide_id,label\n", LABEL, "no rows"),
        ("slide_id,lable\na,b\n", LABEL, "no column 'label'.*did you mean 'lable'"),
        ("slide_id,label,label\na,b,c\n", LABEL, "2 columns are named 'label'"),
        ("slide_id,label\na,tumeur bénigne\n".encode("cp1252"), LABEL, "line 2: not UTF-8"),
        (CLEAN + 'z,D,"tumor,1,1\ny,E,normal,1,1\n', LABEL, "line 5.*quotes"),
        (CLEAN + "z,D,tumor,1,5,1\n", SURVIVAL, "line 5: 6 cells under 5"),
        (CLEAN + "001.svs,A,normal,1,1\n", LABEL, "line 5.*also on line 2.*disagree"),
        (CLEAN + ",D,tumor,1,1\n", LABEL, "line 5.*slide id is empty"),
        (CLEAN + "z,D,None,1,1\n", LABEL, "class or a missing value.*task.classes"),
        (CLEAN, LABEL | {"positive": "tumour"}, "did you mean 'tumor'"),
        (CLEAN + "z,D,tumor,1,2\n", SURVIVAL, "line 5.*'2' is no event"),
        (CLEAN + "z,D,tumor,-3,1\ny,E,tumor,soon,1\n", SURVIVAL, "(?s)negative.*not a number"),
        (CLEAN + "z,a,tumor,99,1\n", SURVIVAL, "patient A disagree"),
        ("slide_id;time;event\na;850;1\nb;1.234;0\n", SURVIVAL, "line 3.*1234 or 1.234"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(read, table, task, message):
    with pytest.raises(InputError, match=message):
        read(table, task)


def test_listed_classes_are_never_missing(read):
    cohort = read(CLEAN + "z,D,None,1,1\n", LABEL | {"classes": ["none", "tumor"]})
    assert (cohort.classes, list(cohort.unlabelled)) == (("None", "tumor"), ["1"])


def test_censored_columns(read):
    table = "slide_id,time,censorship\na,1,1\nb,2,0\nc,3,Dead\n"
    cohort = read(table, {"type": "survival", "censored": "censorship"})
    assert [case.outcome.event for case in cohort.cases.values()] == [False, True, True]
    with pytest.raises(ValidationError, match="write 'censored: censorship'"):
        read(table, {"type": "survival", "event": "censorship"})


def test_ids_find_their_files(read):
    tcga = "TCGA-3L-AA1B-01Z-00-DX1"
    files = ["001.svs", "deep/er/1.NDPI", "x.y.ome.tiff", "x.tif", f"{tcga}.{UUID}.svs", "._x.tif"]
    ids = ["001", "1", "x.y", "x.tif", tcga, "01"]
    cases = read("slide_id,label\n" + "".join(f"{i},a\n" for i in ids), files=files).cases
    found = [case.source and case.source.path.name for case in cases.values()]
    assert found == ["001.svs", "1.NDPI", "x.y.ome.tiff", "x.tif", files[4], None]


@pytest.mark.parametrize(
    ("slide", "files"),
    [
        ("a", ["a.svs", "a.tif"]),
        ("a.svs", ["one/a.svs", "two/a.svs"]),
        ("TCGA-3L-AA1B-DX1", [f"TCGA-3L-AA1B-DX1.{uuid}.svs" for uuid in (UUID, "0" + UUID[1:])]),
    ],
)
def test_two_files_for_one_id(read, slide, files):
    with pytest.raises(InputError, match="fits 2 files"):
        read(f"slide_id,label\n{slide},a\n", files=files)
    assert read(f"slide_id,label\n{files[0]},a\n").cases[files[0]].source


@pytest.mark.parametrize(
    ("table", "patients", "note"),
    [
        ("slide_id,Case_ID,label\na,p1,x\nb,P1,x\n", ["p1", "p1"], "column 'Case_ID'"),
        ("slide_id,label\nTCGA-3L-AA1B-01,x\nTCGA-3L-AA1B-02,x\n", ["TCGA-3L-AA1B"] * 2, "TCGA"),
        ("slide_id,label\na,x\nb,x\n", ["a", "b"], "each slide counts as a patient"),
    ],
)
def test_patients_without_a_setting(read, table, patients, note):
    cohort = read(table)
    assert [case.patient_id for case in cohort.cases.values()] == patients
    assert note in cohort.notes[0]


def test_a_patient_table(read, tmp_path):
    slides, patients = "FILENAME,PATIENT\na,P1\nb,P1\nc,P2\n", tmp_path / "p.tsv"
    patients.write_text("case_id\tlabel\nP1\tx\nP9\ty\n")
    cohort = read(slides, patients=patients)
    assert outcomes(cohort) == {"a": Outcome("x"), "b": Outcome("x")}
    assert "'P2' is not in" in cohort.unlabelled["c"]
    patients.write_text("case_id\tlabel\nP1\tx\nP1\ty\n")
    with pytest.raises(InputError, match=r"line 3.*'y' but .*line 2.*'x'"):
        read(slides, patients=patients)


@pytest.mark.parametrize(("limit", "value"), [("MAX_TABLE_BYTES", 50), ("MAX_TABLE_ROWS", 2)])
def test_limits(read, monkeypatch, limit, value):
    monkeypatch.setattr(tables, limit, value)
    with pytest.raises(InputError, match=f"limit of {value}"):
        read(CLEAN)


def test_public_slide_tables(read, shared):
    folder = shared / "tables"
    kather = read(
        folder / "kather_clini_slide/TCGA-CRC-DX_SLIDE.csv",
        LABEL | {"label": "braf_driver"},
        patients=folder / "kather_clini_slide/TCGA-CRC-DX_CLINI.xlsx",
    )
    assert kather.classes == ("DRIVER", "NODRIVER")
    assert kather.cases["TCGA-3L-AA1B-01Z-00-DX1"].outcome.label == "DRIVER"
    task = {"type": "survival", "time": "survival_months", "censored": "censorship"}
    first = next(iter(read(folder / "survpath_coadread/tcga_coadread.csv", task).cases.values()))
    assert (first.patient_id, first.outcome.event) == ("TCGA-4N-A93T", False)
    c16 = read(
        folder / "dgr_mil/c16/test_offical.csv", LABEL | {"label": "bag_label"}, slide="subject_id"
    )
    assert (len(c16.cases), c16.cases["test_033"].outcome.label) == (129, "1")
    lung = read(folder / "dgr_mil/tcga/fold0_testing.csv", LABEL | {"label": "1"}, slide="0")
    assert lung.cases["TCGA-55-7284-01Z-00-DX1"].patient_id == "TCGA-55-7284"


@pytest.mark.parametrize(
    ("name", "patient", "time", "event", "expected"),
    [
        ("cbioportal/data_clinical_patients.txt", "TCGA-A1-A0SK", "OS_MONTHS", "OS_STATUS", 31.77),
        ("tcga_cdr/outcome.xlsx", "TCGA-OR-A5J1", "OS.time", "OS", 1355),
        (
            *("gdc_clinical.csv", "TCGA-97-8174"),
            *(["days_to_death", "days_to_last_follow_up"], "vital_status", 164),
        ),
    ],
)
def test_public_patient_tables(read, shared, name, patient, time, event, expected):
    task = {"type": "survival", "time": time, "event": event}
    table = f"slide_id\n{patient}-01Z-00-DX1\n"
    cohort = read(table, task, patients=shared / "tables" / name, sheet="TCGA-CDR")
    assert list(outcomes(cohort).values()) == [Outcome(time=expected, event=True)]


def test_times_for_the_dead_alone_are_refused(read, shared):
    task = {"type": "survival", "time": "days_to_death", "event": "vital_status"}
    with pytest.raises(InputError, match="only patients with an event have a time"):
        read(shared / "tables/gdc_clinical.csv", task, slide="case_submitter_id")
