"""How a fold's workers find each other. torch's own TCP store would listen on all interfaces."""

import time
from collections.abc import Sequence
from typing import Any

import ray
import torch.distributed as dist

PATIENCE_SECONDS = 600


class BoardStore(dist.Store):
    def __init__(self, board: Any, team: str) -> None:
        super().__init__()
        self._board, self._team = board, team

    def set(self, key: str, value: Any) -> None:
        ray.get(self._board.post.remote(self._team + key, value))

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while (value := self._read(key)) is None:
            if time.monotonic() > deadline:
                raise dist.DistStoreError("the fold's other workers did not come")
            time.sleep(0.02)
        return value

    def add(self, key: str, value: int) -> int:
        return ray.get(self._board.add.remote(self._team + key, value))

    def check(self, keys: Sequence[str]) -> bool:
        return all(self._read(key) is not None for key in keys)

    def wait(self, keys: Sequence[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)

    def _read(self, key: str) -> bytes | None:
        return ray.get(self._board.read.remote(self._team + key))
