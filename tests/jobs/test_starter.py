import re
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from PIL import Image

from gigamil.data.cohort import read_cohort
from gigamil.data.errors import InputError, Problems
from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.jobs.cli import main
from gigamil.jobs.config import load_config
from gigamil.jobs.starter import write_starter
from support.cohorts import feature_cohort, write_table

COUNT = 12


@pytest.fixture
def start(tmp_path, capsys):
    """From columns, each a cycle of values, to the config, its cohort and what is to confirm."""
    (tmp_path / "bags").mkdir()
    for number in range(COUNT):
        (tmp_path / "bags" / f"{number:03}.h5").touch()

    def start(columns=None, table=None, folder="bags"):
        if columns:
            columns = {"scan": [f"{n:03}" for n in range(COUNT)]} | columns
            rows = [{k: v[n % len(v)] for k, v in columns.items()} for n in range(COUNT)]
            table = write_table(tmp_path / "table.csv", rows)
        out = tmp_path / "configs" / "run.yaml"
        write_starter(tmp_path / folder, table, out)
        config, problems = load_config(out), Problems()
        cohort = read_cohort(config.cohort, config.task, problems)
        doubts = re.findall(r"^- (\w+):", capsys.readouterr().out, re.MULTILINE)
        assert not problems and out.read_text().count("CONFIRM:") == len(doubts)
        return config, cohort, doubts

    return start


def test_the_next_command_passes_and_each_alternative_loads(tmp_path, monkeypatch, capsys):
    (tmp_path / "my data").mkdir()
    feature_cohort(tmp_path / "my data")
    monkeypatch.chdir(tmp_path / "my data")
    arguments = ["init", "features", "cohort.csv", "--out", "../first try.yaml"]
    assert main(arguments) == 0
    printed, written = capsys.readouterr().out, Path(arguments[-1]).read_text()
    assert "Is it the classes in 'label'? The table could also give survival by 'event'" in printed
    assert "# normal 12, tumor 12" in written and str(tmp_path) not in written
    assert main(shlex.split(printed.partition("Next: gigamil ")[2])) == 0
    config = load_config(arguments[-1])
    assert (config.cohort.split, config.task.positive) == ("split", "tumor")
    hints = [f"{k}={v}" for k, v in re.findall(r"^# (\w+): (\{.*)", written, re.MULTILINE)]
    changed = load_config(arguments[-1], hints)
    assert (changed.task.event, changed.weak.method) == ("event", "probe")
    assert main(arguments) == 2 and Path(arguments[-1]).read_text() == written


DAYS, PATIENTS = (
    list(range(10, 22)),
    {"Case No": list("abcdefghijkl"), "patient_age": range(50, 62)},
)


@pytest.mark.parametrize(
    ("columns", "task", "doubts"),
    [
        ({"label": ["no", "yes"]}, {"positive": "yes"}, []),
        ({"label": ["tumor", "non tumor"]}, {"positive": "tumor"}, []),
        ({"sex": "MF", "Diagnosis": "AB"}, {"label": "Diagnosis"}, ["task", "positive"]),
        ({"er": "+-"}, {"classes": ("+", "-"), "positive": "+"}, ["task", "classes"]),
        ({"label": "aaaaabbbbbbc"}, {"classes": ("a", "b")}, ["classes", "positive"]),
        ({"os_days": DAYS, "os_event": "01"}, {"event": "os_event"}, []),
        ({"time": DAYS, "status": "01"}, {"event": "status"}, ["event"]),
        ({"months": DAYS, "Censorship": "01"}, {"censored": "Censorship"}, ["censored"]),
        (
            {"PFI": "01", "PFI.time": DAYS, "OS": ["Dead", "Alive"], "OS.time": DAYS},
            {"event": "OS", "time": ("OS.time",)},
            ["task"],
        ),
        (
            {"vital_status": ["Dead", "Alive"], "days_to_birth": DAYS}
            | {"days_to_death": [1, "'--", 2, "'--", 3, "'--"], "days_to_last_follow_up": DAYS},
            {"time": ("days_to_death", "days_to_last_follow_up")},
            [],
        ),
    ],
)
def test_the_task_is_found_and_doubts_are_named(start, columns, task, doubts):
    config, cohort, asked = start(PATIENTS | columns)
    assert {key: getattr(config.task, key) for key in task} == task
    assert asked == ["patient", *doubts] and len(cohort.cases) >= COUNT - 1
    assert (config.cohort.slide, config.cohort.patient) == ("scan", "Case No")


@pytest.mark.parametrize("odd", ["null", "a: b #c", "x\noutput: y", "x\u2028y\x85z", "*é'\"\\"])
def test_users_text_stays_text(start, odd):
    columns = {"slide": [f"{n:03}" for n in range(COUNT)], odd: [f"{odd}!", "010"]}
    config, cohort, _ = start(columns | {f"other {odd}": [f"{odd}?", "b"]})
    assert config.task.label == odd and len(cohort.classes) == 2 and "010" in cohort.classes
    assert config.output.name == "run"


def test_the_sheet_that_names_the_files_is_taken(start, tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on the study"])
    sheet = book.create_sheet("2024")
    for row in [["Cohort"], [], ["WSI", "class"], *([f"{n:03}", n % 2] for n in range(COUNT))]:
        sheet.append(row)
    book.save(tmp_path / "book.xlsx")
    config, cohort, doubts = start(table=tmp_path / "book.xlsx")
    assert (config.cohort.sheet, cohort.classes, doubts) == ("2024", ("0", "1"), ["patient"])


def test_slides_resolutions_are_sampled(start, tmp_path):
    (folder := tmp_path / "slides").mkdir()
    pixels = draw_slide(256, False, np.random.default_rng(0))
    write_svs(folder / "000.svs", pixels, 0.25)
    write_svs(folder / "001.svs", pixels, 0.92)
    Image.fromarray(pixels).save(folder / "002.png")
    (folder / "003.svs").write_text("cut short")
    config, _, doubts = start({"label": "01"}, folder="slides")
    assert (config.tiling.mpp, config.tiling.slide_mpp) == (1.0, None)
    assert doubts == ["slide", "patient", "task", "mpp", "slide_mpp", "slides"]
    assert "1 at 0.25, 1 at 0.92" in (tmp_path / "configs" / "run.yaml").read_text()


def test_files_that_cannot_be_told_are_refused(start, tmp_path):
    with pytest.raises(InputError, match=r"no column names the files .* 000\.h5"):
        start({"scan": "xy"})
    (tmp_path / "bags" / "000.pt").touch()
    with pytest.raises(InputError, match="'000' fits 2 files"):
        start({"label": "01"})
    with pytest.raises(InputError, match="no such file"):
        start(table=tmp_path / "absent.csv")
    assert not (tmp_path / "configs").exists()


@pytest.mark.parametrize("text", ["cohort:\n\ttable: a.csv\n", "name:\xa0a\noutput: b\n"])
def test_an_edit_with_odd_spaces_is_explained(tmp_path, text):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(InputError, match=r"line 2: .*use plain spaces"):
        load_config(tmp_path / "run.yaml")


def test_two_configs_never_share_an_output(tmp_path):
    feature_cohort(tmp_path)
    (tmp_path / "runs" / "cohort").mkdir(parents=True)
    for name, output in (("config", "cohort-2"), ("lung", "lung")):
        write_starter(tmp_path / "features", tmp_path / "cohort.csv", tmp_path / f"{name}.yaml")
        assert load_config(tmp_path / f"{name}.yaml").output == tmp_path / "runs" / output
