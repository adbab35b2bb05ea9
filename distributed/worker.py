"""What surrounds each piece of work on a worker."""

import ctypes
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from functools import cache
from typing import Any

from gigamil.data.errors import InputError, SlideError
from gigamil.data.paths import AnyPath, store_access

_MALLOC_TRIM_THRESHOLD, _MALLOC_MMAP_THRESHOLD = -1, -3

Work = Callable[[], Any]
Failure = Exception
Needs = tuple[tuple[str, AnyPath], ...]
"""Paths that a worker must see, each with its setting."""


def prepare_worker() -> None:
    """One thread, so that no result depends on the core count, and no page faults per batch."""
    if torch := sys.modules.get("torch"):  # Work that needs it has imported it by now.
        torch.set_num_threads(1)
    if sys.platform == "linux":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MALLOC_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_MALLOC_TRIM_THRESHOLD, 512 << 20)


def attempt(work: Work, needs: Needs = ()) -> Failure | None:
    """Returns errors, so that Ray's own exceptions mean only that workers died."""
    prepare_worker()
    try:
        with store_access():
            _confirm(needs)
            work()
    except (SlideError, InputError) as error:
        return error
    except OSError as error:
        return OSError(f"on {socket.gethostname()}: {error}")
    except Exception as error:
        if type(error).__module__.startswith("ray."):
            raise
        return RuntimeError(f"a worker failed:\n{traceback.format_exc()}")
    return None


class PieceWorker:
    """Ray Data's actor. Here, it can cut tiles without importing torch."""

    def __init__(self, needs: Needs) -> None:
        self._needs = needs

    def __call__(self, row: dict[str, Any]) -> dict[str, Any]:
        failure = attempt(pickle.loads(row["work"]), self._needs)
        return {"index": row["index"], "failure": pickle.dumps(failure)}


@cache
def _confirm(needs: Needs) -> None:
    """Or a worker would store its results on a disk of its own, where nobody finds them."""
    for setting, path in needs:
        if not path.exists():
            raise InputError(
                f"{setting}: the worker {socket.gethostname()} cannot see {path}; "
                "use a disk that all nodes share, or s3://"
            )


def slide_failure(failure: Failure | None) -> SlideError | None:
    """Any other failure stops the run."""
    if failure is None or isinstance(failure, SlideError):
        return failure
    raise failure
