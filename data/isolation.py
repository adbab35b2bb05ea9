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
_child: subprocess.Popen[bytes] | None = None


def isolated(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`function(...)` in this process's one reader child, which stays alive between calls."""
    request = pickle.dumps((function, args, kwargs))
    # Twice, since the first death may be the doing of an earlier slide or of the system.
    for _ in range(2):
        try:
            failed, answer = _ask(request)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = _stop()
            continue
        except BaseException:
            _stop()
            raise
        if failed:
            raise answer
        return answer
    how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    raise SlideError(f"it crashed its reader ({how}); copy or export the file again")


def _ask(request: bytes) -> tuple[bool, Any]:
    global _child
    if _child is None:
        _child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
    assert _child.stdin and _child.stdout
    _child.stdin.write(request)
    _child.stdin.flush()
    with selectors.DefaultSelector() as selector:
        selector.register(_child.stdout, selectors.EVENT_READ)
        if not selector.select(PATIENCE_SECONDS):
            raise SlideError(f"its reader gave no answer in {PATIENCE_SECONDS} s; export it again")
    return pickle.load(_child.stdout)


@atexit.register
def _stop() -> int:
    global _child
    child, _child = _child, None
    if child is None:
        return 0
    child.kill()
    child.communicate()
    return child.returncode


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
