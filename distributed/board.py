"""The actor between the driver and the training workers. It starts without importing torch."""

from dataclasses import dataclass, field

from gigamil.data.errors import InputError


@dataclass
class Standing:
    epochs: dict[int, int] = field(default_factory=dict)
    """Epochs done, by job."""
    finished: set[int] = field(default_factory=set)
    error: InputError | None = None


class Board:
    """Hands out the folds, and collects their progress."""

    def __init__(self, jobs: int) -> None:
        self._jobs, self._standing = jobs, Standing()
        self._start = ""
        self._waiting: list[int] = []

    def take(self, start: str) -> int | None:
        """`start` names the worker group; a new one inherits all that is unfinished."""
        if start != self._start:
            self._start = start
            self._waiting = [job for job in range(self._jobs) if job not in self._standing.finished]
        return self._waiting.pop(0) if self._waiting and not self._standing.error else None

    def note_epoch(self, job: int, epoch: int) -> None:
        self._standing.epochs[job] = epoch

    def note_end(self, job: int, error: InputError | None) -> None:
        if error:
            self._standing.error = error
        else:
            self._standing.finished.add(job)

    def standing(self) -> Standing:
        return self._standing
