"""Every model's test metrics with their intervals, for a spreadsheet and for a paper."""

import re
from typing import Any

from gigamil.jobs.report.tables import Rows, Summary

_SPECIAL = {each: f"\\{each}" for each in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a row's end, these two would be read as its arguments.
    "[": "{[}",
    "*": "{*}",
}


def metric_columns(model: Summary) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for name, figure in model["metrics"].items():
        low, high = figure["interval"] or (None, None)
        columns |= {name: figure["mean"], f"{name}_low": low, f"{name}_high": high}
        columns |= {f"{name}_sd": figure["sd"], f"{name}_folds": figure["folds"]}
    return columns


def csv_rows(summary: Summary) -> list[dict[str, Any]]:
    return [{"model": label} | metric_columns(model) for label, model in summary["models"].items()]


def latex(rows: Rows) -> str:
    header, *body = (" & ".join(map(_escaped, cells)) + r" \\" for cells in rows)
    return "\n".join(
        [
            r"% Means over folds and seeds, with bootstrap intervals. Needs \usepackage{booktabs}.",
            rf"\begin{{tabular}}{{l{'c' * (len(rows[0]) - 1)}}}",
            *(r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""),
        ]
    )


def _escaped(text: str) -> str:
    plain = "".join(_SPECIAL.get(each, each) for each in " ".join(text.split()))
    return re.sub("-(?=-)", "-{}", plain)  # Or two hyphens become a dash.
