"""Keyed results. Each lives in a folder named by its inputs, and appears whole or not at all."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from pydantic_core import to_jsonable_python
from upath import UPath

from gigamil.data.paths import AnyPath, concurrently

# Raise a kind's version whenever the same inputs would give another result.
FORMAT_VERSIONS = {
    "encoders": 1,
    "surveys": 1,
    "tiles": 1,
    "features": 1,
    "weak": 1,
    "scores": 1,
    "banks": 1,
    "selections": 1,
    "folds": 1,
    "attention": 1,
}
MAX_NAME_BYTES = 200
RECORD_NAME = "result.json"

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
def writing(path: AnyPath) -> Iterator[Path]:
    """A scratch file that becomes `path` if the block ends well, and vanishes if not."""
    if isinstance(path, UPath):
        with tempfile.NamedTemporaryFile() as upload:
            yield Path(upload.name)
            path.fs.put_file(upload.name, path.path)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield scratch
        with scratch.open("rb") as file:
            os.fsync(file.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def write_bytes(path: AnyPath, content: bytes) -> None:
    if isinstance(path, UPath):
        path.fs.pipe_file(path.path, content)
        return
    with writing(path) as scratch:
        scratch.write_bytes(content)


def copy_whole(source: AnyPath, path: AnyPath) -> None:
    if isinstance(source, UPath) and isinstance(path, UPath):
        path.fs.cp_file(source.path, path.path)  # Within the store.
        return
    with writing(path) as scratch, source.open("rb") as reading, scratch.open("wb") as file:
        shutil.copyfileobj(reading, file, 1 << 22)


@contextmanager
def working_copy(path: AnyPath) -> Iterator[Path]:
    """For a file that is changed in place. A remote one is fetched, and sent back at the end."""
    if isinstance(path, Path):
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        local = Path(folder, path.name)
        if path.exists():
            copy_whole(path, local)
        try:
            yield local
        finally:
            if local.exists():
                copy_whole(local, path)


def write_json(path: AnyPath, value: Any) -> None:
    write_bytes(path, json.dumps(to_jsonable_python(value), indent=1).encode())


def write_arrays(path: AnyPath, arrays: Arrays) -> None:
    dense = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    write_bytes(path, safetensors.numpy.save(dense))


def read_arrays(path: AnyPath) -> Arrays:
    return safetensors.numpy.load(path.read_bytes())


@dataclass(frozen=True)
class Entry:
    """One result. It exists once `commit` has written its record, which is written last."""

    folder: AnyPath

    @property
    def key(self) -> str:
        return self.folder.name

    def exists(self) -> bool:
        return (self.folder / RECORD_NAME).exists()

    def record(self) -> dict[str, Any]:
        return json.loads((self.folder / RECORD_NAME).read_bytes())

    def arrays(self) -> Arrays:
        return read_arrays(self.folder / "arrays.safetensors")

    def commit(self, arrays: Arrays | None = None, **record: Any) -> None:
        if arrays is not None:
            write_arrays(self.folder / "arrays.safetensors", arrays)
        write_json(self.folder / RECORD_NAME, record)


@dataclass(frozen=True)
class Store:
    root: AnyPath

    def entry(self, kind: str, **inputs: Any) -> Entry:
        """The place of the result of this kind that follows from exactly these inputs."""
        return Entry(self.root / kind / digest([kind, FORMAT_VERSIONS[kind], inputs]))

    def missing(self, entries: Iterable[Entry]) -> set[Entry]:
        distinct = list(set(entries))
        found = concurrently(Entry.exists, distinct, self.root)
        return {entry for entry, exists in zip(distinct, found, strict=True) if not exists}

    def records(self, entries: Mapping[str, Entry]) -> dict[str, dict[str, Any]]:
        """Of those that exist."""
        found = concurrently(_record_if_any, entries.values(), self.root)
        return {name: record for name, record in zip(entries, found, strict=True) if record}


def _record_if_any(entry: Entry) -> dict[str, Any]:
    try:
        return entry.record()
    except FileNotFoundError:
        return {}
