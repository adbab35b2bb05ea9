"""The time that each stage has taken for an output, which a rerun must not lose."""

import json
from collections import Counter
from collections.abc import Mapping

from gigamil.data.paths import AnyPath
from gigamil.data.store import write_json

SECONDS_NAME = ".seconds.json"


class Timesheet:
    def __init__(self, output: AnyPath, seconds: Mapping[str, float]) -> None:
        """`seconds` are this run's, and grow as it goes."""
        self._path, self._seconds = output / SECONDS_NAME, seconds
        self._earlier = json.loads(self._path.read_bytes()) if self._path.exists() else {}

    def total(self) -> dict[str, float]:
        total = Counter(self._earlier)
        total.update(self._seconds)
        return dict(total)

    def save(self) -> None:
        if self._seconds:
            write_json(self._path, self.total())
