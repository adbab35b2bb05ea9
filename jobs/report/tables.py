"""summary.json as tables of text: a header, then the rows."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Rows = list[list[str]]
Summary = Mapping[str, Any]
UNDEFINED = "undefined"
METRIC_NAMES = {
    "auc": "AUC",
    "c_index": "Harrell's C",
    "uno_c_index": "Uno's C",
    "integrated_brier": "Integrated Brier score",
    "logrank_p": "Log-rank p",
    "froc": "FROC",
}


def metric_table(summary: Summary) -> Rows:
    """A row of mean ± sd for each model."""

    def cell(spread: Summary, folds: int) -> str:
        if spread["mean"] is None:
            return UNDEFINED
        sd = "" if spread["sd"] is None else f" ± {spread['sd']:.3f}"
        return f"{spread['mean']:.3f}{sd}{_partly(spread, folds)}"

    models = summary["models"]
    return [["model", *next(iter(models.values()))["metrics"]]] + [
        [label, *(cell(spread, len(model["folds"])) for spread in model["metrics"].values())]
        for label, model in models.items()
    ]


def statistics(summary: Summary, drawn: Sequence[str]) -> Iterator[tuple[str, str, Rows]]:
    """The heading, the note and the table of each statistic that the run has."""
    models, comparisons = summary["models"], summary["comparisons"]
    if comparisons["pairs"]:
        note = (
            f"First minus second in {metric_name(comparisons['metric'])}, on the same patients. "
            "A small corrected p says that the choice of test patients does not explain the gap."
        )
        yield "Comparisons", note, _comparisons(comparisons["pairs"])
    if summary["ensembles"]:
        note = (
            "Several models' predictions, averaged and measured on the same test sets. A slide is "
            "scored only by models that never saw its patient."
        )
        yield "Ensembles", note, intervals("Ensemble", summary["ensembles"])
    if sites := summary["sites"]:
        alone = sites["site_alone"]
        yield "The site alone", sites["note"], intervals("", {"Site": alone}) if alone else []
        note = (
            "A model that holds up does about as well at each site. AUC is undefined at a site "
            "that lacks a class, and concordance without events."
        )
        yield "Each site", note, _sites(sites["per_site"], drawn)
    if selection := summary["selection"]:
        note = (
            f"How well they find the lesions, on {selection['slides']:,} test slides that are "
            "annotated or negative. Precision is the share of them that lie on a lesion, and FROC "
            "the mean sensitivity for lesions at 0.5 to 8 false positives a slide."
        )
        yield "Selected tiles", note, _selection(selection)
    yield (
        "Each fold",
        "Test metrics. Their spread hints at what retraining changes.",
        _folds(models),
    )


def metric_name(key: str) -> str:
    return METRIC_NAMES.get(key, key.replace("_", " ").capitalize())


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:,.1f} h"


def number(value: float | None, form: str = ".3f") -> str:
    return UNDEFINED if value is None else format(value, form)


def with_interval(value: float | None, ends: list[float] | None) -> str:
    if value is None:
        return UNDEFINED
    return f"{value:.3f} ({' to '.join(map(number, ends)) if ends else f'interval {UNDEFINED}'})"


def figure(figure: Summary) -> str:
    return with_interval(figure["mean"], figure["interval"])


def _partly(spread: Summary, folds: int) -> str:
    return f" ({spread['folds']} of {folds} folds)" if 0 < spread["folds"] < folds else ""


def intervals(kind: str, models: Summary) -> Rows:
    return [[kind, *map(metric_name, next(iter(models.values()))["metrics"])]] + [
        [label, *(figure(f) + _partly(f, len(model["folds"])) for f in model["metrics"].values())]
        for label, model in models.items()
    ]


def _comparisons(pairs: list[Summary]) -> Rows:
    return [["First", "Second", "Difference", "p", "p with Holm's correction"]] + [
        [
            *(pair["first"], pair["second"], with_interval(pair["difference"], pair["interval"])),
            *(number(pair[name], ".2g") for name in ("p", "p_holm")),
        ]
        for pair in pairs
    ]


def _sites(sites: list[Summary], labels: Sequence[str]) -> Rows:
    columns = [(label, name) for label in labels for name in sites[0]["models"][label]]
    return [["Site", "Patients", "Slides", *(f"{m} {metric_name(n)}" for m, n in columns)]] + [
        [
            *(site["site"] or "(none given)", f"{site['patients']:,}"),
            ", ".join(f"{count:,} {outcome}" for outcome, count in site["outcomes"].items()),
            *(number(site["models"][label][name]) for label, name in columns),
        ]
        for site in sites
    ]


def _selection(selection: Summary) -> Rows:
    return [["", "Selected with SP-LNPL", "Without", "Gain"]] + [
        [
            metric_name(name),
            *(figure(selection[way][name]) for way in ("with_sp_lnpl", "without_sp_lnpl")),
            with_interval(gain["difference"], gain["interval"]),
        ]
        for name, gain in selection["gain"].items()
    ]


def calibrated_event(summary: Summary, classes: Sequence[str]) -> str:
    time = next(iter(summary["models"].values()))["calibration"].get("time")
    if time is not None:
        return f"living past time {time:g}"
    return classes[1] if len(classes) == 2 else "the likeliest class"


def calibration_errors(models: Summary) -> Rows:
    found = {label: model["calibration"] for label, model in models.items()}
    has_brier = "brier" in next(iter(found.values()))
    return [["Model", "Calibration error", *["Brier score"] * has_brier]] + [
        [label, number(each["ece"]), *([figure(each["brier"])] if has_brier else [])]
        for label, each in found.items()
    ]


def _folds(models: Summary) -> Rows:
    names = next(iter(models.values()))["folds"][0]["metrics"]
    return [["Model", "Seed", "Fold", *map(metric_name, names)]] + [
        [label, str(fold["seed"]), str(fold["fold"]), *map(number, fold["metrics"].values())]
        for label, model in models.items()
        for fold in model["folds"]
    ]
