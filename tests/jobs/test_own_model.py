import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from gigamil.data.errors import InputError
from gigamil.jobs.carried import carried_text
from gigamil.jobs.config import load_config
from gigamil.jobs.planning import make_plan
from gigamil.models.mil import config_class
from gigamil.models.training import train_fold
from support.cohorts import feature_cohort
from support.folds import PlainEngine, fold_job, weights_of

MODEL = """\
from torch import nn

import lab.parts
from gigamil.models.mil import BagOutput, BagwiseModel, ModelConfig

from . import parts


class Softmax(BagwiseModel):
    def __init__(self, sizes, sharpness):
        super().__init__(sizes)
        assert parts is lab.parts
        self.tiles, self.sharpness = nn.Linear(sizes.features, sizes.outputs), sharpness

    def forward_bag(self, features, microns):
        from lab.late import SCALE

        logits = self.tiles(features)
        attention = parts.weigh(self.sharpness * logits)
        return BagOutput(SCALE * (attention @ logits)[0], attention)


class SoftmaxConfig(ModelConfig):
    recipe = {"learning_rate": 0.05}
    sharpness: float = 1

    def build(self, sizes):
        return Softmax(sizes, self.sharpness)
"""
FILES = {
    "model.py": MODEL,
    "parts.py": "def weigh(logits):\n    return logits.amax(1).softmax(0)[None]\n",
    "late.py": "SCALE = 1\n",
    "__init__.py": "import lab.parts\n",
    "unused.py": "",
}
NAME = "lab.model:SoftmaxConfig"
WORKER = """
import pickle, sys, torch
from gigamil.models.training import train_fold
from support.folds import PlainEngine
torch.set_num_threads(1)
train_fold(pickle.load(sys.stdin.buffer), PlainEngine, torch.device("cpu"))
"""


@pytest.fixture
def load(tmp_path):
    (tmp_path / "lab").mkdir()
    for name, text in FILES.items():
        (tmp_path / "lab" / name).write_text(text)

    def load(*models):
        least = {"output": "out", "cohort": {"table": "t.csv", "slides": "s"}}
        tree = least | {"task": {"type": "classification"}, "models": list(models)}
        (tmp_path / "c.yaml").write_text(yaml.safe_dump(tree))
        return load_config(tmp_path / "c.yaml")

    return load


def test_it_trains_in_a_process_that_cannot_see_its_files(load, tmp_path):
    (model,) = load({"name": NAME, "sharpness": 2}).models
    assert (model.label, model.sharpness) == ("SoftmaxConfig", 2)
    here, there = (
        fold_job(tmp_path / place, model, preset="paper", epochs=4) for place in ("here", "there")
    )
    shutil.rmtree(tmp_path / "lab")
    command, tests = [sys.executable, "-c", WORKER], Path(__file__).parents[1]
    subprocess.run(command, input=pickle.dumps(there), cwd=tests, check=True)
    train_fold(here, PlainEngine, torch.device("cpu"))
    assert there.entry.record()["history"][-1]["val_loss"] < 0.2
    assert (weights_of(here.entry)["tiles.weight"] == weights_of(there.entry)["tiles.weight"]).all()


def test_an_edit_to_any_imported_file_changes_the_key_and_the_code(load, tmp_path):
    before = load(NAME).models[0]
    (tmp_path / "lab" / "unused.py").write_text("A = 1")
    assert load(NAME).models[0].model_dump() == before.model_dump()
    assert config_class(NAME, tmp_path)(**before.model_dump()).label == before.label
    (tmp_path / "lab" / "late.py").write_text("SCALE = 0\n")
    after = load(NAME).models[0]
    assert after.model_dump() != before.model_dump()
    for place, model, learns in (("a", after, False), ("b", before, True)):
        job = fold_job(tmp_path / place, model, epochs=1)
        train_fold(job, PlainEngine, torch.device("cpu"))
        assert job.entry.arrays()["test"].any() == learns
    with pytest.raises(ValueError, match="has changed"):
        config_class(NAME, tmp_path)(**before.model_dump())


def test_an_installed_package_has_the_same_key_wherever_the_config_is(load, tmp_path, monkeypatch):
    config = load({"name": NAME, "sharpness": 3})
    (tmp_path / "site").mkdir()
    shutil.move(tmp_path / "lab", tmp_path / "site")
    monkeypatch.syspath_prepend(tmp_path / "site")
    carried = load_config(yaml.safe_load(carried_text(config)))
    assert carried.models[0].model_dump() == config.models[0].model_dump()


@pytest.mark.parametrize(
    ("model", "parts", "message"),
    [
        ("lab.modle:SoftmaxConfig", "", "no module 'lab.modle' in .* beside the config"),
        ("lab/model.py:SoftmaxConfig", "", "write MODULE:CLASS"),
        ("lab.model.SoftmaxConfig", "", "your own as MODULE:CLASS"),
        ("lab.model:Softmax", "", "did you mean 'SoftmaxConfig'"),
        ("lab.model:ModelConfig", "", "no ModelConfig with a build method"),
        ({"name": NAME, "sharpnes": 1}, "", "did you mean 'sharpness'"),
        (NAME, "\ndef (", r"parts.py, line 2: invalid syntax"),
        (NAME, "\n\nimport absent_library", r"parts.py, line 3: ModuleNotFoundError"),
    ],
)
def test_mistakes_are_named(load, tmp_path, model, parts, message):
    (tmp_path / "lab" / "parts.py").write_text(parts)
    with pytest.raises(InputError, match=f"models.0: .*{message}"):
        load(model)


def test_baselines_run_only_when_named_and_say_what_they_do_without_places(tmp_path):
    tree = feature_cohort(tmp_path) | {"models": None}
    assert [model.name for model in make_plan(load_config(tree)).models] == ["tod_mil", "dgr_mil"]
    for overrides, said in (([], True), (["tiling.slide_mpp=0.5"], False)):
        plan = make_plan(load_config(tree, ["models=[abmil, patch_gcn]", *overrides]))
        assert any("patch_gcn links their tiles by" in note for note in plan.cohort.notes) == said
