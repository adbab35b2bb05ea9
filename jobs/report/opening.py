"""The top of the page: the cohort in a few numbers, and the comparison of the models."""

from collections import Counter
from collections.abc import Iterator

from gigamil.data.errors import some_of
from gigamil.jobs.inference import Models
from gigamil.jobs.report import tables, variants
from gigamil.jobs.report.markup import box, note, table, tag
from gigamil.jobs.report.tables import Summary

SIGNIFICANCE = 0.05
SITE_ALONE = (
    "The site alone knows only where a slide came from. A model that does not beat it may have "
    "learnt nothing else."
)
BEST = (
    "A model named .best takes, in each fold, the variant that did best on that fold's validation "
    "patients. Quote it for a sweep: the best of the variants' test figures is flattered by luck."
)


def header(summary: Summary, models: Models) -> Iterator[str]:
    folds, task = next(iter(models.values())), summary["config"]["task"]["type"]
    tested = {case.slide_id: case.outcome.stratum for each in folds for case in each.test.cases}
    names = {"event": "with an event"} if task == "survival" else {}
    counts = (f"{n:,} {names.get(k, k)}" for k, n in Counter(tested.values()).most_common())
    yield tag("h1", summary["name"])
    yield note(
        f"{task.capitalize()}, tested on {len(tested):,} slides: {some_of(counts, 8)}. "
        "For research use only."
    )
    facts = {
        "Slides used": summary["slides"],
        "Slides left out": len(summary["left_out"]),
        "Test patients": summary["bootstrap"]["patients"],
        "Models": len(models),
        "Folds": len({each.fold.index for each in folds}),
        "Seeds": len({each.fold.seed for each in folds}),
    }
    yield box("dl", *(box("div", tag("dt", k), tag("dd", f"{v:,}")) for k, v in facts.items()))


def comparison(summary: Summary, forest: str) -> Iterator[str]:
    shown = {label: summary["models"][label] for label in variants.main_models(summary)}
    pair = "a slide of a class scores higher for it than a slide of another"
    if summary["config"]["task"]["type"] == "survival":
        pair = "of two patients, the one with the earlier event gets the higher risk"
    yield note(
        f"{tables.metric_name(summary['comparisons']['metric'])} is the chance that {pair}: 0.5 is "
        "a guess and 1 is perfect. Every figure comes from patients whom the model never saw. A "
        "dot is the mean over folds and seeds, and the ticks are the folds. The bar is the "
        f"{summary['bootstrap']['level']:.0%} interval, which covers the choice of test patients, "
        "but not retraining or new sites."
    )
    yield from _verdict(summary)
    yield forest
    yield table(tables.intervals("Model", shown))
    if summary["sites"] and summary["sites"]["site_alone"]:
        yield note(SITE_ALONE)
    if variants.wins(summary):
        yield note(BEST)


def _verdict(summary: Summary) -> Iterator[str]:
    metric = summary["comparisons"]["metric"]
    labels = [label for label in summary["models"] if not variants.is_variant(summary, label)]
    found = {label: summary["models"][label]["metrics"][metric] for label in labels}
    means = {label: each["mean"] for label, each in found.items() if each["mean"] is not None}
    if len(means) < 2:
        return
    best = max(means, key=means.__getitem__)
    beaten = {
        pair[other]
        for pair in summary["comparisons"]["pairs"]
        for own, other in (("first", "second"), ("second", "first"))
        if pair[own] == best and pair["p_holm"] is not None and pair["p_holm"] < SIGNIFICANCE
    }
    close = [label for label in means if label != best and label not in beaten]
    test = f"cannot tell it from {some_of(close)}" if close else "puts it above the rest"
    aside = ", single variants aside," * (len(labels) < len(summary["models"]))
    yield tag(
        "p",
        f"The highest mean {tables.metric_name(metric)}{aside} is {tables.figure(found[best])}, "
        f"from {best}. A paired test of these trained models (at {SIGNIFICANCE:.0%}, corrected "
        f"for the number of pairs) {test}.",
        "verdict",
    )
