"""Sweeps and ablations: how their models differ, and which models a crowded report shows."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from gigamil.jobs.flat_settings import differing, flat
from gigamil.jobs.report.tables import Rows, Summary, figure, metric_name, number, with_interval

MOST_COMPARED, MOST_DRAWN, MOST_EXPLAINED = 60, 10, 3


def is_variant(summary: Summary, label: str) -> bool:
    swept = summary["sweep"].get(label)
    return bool(swept) and f"{swept['model']}.best" in summary["models"]


def main_models(summary: Summary) -> list[str]:
    """All of a few models. Among many, its `.best` stands for a sweep's variants."""
    are_few = len(summary["models"]) <= MOST_DRAWN
    return [label for label in summary["models"] if are_few or not is_variant(summary, label)]


def validation(summary: Summary, label: str) -> float | None:
    return summary["models"][label]["val_metrics"][summary["comparisons"]["metric"]]["mean"]


def leading(summary: Summary, labels: Iterable[str], most: int) -> list[str]:
    """The best on validation patients, in the order given. Test figures choose nothing."""
    merits = {label: validation(summary, label) or -math.inf for label in labels}
    best = sorted(merits, key=lambda label: -merits[label])[:most]
    return [label for label in merits if label in best]


def drawn_models(summary: Summary) -> list[str]:
    return leading(summary, main_models(summary), MOST_DRAWN)


def explained_models(summary: Summary) -> list[str]:
    labels = [label for label in summary["models"] if not is_variant(summary, label)]
    return leading(summary, labels, MOST_EXPLAINED)


def wins(summary: Summary) -> Counter[str]:
    folds = (fold for model in summary["models"].values() for fold in model["folds"])
    return Counter(fold["won"] for fold in folds if "won" in fold)


def families(summary: Summary) -> Iterator[tuple[str, Rows]]:
    """For each architecture that ran more than once, a table of the settings that differ."""
    found: dict[str, dict[str, dict[str, str]]] = defaultdict(dict)
    # The `.best` models come last, and have no settings of their own.
    for label, model in zip(summary["models"], summary["config"]["models"], strict=False):
        swept = summary["sweep"].get(label, {}).get("settings", {})
        outer = {k: v for k, v in swept.items() if k.partition(".")[0] not in ("models", "train")}
        found[model["name"]][label] = flat(outer | model | {"id": None}, text=_setting)
    for name, members in found.items():
        if len(members) > 1:
            yield name, _table(summary, members)


def _table(summary: Summary, members: Mapping[str, Mapping[str, str]]) -> Rows:
    main, first, won = summary["comparisons"]["metric"], next(iter(members)), wins(summary)
    keys = differing(list(members.values()))
    pairs = {p["second"]: p for p in summary["comparisons"]["pairs"] if p["first"] == first}

    def gain(label: str) -> str:
        if label == first:
            return "reference"
        gap, ends = pairs[label]["difference"], pairs[label]["interval"]
        return with_interval(gap and -gap, ends and [0 - ends[1], 0 - ends[0]])

    is_swept = any(label in won for label in members)
    measures = [f"Validation {metric_name(main)}", f"Test {metric_name(main)}", "Against the first"]
    return [["Model", *keys, *measures, *["Folds won"] * is_swept]] + [
        [
            *(label, *(settings.get(key, "none") for key in keys)),
            number(validation(summary, label)),
            *(figure(summary["models"][label]["metrics"][main]), gain(label)),
            *[str(won[label])] * is_swept,
        ]
        for label, settings in members.items()
    ]


def _setting(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ", ".join(map(_setting, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
