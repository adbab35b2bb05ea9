"""The tables and the summary under `results/`."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from gigamil.data.paths import AnyPath
from gigamil.data.shards import PICTURE_NAME
from gigamil.data.store import write_bytes
from gigamil.jobs.feature_stages import SlideResults
from gigamil.jobs.plan import Plan
from gigamil.jobs.training_stage import FoldResult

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


def summarise(
    plan: Plan, folds: Sequence[FoldResult], seconds: Mapping[str, float]
) -> dict[str, Any]:
    return {
        "format": SUMMARY_FORMAT,
        "name": plan.config.title,
        "slides": len(plan.cases),
        "left_out": plan.left_out,
        "models": {label: _model_summary(theirs) for label, theirs in by_model(folds).items()},
        "seconds": dict(seconds),
        "config": public_config(plan),
        "versions": versions(),
    }


def _model_summary(folds: list[FoldResult]) -> dict[str, Any]:
    names = folds[0].job.task.headline
    return {
        "metrics": {name: _spread(each.metrics[name] for each in folds) for name in names},
        "val_metrics": {name: _spread(each.val_metrics[name] for each in folds) for name in names},
        "folds": [
            {"seed": each.fold.seed, "fold": each.fold.index, "best_epoch": each.best_epoch}
            | {
                "epochs": len(each.history),
                "metrics": each.metrics,
                "val_metrics": each.val_metrics,
            }
            for each in folds
        ],
    }


def _spread(values: Iterable[float | None]) -> dict[str, float | None]:
    defined = [value for value in values if value is not None]
    return {
        "mean": statistics.fmean(defined) if defined else None,
        "sd": statistics.stdev(defined) if len(defined) > 1 else None,
        "folds": len(defined),
    }


def metric_table(summary: Mapping[str, Any]) -> list[list[str]]:
    """A header, then a row of mean ± sd for each model."""

    def cell(spread: Mapping[str, Any], folds: int) -> str:
        if spread["mean"] is None:
            return "undefined"
        sd = "" if spread["sd"] is None else f" ± {spread['sd']:.3f}"
        partly = f" ({spread['folds']} of {folds} folds)" if spread["folds"] < folds else ""
        return f"{spread['mean']:.3f}{sd}{partly}"

    models = summary["models"]
    return [["model", *next(iter(models.values()))["metrics"]]] + [
        [label, *(cell(spread, len(model["folds"])) for spread in model["metrics"].values())]
        for label, model in models.items()
    ]


def public_config(plan: Plan) -> dict[str, Any]:
    """As it ran, with each model's own training settings. A tracking URI may hold a password."""
    config = plan.config.model_dump(mode="json", exclude={"tracking", "train", "models"})
    config["models"] = [
        model.model_dump(mode="json") | {"train": model.training(plan.config.train).model_dump()}
        for model in plan.models
    ]
    return config


def versions() -> dict[str, str]:
    found = {}
    for package in PACKAGES:
        try:
            found[package] = version(package)
        except PackageNotFoundError:
            continue
    return found
