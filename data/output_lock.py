"""One run at a time writes to an `output`. A run that was killed holds nothing for long."""

import fcntl
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from gigamil.data.errors import InputError
from gigamil.data.paths import AnyPath, remove_file, store_access
from gigamil.data.store import write_bytes

LOCK_NAME = ".lock"
BEAT_SECONDS, STALE_SECONDS = 3, 15


@contextmanager
def holding(output: AnyPath) -> Iterator[Callable[[], None]]:
    """Gives a check, to call before writing results, that no other run has taken over."""
    busy = InputError(f"output: another run is writing to {output}; wait, or use another output")
    if isinstance(output, UPath):
        with _lease(output / LOCK_NAME, busy) as confirm:
            yield confirm
        return
    output.mkdir(parents=True, exist_ok=True)
    with Path(output, LOCK_NAME).open("ab") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy from None
        yield lambda: None


@contextmanager
def _lease(path: UPath, busy: InputError) -> Iterator[Callable[[], None]]:
    """An object that its holder keeps rewriting. No two clocks are compared."""
    name, ended = uuid.uuid4().hex.encode(), threading.Event()

    def read() -> bytes:
        try:
            return path.fs.cat_file(path.path)
        except FileNotFoundError:
            return b""

    def confirm() -> None:
        if not read().startswith(name):
            raise busy

    def beat() -> None:
        while not ended.wait(BEAT_SECONDS):
            with suppress(OSError, InputError), store_access():
                confirm()
                write_bytes(path, name + uuid.uuid4().bytes)

    if seen := read():
        for _ in range(STALE_SECONDS):
            time.sleep(1)
            if read() not in (seen, b""):
                raise busy
        remove_file(path)
    try:
        path.fs.pipe_file(path.path, name, mode="create")
    except FileExistsError:
        raise busy from None
    beating = threading.Thread(target=beat, daemon=True)
    beating.start()
    try:
        yield confirm
    finally:
        ended.set()
        beating.join()
        with suppress(OSError, InputError), store_access():
            confirm()
            remove_file(path)
