"""Runs native slide readers in a child process, so that a crash costs one slide and no more."""

import atexit
import os
import pickle
import selectors
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gigamil.data.errors import SlideError

P = ParamSpec("P")
T = TypeVar("T")

PATIENCE_SECONDS = 3600
Child = subprocess.Popen[bytes]
# One for each thread that has been reading at the same time.
_idle: list[Child] = []


def isolated(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`function(...)` in a reader child, which stays alive between calls."""
    request = pickle.dumps((function, args, kwargs))
    # Twice, since the first death may be the doing of an earlier slide or of the system.
    for fresh in (False, True):
        child = _start() if fresh else _take()
        try:
            failed, answer = _ask(child, request)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = _stop(child)
            continue
        except BaseException:
            _stop(child)
            raise
        _idle.append(child)
        if failed:
            raise answer
        return answer
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    raise SlideError(f"it crashed its reader ({how}); copy or export the file again")


def _take() -> Child:
    try:
        return _idle.pop()
    except IndexError:
        return _start()


def _start() -> Child:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
    )


def _ask(child: Child, request: bytes) -> tuple[bool, Any]:
    assert child.stdin and child.stdout
    child.stdin.write(request)
    child.stdin.flush()
    with selectors.DefaultSelector() as selector:
        selector.register(child.stdout, selectors.EVENT_READ)
        if not selector.select(PATIENCE_SECONDS):
            raise SlideError(f"its reader gave no answer in {PATIENCE_SECONDS} s; export it again")
    return pickle.load(child.stdout)


def _stop(child: Child) -> int:
    child.kill()
    child.communicate()
    return child.returncode


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _stop(_idle.pop())


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Libraries print; that must not land among the answers.
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        try:
            function, args, kwargs = pickle.load(requests)
            answer = (False, function(*args, **kwargs))
        except Exception as error:
            if not isinstance(error, SlideError):
                error.add_note(traceback.format_exc())
            answer = (True, error)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
