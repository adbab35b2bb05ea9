"""SP-LNPL beside HNSW at the authors' settings, at the size of an average Camelyon16 slide.

The ceiling is one distance from each group's seed to each tile that is left, as matrix products.
"""

import argparse
from pathlib import Path

import faiss
import numpy as np
from baseline_pipeline import hnsw_select
from baseline_timing import Comparison, Stopwatch, matrix_rate, run_side, tile_features
from harness import CORES

from gigamil.data.features import read_bag
from gigamil.distributed.worker import prepare_worker
from gigamil.models.sp_lnpl import SelectConfig, select_key_instances


def slide(tiles, path):
    rng = np.random.default_rng(1)
    if path is None:
        return tile_features(tiles, rng, tumour_share=0.05)
    features = read_bag(Path(path)).features[:tiles]
    return features, rng.normal(size=len(features))


def baseline(seconds, **source):
    features, scores = slide(**source)
    return {"seconds": Stopwatch(0, seconds).run(lambda: hnsw_select(features, scores))}


def ours(seconds, rule, device, **source):
    prepare_worker()
    faiss.omp_set_num_threads(1)
    features, scores = slide(**source)
    each = Stopwatch(1, seconds).run(lambda: select_key_instances(features, scores, rule=rule))
    return {"seconds": each, "rate": matrix_rate(device), "shape": features.shape}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rules", nargs="+", default=["partition", "neighbourhood"])
    parser.add_argument("--tiles", type=int, default=30_068)
    parser.add_argument("--features", help="a feature file, in place of synthetic features")
    parser.add_argument("--seconds", type=float, default=3, help="to time each side for, at least")
    given = parser.parse_args()
    options = {"seconds": given.seconds, "tiles": given.tiles, "path": given.features}
    device, processes = ("cuda", 1) if faiss.get_num_gpus() else ("cpu", CORES)
    table, theirs = Comparison(), run_side(baseline, 1, **options)
    for rule in given.rules:
        side = run_side(ours, processes, rule=rule, device=device, **options)
        tiles, width = side.results[0]["shape"]
        distances = sum(range(tiles, 0, -SelectConfig().super_patch)) * (rule == "partition")
        work = f"SP-LNPL `{rule}`, {tiles:,} × {width}"
        table.compare(work, theirs, side, 2 * width * distances, "cpu", device)


if __name__ == "__main__":
    main()
