"""Slides to tars and to features: the `gigamil` command beside the usual code and the peers.

    tars       `run --until tile`
    features   `run --until embed`, tars included
    scale      ten times the tiles, and ten times the slides
    stages     where one worker's time goes, on the best device, without Ray

Times are of whole commands on all cores, start-up included. With no line named, all run at
full size. Memory is the peak of all of a command's processes together / of the largest.
"""

import argparse
import json
import re
import sys
import tempfile
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import ceilings
import h5py
import usual
from harness import CORES, GIGAMIL, Table, measure, mosaic

from gigamil.data.grid import TilingConfig
from gigamil.data.jpeg import decode_tiles
from gigamil.data.tiling import survey_slide

HERE = Path(__file__).parent
ENCODERS = {
    "resnet18": "resnet18.tv_in1k",
    "resnet50": "resnet50.a1_in1k",
    "vit-b": "google/vit-base-patch16-224",
}
# Mosaics are at 0.495 µm/px: 0.5 resamples a little, and 1.0 by two, as for a scan at 40×.
EVERYTHING = [
    "tars --cohorts 8x6000 1x52000 --file-tiles 240 256 512 --mpps 0.495 0.5",
    "features --cohorts 8x6000",
    "features --cohorts 1x6000 --encoders resnet50 vit-b",
    "scale --cohorts 1x16400 --grow tiles",
    "scale --cohorts 1x6000 --until embed",
    "stages --cohorts 1x6000",
]
COLUMNS = ("Input", "Code", "Tiles", "Seconds", "Tiles/s", "gigamil's lead", "Of ceiling", "GB")


def tars(options):
    table = Table(*COLUMNS)
    for title, cohort, mpp in inputs(options):
        with workplace(cohort, mpp) as (folder, tiles):
            runs = {"gigamil": (ours(folder, "tile"), tiles)}
            runs["usual"] = the_usual(folder, "tars"), tiles
            if options.peers:
                runs["hs2p"] = peer(options, "hs2p", cohort, folder, mpp)
        compare(table, title, runs, ceilings.codec_rate(slides_of(cohort)[0], mpp))


def features(options):
    table = Table(*COLUMNS, "Least cosine")
    for (title, cohort, mpp), encoder in product(inputs(options), options.encoders):
        name, first = ENCODERS[encoder], slides_of(cohort)[0]
        ceiling = ceilings.encoder_rate(first, mpp, name)  # First, as it fetches the weights.
        with workplace(cohort, mpp) as (folder, tiles):
            runs = {"gigamil": (ours(folder, "embed", f"encoder.name={name}"), tiles)}
            runs["usual"] = the_usual(folder, "features", name), tiles
            if options.peers and "/" not in name:
                runs["slide2vec"] = peer(options, "slide2vec", cohort, folder, mpp, name)
            cosine = least_cosine(folder, first, mpp, name)
        compare(table, f"{encoder}, {title}", runs, ceiling, f"{cosine:.6f}")


def scale(options):
    table = Table("Input", "Until", "Tiles", "Seconds", "Times the tiles", "Times the time", "GB")
    for slides, side in options.cohorts:
        grown = {
            "tiles": (slides, int(float(f"{side * 10**0.5:.2g}"))),
            "slides": (10 * slides, side),
        }
        sizes, first = [(slides, side), *(grown[way] for way in options.grow)], None
        for title, cohort, mpp in inputs(options, sizes, most_variants=1):
            with workplace(cohort, mpp) as (folder, tiles):
                run = ours(folder, options.until)
            first = first or (tiles, run.seconds)
            ratios = f"{tiles / first[0]:.1f}×", f"{run.seconds / first[1]:.1f}×"
            table.row(title, options.until, f"{tiles:,}", f"{run.seconds:.1f}", *ratios, run.memory)


def stages(options):
    table = Table("Input", "Stage", "ms a tile", "Tiles/s")
    for (title, cohort, mpp), encoder in product(inputs(options), options.encoders):
        path, name = slides_of(cohort)[0], ENCODERS[encoder]
        for stage, cost in ceilings.stage_costs(path, mpp, name, options.embedded):
            table.row(f"{encoder}, {title}", stage, f"{cost:.3f}", f"{1000 / cost:,.1f}")


def inputs(options, sizes=None, most_variants=None):
    variants = list(product(options.file_tiles, options.mpps))[:most_variants]
    for (slides, side), (file_tile, mpp) in product(sizes or options.cohorts, variants):
        title = f"{slides} × {side:,} px, file tiles {file_tile}, {mpp} µm/px"
        yield title, mosaic(options.inputs, slides, side, file_tile).resolve(), mpp


