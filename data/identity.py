"""What makes two input files the same input."""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from gigamil.data.store import digest, write_json

HEADER_BYTES = 1 << 18
SAMPLES, SAMPLE_BYTES = 32, 1 << 14
HASHED_WHOLE_UP_TO = 1 << 22


def hash_whole(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_sampled(path: Path) -> str:
    size = path.stat().st_size
    if size <= HASHED_WHOLE_UP_TO:
        return hash_whole(path)
    with path.open("rb") as file:
        hasher = hashlib.sha256(f"{size}:".encode() + file.read(HEADER_BYTES))
        for sample in range(1, SAMPLES + 1):
            file.seek((size - SAMPLE_BYTES) * sample // SAMPLES)
            hasher.update(file.read(SAMPLE_BYTES))
    return hasher.hexdigest()


class Identities:
    """Content hashes of files, remembered for as long as their stat is unchanged."""

    def __init__(self, memory: Path) -> None:
        self._memory = memory
        self._known: dict[str, list[str]] = (
            json.loads(memory.read_bytes()) if memory.exists() else {}
        )

    def sampled(self, files: Sequence[Path]) -> str:
        """For slides: the size, the header and blocks spread over each file."""
        return digest(sorted(self._remembered(path, whole=False) for path in files))

    def features(self, path: Path) -> str:
        """A few values of a feature file may be mended in place, which sampling would miss."""
        stat = path.stat()
        changed_at = stat.st_mtime_ns if stat.st_size > HASHED_WHOLE_UP_TO else None
        return digest([self.sampled([path]), changed_at])

    def whole(self, path: Path) -> str:
        return self._remembered(path, whole=True)

    def save(self) -> None:
        write_json(self._memory, self._known)

    def _remembered(self, path: Path, *, whole: bool) -> str:
        stat = path.stat()
        # ctime moves even when a tool restores the mtime of a file that it replaced.
        stamp = f"{whole}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        if self._known.get(str(path), [None])[0] != stamp:
            self._known[str(path)] = [stamp, hash_whole(path) if whole else _hash_sampled(path)]
        return self._known[str(path)][1]
