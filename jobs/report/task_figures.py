"""ROC, precision-recall, confusion, calibration and Kaplan-Meier figures."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from gigamil.jobs.inference import Models, each_once
from gigamil.jobs.report import curves as data
from gigamil.jobs.report.canvas import (
    COLOURS,
    GREY,
    INK,
    LINE,
    REFERENCE,
    legend,
    panels,
    short,
    under,
    width_of,
)
from gigamil.jobs.report.tables import UNDEFINED, Summary
from gigamil.models.forecasts import ClassForecast, SurvivalForecast

SQUARE = 2.75
# Past these, classes share one panel, a matrix loses its numbers, and then its names.
MOST_PANELS, MOST_NUMBERED, MOST_NAMED = 6, 12, 40
MOST_CENSORING_MARKS = 200
SLANTED: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
IN_MARGIN: dict[str, Any] = {
    "xycoords": "axes fraction",
    "textcoords": "offset points",
    "xytext": (-60, 0),
}


def _squares(
    titles: Sequence[str], labels: Iterable[str], x: str, y: str
) -> tuple[Figure, list[Axes]]:
    """From 0 to 1 both ways, each with room for a legend under it."""
    texts = [f"{label} (AUC 0.000)" for label in labels]
    right = max(0.2, width_of(texts) + 0.4 - SQUARE)
    figure, all_axes = panels(titles, (SQUARE, SQUARE), below=0.6 + LINE * len(texts), right=right)
    for axes in all_axes:
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=x, ylabel=y)
        axes.grid()
    return figure, all_axes


def curves(models: Models, classes: Sequence[str]) -> Iterator[tuple[str, Figure]]:
    groups = [(f"{short(name)} against the rest", [c]) for c, name in enumerate(classes)]
    if len(classes) == 2:
        groups = [(f"Finding {short(classes[1])}", [1])]
    elif len(classes) > MOST_PANELS:
        groups = [("Mean over classes, each against the rest", list(range(len(classes))))]
    titles = [title for title, _ in groups]
    rocs, roc_axes = _squares(titles, models, "1 − specificity", "Sensitivity")
    recalls, recall_axes = _squares(titles, models, "Recall (sensitivity)", "Precision (PPV)")
    for (_, theirs), left, right in zip(groups, roc_axes, recall_axes, strict=True):
        tests = {
            label: data.against_rest([cast(ClassForecast, f.forecast) for f in folds], theirs)
            for label, folds in models.items()
        }
        if not (first := next(iter(tests.values()))):
            return  # No fold tests every class.
        left.plot([0, 1], [0, 1], **REFERENCE)
        right.axhline(float(np.mean([truth.mean() for truth, _ in first])), **REFERENCE)
        for axes, curve, area in ((left, data.roc, "AUC"), (right, data.precision_recall, "AP")):
            entries = []
            for (label, pairs), colour in zip(tests.items(), COLOURS, strict=False):
                mean = data.mean_curve([curve(*pair) for pair in pairs])
                start = 0 if axes is left else mean.heights[0]
                (line,) = axes.plot(np.r_[0, data.GRID], np.r_[start, mean.heights], color=colour)
                entries.append((line, f"{label} ({area} {mean.area:.3f})"))
            legend(axes, entries)
    yield from (("roc", rocs), ("precision_recall", recalls))


def calibration(models: Mapping[str, Summary]) -> Figure:
    time = next(iter(models.values())).get("time")
    title = "" if time is None else f"Living past time {time:g}"
    figure, (axes,) = _squares([title], models, "Predicted chance", "Observed share")
    axes.plot([0, 1], [0, 1], **REFERENCE)
    entries = []
    for (label, found), colour in zip(models.items(), COLOURS, strict=False):
        bins = [[each[key] for each in found["bins"]] for key in ("predicted", "observed", "share")]
        predicted, observed, shares = np.array(bins, float)
        (line,) = axes.plot(predicted, observed, color=colour, linewidth=1.2)
        axes.scatter(predicted, observed, 8 + 120 * shares, colour, clip_on=False, zorder=3)
        entries.append((line, label))
    legend(axes, entries)
    return figure


def confusions(models: Models, classes: Sequence[str]) -> Figure:
    count = len(classes)
    names = list(map(short, classes)) if count <= MOST_NAMED else []
    side, longest = float(np.clip(0.55 * count, 1.6, 6.5)), width_of(["", *names])
    is_slanted = longest > side / count
    below = 0.6 + 0.72 * longest * is_slanted
    figure, all_axes = panels(list(models), (side, side), longest + 0.5, below)
    for axes, folds in zip(all_axes, models.values(), strict=True):
        counts = data.confusion(cast(ClassForecast, each_once(folds)))
        shares = counts / counts.sum(axis=1, keepdims=True).clip(1)
        axes.pcolormesh(shares, cmap="Blues", vmin=0, vmax=1.1, rasterized=count > MOST_NUMBERED)
        for row, column in np.ndindex(counts.shape) if count <= MOST_NUMBERED else ():
            share = shares[row, column]
            look: dict[str, Any] = {"ha": "center", "color": "white" if share > 0.6 else INK}
            axes.text(column + 0.5, row + 0.48, f"{counts[row, column]:,}", size=10, **look)
            axes.text(column + 0.5, row + 0.56, f"{share:.0%}", size=7.5, va="top", **look)
        axes.set_xticks(np.arange(len(names)) + 0.5, names, **(SLANTED if is_slanted else {}))
        axes.set_yticks(np.arange(len(names)) + 0.5, names)
        axes.set(xlabel="Called", ylabel="Label", ylim=(count, 0))
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    return figure


def kaplan_meiers(models: Models, time_column: str) -> Figure:
    size = (3.9, 2.5) if len(models) < 3 else (2.5, 2.0)
    figure, all_axes = panels(list(models), size, left=0.9, below=0.7 + 3 * LINE, right=0.25)
    for axes, folds in zip(all_axes, models.values(), strict=True):
        forecast = cast(SurvivalForecast, each_once(folds))
        groups, end = data.risk_groups(forecast), float(forecast.outcomes["time"].max()) or 1
        ticks = np.array(MaxNLocator(5, steps=[1, 2, 5, 10]).tick_values(0, end))
        ticks = ticks[(ticks >= 0) & (ticks <= end)]
        axes.set(xlim=(0, 1.02 * end), ylim=(0, 1.03), xticks=ticks)
        unit = "" if time_column == "time" else f" ({short(time_column)})"
        axes.set(xlabel=f"Time{unit}", ylabel="Share without an event")
        axes.grid(axis="y")
        axes.annotate("Number at risk", (0, under(axes, 0.6)), color=GREY, **IN_MARGIN)
        for place, (name, outcomes) in enumerate(groups.items()):
            colour, y = COLOURS[place], under(axes, 0.6 + LINE * (place + 1))
            axes.annotate(name, (0, y), color=colour, **IN_MARGIN)
            for time, count in zip(ticks, data.at_risk(outcomes, ticks), strict=True):
                axes.text(time, y, f"{count:,}", ha="center", transform=axes.get_xaxis_transform())
            if len(outcomes):
                _survivors(axes, outcomes, colour)
        p = data.logrank_p(*groups.values())
        said = UNDEFINED if p is None else "< 0.001" if p < 0.001 else f"= {p:.2g}"
        axes.text(0.03, 0.04, f"Log-rank p {said}", transform=axes.transAxes)
    return figure


def _survivors(axes: Axes, outcomes: np.ndarray, colour: str) -> None:
    exact = curve = data.kaplan_meier(outcomes)
    if len(curve.times) > len(data.GRID):
        curve = exact.at(data.GRID[::2] * exact.times[-1])
    axes.step(curve.times, curve.chances, where="post", color=colour)
    low, high = curve.band
    axes.fill_between(curve.times, low, high, step="post", color=colour, alpha=0.13, linewidth=0)
    if len(censored := outcomes["time"][~outcomes["event"]]) <= MOST_CENSORING_MARKS:
        axes.plot(censored, curve.at(censored).chances, "|", color=colour, markersize=5)
