"""`gigamil compare`: finished runs side by side, with tests paired by patient."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from gigamil.data.errors import InputError, some_of
from gigamil.data.outcomes import Outcome
from gigamil.data.settings import locate
from gigamil.jobs.compare_results import FinishedRun, read_run
from gigamil.jobs.flat_settings import differing, flat
from gigamil.jobs.report.tables import figure, number, with_interval
from gigamil.jobs.terminal import plain_console, print_table
from gigamil.models.resampling import DRAWS, LEVEL, Bootstrap, compare

MOST_PAIRS_SHOWN = 30
# They change no result. Models are compared apart, since runs need not share any.
UNSHOWN = ("name", "output", "store", "cluster", "models")

Runs = Mapping[str, FinishedRun]


def compare_runs(runs: Sequence[str], out: str | None) -> None:
    try:
        target = locate(out) if out else None
    except ValueError as error:
        raise InputError(f"--out {error}") from None
    named = _named([read_run(each) for each in runs])
    for task in dict.fromkeys(run.task for run in named.values()):
        _print_metrics({name: run for name, run in named.items() if run.task == task})
    if len(named) > 1:
        _print_settings(named)
    pairs = paired_tests(named)
    if not pairs:
        raise InputError(f"{runs[0]} has one model, so there is nothing to pair; add another run")
    _print_pairs(named, pairs)
    if target:
        from gigamil.jobs.results import write_csv  # It imports torch.

        write_csv(target, pairs)
        plain_console().print(f"Paired tests: {target}")


def paired_tests(runs: Runs) -> list[dict[str, Any]]:
    """Every pair of models, within runs and across them, on one set of draws of the patients."""
    (name, first), *others = runs.items()
    if problems := [p for other, run in others for p in _mismatches(name, first, other, run)]:
        raise InputError(*problems)
    bootstrap = Bootstrap({patient: patient for patient in first.patients})
    metric = first.summary["comparisons"]["metric"]
    models = [(name, label) for name, run in runs.items() for label in run.forecasts]
    estimates = {
        str(place): bootstrap.estimate(runs[name].forecasts[label])[metric]
        for place, (name, label) in enumerate(models)
    }
    return [
        dict(zip(("first_run", "first", "second_run", "second"), (*one, *other), strict=True))
        | {"metric": metric, "difference": test["difference"]}
        | dict(zip(("low", "high"), test["interval"] or (None, None), strict=True))
        | {"p": test["p"], "p_holm": test["p_holm"]}
        for (one, other), test in zip(combinations(models, 2), compare(estimates), strict=True)
    ]


def _named(runs: Sequence[FinishedRun]) -> Runs:
    """By their own names or, if those repeat, by as much of their paths as tells them apart."""
    choices = [[run.summary["name"] for run in runs]]
    for depth in range(1, max(len(run.output.parts) for run in runs) + 1):
        choices.append(["/".join(run.output.parts[-depth:]) for run in runs])
    for names in choices:
        if len(set(names)) == len(runs):
            return dict(zip(names, runs, strict=True))
    outputs = [run.output for run in runs]
    raise InputError(f"{max(outputs, key=outputs.count)}: this run is given twice")


def _mismatches(name: str, run: FinishedRun, other_name: str, other: FinishedRun) -> Iterator[str]:
    refusal = f"{name} and {other_name} cannot be paired"
    if run.task != other.task:
        yield f"{refusal}: one predicts {run.task} and the other {other.task}"
    elif run.patients.keys() != other.patients.keys():
        only = {
            name: sorted(run.patients.keys() - other.patients.keys()),
            other_name: sorted(other.patients.keys() - run.patients.keys()),
        }
        listed = [f"{len(ids):,} only in {k} ({some_of(ids)})" for k, ids in only.items() if ids]
        yield (
            f"{refusal}: their test patients differ, with {' and '.join(listed)}; "
            "run both on the same table, and see who was left out in results/slides.csv"
        )
    elif torn := [p for p, own in run.patients.items() if _disagree(own, other.patients[p])]:
        yield (
            f"{refusal}: they give {len(torn):,} of the patients different outcomes "
            f"({some_of(sorted(torn))}); run both on the same table and columns"
        )


def _disagree(one: Mapping[str, Outcome], other: Mapping[str, Outcome]) -> bool:
    """A patient's slides may have different labels, and a run may lack some of the slides."""
    if shared := one.keys() & other.keys():
        return any(one[slide] != other[slide] for slide in shared)
    return set(one.values()) != set(other.values())


def _print_metrics(runs: Runs) -> None:
    rows = []
    for name, run in runs.items():
        for label, model in run.summary["models"].items():
            figures = map(figure, model["metrics"].values())
            rows.append([name, label, f"{len(run.patients):,}", *figures])
    header = ["run", "model", "patients", *model["metrics"]]
    _print_table(f"Test metrics, with {LEVEL:.0%} intervals", header, rows)


def _print_settings(runs: Runs) -> None:
    configs = [run.summary["config"] for run in runs.values()]
    settings = [
        flat({key: value for key, value in config.items() if key not in UNSHOWN})
        | flat(run.summary["versions"], "version.")
        for config, run in zip(configs, runs.values(), strict=True)
    ]
    rows = [[key, *(each.get(key, "-") for each in settings)] for key in differing(settings)]
    models = [{m["id"] or m["name"]: flat(m) for m in config["models"]} for config in configs]
    for label in dict.fromkeys(label for theirs in models for label in theirs):
        for key in differing([theirs[label] for theirs in models if label in theirs]):
            rows.append([f"{label}: {key}", *(m.get(label, {}).get(key, "-") for m in models)])
    if rows:
        _print_table("Settings that differ", ["setting", *runs], rows)
    else:
        plain_console().print("The runs differ in no setting that they share.\n")


def _print_pairs(runs: Runs, pairs: Sequence[Mapping[str, Any]]) -> None:
    def model(pair: Mapping[str, Any], which: str) -> str:
        return f"{pair[f'{which}_run']}: {pair[which]}" if len(runs) > 1 else pair[which]

    clearest = sorted(pairs, key=lambda pair: 2 if pair["p"] is None else pair["p"])
    rows = [
        [model(pair, "first"), model(pair, "second")]
        + [
            with_interval(
                pair["difference"], None if pair["low"] is None else [pair["low"], pair["high"]]
            )
        ]
        + [number(pair[p], ".2g") for p in ("p", "p_holm")]
        for pair in clearest[:MOST_PAIRS_SHOWN]
    ]
    title = f"Differences in {pairs[0]['metric']}, paired over {DRAWS:,} draws of the patients"
    _print_table(title, ["first", "second", "first - second", "p", "Holm's p"], rows)
    if len(rows) < len(pairs):
        plain_console().print(f"These are {len(rows)} of {len(pairs):,} pairs; --out writes all.")
    slides = [{s for theirs in run.patients.values() for s in theirs} for run in runs.values()]
    if odd := sorted(set.union(*slides) - set.intersection(*slides)):
        plain_console().print(f"The patients are the same, but not every run has {some_of(odd)}.")


def _print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print_table(plain_console(), title, [header, *rows])
