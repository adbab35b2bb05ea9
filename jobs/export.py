"""`models/MODEL/`: all that is needed to use a model elsewhere, as safetensors and JSON."""

import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from gigamil.data.paths import AnyPath, file_sizes, remove_file
from gigamil.data.provenance import facts_of, seen_in
from gigamil.data.store import Entry, copy_whole, write_bytes, write_json
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults, network_of
from gigamil.jobs.training_stage import FoldResult
from gigamil.models.mil import ModelConfig
from gigamil.models.mil.own import code_of
from gigamil.models.saved import INDEX_NAME, Description, SavedModule
from gigamil.models.training import WEIGHTS_NAME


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
            "weak_is_positive": each.fitting.is_positive if each.fitting else (),
            "weak_backbone": carry(network.encoder) if network and plan.backbone else None,
        }

    code = _write_code(folder, job.model)
    tree: dict[str, Any] = {
        "task": config.task.type,
        "model": job.model.model_dump() | {"train": job.train},
        "code": code,
        "sizes": job.sizes,
        "select": config.select if job.model.bag == "selected" else None,
        "folds": [describe(each) for each in folds],
    }
    if results.tiles and plan.encoder:
        network, tiles = network_of(dispatcher, plan.encoder), next(iter(results.tiles.values()))
        tree |= {
            # The stand-in is a fact about this cohort's scanner.
            "tiling": config.tiling.model_dump() | {"decoder": tiles.decoder, "slide_mpp": None},
            "encoder": carry(network.encoder),
            "precision": network.hardware.precision,
            "hardware": dispatcher.cluster.hardware,
            "features": seen_in([facts_of(network.attributes(config.tiling))]),
            "placed_share": 1,
        }
    else:
        described = [plan.descriptions[slide] for slide in plan.cases]
        tree |= dict.fromkeys(("tiling", "encoder", "precision", "hardware")) | {
            "features": seen_in(each.get("facts", {}) for each in described),
            "placed_share": fmean("microns" in each["parts"] for each in described),
        }
    for name, source in files.items():
        if not (folder / name).exists():
            copy_whole(source, folder / name)
    index, present = folder / INDEX_NAME, file_sizes(folder)
    sizes = {name: present[name] for name in sorted([*files, *(each.file for each in code)])}
    earlier = json.loads(index.read_bytes())["files"] if index.exists() else []
    write_json(index, Description.model_validate(tree | {"files": sizes}))
    for name in set(earlier) - set(sizes):
        remove_file(folder / name)


def _write_code(folder: AnyPath, model: ModelConfig) -> list[SavedModule]:
    code, modules = code_of(model), []
    for module, is_package, text, _ in code.sources if code else ():
        file = f"code/{module.replace('.', '/')}{'/__init__' * is_package}.py"
        write_bytes(folder / file, text)
        modules.append(SavedModule(module=module, is_package=is_package, file=file))
    return modules
