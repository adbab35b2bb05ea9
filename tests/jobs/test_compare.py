import json
import shutil
from pathlib import Path

import pytest

from gigamil.data.errors import InputError
from gigamil.jobs import run
from gigamil.jobs.compare import compare_runs
from gigamil.models.resampling import holm
from support.cohorts import feature_cohort, read_table, write_table

# An apostrophe goes before some of these, which would move them among the bootstrap's patients.
PATIENTS = ("=P{}", "0{}", "@{}", "-x{}", "{}", "+{}")
TASKS = {
    "classes": {"type": "classification"},
    "survival": {"type": "survival", "event": "event"},
}


@pytest.fixture
def finish(tmp_path, without_ray):
    """Runs a cohort of patients with two slides each, whose outcomes are hard to tell."""
    config = feature_cohort(tmp_path, 48)
    config |= {"name": "trial", "store": str(tmp_path / "store"), "train": {"epochs": 1}}
    config["models"] = [{"name": "abmil", "id": name, "width": len(name)} for name in ("a", "bb")]
    table = Path(config["cohort"]["table"])
    rows = read_table(table)
    for number, row in enumerate(rows):
        patient = number // 2
        row |= {"patient_id": PATIENTS[patient % 6].format(patient), "time": 1 + patient}
        row |= {"label": "=high" if patient % 2 else "low", "event": int(patient % 5 > 0)}

    def finish(output, *overrides, edit=lambda rows: rows, task="classes"):
        write_table(table, edit([dict(row) for row in rows]))
        run(config | {"output": str(tmp_path / output), "task": TASKS[task]}, overrides)
        return str(tmp_path / output)

    return finish


@pytest.mark.parametrize("task", TASKS)
def test_runs_on_the_same_patients_are_paired_as_a_run_pairs_its_own(finish, task, tmp_path, capfd):
    first = finish("old/out", task=task)
    changes = ("cv.seeds=[1]", "cv.folds=3", "models.1.width=3")
    second = finish("new/out", *changes, task=task, edit=lambda rows: rows[1:])
    capfd.readouterr()
    compare_runs([first, f"{second}/results"], str(tmp_path / "pairs.csv"))

    pairs, printed = read_table(tmp_path / "pairs.csv"), capfd.readouterr().out
    assert len(pairs) == 6
    assert [float(pair["p_holm"]) for pair in pairs] == holm([float(pair["p"]) for pair in pairs])
    means = {}
    for name, pair in {"old/out": pairs[0], "new/out": pairs[-1]}.items():
        summary = json.loads((tmp_path / name / "results" / "summary.json").read_text())
        (own,) = summary["comparisons"]["pairs"]
        assert (pair["first_run"], pair["second_run"], pair["second"]) == (name, name, "bb")
        found = [float(pair[column]) for column in ("difference", "p", "low", "high")]
        assert found == pytest.approx([own["difference"], own["p"], *own["interval"]], abs=1e-9)
        assert 0 < own["p"] < 1
        figure = summary["models"]["a"]["metrics"][pair["metric"]]
        assert "{:.3f} ({:.3f} to {:.3f})".format(figure["mean"], *figure["interval"]) in printed
        means[name] = figure["mean"]
    assert float(pairs[1]["difference"]) == pytest.approx(means["old/out"] - means["new/out"])
    settings = printed.split("Settings that differ\n")[1].split("\n\n")[0].splitlines()
    assert [" ".join(line.split()) for line in settings[1:]] == [
        "cv.folds 2 3",
        "cv.seeds [0] [1]",
        "bb: width 2 3",
    ]
    assert "not every run has s00" in printed


def test_what_cannot_be_paired_is_shown_and_refused(finish, tmp_path, capfd):
    def relabel(rows):
        return [row | {"label": "low"} if row["patient_id"] == "01" else row for row in rows]

    first, target = finish("first"), tmp_path / "pairs.csv"
    cut = shutil.copytree(first, tmp_path / "cut") / "results" / "predictions.csv"
    cut.write_text("\n".join(cut.read_text().splitlines()[:30]))
    refused = {
        finish("fewer", edit=lambda rows: rows[2:]): r"patients differ, with 1 only in first \(=P0",
        finish("relabelled", edit=relabel): r"different outcomes \(01\)",
        finish("survival", task="survival"): "the classes =high, low and the other survival",
        f"{first}/results": "given twice",
        str(tmp_path / "cut"): "different models or folds",
        str(tmp_path / "store"): "give a finished run's output",
        "https://example.org/run": "should be a path or s3://",
    }
    capfd.readouterr()
    for other, cause in refused.items():
        with pytest.raises(InputError, match=cause):
            compare_runs([first, other], str(target))
    printed = capfd.readouterr().out
    assert "c_index" in printed and "fewer" in printed
    assert "Holm" not in printed and not target.exists()
