"""Ray's blocking calls on a daemon thread, so that the driver can watch the cluster and Ctrl-C."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")


def polled(produce: Callable[[], Iterable[T]], seconds: float) -> Iterator[T | None]:
    """What `produce` gives, and None whenever it has given nothing for this long."""
    given: queue.SimpleQueue[list[T] | BaseException] = queue.SimpleQueue()
    abandoned = threading.Event()

    def run() -> None:
        try:
            for item in produce():
                given.put([item])
                if abandoned.is_set():
                    break
            given.put([])
        except BaseException as error:
            given.put(error)

    threading.Thread(target=run, daemon=True).start()
    try:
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
    finally:
        abandoned.set()
