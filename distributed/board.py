"""The actor between the driver and the training workers. It starts without importing torch."""

from dataclasses import dataclass, field


@dataclass
class Standing:
    epochs: dict[int, int] = field(default_factory=dict)
    """Epochs done, by job."""
    finished: set[int] = field(default_factory=set)
    error: Exception | None = None


class Board:
    """Hands out the folds, collects their progress, and is where a fold's workers meet."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._standing = jobs, Standing()
        self._start = ""
        self._waiting: list[int] = []
        self._notes: dict[str, bytes] = {}

    def take(self, start: str) -> int | None:
        """`start` names the worker group; a new one inherits all that is unfinished."""
        if start != self._start:
            self._start = start
            unfinished = set(range(self._jobs)) - self._standing.finished
            self._waiting = sorted(unfinished, key=lambda j: (j not in self._standing.epochs, j))
        return self._waiting.pop(0) if self._waiting and not self._standing.error else None

    def note_epoch(self, job: int, epoch: int) -> None:
        self._standing.epochs[job] = epoch

    def note_end(self, job: int, error: Exception | None) -> None:
        if error:
            self._standing.error = self._standing.error or error
        else:
            self._standing.finished.add(job)

    def standing(self) -> Standing:
        return self._standing

    def post(self, key: str, value: bytes) -> None:
        self._notes[key] = value

    def read(self, key: str) -> bytes | None:
        return self._notes.get(key)

    def add(self, key: str, amount: int) -> int:
        total = int(self._notes.get(key, 0)) + amount
        self._notes[key] = str(total).encode()
        return total
