"""Local copies of remote files, shared by a node's workers and held within a size.

Each copy is a folder with a lock file beside it. A worker holds that lock, shared, while it uses
the copy, and the system frees it if the worker dies.
"""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from upath import UPath

from gigamil.data.errors import InputError
from gigamil.data.paths import AnyPath, file_sizes
from gigamil.data.store import Entry, digest, write_bytes

FOLDER_VARIABLE = "GIGAMIL_CACHE"
WHOLE = ".whole"
WAIT_SECONDS = 0.2


@dataclass(frozen=True)
class Cache:
    gigabytes: float = 20

    @contextmanager
    def file(self, key: str, path: AnyPath, companions: Sequence[AnyPath] = ()) -> Iterator[Path]:
        """`path` on this disk, with its companions laid out beside it. `key` names the content."""
        if isinstance(path, Path):
            yield path
            return
        names = {"/".join(each.parts[len(path.parts) - 1 :]) for each in (path, *companions)}
        with self._copy(f"{key}-{path.name}", path.parent, names) as folder:
            yield folder / path.name

    @contextmanager
    def entry(self, entry: Entry) -> Iterator[Entry]:
        if isinstance(entry.folder, Path):
            yield entry
            return
        with self._copy(entry.key, entry.folder, set(file_sizes(entry.folder))) as folder:
            yield Entry(folder)

    @contextmanager
    def _copy(self, key: str, parent: UPath, names: set[str]) -> Iterator[Path]:
        folder = _root() / digest(key)
        while True:
            with _locked(folder, fcntl.LOCK_SH):
                if (folder / WHOLE).exists():
                    (folder / WHOLE).touch()
                    yield folder
                    return
            # Never wait for this lock: whoever filled the copy meanwhile may use it for long.
            with suppress(BlockingIOError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                if not (folder / WHOLE).exists():
                    self._fill(folder, parent, names)
                continue
            time.sleep(WAIT_SECONDS)

    def _fill(self, folder: Path, parent: UPath, names: set[str]) -> None:
        size, room = sum((parent / name).stat().st_size for name in names), self.gigabytes * 1e9
        if size > room:
            raise InputError(
                f"cluster.cache_gb: {parent / min(names)} takes {size / 1e9:.3g} GB, more than "
                f"the cache of {self.gigabytes:g} GB; raise it"
            )
        while not _reserve(folder, size, room):
            time.sleep(WAIT_SECONDS)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            parent.fs.get_file((parent / name).path, str(folder / name))
        (folder / WHOLE).touch()


def _root() -> Path:
    default = Path(tempfile.gettempdir(), f"gigamil-cache-{os.getuid()}")
    root = Path(os.environ.get(FOLDER_VARIABLE, default))
    root.mkdir(0o700, parents=True, exist_ok=True)
    if root.stat().st_uid != os.getuid():
        raise InputError(f"{root} is another user's; set {FOLDER_VARIABLE} to a folder of yours")
    return root


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[None]:
    with folder.with_suffix(".lock").open("ab") as lock:
        fcntl.flock(lock, how)
        yield


def _reserve(folder: Path, size: int, room: float) -> bool:
    """Drops the copies that were used longest ago and are not in use, until `size` fits."""
    with _locked(folder.with_name("all"), fcntl.LOCK_EX):
        shutil.rmtree(folder, ignore_errors=True)  # What a worker left when it died.
        sizes = {each.parent: int(each.read_text()) for each in folder.parent.glob("*/.size")}
        for other in sorted(sizes, key=_last_use):
            if sum(sizes.values()) + size > room:
                with suppress(BlockingIOError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB):
                    (other / WHOLE).unlink(missing_ok=True)
                    shutil.rmtree(other)
                    del sizes[other]
        if sum(sizes.values()) + size > room:
            return False
        write_bytes(folder / ".size", str(size).encode())
        return True


def _last_use(folder: Path) -> float:
    return (folder / WHOLE).stat().st_mtime if (folder / WHOLE).exists() else 0
