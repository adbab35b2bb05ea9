"""One fold to train, without the stages before it."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch

from gigamil.data.bags import Selection
from gigamil.data.features import Bag
from gigamil.data.outcomes import Outcome
from gigamil.data.store import Entry, read_arrays
from gigamil.distributed.local import LOCAL_SETTINGS
from gigamil.models.mil import MILModel, ModelConfig, Output, Sizes
from gigamil.models.recipe import TrainConfig
from gigamil.models.tasks import Classification, Survival
from gigamil.models.training import WEIGHTS_NAME, Example, FoldJob

TASKS = {
    "two classes": Classification(("a", "b")),
    "three classes": Classification(("a", "b", "c")),
    "survival": Survival((1, 2, 3, 4), 2.5),
}


class PlainEngine:
    """What DeepSpeed must equal."""

    device = torch.device("cpu")

    def __init__(self, objective, optimizer, zero_stage):
        self.objective, self.optimizer = objective, optimizer

    def __call__(self, *inputs):
        return self.objective(*inputs)

    def descend(self, loss, rate):
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()


class TwoWays(MILModel):
    """Its gradients are ready in an order that depends on the bag."""

    def __init__(self, sizes):
        super().__init__(sizes)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(6, 6) for _ in range(2))

    def forward(self, bags):
        logits = []
        for features, count in zip(bags.features_BND, bags.tile_counts(), strict=True):
            first, second = self.layers[:: 1 if count % 2 else -1]
            logits.append(second(first(features[:count].mean(0)))[:2])
        return Output(torch.stack(logits), None, None)


class TwoWaysConfig(ModelConfig):
    def build(self, sizes):
        return TwoWays(sizes)


def fold_job(folder, model, kind="two classes", **train):
    rng, task, examples = np.random.default_rng(0), TASKS[kind], []
    for number in range(35):
        index, tiles = number % task.outputs, 4 + number % 9
        features = rng.normal(size=(tiles, 6)).astype("f4")
        features[:3, index] += 6
        stored = Selection(Entry(folder / f"bag{number}-{kind}"))
        stored.save(Bag(features, scores=features[:, 1].copy()), np.arange(tiles))
        outcome = (
            Outcome(time=index + 1, event=True) if kind == "survival" else Outcome("abc"[index])
        )
        examples.append(Example(stored, tiles, outcome, f"site {number % 5}"))
    roles = {"train": examples[:23], "val": examples[23:29], "test": examples[29:]}
    sizes, recipe = Sizes(6, task.outputs, task.groups, 12), model.training(TrainConfig(**train))
    return FoldJob(Entry(folder / "fold"), "a fold", model, sizes, recipe, task, (0, 0), roles)


def weights_of(entry):
    return read_arrays(entry.folder / WEIGHTS_NAME)


def train_in_two_processes(jobs, folder):
    (folder / "jobs").write_bytes(pickle.dumps(jobs))
    command = [sys.executable, "-P", Path(__file__).with_name("teammate.py"), folder]
    team = [subprocess.Popen([*command, rank], env=os.environ | LOCAL_SETTINGS) for rank in "01"]
    try:
        assert [each.wait(300) for each in team] == [0, 0]
    finally:
        for each in team:
            each.kill()
