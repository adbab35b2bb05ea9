"""`models/MODEL/`: all that is needed to use a model elsewhere, as safetensors and JSON."""

import json
from collections.abc import Sequence
from typing import Any

from gigamil.data.paths import AnyPath, file_sizes, remove_file
from gigamil.data.store import Entry, copy_whole, write_json
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults, network_of
from gigamil.jobs.training_stage import FoldResult
from gigamil.models.training import WEIGHTS_NAME

MODEL_FORMAT = 1


def export_model(
    dispatcher: Dispatcher, results: SlideResults, folds: Sequence[FoldResult]
) -> None:
    plan, config, job = dispatcher.plan, dispatcher.plan.config, folds[0].job
    folder = config.output / "models" / job.model.label
    files: dict[str, AnyPath] = {}

    def carry(entry: Entry) -> str:
        """Names come from keys, so a file that is there already is the right one."""
        place = f"{entry.folder.parent.name}/{entry.key}"
        names = [name for name in file_sizes(entry.folder) if not name.startswith(".")]
        files.update({f"{place}/{name}": entry.folder / name for name in names})
        return place

    def describe(each: FoldResult) -> dict[str, Any]:
        weights = f"folds/{each.job.entry.key}.safetensors"
        files[weights] = each.job.entry.folder / WEIGHTS_NAME
        network = each.fitting and each.fitting.network
        return {
            "seed": each.fold.seed,
            "fold": each.fold.index,
            "weights": weights,
            "task": each.job.task,
            "calibration": each.calibration,
            "weak": each.fitting and carry(each.fitting.entry),
            "bank": each.bank and carry(each.bank.entry),
            "weak_is_positive": each.fitting and each.fitting.is_positive,
            "weak_backbone": carry(network.encoder) if network and plan.backbone else None,
        }

    network = network_of(dispatcher, plan.encoder) if plan.encoder else None
    tiles = next(iter(results.tiles.values()), None)
    description = {
        "format": MODEL_FORMAT,
        "task": config.task.type,
        "model": job.model.model_dump() | {"train": job.train},
        "sizes": job.sizes,
        "tiling": tiles and config.tiling.model_dump() | {"decoder": tiles.decoder},
        "encoder": network and carry(network.encoder),
        "precision": network and network.hardware.precision,
        "select": config.select if job.model.bag == "selected" else None,
        "folds": [describe(each) for each in folds],
    }
    for name, source in files.items():
        if not (folder / name).exists():
            copy_whole(source, folder / name)
    index = folder / "model.json"
    earlier = json.loads(index.read_bytes())["files"] if index.exists() else []
    write_json(index, description | {"files": sorted(files)})
    for name in set(earlier) - set(files):
        remove_file(folder / name)
