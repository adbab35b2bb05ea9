"""`python -m gigamil.jobs.recipes.prepare DATASET FOLDER`: a download's table and its recipes."""

import argparse
import csv
import hashlib
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import chain, zip_longest
from pathlib import Path

from gigamil.data.errors import InputError
from gigamil.data.files import list_files
from gigamil.data.rows import tcga_patient
from gigamil.data.tables import read_table
from gigamil.jobs.cli import BAD_INPUT, OK

NCT_CRC = "NCT-CRC-HE-100K"
NCT_CRC_BUDGETS = (80, 800)
Rows = list[dict[str, str]]


def _camelyon16(folder: Path) -> Rows:
    """The official test set is told by the slides' names only."""
    path, names = folder / "evaluation" / "reference.csv", ("image", "type", "center")
    table = read_table(path, names[:1], "camelyon16")
    columns = [column for name in names if (column := table.find(name))]
    if len(columns) < len(names):
        raise InputError(f"{path}: needs the columns {', '.join(names)}; download it again")
    rows = [
        {name: cell.text for name, cell in zip(names, cells, strict=True)}
        for cells in zip(*map(table.cells, columns), strict=True)
    ]
    return [row | {"split": "test" if row["image"].startswith("test") else "train"} for row in rows]


def _tcga(folder: Path) -> Rows:
    """The diagnostic slides, without frozen sections."""
    names = sorted(path.stem for path in list_files(folder / "slides", (".svs",), "slides"))
    rows = [{"slide_id": name, "patient_id": tcga_patient(name)} for name in names if "-DX" in name]
    if not rows:
        raise InputError(f"{folder / 'slides'} has no diagnostic slide (TCGA-…-DX1.….svs)")
    return rows


def _tcga_coad(folder: Path) -> Rows:
    """Also draws the labelled patches: evenly from the classes, the fewer among the more."""
    by_class: dict[str, list[Path]] = defaultdict(list)
    paths = [Path(str(path)) for path in list_files(folder / NCT_CRC, (".tif",), NCT_CRC)]
    # By hash, so that the draw is the same on every machine and with every library version.
    for path in sorted(paths, key=lambda path: hashlib.sha256(path.name.encode()).digest()):
        by_class[path.parent.name].append(path)
    drawn = [*filter(None, chain(*zip_longest(*(by_class[name] for name in sorted(by_class)))))]
    if len(drawn) < max(NCT_CRC_BUDGETS):
        raise InputError(f"{folder / NCT_CRC} has only {len(drawn)} patches; unpack all of it")
    for budget in NCT_CRC_BUDGETS:
        for path in drawn[:budget]:
            target = folder / f"nct-crc-{budget}" / path.parent.name
            target.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, target / path.name)
    return _tcga(folder)


DATASETS: dict[str, Callable[[Path], Rows]] = {
    "camelyon16": _camelyon16,
    "tcga-coad": _tcga_coad,
    "tcga-nsclc": _tcga,
}


def prepare(dataset: str, folder: Path) -> list[Path]:
    """Writes cohort.csv, and gives the recipes' copies. A copy that is there is left as it is."""
    rows = DATASETS[dataset](folder)
    with (folder / "cohort.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([*(row.keys() for row in rows[:1]), *map(dict.values, rows)])
    recipes = sorted(Path(__file__).parent.glob(f"{dataset}-*.yaml"))
    for recipe in recipes:
        if not (folder / recipe.name).exists():
            shutil.copyfile(recipe, folder / recipe.name)
    return [folder / recipe.name for recipe in recipes]


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", choices=DATASETS)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args(arguments)
    try:
        print(*prepare(given.dataset, given.folder), sep="\n")
    except (InputError, OSError) as error:
        print(f"gigamil: {error}", file=sys.stderr)
        return BAD_INPUT
    return OK


if __name__ == "__main__":
    sys.exit(main())
