"""Ray's blocking calls on a daemon thread, so that the driver can watch the cluster and Ctrl-C."""

import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")
STOP_SECONDS = 30


def polled(
    produce: Callable[[], Iterable[T]], seconds: float, stop: Callable[[], object]
) -> Iterator[T | None]:
    """What `produce` gives, and None whenever it has given nothing for this long.

    If it fails or is abandoned, `stop` is called until it has ended: a thread that calls Ray
    after its shutdown ends the whole process, before the cause of a failure can be printed.
    """
    given: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()

    def run() -> None:
        try:
            for item in produce():
                given.put([item])
            given.put([])
        except BaseException as error:
            given.put(error)

    thread = threading.Thread(target=run, name="polled", daemon=True)
    try:
        thread.start()
        while True:
            try:
                items = given.get(timeout=seconds)
            except queue.Empty:
                yield None
                continue
            if isinstance(items, BaseException):
                raise items
            if not items:
                return
            yield items[0]
    except BaseException:
        deadline = time.monotonic() + STOP_SECONDS
        stop()
        while thread.is_alive() and time.monotonic() < deadline:
            thread.join(seconds)
            stop()
        raise
