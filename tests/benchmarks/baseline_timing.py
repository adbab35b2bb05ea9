"""Timing one piece of work beside its baseline, each side in processes of its own.

A baseline is one process with every core. gigamil runs a slide or a fold on each core, so its
side is that many one-thread processes at once.
"""

import importlib
import json
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from harness import CORES, Measured, Table, measure

WIDTH = 512
_MARK = "timed: "
_together = None


def tile_features(tiles, rng, tumour_share=0.0):
    """Features and log-odds. As an encoder's do, they lie in clusters in few dimensions.

    Plain noise would be the worst case for the baseline's graph search.
    """
    fixed = np.random.default_rng(0)
    centres, mixing = fixed.normal(size=(16, 32)), fixed.normal(size=(32, WIDTH)) / 8
    kinds = np.where(rng.random(tiles) < tumour_share, 0, rng.integers(1, len(centres), tiles))
    latent = centres[kinds] + rng.normal(size=(tiles, 32))
    features = latent.astype("f4") @ mixing.astype("f4")
    features += 0.1 * rng.standard_normal(features.shape, np.float32)
    return features.clip(min=0), (4 * (kinds == 0) - 2 + rng.normal(size=tiles)).astype("f4")


class Stopwatch:
    """Told of each repeat. Starts after the warm-up, when all of a side's processes are ready."""

    def __init__(self, warm_up, seconds, device="cpu"):
        self._warm_up, self._seconds, self._repeats = warm_up, seconds, 0
        self._wait = torch.get_device_module(device).synchronize
        self.each = None
        if not warm_up:
            self._begin()

    def _begin(self):
        self._wait()
        if _together:
            _together.wait()
        self._start = time.perf_counter()

    def lap(self):
        """Whether the time is up. `each` is then the mean seconds of a repeat."""
        self._repeats += 1
        timed = self._repeats - self._warm_up
        if timed == 0:
            self._begin()
        elif timed > 0 and time.perf_counter() - self._start >= self._seconds:
            self._wait()
            self.each = (time.perf_counter() - self._start) / timed
        return self.each is not None

    def run(self, work):
        work()
        while not self.lap():
            work()
        return self.each


def matrix_rate(device="cpu", precision="float32"):
    """The best FLOP/s of a square matrix product, over a few sizes."""
    rates = []
    for side in (256, 1024) if device == "cpu" else (4096, 8192):
        a = torch.randn(side, side, device=device, dtype=getattr(torch, precision))
        for _ in range(3):
            rates.append(2 * side**3 / Stopwatch(1, 0.05, device).run(lambda a=a: a @ a))
    return max(rates)


@dataclass(frozen=True)
class Side:
    results: list[dict]
    """One from each process, with its `seconds` a repeat, and on our side its matrix `rate`."""
    measured: Measured

    @property
    def seconds(self):
        """For one repeat, with all processes at work."""
        return 1 / sum(1 / result["seconds"] for result in self.results)

    @property
    def rate(self):
        return sum(result["rate"] for result in self.results)


def run_side(function, processes, **options):
    """Calls a benchmark script's function in that many new processes at once."""
    module = Path(function.__code__.co_filename).stem
    call = json.dumps([module, function.__name__, processes, options])
    measured = measure(sys.executable, __file__, call)
    return Side(json.loads(measured.output.split(_MARK)[1].splitlines()[0]), measured)


def _call(function, options):
    try:
        return function(**options)
    except BaseException:
        _together.abort()  # Or the others would wait for this one for ever.
        raise


def serve(module, name, processes, options):
    global _together
    function = getattr(importlib.import_module(module), name)
    context = multiprocessing.get_context("fork")
    _together = context.Barrier(processes)
    with ProcessPoolExecutor(processes, context) as pool:
        results = list(pool.map(_call, [function] * processes, [options] * processes))
    print(_MARK + json.dumps(results))


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"


def ceiling_share(flops, seconds, rate):
    return f"{flops / seconds / rate:.0%} ({flops / 1e9:,.1f} GFLOP at {rate / 1e9:,.0f} a second)"


class Comparison(Table):
    def __init__(self):
        memory = "GB at peak, all processes / largest"
        columns = "Work", "Baseline", "gigamil", "Ratio", f"Baseline's {memory}", "gigamil's"
        super().__init__(*columns, "Share of the matrix ceiling")

    def compare(self, work, theirs, ours, flops, their_device, device):
        places = {"cpu": f"{CORES} cores", "cuda": "one GPU"}
        ratio = theirs.seconds / ours.seconds
        time_cell, ratio_cell = f"{duration(ours.seconds)} on {places[device]}", f"{ratio:.1f}×"
        if (count := len(ours.results)) > 1:
            time_cell += f" ({count} at once, {duration(count * ours.seconds)} each on one core)"
            ratio_cell += f" ({ratio / count:.1f}× from one core)"
        self.row(
            work,
            f"{duration(theirs.seconds)} on {places[their_device]}",
            time_cell,
            ratio_cell,
            theirs.measured.memory,
            ours.measured.memory,
            ceiling_share(flops, ours.seconds, ours.rate) if flops else "",
        )


if __name__ == "__main__":
    # Under its own name, so that the scripts which import it see the same barrier.
    importlib.import_module("baseline_timing").serve(*json.loads(sys.argv[1]))
