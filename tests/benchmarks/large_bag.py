"""Peak memory on a bag of 400,000 tiles, each job in a process of its own.

large_bag.py [WIDTH]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

TILES = 400_000
JOBS = ("select", "predict", "train")


def write_bag(path, width):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        file["features"] = rng.random((TILES, width), np.float32)


def work(job, path):
    import torch

    from gigamil.data.features import read_bag
    from gigamil.models.hardware import prepare_worker
    from gigamil.models.mil import Bags, DGRMILConfig, Sizes
    from gigamil.models.recipe import TrainConfig
    from gigamil.models.sp_lnpl import select_key_instances

    prepare_worker()
    bag, start = read_bag(Path(path)), time.perf_counter()
    model = DGRMILConfig().build(Sizes(bag.features.shape[1], 2))
    if job == "select":
        select_key_instances(bag.features, bag.features[:, 0])
    elif job == "predict":
        with torch.no_grad():
            assert model.eval()(Bags.of([bag])).attention_BQN.shape[-1] == TILES
    else:
        sample = bag.take(np.arange(TrainConfig().max_tiles))
        model(Bags.of([sample])).logits_BC.sum().backward()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{job:<8}{gigabytes:.1f} GB, {time.perf_counter() - start:.0f} s")


if len(sys.argv) == 3:
    work(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as scratch:
        write_bag(f"{scratch}/bag.h5", int(sys.argv[1]) if sys.argv[1:] else 1024)
        for each in JOBS:
            subprocess.run([sys.executable, __file__, each, f"{scratch}/bag.h5"], check=True)
