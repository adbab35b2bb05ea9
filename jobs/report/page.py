"""The page: its sections in order, each with a few words on how to read it."""

from collections import Counter
from collections.abc import Iterator, Mapping
from html import escape

from gigamil.data.store import Store
from gigamil.jobs.inference import Models
from gigamil.jobs.report import opening, pictures, tables, variants
from gigamil.jobs.report.markup import OPEN_ROWS, box, folded, note, plot, table, table_or_fold, tag
from gigamil.jobs.report.style import STYLE
from gigamil.jobs.report.tables import Summary

# Whatever a table of slides may hold, the browser runs nothing and fetches nothing.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STAGES = {
    "tissue": "Finding tissue",
    "tile": "Cutting tiles",
    "embed": "Embedding tiles",
    "read": "Checking feature files",
    "collect": "Joining pieces",
    "weak": "Fitting weak classifiers",
    "score": "Scoring tiles",
    "bank": "Building banks",
    "select": "Selecting tiles",
    "detect": "Checking selected tiles",
    "train": "Training",
    "explain": "Finding the mistakes' top tiles",
}

Plots = Mapping[str, str]


def render_page(
    summary: Summary, models: Models, figures: Plots, slides: pictures.Slides, store: Store
) -> str:
    plots = {name: plot(svg, name.replace("_", " ")) for name, svg in figures.items()}
    sections = {
        "Model comparison": opening.comparison(summary, plots["comparison"]),
        **_performance(summary, models, plots),
        "Sweeps and ablations": _variants(summary, plots),
        "Confident mistakes": pictures.mistakes(summary, store),
        "Learning curves": _learning(plots),
        "Statistics": _statistics(summary),
        "Left out": _left_out(summary["left_out"]),
        "Tissue": pictures.tissue(slides, store),
        "Time and versions": _record(summary),
    }
    filled = {title: html for title, parts in sections.items() if (html := "\n".join(parts))}
    anchors = {title: title.lower().replace(" ", "-") for title in filled}
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
            tag("title", summary["name"]),
            box("style", STYLE),
            box("header", *opening.header(summary, models)),
            box("nav", *(f'<a href="#{anchors[title]}">{title}</a>' for title in filled)),
            *(
                f'<section id="{anchors[title]}">{tag("h2", title)}{html}</section>'
                for title, html in filled.items()
            ),
        ]
    )


def _performance(summary: Summary, models: Models, plots: Plots) -> dict[str, Iterator[str]]:
    drawn = {label: summary["models"][label] for label in variants.drawn_models(summary)}
    classes = getattr(next(iter(models.values()))[0].job.task, "classes", ())

    def section(text: str, *names: str, beside: str = "") -> Iterator[str]:
        if names[0] in plots:
            yield note(text)
            if len(drawn) < len(variants.main_models(summary)):
                yield note(f"Only the {len(drawn)} best on validation patients are drawn.")
            yield box("div", *(plots[name] for name in names), beside, kind="plots")

    return {
        "ROC and precision-recall": section(
            "Each point of a curve is one threshold for calling a class. A good ROC curve hugs the "
            "top left, and a good precision-recall curve the top right; the dotted lines are "
            "guesses. Curves are means over folds and seeds, and AP is the average precision.",
            *("roc", "precision_recall"),
        ),
        "Confusion": section(
            "A row holds the test slides with one label, and shows what the model called them; "
            "the diagonal is right, and a darker cell holds more of its row. A slide counts once, "
            "with the mean chances of the folds that tested it."
            + " The threshold was chosen on validation patients."
            * (len(classes) == 2),
            "confusion",
        ),
        "Risk groups": section(
            "Kaplan-Meier curves of the test patients above and below the training patients' "
            "median risk: the further apart, the better. A patient counts once, with the mean of "
            "their ranks. Bands are 95% intervals, and ticks are censored patients, where those "
            "are few. The folds share training patients, so the p value is only a guide.",
            "kaplan_meier",
        ),
        "Calibration": section(
            f"Whether the predicted chance of {tables.calibrated_event(summary, classes)} can be "
            "taken at its word. On the dotted line, what is given 80% happens 80% of the time. A "
            "larger dot holds more predictions. Lower errors are better.",
            "calibration",
            beside=table(tables.calibration_errors(drawn)),
        ),
    }


def _variants(summary: Summary, plots: Plots) -> Iterator[str]:
    if not (families := dict(variants.families(summary))):
        return
    yield note(
        "Models of one architecture, with the settings in which they differ. Where the interval "
        "against the first row holds 0, the change may have made no difference; these intervals "
        "are not corrected for the number of rows."
    )
    if variants.wins(summary):
        yield note("A fold is won on its validation patients, and the winners make up .best.")
    if len(summary["sweep"]) > variants.MOST_COMPARED:
        yield note(f"Only the {variants.MOST_COMPARED} best on validation patients are drawn.")
    yield plots.get("variants", "")
    for name, rows in families.items():
        yield tag("h3", name)
        yield box("div", table_or_fold("Settings and results", rows), kind="settings")


def _learning(plots: Plots) -> Iterator[str]:
    yield note(
        "The task's loss by epoch, with a line for each of the first seed's folds, up to five. A "
        "dot is the epoch that was kept. Validation loss that rises while training loss falls is "
        "overfitting; if both still fall at the end, more epochs may help."
    )
    yield plots["learning"]


def _statistics(summary: Summary) -> Iterator[str]:
    yield note(
        f"Intervals come from {summary['bootstrap']['draws']:,} draws of the test patients, the "
        "same for every model. summary.json holds every number."
    )
    for title, text, rows in tables.statistics(summary, variants.drawn_models(summary)):
        yield tag("h3", title) + note(text) + (table_or_fold(title, rows) if rows else "")


def _left_out(reasons: Mapping[str, str]) -> Iterator[str]:
    if not reasons:
        yield note("Every slide of the table was used.")
        return
    yield note(
        "These slides are in the table, but in none of the results. If they have something in "
        "common, such as a site or a class, the results may not hold for slides like them."
    )
    parts = [
        table_or_fold("Slides", [["Slide", "Reason"], *map(list, reasons.items())], "slides.csv")
    ]
    if max(OPEN_ROWS, len(counts := Counter(reasons.values()))) < len(reasons):
        rows = [[f"{count:,}", reason] for reason, count in counts.most_common()]
        parts.insert(0, table_or_fold("Reasons", [["Slides", "Reason"], *rows], "slides.csv"))
    yield box("div", *parts, kind="prose")


def _record(summary: Summary) -> Iterator[str]:
    seconds = summary["seconds"]
    yield note(
        "The wall-clock time of each stage, summed over all runs into this output. Work that was "
        "found in the store took none."
    )
    rows = (
        f"<tr><td>{escape(STAGES.get(stage, stage))}</td><td>{tables.duration(spent)}</td>"
        f'<td class="bar"><div style="width:{spent / max(seconds.values()):.1%}"></div></td></tr>'
        for stage, spent in seconds.items()
    )
    yield box("table", *rows)
    yield folded(
        "Versions", table([["Package", "Version"], *map(list, summary["versions"].items())])
    )
