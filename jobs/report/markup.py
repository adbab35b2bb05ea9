"""The pieces of the page. Text is escaped here; arguments named `html` are taken as they are."""

import base64
from collections.abc import Iterable
from html import escape

from gigamil.jobs.report.tables import Rows

# Longer tables are folded, and then cut.
OPEN_ROWS, MOST_ROWS = 12, 500


def tag(name: str, text: str, kind: str = "") -> str:
    return box(name, escape(text), kind=kind)


def box(name: str, *html: str, kind: str = "") -> str:
    attribute = f' class="{kind}"' if kind else ""
    return f"<{name}{attribute}>{''.join(html)}</{name}>"


def note(text: str) -> str:
    return tag("p", text, "note")


def folded(title: str, *html: str) -> str:
    return box("details", tag("summary", title), *html)


def table(rows: Rows, source: str = "summary.json") -> str:
    """`source` is the file that holds any rows that are cut."""

    def row(cells: Iterable[str], name: str) -> str:
        return box("tr", *(tag(name, cell) for cell in cells))

    header, *body = rows
    shown = box("tbody", *(row(cells, "td") for cells in body[:MOST_ROWS]))
    html = box("div", box("table", box("thead", row(header, "th")), shown), kind="scroll")
    more = len(body) - MOST_ROWS
    return html + (note(f"{more:,} more rows are in {source}.") if more > 0 else "")


def table_or_fold(title: str, rows: Rows, source: str = "summary.json") -> str:
    html, count = table(rows, source), len(rows) - 1
    return html if count <= OPEN_ROWS else folded(f"{title} ({count:,} rows)", html)


def picture(jpeg: bytes, description: str) -> str:
    content = base64.b64encode(jpeg).decode()
    return f'<img alt="{escape(description)}" src="data:image/jpeg;base64,{content}">'


def plot(svg: str, description: str) -> str:
    return f'<figure class="plot" role="img" aria-label="{escape(description)}">{svg}</figure>'
