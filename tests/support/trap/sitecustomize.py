"""Loaded by every process of a test cluster, so that a fault can strike at a chosen moment.

A file in the folder TRAPS names a path pattern. The first worker that is about to publish a file
of that pattern signs the trap, and stands still until the signature is removed.
"""

import os
import sys
import time
from fnmatch import fnmatch
from pathlib import Path

TRAPS = Path(os.environ["TRAPS"])


def watch(event, args):
    if checkpoints := sys.modules.get("gigamil.models.checkpoints"):
        checkpoints.SECONDS_BETWEEN, checkpoints.TIME_SHARE = 0, float("inf")
    if event == "open" and "/driver-only/" in str(args[0]):
        raise FileNotFoundError(f"a worker cannot see {args[0]}")
    if event != "os.rename" or not str(args[0]).endswith(".partial"):
        return
    for trap in TRAPS.glob("*.set"):
        signed = trap.with_suffix(f".{os.getpid()}")
        try:
            pattern = trap.read_text()
            # A second checkpoint, so that there is a first to go on from.
            is_due = "checkpoint" not in pattern or Path(args[1]).exists()
            if not (is_due and fnmatch(str(args[1]), pattern)):
                continue
            trap.rename(signed)
        except FileNotFoundError:
            continue
        while signed.exists():
            time.sleep(0.1)


sys.addaudithook(watch)