def slides_of(cohort):
    return sorted((cohort / "slides").iterdir())


@contextmanager
def workplace(cohort, mpp):
    """A folder with gigamil's config and the usual code's list of tiles; and their count."""
    tiles = []
    for path in slides_of(cohort):
        with path.open("rb") as file:  # Into the page cache, or the first to run would pay.
            while file.read(1 << 24):
                pass
        survey = survey_slide(path, TilingConfig(mpp=mpp), None)
        corners = survey.grid.coords(survey.cells).tolist()
        tiles += [(str(path), xy, survey.grid.level, survey.grid.span) for xy in corners]
    config = {
        "output": "out",
        "cohort": {"table": str(cohort / "cohort.csv"), "slides": str(cohort / "slides")},
        "task": {"type": "classification"},
        "tiling": {"mpp": mpp},
    }
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "run.yaml").write_text(json.dumps(config))
        Path(scratch, "tiles.json").write_text(json.dumps(tiles))
        yield Path(scratch), len(tiles)


def ours(folder, until, *overrides):
    return measure(GIGAMIL, "run", folder / "run.yaml", *overrides, "--until", until)


def the_usual(folder, work, *rest):
    script = HERE / "usual.py"
    return measure(sys.executable, script, work, folder / "tiles.json", folder / "usual", *rest)


def peer(options, name, cohort, folder, mpp, *rest):
    command = options.peers.absolute() / "bin" / "python", HERE / "peers.py", name
    quiet = {"WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}
    run = measure(
        *command, cohort / "slides", folder / name, mpp, CORES, *rest, env=quiet, cwd=folder
    )
    return run, int(re.findall(r"tiles=(\d+)", run.output)[-1])


def least_cosine(folder, path, mpp, name):
    """Between stored features and eager float32 on the same pixels."""
    import torch

    indices, tiles = ceilings.sample_tiles(path, mpp, 8)
    (stored,) = folder.glob(f"out/features/*/{path.stem}.h5")
    with h5py.File(stored) as file:
        got = torch.from_numpy(file["features"][()][indices])
    embed, prepare = usual.eager_encoder(name)
    with torch.inference_mode():
        expected = embed(torch.stack([prepare(pixels) for pixels in decode_tiles(tiles)]))
    return torch.cosine_similarity(got.double(), expected.double()).min().item()


def compare(table, title, runs, ceiling, *extra):
    rates = {code: tiles / run.seconds for code, (run, tiles) in runs.items()}
    blanks = [""] * len(extra)
    for code, (run, tiles) in runs.items():
        rate, is_ours = rates[code], code == "gigamil"
        table.row(
            *(title if is_ours else "", code, f"{tiles:,}", f"{run.seconds:.1f}", f"{rate:,.1f}"),
            "" if is_ours else f"{rates['gigamil'] / rate:.2f}×",
            *(f"{rate / ceiling:.0%}", run.memory, *(extra if is_ours else blanks)),
        )
    lead = f"{ceiling / rates['usual']:.2f}× at most"
    table.row("", "ceiling", "", "", f"{ceiling:,.1f}", lead, "", "", *blanks)


def main():
    lines = {line.__name__: line for line in (tars, features, scale, stages)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("line", nargs="?", choices=lines)
    kept = Path(tempfile.gettempdir(), "gigamil-bench")
    add("--inputs", type=Path, default=kept, help="where the mosaics are built and kept")
    add("--peers", type=Path, help="an environment that has the peers; see peers.py")
    add(
        "--cohorts",
        nargs="+",
        type=lambda text: tuple(map(int, text.split("x"))),
        default=[(8, 6000)],
        metavar="SLIDESxSIDE",
    )
    add("--file-tiles", nargs="+", type=int, default=[256])
    add("--mpps", nargs="+", type=float, default=[0.5], help="0.495 needs no resampling")
    add("--encoders", nargs="+", choices=ENCODERS, default=["resnet18"])
    add("--until", choices=["tile", "embed"], default="tile", help="for scale")
    add("--grow", nargs="+", choices=["tiles", "slides"], default=["tiles", "slides"])
    add("--embedded", type=int, default=128, help="tiles that stages embeds")
    given = sys.argv[1:]
    for words in [""] if parser.parse_args(given).line else EVERYTHING:
        options = parser.parse_args(words.split() + given)
        lines[options.line](options)


if __name__ == "__main__":
    main()
