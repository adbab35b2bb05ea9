"""The tables and the summary under `results/`."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from gigamil.data.paths import AnyPath
from gigamil.data.shards import PICTURE_NAME
from gigamil.data.store import write_bytes
from gigamil.jobs.config import Config
from gigamil.jobs.feature_stages import SlideResults
from gigamil.jobs.inference import calibration, ensembles, spread
from gigamil.jobs.plan import Plan
from gigamil.jobs.selection_quality import selection_summary
from gigamil.jobs.sites import site_summary
from gigamil.jobs.training_stage import FoldResult
from gigamil.models.resampling import DRAWS, LEVEL, SEED, Bootstrap, Estimate, compare, interval

SUMMARY_FORMAT = 1
PACKAGES = (
    *("gigamil", "torch", "timm", "transformers", "ray", "deepspeed", "mlflow", "faiss-cpu"),
    *("faiss-gpu", "cucim-cu13", "openslide-python", "webdataset", "scikit-survival", "numpy"),
)
_FORMULA = re.compile(r"[=@\t\r]|[+-](?![\d.]*$)")


def write_csv(path: AnyPath, rows: Sequence[Mapping[str, Any]]) -> None:
    """An apostrophe goes before text that a spreadsheet would run as a formula."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(rows[0])
    for row in rows:
        values = row.values()
        writer.writerow(f"'{v}" if isinstance(v, str) and _FORMULA.match(v) else v for v in values)
    write_bytes(path, text.getvalue().encode())


def slide_rows(plan: Plan, results: SlideResults) -> list[dict[str, Any]]:
    rows, left_out = [], plan.left_out
    untarred = plan.store.missing(tiles.entry for tiles in results.tiles.values())
    for slide in plan.cohort.slide_ids:
        tiles, features = results.tiles.get(slide), results.features.get(slide)
        grid = plan.grids.get(slide)
        rows.append(
            {
                "slide_id": slide,
                "status": "failed" if slide in left_out else "ok",
                "reason": left_out.get(slide),
                "mpp": grid.slide_mpp if grid else features and features.mpp,
                "tiles": results.tile_counts.get(slide),
                "picture": tiles.survey.folder / PICTURE_NAME
                if tiles and slide in results.tile_counts
                else None,
                "tars": tiles.entry.folder if tiles and tiles.entry not in untarred else None,
                "features": features and features.path,
            }
        )
    return rows


def split_rows(plan: Plan) -> list[dict[str, Any]]:
    cases = plan.cases
    return [
        {"seed": fold.seed, "fold": fold.index}
        | {"slide_id": slide, "patient_id": cases[slide].patient_id, "role": role}
        for fold in plan.folds
        for slide, role in sorted(fold.roles.items())
    ]


def prediction_rows(folds: Iterable[FoldResult]) -> list[dict[str, Any]]:
    return [
        {"model": each.job.model.label, "seed": each.fold.seed, "fold": each.fold.index}
        | {"slide_id": case.slide_id, "patient_id": case.patient_id, **row}
        for each in folds
        for case, row in zip(each.test.cases, each.job.task.rows(each.test), strict=True)
    ]


def by_model(folds: Iterable[FoldResult]) -> dict[str, list[FoldResult]]:
    grouped: dict[str, list[FoldResult]] = {}
    for each in folds:
        grouped.setdefault(each.job.model.label, []).append(each)
    return grouped


def summarise(plan: Plan, folds: Sequence[FoldResult], config: Mapping[str, Any]) -> dict[str, Any]:
    models, main = by_model(folds), folds[0].job.task.headline[0]
    patients = {case.slide_id: case.patient_id for each in folds for case in each.test.cases}
    bootstrap = Bootstrap(patients)
    estimates = {
        label: bootstrap.estimate([each.forecast for each in theirs])
        for label, theirs in models.items()
    }
    pairs = compare({label: theirs[main] for label, theirs in estimates.items()})
    return {
        "format": SUMMARY_FORMAT,
        "name": plan.config.title,
        "slides": len(plan.cases),
        "left_out": plan.left_out,
        "models": {label: _model_summary(models[label], estimates[label]) for label in models},
        "bootstrap": {"draws": DRAWS, "seed": SEED, "level": LEVEL}
        | {"patients": len(set(patients.values()))},
        "comparisons": {"metric": main, "pairs": pairs},
        "ensembles": ensembles(models, bootstrap),
        "sites": site_summary(plan.cases, models, bootstrap),
        "selection": selection_summary(plan.store, models, bootstrap),
        "sweep": {
            label: vars(swept) | {"selection": selection_summary(plan.store, {label: f}, bootstrap)}
            for label, f in models.items()
            if (swept := f[0].swept) and not f[0].stands_for
        },
        "config": config,
        "versions": versions(),
    }


def _model_summary(folds: list[FoldResult], estimates: Mapping[str, Estimate]) -> dict[str, Any]:
    names = folds[0].job.task.headline
    return {
        "metrics": {
            name: spread(each.metrics[name] for each in folds) | interval(estimates[name].draws)
            for name in names
        },
        "val_metrics": {name: spread(each.val_metrics[name] for each in folds) for name in names},
        "calibration": calibration(folds, estimates),
        "folds": [
            {"seed": each.fold.seed, "fold": each.fold.index, "best_epoch": each.best_epoch}
            | {
                **({"won": each.stands_for} if each.stands_for else {}),
                "epochs": len(each.history),
                "metrics": each.metrics,
                "val_metrics": each.val_metrics,
            }
            for each in folds
        ],
    }


def public_config(config: Config) -> dict[str, Any]:
    """As it ran, with each model's own training settings, and without what may hold a secret."""
    models = [
        model.model_dump(mode="json") | {"train": model.training(each.config.train).model_dump()}
        for each in config.variants
        for model in each.config.chosen_models
    ]
    private: Any = {"tracking": True, "train": True, "cluster": {"env"}}
    return config.model_dump(mode="json", exclude=private) | {"models": models}


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
