"""A fold's state between two epochs, in one file. Going on from it changes no result."""

import json
import math
import time
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from gigamil.data.paths import remove_file
from gigamil.data.store import Arrays, Entry, read_arrays, write_arrays
from gigamil.models.team import Team

CHECKPOINT_NAME = "checkpoint.safetensors"
# Checkpoints are at least this far apart, and take at most this share of the time.
SECONDS_BETWEEN, TIME_SHARE = 3.0, 0.01


@dataclass
class Progress:
    history: list[dict[str, float]] = field(default_factory=list)
    """A record for each finished epoch."""
    best_epoch: int = -1
    best_state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_loss(self) -> float:
        return self.history[self.best_epoch]["val_loss"] if self.best_state else math.inf


class Checkpoints:
    def __init__(self, entry: Entry, team: Team, sharded: bool) -> None:
        """`sharded`: each worker holds a part of the optimizer's state, as with ZeRO 1 and 2."""
        self._path, self._team, self._sharded = entry.folder / CHECKPOINT_NAME, team, sharded
        self._own = f"optimizer{team.rank if sharded else 0}/"
        self._due = time.monotonic() + SECONDS_BETWEEN
        self._found = team.leaders(self._read() if team.leads else {})

    def _read(self) -> Arrays:
        try:
            return read_arrays(self._path)
        except FileNotFoundError:
            return {}

    def restore_model(self, model: nn.Module) -> Progress:
        """Comes before the engine is made, which keeps a copy of the weights."""
        if not self._found:
            return Progress()
        model.load_state_dict(self._under("model/"))
        history, best_epoch = json.loads(self._found["progress"].tobytes())
        return Progress(history, best_epoch, self._under("best/"))

    def restore_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        saved = optimizer.state_dict()
        for name, value in self._under(self._own).items():
            index, _, part = name.partition("/")
            saved["state"].setdefault(int(index), {})[part] = value
        if self._found:
            optimizer.load_state_dict(saved)
        self._found = {}

    def save_if_due(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress
    ) -> None:
        start = time.monotonic()
        if not self._team.leaders(start >= self._due):
            return
        own = {
            f"{self._own}{index}/{part}": value.cpu()
            for index, state in optimizer.state_dict()["state"].items()
            for part, value in state.items()
            if value is not None
        }
        tensors = {f"model/{name}": value for name, value in model.state_dict().items()}
        tensors |= {f"best/{name}": value for name, value in progress.best_state.items()}
        for part in self._team.gather(own) if self._sharded else [own]:
            tensors |= part
        if self._team.leads:
            text = json.dumps([progress.history, progress.best_epoch]).encode()
            arrays = {name: value.cpu().numpy() for name, value in tensors.items()}
            write_arrays(self._path, arrays | {"progress": np.frombuffer(text, np.uint8)})
        end = time.monotonic()
        self._due = end + max(SECONDS_BETWEEN, (end - start) / TIME_SHARE)

    def discard(self) -> None:
        remove_file(self._path)

    def _under(self, prefix: str) -> dict[str, Tensor]:
        return {
            name.removeprefix(prefix): torch.tensor(value)
            for name, value in self._found.items()
            if name.startswith(prefix)
        }
