"""What a user waits for when there is little or nothing to compute, and what a second node gives.

Times are of whole commands. Memory is the peak of all its processes together / of the largest.
"""

import argparse
import json
import re
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import GIGAMIL, Table, measure, mosaic

from gigamil.data.synthetic import draw_slide, write_svs

sys.path.append(str(Path(__file__).parents[1]))
from support.cohorts import feature_cohort, row, write_table
from support.nodes import nodes


def saved(folder, config):
    (folder / "run.yaml").write_text(json.dumps(config))
    return folder / "run.yaml"


def slides_config(folder, slides, table):
    cohort = {"table": str(table), "slides": str(slides)}
    return saved(folder, {"output": "out", "cohort": cohort, "task": {"type": "classification"}})


def many_slides(folder, count):
    """Each is larger than what is hashed whole, as real slides are, and differs from the rest."""
    (folder / "slides").mkdir()
    write_svs(folder / "one.svs", draw_slide(1024, True, np.random.default_rng(0)), 0.5)
    rows, content = [row(number) for number in range(count)], (folder / "one.svs").read_bytes()
    for number, each in enumerate(rows):
        with (folder / "slides" / f"{each['slide_id']}.svs").open("wb") as file:
            file.write(content)
            file.truncate(10_000_000 + number)
    return slides_config(folder, folder / "slides", write_table(folder / "cohort.csv", rows))


def waits(scratch, _):
    table = Table("Command", "Seconds", "Target", "GB")

    def line(title, target, *words):
        run = measure(GIGAMIL, *words)
        table.row(title, f"{run.seconds:.2f}", target, run.memory)

    slides, files, done = (Path(tempfile.mkdtemp(dir=scratch)) for _ in range(3))
    line("`--help`", 0.3, "--help")
    line("`check`, 1,000 slides", 10, "check", many_slides(slides, 1000))
    line("`check`, 10,000 feature files", 10, "check", saved(files, feature_cohort(files, 10_000)))
    config = saved(done, feature_cohort(done, 1000) | {"cv": {"folds": 4}, "train": {"epochs": 1}})
    measure(GIGAMIL, "run", config)
    line("`run` with nothing to do, 1,000 feature files", 5, "run", config)


def two_nodes(scratch, options):
    table = Table("One-core nodes", "Seconds", "Of which embedding", "Times one node's speed")
    cohort, first = mosaic(options.inputs, 1, options.side).resolve(), None
    for count in (1, 2):
        folder = Path(tempfile.mkdtemp(dir=scratch))
        config = slides_config(folder, cohort / "slides", cohort / "cohort.csv")
        with nodes(count, traps=False) as cluster:
            run = measure(GIGAMIL, "run", config, "--until", "embed", env=cluster.environment)
        seconds = np.array([run.seconds, float(re.findall(r"embed .* in ([\d.]+)", run.output)[0])])
        first = seconds if first is None else first
        ratios = "{:.2f}× whole, {:.2f}× embedding".format(*first / seconds)
        table.row(count, *(f"{each:.1f}" for each in seconds), ratios)


if __name__ == "__main__":
    lines = {line.__name__: line for line in (waits, two_nodes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("line", nargs="?", choices=lines)
    parser.add_argument("--inputs", type=Path, default=Path(tempfile.gettempdir(), "gigamil-bench"))
    parser.add_argument("--side", type=int, default=24_000, help="of the slide for two_nodes")
    given = parser.parse_args()
    for name in [given.line] if given.line else lines:
        with tempfile.TemporaryDirectory() as temporary:
            lines[name](temporary, given)
