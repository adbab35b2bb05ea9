"""One of two processes that train the pickled folds together. Each fold is stopped once."""

import contextlib
import pickle
import sys
from pathlib import Path

import torch

from gigamil.distributed.engine import DeepSpeedEngine, join_process_group
from gigamil.models import checkpoints
from gigamil.models.training import train_fold


def stop_in_the_second(epoch):
    if epoch == 2:
        raise InterruptedError


sys.path.append(str(Path(__file__).parents[1]))
folder, rank, cpu = Path(sys.argv[1]), int(sys.argv[2]), torch.device("cpu")
checkpoints.SECONDS_BETWEEN = 0
torch.set_num_threads(1)
join_process_group(cpu, torch.distributed.FileStore(str(folder / "meeting"), 2), rank, 2)
for job in pickle.loads((folder / "jobs").read_bytes()):
    with contextlib.suppress(InterruptedError):
        train_fold(job, DeepSpeedEngine, cpu, stop_in_the_second)
    train_fold(job, DeepSpeedEngine, cpu)
