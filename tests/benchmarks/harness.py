"""What the benchmarks share: a command's time and peak memory, mosaic inputs, and a table."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import psutil

MOSAIC = Path(__file__).resolve().parents[3] / "shared" / "tools" / "mosaic.py"
GIGAMIL = Path(sys.executable).with_name("gigamil")
CORES = len(os.sched_getaffinity(0))
# Reading memory maps is slow, and must take next to nothing from what is being timed.
SAMPLING_SHARE = 0.01


@dataclass(frozen=True)
class Measured:
    seconds: float
    tree_bytes: int
    """The peak of all its processes together, with shared pages counted once."""
    largest_bytes: int
    """The peak resident size of its largest process."""
    output: str

    @property
    def memory(self) -> str:
        return f"{self.tree_bytes / 1e9:.2f} / {self.largest_bytes / 1e9:.2f}"


def measure(*command, env=None, cwd=None) -> Measured:
    """Runs a command to its end. Raises, with what it printed, if it fails."""
    peaks, ended = [0, 0], threading.Event()
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=log, stderr=log, env=os.environ | (env or {}), cwd=cwd
        )
        watcher = threading.Thread(target=_watch, args=(process.pid, peaks, ended), daemon=True)
        watcher.start()
        status = process.wait()
        seconds = time.perf_counter() - start
        ended.set()
        watcher.join()
        log.seek(0)
        output = log.read()
    if status:
        raise RuntimeError(f"{process.args} ended with status {status}:\n{output[-4000:]}")
    return Measured(seconds, *peaks, output)


def _watch(pid, peaks, ended):
    pause = 0.05
    while not ended.wait(pause):
        start, sizes = time.thread_time(), []
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            sizes = [_sizes(each.pid) for each in (root, *root.children(recursive=True))]
        peaks[0] = max(peaks[0], sum(share for share, _ in sizes))
        peaks[1] = max([peaks[1], *(peak for _, peak in sizes)])
        pause = max(0.1, (time.thread_time() - start) / SAMPLING_SHARE)


def _sizes(pid):
    """A process's share of resident memory now, and its highest resident size so far."""
    try:
        text = "".join(Path(f"/proc/{pid}/{n}").read_text() for n in ("smaps_rollup", "status"))
    except OSError:  # It has ended.
        return 0, 0
    found = dict(re.findall(r"^(Pss|VmHWM):\s+(\d+)", text, re.MULTILINE))
    return 1024 * int(found.get("Pss", 0)), 1024 * int(found.get("VmHWM", 0))


def mosaic(inputs: Path, slides: int, side: int, tile: int = 256, tool: Path = MOSAIC) -> Path:
    """The folder of a mosaic cohort under `inputs`, built the first time that it is asked for."""
    folder = inputs / f"mosaic-{slides}x{side}-{tile}"
    if not folder.exists():
        scratch = folder.with_suffix(".partial")
        shutil.rmtree(scratch, ignore_errors=True)
        sizes = [f"--slides={slides}", f"--side={side}", f"--tile={tile}"]
        subprocess.run([sys.executable, tool, scratch, *sizes], check=True)
        scratch.rename(folder)
    return folder


class Table:
    """Prints Markdown a row at a time, so that an interrupted run still shows what it has."""

    def __init__(self, *columns: str) -> None:
        print()
        self.row(*columns)
        self.row(*["---"] * len(columns))

    def row(self, *cells: object) -> None:
        print("| " + " | ".join(map(str, cells)) + " |", flush=True)
