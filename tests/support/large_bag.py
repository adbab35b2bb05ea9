"""Prints the peak GB of selecting from, training on and predicting a 400,000 × 1,024 bag."""

import json
import re
import sys
from pathlib import Path

import h5py
import numpy as np
import torch

from gigamil.data.bags import FeatureFile
from gigamil.data.outcomes import Outcome
from gigamil.data.store import Entry
from gigamil.distributed.worker import prepare_worker
from gigamil.models.mil import DGRMILConfig, Sizes
from gigamil.models.recipe import TrainConfig
from gigamil.models.sp_lnpl import select_key_instances
from gigamil.models.training import Example, FoldJob, train_fold
from support.folds import TASKS, PlainEngine

TILES, WIDTH = 400_000, 1024
folder, peaks = Path(sys.argv[1]), {}


def note_peak(name):
    kilobytes = re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    peaks[name] = round(int(kilobytes) * 1024 / 1e9, 1)
    Path("/proc/self/clear_refs").write_text("5")


def example(name, tiles):
    with h5py.File(folder / name, "w") as file:
        file["features"] = np.random.default_rng(0).random((tiles, WIDTH), np.float32)
    return Example(FeatureFile(name, folder / name), tiles, Outcome("a"))


prepare_worker()
torch.set_num_threads(2)
large, small = example("large.h5", TILES), example("small.h5", 9)
features = large.bag.load().features
# Larger groups than the default take the same memory in a fraction of the time.
select_key_instances(features, features[:, 0], super_patch=1000)
del features
note_peak("select")
model, roles = DGRMILConfig(), {"train": [large], "val": [small], "test": [small]}
recipe, task = model.training(TrainConfig(epochs=1)), TASKS["two classes"]
job = FoldJob(Entry(folder / "fold"), "", model, Sizes(WIDTH, 2), recipe, task, (0, 0), roles)
# After its one epoch, the fold scores its training bag whole.
train_fold(job, PlainEngine, torch.device("cpu"), lambda _: note_peak("train"))
note_peak("predict")
(folder / "large.h5").unlink()
print(json.dumps(peaks))
