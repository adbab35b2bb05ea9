"""The package as users get it: built from a git URL, and run outside the checkout."""

import csv
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = ("data", "distributed", "jobs", "models")


def call(*command, folder):
    clean = {k: v for k, v in os.environ.items() if k not in ("PYTHONPATH", "VIRTUAL_ENV")}
    done = subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("wheel")
    git = ["git", "--git-dir", folder / "clone" / ".git", "--work-tree", ROOT]
    call("git", "init", "clone", folder=folder)
    call(*git, "add", "--all", folder=ROOT)
    call(*git, "-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All", folder=ROOT)
    url = f"git+{(folder / 'clone').as_uri()}"
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", url, folder=folder)
    return next(folder.glob("gigamil-*.whl"))


def test_it_holds_every_source_file_and_the_licence(wheel):
    names = set(zipfile.ZipFile(wheel).namelist())
    files = [path for name in SOURCES for path in (ROOT / name).rglob("*.*")]
    sources = {f"gigamil/{path.relative_to(ROOT)}" for path in files if path.suffix != ".pyc"}
    assert {name for name in names if ".dist-info/" not in name} == sources
    assert any(name.endswith("/LICENSE") for name in names)


@pytest.mark.timeout(2400)
def test_the_demo_runs_and_predicts_in_a_clean_environment(wheel, tmp_path):
    call(sys.executable, "-m", "venv", "env", folder=tmp_path)
    call("env/bin/pip", "install", "-c", ROOT / "constraints.txt", wheel, folder=tmp_path)
    assert "tod_mil" in call("env/bin/gigamil", "demo", folder=tmp_path)
    predict = ["predict", "demo/run/models/tod_mil", "demo/slides/slide_00.svs", "--out", "new"]
    call("env/bin/gigamil", *predict, "--heatmaps", folder=tmp_path)
    (row,) = csv.DictReader((tmp_path / "new" / "predictions.csv").read_text().splitlines())
    assert float(row["prob_tumor"]) > 0.5
