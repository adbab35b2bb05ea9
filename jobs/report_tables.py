"""summary.json as tables of text: a header, then the rows."""

from collections.abc import Iterator, Mapping
from typing import Any

Rows = list[list[str]]
Summary = Mapping[str, Any]
UNDEFINED = "undefined"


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


def sections(summary: Summary) -> Iterator[tuple[str, str, Rows]]:
    """The heading, the note and the table of each statistic that the run has."""
    models, bootstrap, comparisons = (summary[k] for k in ("models", "bootstrap", "comparisons"))
    yield (
        f"{bootstrap['level']:.0%} intervals",
        f"Of the mean over folds and seeds, from {bootstrap['draws']:,} draws of the "
        f"{bootstrap['patients']:,} test patients. They cover the choice of test patients; they "
        "do not cover retraining, or new sites.",
        _intervals("model", models),
    )
    if summary["ensembles"]:
        note = "On the same test sets. A slide is scored only by models that never saw its patient."
        yield "Ensembles", note, _intervals("ensemble", summary["ensembles"])
    if comparisons["pairs"]:
        note = f"First minus second in {comparisons['metric']}, paired by patient."
        yield "Comparisons", note, _comparisons(comparisons["pairs"])
    if sites := summary["sites"]:
        alone = sites["site_alone"]
        yield "The site alone", sites["note"], _intervals("", {"site": alone}) if alone else []
        note = "AUC is undefined at a site that lacks a class, and concordance without events."
        yield "Each site", note, _sites(sites["per_site"])
    if selection := summary["selection"]:
        note = (
            f"On {selection['slides']:,} test slides that are annotated or negative. FROC is the "
            "mean sensitivity for lesions at 0.5 to 8 false positives a slide."
        )
        yield "Selected tiles", note, _selection(selection)
    yield from _calibration(models)
    yield "Each fold", "Test metrics.", _folds(models)


def _number(value: float | None, form: str = ".3f") -> str:
    return UNDEFINED if value is None else format(value, form)


def _with_interval(value: float | None, ends: list[float] | None) -> str:
    if value is None:
        return UNDEFINED
    return f"{value:.3f} ({' to '.join(map(_number, ends)) if ends else f'interval {UNDEFINED}'})"


def _figure(figure: Summary) -> str:
    return _with_interval(figure["mean"], figure["interval"])


def _partly(spread: Summary, folds: int) -> str:
    return f" ({spread['folds']} of {folds} folds)" if 0 < spread["folds"] < folds else ""


def _intervals(kind: str, models: Summary) -> Rows:
    return [[kind, *next(iter(models.values()))["metrics"]]] + [
        [label, *(_figure(f) + _partly(f, len(model["folds"])) for f in model["metrics"].values())]
        for label, model in models.items()
    ]


def _comparisons(pairs: list[Summary]) -> Rows:
    return [["first", "second", "difference", "p", "p with Holm's correction"]] + [
        [
            *(pair["first"], pair["second"], _with_interval(pair["difference"], pair["interval"])),
            *(_number(pair[name], ".2g") for name in ("p", "p_holm")),
        ]
        for pair in pairs
    ]


def _sites(sites: list[Summary]) -> Rows:
    names = [f"{label} {name}" for label, theirs in sites[0]["models"].items() for name in theirs]
    return [["site", "patients", "slides", *names]] + [
        [
            *(site["site"] or "(none given)", f"{site['patients']:,}"),
            ", ".join(f"{count:,} {outcome}" for outcome, count in site["outcomes"].items()),
            *(_number(value) for theirs in site["models"].values() for value in theirs.values()),
        ]
        for site in sites
    ]


def _selection(selection: Summary) -> Rows:
    return [["", "with SP-LNPL", "without", "gain"]] + [
        [
            name.replace("_", " "),
            *(_figure(selection[way][name]) for way in ("with_sp_lnpl", "without_sp_lnpl")),
            _with_interval(gain["difference"], gain["interval"]),
        ]
        for name, gain in selection["gain"].items()
    ]


def _calibration(models: Summary) -> Iterator[tuple[str, str, Rows]]:
    found = {label: model["calibration"] for label, model in models.items()}
    time = next(iter(found.values())).get("time")
    errors = [["model", "expected calibration error", *["Brier score"] * (time is None)]] + [
        [label, _number(each["ece"]), *([_figure(each["brier"])] if time is None else [])]
        for label, each in found.items()
    ]
    bins = [["model", "bin", "share", "predicted", "observed"]] + [
        [
            *(label, f"{row['from']:g} to {row['to']:g}"),
            *(_number(row[name]) for name in ("share", "predicted", "observed")),
        ]
        for label, each in found.items()
        for row in each["bins"]
    ]
    event = "the positive class (among more than two, the likeliest)"
    event = event if time is None else f"living past time {time:g}"
    yield "Calibration", "Lower is better.", errors
    yield "Reliability", f"The chance of {event}, over all folds and seeds.", bins


def _folds(models: Summary) -> Rows:
    names = next(iter(models.values()))["folds"][0]["metrics"]
    return [["model", "seed", "fold", *names]] + [
        [label, str(fold["seed"]), str(fold["fold"]), *map(_number, fold["metrics"].values())]
        for label, model in models.items()
        for fold in model["folds"]
    ]
