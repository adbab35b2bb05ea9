"""The report's files under `results/`."""

from gigamil.data.paths import AnyPath, file_sizes, remove_file
from gigamil.data.store import Store, write_bytes
from gigamil.jobs.inference import Models
from gigamil.jobs.report.main_table import csv_rows, latex
from gigamil.jobs.report.page import render_page
from gigamil.jobs.report.pictures import Slides
from gigamil.jobs.report.tables import Summary, intervals
from gigamil.jobs.results import write_csv

FIGURES = (
    *("comparison", "variants", "roc", "precision_recall", "confusion", "kaplan_meier"),
    *("calibration", "learning"),
)


def write_report(
    folder: AnyPath, summary: Summary, models: Models, slides: Slides, store: Store
) -> None:
    from gigamil.jobs.report.figures import draw_figures  # It imports matplotlib.

    figures = draw_figures(summary, models)
    for name, svg in figures.items():
        write_bytes(folder / "figures" / f"{name}.svg", svg.encode())
    for path in figure_files(folder):
        if path.stem not in figures:
            remove_file(path)
    write_csv(folder / "table.csv", csv_rows(summary))
    write_bytes(folder / "table.tex", latex(intervals("Model", summary["models"])).encode())
    page = render_page(summary, models, figures, slides, store)
    write_bytes(folder / "report.html", page.encode())


def figure_files(folder: AnyPath) -> list[AnyPath]:
    """Ours that are there. The user may keep others beside them."""
    present = file_sizes(folder / "figures")
    return [folder / "figures" / f"{name}.svg" for name in FIGURES if f"{name}.svg" in present]
