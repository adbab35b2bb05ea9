"""Keyed results. Each lives in a folder named by its inputs, and appears whole or not at all."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic_core import to_jsonable_python

# Raise a kind's version whenever the same inputs would give another result.
FORMAT_VERSIONS = {
    "encoders": 1,
    "surveys": 1,
    "tiles": 1,
    "features": 1,
    "weak": 1,
    "scores": 1,
    "selections": 1,
    "folds": 1,
}
MAX_NAME_BYTES = 200

Arrays = dict[str, np.ndarray]


def digest(value: Any) -> str:
    text = json.dumps(to_jsonable_python(value), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:32]


def file_name(text: str) -> str:
    """`text` as one path component, whatever it holds; different texts stay different."""
    safe = "".join(c if c.isalnum() or c in "._-() " else "_" for c in text).lstrip(".")
    if safe == text and len(text.encode()) <= MAX_NAME_BYTES:
        return text
    return f"{safe[: MAX_NAME_BYTES // 5]}-{digest(text)[:8]}"


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block ends well, and vanishes if not."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: Path, content: bytes) -> None:
    with writing(path) as scratch:
        scratch.write_bytes(content)


def copy_whole(source: Path, path: Path) -> None:
    with writing(path) as scratch, source.open("rb") as reading, scratch.open("wb") as file:
        shutil.copyfileobj(reading, file, 1 << 22)


def write_json(path: Path, value: Any) -> None:
    write_bytes(path, json.dumps(to_jsonable_python(value), indent=1).encode())


def write_arrays(path: Path, arrays: Arrays) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(path, safetensors.numpy.save(dense))


def read_arrays(path: Path) -> Arrays:
    return safetensors.numpy.load(path.read_bytes())


@dataclass(frozen=True)
class Entry:
    """One result. It exists once `commit` has written its record, which is written last."""

    folder: Path

    @property
    def key(self) -> str:
        return self.folder.name

    def exists(self) -> bool:
        return (self.folder / "result.json").exists()

    def record(self) -> dict[str, Any]:
        return json.loads((self.folder / "result.json").read_bytes())

    def arrays(self) -> Arrays:
        return read_arrays(self.folder / "arrays.safetensors")

    def commit(self, arrays: Arrays | None = None, **record: Any) -> None:
        if arrays is not None:
            write_arrays(self.folder / "arrays.safetensors", arrays)
        write_json(self.folder / "result.json", record)


@dataclass(frozen=True)
class Store:
    root: Path

    def entry(self, kind: str, **inputs: Any) -> Entry:
        """The place of the result of this kind that follows from exactly these inputs."""
        return Entry(self.root / kind / digest([kind, FORMAT_VERSIONS[kind], inputs]))
