"""The figures of every task, and the choice of all that a run gets."""

from collections.abc import Iterator, Mapping

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gigamil.jobs.inference import Models, by_seed
from gigamil.jobs.report import task_figures
from gigamil.jobs.report.canvas import (
    COLOURS,
    FAINT,
    GREY,
    LINE,
    PAGE_WIDTH,
    REFERENCE,
    drawing,
    legend,
    panels,
    svg,
    width_of,
)
from gigamil.jobs.report.tables import Summary, figure, metric_name
from gigamil.jobs.report.variants import MOST_COMPARED, drawn_models, leading, main_models
from gigamil.models.tasks import Classification

MOST_FOLDS, MOST_EPOCHS = 5, 100
ROW = 0.27
# Around a forest plot's figures, so that a slight gap does not fill its width.
MARGIN = 0.04
SITE_ALONE = "The site alone"


def draw_figures(summary: Summary, models: Models) -> dict[str, str]:
    """The SVG of each, by name."""
    with drawing():
        return {name: svg(each) for name, each in _figures(summary, models)}


def _figures(summary: Summary, models: Models) -> Iterator[tuple[str, Figure]]:
    def rows(labels: list[str]) -> dict[str, Summary]:
        return {
            label: summary["models"][label] for label in leading(summary, labels, MOST_COMPARED)
        }

    main, alone = main_models(summary), summary["sites"] and summary["sites"]["site_alone"]
    yield "comparison", forest(summary, rows(main) | ({SITE_ALONE: alone} if alone else {}))
    if len(main) < len(models):
        yield "variants", forest(summary, rows([label for label in models if label not in main]))
    drawn = {label: models[label] for label in drawn_models(summary)}
    task = next(iter(drawn.values()))[0].job.task
    if isinstance(task, Classification):
        yield from task_figures.curves(drawn, task.classes)
        yield "confusion", task_figures.confusions(drawn, task.classes)
    else:
        yield (
            "kaplan_meier",
            task_figures.kaplan_meiers(drawn, summary["config"]["task"]["time"][0]),
        )
    calibrations = {label: summary["models"][label]["calibration"] for label in drawn}
    yield "calibration", task_figures.calibration(calibrations)
    yield "learning", learning(drawn)


def forest(summary: Summary, models: Mapping[str, Summary]) -> Figure:
    metric, level = summary["comparisons"]["metric"], summary["bootstrap"]["level"]
    texts = [figure(model["metrics"][metric]) for model in models.values()]
    left, right = width_of(models) + 0.25, width_of(texts) + 0.25
    size = min(6, PAGE_WIDTH - left - right), ROW * (len(models) + 0.5)
    drawn, (axes,) = panels([""], size, left, right=right)
    for row, (label, model) in enumerate(models.items()):
        found, colour = model["metrics"][metric], GREY if label == SITE_ALONE else COLOURS[0]
        folds = np.array([fold["metrics"][metric] for fold in model["folds"]], float)
        axes.plot(folds, np.full(len(folds), row), "|", color=GREY, alpha=0.55, markersize=9)
        if found["interval"]:
            axes.plot(found["interval"], [row, row], color=colour, linewidth=2.2)
        if found["mean"] is not None:
            shape = "D" if "won" in model["folds"][0] else "o"
            axes.plot(found["mean"], row, shape, color=colour, markersize=8, mec="white")
        axes.text(1.03, row, texts[row], va="center", transform=axes.get_yaxis_transform())
    axes.set_yticks(range(len(models)), list(models))
    low, high = axes.dataLim.intervalx if np.isfinite(axes.dataLim.x0) else (0, 1)
    axes.set_xlim(max(low - MARGIN, -0.005), min(high + MARGIN, 1.005))
    axes.set_ylim(len(models) - 0.25, -0.75)
    axes.axvline(0.5, **REFERENCE)
    axes.set_xlabel(f"Test {metric_name(metric)}, with its {level:.0%} interval")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
    axes.grid(axis="x", color=FAINT)
    return drawn


def learning(models: Models) -> Figure:
    drawn, all_axes = panels(
        list(models), (2.6, 1.7) if len(models) < 4 else (1.85, 1.4), below=0.8
    )
    for axes, folds in zip(all_axes, models.values(), strict=True):
        lines = {}
        for each in by_seed(folds)[0][:MOST_FOLDS]:
            spaced = np.linspace(1, len(each.history), MOST_EPOCHS).round().astype(int)
            epochs = np.union1d(spaced, each.best_epoch)
            for name, key, colour in (
                ("Training", "train_task_loss", COLOURS[0]),
                ("Validation", "val_loss", COLOURS[1]),
            ):
                losses = [each.history[epoch - 1][key] for epoch in epochs]
                (lines[name],) = axes.plot(epochs, losses, color=colour, linewidth=1, alpha=0.75)
            kept = each.history[each.best_epoch - 1]["val_loss"]
            axes.plot(each.best_epoch, kept, "o", color=COLOURS[1], mec="white", zorder=3)
        axes.set(xlabel="Epoch", ylabel="Loss", ylim=(0, 1.08 * axes.dataLim.y1 or 1))
        axes.xaxis.set_major_locator(MaxNLocator(4, integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10]))
    corner = {"loc": "lower left", "bbox_to_anchor": (0.65, LINE / 4), "ncols": 2}
    entries = [(line, name) for name, line in lines.items()]
    legend(all_axes[-1], entries, bbox_transform=drawn.dpi_scale_trans, **corner)
    return drawn
