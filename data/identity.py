"""What makes two input files the same input."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from gigamil.data.paths import AnyPath, read_ranges, stamp
from gigamil.data.store import digest, write_json

MEMORY_NAME = "identities.json"
HEADER_BYTES = 1 << 18
SAMPLES, SAMPLE_BYTES = 32, 1 << 14
HASHED_WHOLE_UP_TO = 1 << 22


def hash_whole(path: AnyPath) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _hash_sampled(path: AnyPath) -> str:
    size = path.stat().st_size
    if size <= HASHED_WHOLE_UP_TO:
        return hash_whole(path)
    starts = ((size - SAMPLE_BYTES) * sample // SAMPLES for sample in range(1, SAMPLES + 1))
    blocks = read_ranges(path, [(0, HEADER_BYTES), *((start, SAMPLE_BYTES) for start in starts)])
    return hashlib.sha256(b"".join([f"{size}:".encode(), *blocks])).hexdigest()


class Identities:
    """Content hashes of files, remembered for as long as their stat or ETag is unchanged."""

    def __init__(self, memory: AnyPath) -> None:
        self.memory = memory
        self._known: dict[str, list[str]] = (
            json.loads(memory.read_bytes()) if memory.exists() else {}
        )

    def sampled(self, files: Sequence[AnyPath]) -> str:
        """For slides: the size, the header and blocks spread over each file."""
        return digest(sorted(self._remembered(path, whole=False) for path in files))

    def features(self, path: AnyPath) -> str:
        """A few values of a feature file may be mended in place, which sampling would miss."""
        if not isinstance(path, Path):
            return digest(stamp(path))
        stat = path.stat()
        changed_at = stat.st_mtime_ns if stat.st_size > HASHED_WHOLE_UP_TO else None
        return digest([self.sampled([path]), changed_at])

    def whole(self, path: AnyPath) -> str:
        return self._remembered(path, whole=True)

    def save(self) -> None:
        write_json(self.memory, self._known)

    def _remembered(self, path: AnyPath, *, whole: bool) -> str:
        current = f"{whole}:{stamp(path)}"
        if self._known.get(str(path), [None])[0] != current:
            self._known[str(path)] = [current, hash_whole(path) if whole else _hash_sampled(path)]
        return self._known[str(path)][1]
