"""The folder that `predict` writes. Only what an earlier prediction wrote is ever replaced."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from gigamil.data.errors import InputError, some_of
from gigamil.data.paths import AnyPath, file_sizes, remove_file
from gigamil.data.store import write_json
from gigamil.jobs.planning import require_writable
from gigamil.models.drawing import FILE_NAMES

PREDICTION_FORMAT = 1
RECORD = "prediction.json"
PREDICTIONS, FOLDS, SLIDES = "predictions.csv", "fold_predictions.csv", "slides.csv"
HEATMAPS, STORE, LOG = "heatmaps", "store", "run.log"


def check_folder(out: AnyPath) -> None:
    require_writable("--out", out)
    names = (PREDICTIONS, FOLDS, SLIDES, HEATMAPS, STORE, LOG, RECORD)
    taken = [name for name in names if (out / name).exists()]
    if taken and not (RECORD in taken and b'"written_by": "gigamil' in (out / RECORD).read_bytes()):
        raise InputError(
            f"--out: {out} holds {some_of(taken)}, which no earlier prediction wrote; "
            "name a new folder"
        )


def write_record(out: AnyPath, **record: Any) -> None:
    write_json(
        out / RECORD, {"written_by": "gigamil predict", "format": PREDICTION_FORMAT} | record
    )


def clear_results(out: AnyPath) -> None:
    """Or an earlier model's tables and maps could be taken for this one's."""
    maps = [name for name in file_sizes(out / HEATMAPS) if re.fullmatch(f".+/({FILE_NAMES})", name)]
    for path in (
        out / PREDICTIONS,
        out / FOLDS,
        out / SLIDES,
        *(out / HEATMAPS / name for name in maps),
    ):
        remove_file(path)
    if isinstance(out, Path):
        for folder in (*{(out / HEATMAPS / name).parent for name in maps}, out / HEATMAPS):
            with suppress(OSError):  # It holds a file of the user's.
                folder.rmdir()
