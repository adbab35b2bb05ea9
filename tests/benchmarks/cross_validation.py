"""Whole cross-validation from feature files: `gigamil run` beside the baselines, fold after fold.

Both are timed as whole commands, with the same splits and epochs and no early stopping. Only
gigamil also checks its inputs, tracks the run, and writes a report and the saved models. The
ceiling is the matrix products of our training steps alone.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import baseline_pipeline
import numpy as np
import torch
from baseline_timing import (
    Comparison,
    ceiling_share,
    duration,
    matrix_rate,
    run_side,
    tile_features,
)
from harness import CORES, GIGAMIL, Table, measure
from sklearn.metrics import roc_auc_score
from steps import flops_a_bag

from gigamil.distributed.worker import prepare_worker
from gigamil.models.hardware import detect_hardware

TOP_K = 200
TILE_PIXELS = 224


def write_cohort(folder, slides, tiles):
    """In LNPL-MIL's layout, which carries the weak scores: score, x, y, then the features."""
    rng, rows = np.random.default_rng(1), ["slide_id,patient_id,label"]
    (folder / "features").mkdir()
    places = TILE_PIXELS * np.stack(np.divmod(np.arange(tiles), int(tiles**0.5))[::-1], axis=1)
    for number in range(slides):
        features, scores = tile_features(tiles, rng, number % 2 * rng.uniform(0.1, 0.6))
        table = np.column_stack([1 / (1 + np.exp(-scores)), places, features])
        torch.save(torch.tensor(table, dtype=torch.float32), folder / "features" / f"s{number}.pt")
        rows.append(f"s{number},p{number},{('normal', 'tumor')[number % 2]}")
    (folder / "cohort.csv").write_text("\n".join(rows) + "\n")


def run_ours(folder, given):
    config = {
        "output": "out",
        "cohort": {"table": "cohort.csv", "features": "features"},
        "task": {"type": "classification", "positive": "tumor"},
        "tiling": {"slide_mpp": baseline_pipeline.MPP},
        "models": given.models,
        "cv": {"folds": given.folds, "seeds": list(range(given.seeds))},
        "train": {"preset": "paper", "epochs": given.epochs, "patience": None},
    }
    (folder / "run.yaml").write_text(json.dumps(config))
    measured = measure(GIGAMIL, "run", folder / "run.yaml")
    return measured, json.loads((folder / "out" / "results" / "summary.json").read_text())


def run_baseline(folder, given, device):
    (folder / "baseline").mkdir()
    out = folder / "baseline" / "predictions.json"
    inputs = folder / "features", folder / "cohort.csv", folder / "out" / "results" / "splits.csv"
    chosen = given.epochs, device, ",".join(given.models)
    measured = measure(sys.executable, baseline_pipeline.__file__, *inputs, out, *chosen)
    return measured, json.loads(out.read_text())


def best_rate(device, precision):
    prepare_worker()
    return {"rate": matrix_rate(device, precision)}


def ceiling(folder, given, seconds, hardware):
    splits = baseline_pipeline.rows_of(folder / "out" / "results" / "splits.csv")
    bags = given.epochs * sum(row["role"] == "train" for row in splits)
    flops = sum(flops_a_bag(m, TOP_K if m == "tod_mil" else given.tiles) for m in given.models)
    on_gpu = hardware.device == "cuda"
    precision = "bfloat16" if on_gpu and hardware.precision == "bfloat16" else "float32"
    side = run_side(best_rate, 1 if on_gpu else CORES, device=hardware.device, precision=precision)
    return ceiling_share(bags * flops, seconds, side.rate)


def spread(values):
    return f"{statistics.mean(values):.3f} ± {statistics.stdev(values):.3f} ({len(values)} folds)"


def compare(folder, given):
    hardware = detect_hardware()
    write_cohort(folder, given.slides, given.tiles)
    ours, summary = run_ours(folder, given)
    theirs, predictions = run_baseline(folder, given, hardware.device)
    where = f"{CORES} cores" + " and the GPU" * (hardware.device == "cuda")
    Comparison().row(
        f"Cross-validation of {' and '.join(given.models)}, {given.folds} folds × {given.seeds} "
        f"seeds × {given.epochs} epochs, {given.slides} slides of {given.tiles:,} tiles",
        f"{duration(theirs.seconds)} on {where}",
        f"{duration(ours.seconds)} on {where} (folds at once, one thread each)",
        f"{theirs.seconds / ours.seconds:.1f}×",
        theirs.memory,
        ours.memory,
        ceiling(folder, given, ours.seconds, hardware),
    )
    accuracy = Table("Model", "Baseline's test AUC", "gigamil's test AUC")
    for name in given.models:
        their_aucs = [roc_auc_score(*fold) for fold in predictions[name]]
        our_aucs = [fold["metrics"]["auc"] for fold in summary["models"][name]["folds"]]
        accuracy.row(name, spread(their_aucs), spread(our_aucs))
    stages = ", ".join(f"{name} {seconds:.0f} s" for name, seconds in summary["seconds"].items())
    print(f"\ngigamil's stages: {stages}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["tod_mil", "dgr_mil"])
    for name, default in {"folds": 4, "seeds": 5, "epochs": 3, "slides": 12, "tiles": 400}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    given = parser.parse_args()
    if given.tiles < TOP_K and "tod_mil" in given.models:
        parser.error(f"--tiles: the baseline's TOD-MIL needs {TOP_K} or more")
    with tempfile.TemporaryDirectory() as folder:
        compare(Path(folder), given)


if __name__ == "__main__":
    main()
