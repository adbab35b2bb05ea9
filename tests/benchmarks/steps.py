"""Training steps of TOD-MIL and DGR-MIL beside the usual eager code. It needs no Ray.

gigamil's steps are those of `train_fold` under the DeepSpeed engine, batching and optimizer
included. The ceiling is the matrix products of our step at the best rate measured just after it.
"""

import argparse
import contextlib
import functools
import itertools
import tempfile
from pathlib import Path

import numpy as np
import torch
from baseline_models import MODELS
from baseline_pipeline import descend
from baseline_timing import (
    WIDTH,
    Comparison,
    Stopwatch,
    duration,
    matrix_rate,
    run_side,
    tile_features,
)
from harness import CORES
from torch.utils.flop_counter import FlopCounterMode

from gigamil.data.bags import Selection
from gigamil.data.features import Bag
from gigamil.data.outcomes import Outcome
from gigamil.data.store import Entry
from gigamil.distributed.engine import DeepSpeedEngine, join_process_group
from gigamil.distributed.worker import prepare_worker
from gigamil.models.hardware import detect_hardware
from gigamil.models.mil import MODEL_CONFIGS, Bags, Sizes
from gigamil.models.recipe import TrainConfig
from gigamil.models.tasks import Classification
from gigamil.models.training import Example, FoldJob, train_fold

# Ranger's first five steps differ from the rest.
WARM_UP = {"tod_mil": 6, "transmil": 6}
GPU_WARM_UP = 20
MORE_BAGS_THAN_ARE_TIMED = 50_000


def one_bag(tiles):
    """It is given under both labels, so that the gradients never vanish."""
    rng = np.random.default_rng(1)
    features, scores = tile_features(tiles, rng, tumour_share=0.05)
    return Bag(features, microns=rng.uniform(0, 20_000, (tiles, 2)).astype("f4"), scores=scores)


def stopwatch(name, seconds, device):
    return Stopwatch(WARM_UP.get(name, 1) if device == "cpu" else GPU_WARM_UP, seconds, device)


def baseline(name, tiles, precision, device, seconds):
    torch.manual_seed(0)
    model = MODELS[name](WIDTH, **({"top_k": tiles} if name == "tod_mil" else {})).to(device)
    bag, optimizer, labels = one_bag(tiles), model.optimizer(), itertools.cycle([0, 1])
    bags = [tuple(map(torch.from_numpy, (bag.features, bag.microns, bag.scores)))] * model.batch

    def step():
        targets = [next(labels) for _ in bags]
        descend(model, optimizer, bags, targets, device, narrow=precision == "bfloat16")

    return {"seconds": stopwatch(name, seconds, device).run(step)}


class TimeIsUpError(Exception):
    pass


def ours(name, tiles, precision, device, seconds):
    prepare_worker()
    join_process_group(torch.device(device))
    watch = stopwatch(name, seconds, device)

    class TimedEngine(DeepSpeedEngine):
        def descend(self, *given):
            super().descend(*given)
            if watch.lap():
                raise TimeIsUpError

    model = MODEL_CONFIGS[name](name=name)
    train = model.training(TrainConfig(preset="paper", epochs=1, precision=precision))
    with tempfile.TemporaryDirectory() as folder, contextlib.suppress(TimeIsUpError):
        stored = Selection(Entry(Path(folder) / "bag"))
        stored.save(one_bag(tiles), np.arange(tiles))
        pair = [Example(stored, tiles, Outcome(label)) for label in "ab"]
        roles = {"train": pair * (MORE_BAGS_THAN_ARE_TIMED // 2), "val": pair, "test": pair}
        sizes, task = Sizes(WIDTH, 2, top_k=tiles), Classification(("a", "b"))
        job = FoldJob(Entry(Path(folder) / "fold"), name, model, sizes, train, task, (0, 0), roles)
        train_fold(job, TimedEngine, torch.device(device))
    return {"seconds": watch.each, "rate": matrix_rate(device, precision)}


def flops_a_bag(name, tiles):
    """Of our matrix products, forwards and backwards. What attention recomputes does not count."""

    def attention(products, q, k):
        return 2 * products * np.prod(q) * k[-2]

    aten = torch.ops.aten
    fused = {
        aten._scaled_dot_product_flash_attention_for_cpu: (
            lambda q, k, *_, **__: attention(2, q, k)
        ),
        aten._scaled_dot_product_flash_attention_for_cpu_backward: (
            lambda gradient, q, k, *_, **__: attention(4, q, k)
        ),
    }
    torch.manual_seed(0)
    model = MODEL_CONFIGS[name]().build(Sizes(WIDTH, 2, top_k=tiles))
    # What DGR-MIL drops varies much from step to step in a small bag.
    bags, steps = Bags.of([one_bag(tiles)]), max(1, min(10, 400 // tiles))
    with FlopCounterMode(display=False, custom_mapping=fused) as counter:
        for _ in range(steps):
            model(bags).logits_BC.sum().backward()
    return counter.get_total_flops() / steps


@functools.cache
def side(function, name, tiles, precision, device, seconds):
    processes = CORES if function is ours and device == "cpu" else 1
    options = {"precision": precision, "device": device, "seconds": seconds}
    return run_side(function, processes, name=name, tiles=tiles, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    default_lines = ["tod_mil:200", "dgr_mil:10000", "dgr_mil:40"]
    parser.add_argument("lines", nargs="*", default=default_lines, metavar="MODEL:TILES")
    parser.add_argument("--seconds", type=float, default=8, help="to time each side for, at least")
    given, hardware = parser.parse_args(), detect_hardware()
    table, pairs = Comparison(), [("float32", "float32")]
    if hardware.precision == "bfloat16":
        pairs += [("float32", "bfloat16"), ("bfloat16", "bfloat16")]
    for line in given.lines:
        name, tiles = line.split(":")[0], int(line.split(":")[1])
        if name not in MODELS:  # No literal version stands beside it.
            mine = side(ours, name, tiles, hardware.precision, hardware.device, given.seconds)
            batch = MODEL_CONFIGS[name](name=name).training(TrainConfig(preset="paper")).batch
            work = f"`{name}` step, {batch} × {tiles:,} tiles"
            table.row(work, "", duration(mine.seconds), "", "", mine.measured.memory, "")
            continue
        batch = MODELS[name].batch
        work, flops = f"`{name}` step, {batch} × {tiles:,} tiles", batch * flops_a_bag(name, tiles)
        for their_type, our_type in pairs:
            theirs = side(baseline, name, tiles, their_type, hardware.device, given.seconds)
            mine = side(ours, name, tiles, our_type, hardware.device, given.seconds)
            rates = f"{batch / mine.seconds:.3g} bags a second against {batch / theirs.seconds:.3g}"
            title = f"{work}, {our_type} against {their_type} ({rates})"
            table.compare(title, theirs, mine, flops, hardware.device, hardware.device)
        if len(pairs) == 1:
            table.row(f"{work}, under autocast", *["not measured"] * 2, *[""] * 4)


if __name__ == "__main__":
    main()
