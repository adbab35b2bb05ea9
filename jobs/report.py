"""`results/report.html`: one file that works offline."""

import base64
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from gigamil.jobs.report_tables import metric_table, sections

MOST_PICTURES = 100
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
table { border-collapse: collapse }
th, td { border-bottom: 1px solid #ccc; padding: .3em 1.5em .3em 0; text-align: left }
figure { display: inline-block; width: 200px; margin: .5em; vertical-align: top }
figcaption { font-size: 12px; overflow-wrap: anywhere }
img { width: 100% }
"""


def render_report(summary: Mapping[str, Any], slides: Sequence[Mapping[str, Any]]) -> str:
    title, left_out = escape(summary["name"]), summary["left_out"]
    parts = [
        f'<!doctype html><html lang="en"><meta charset="utf-8"><title>{title}</title>',
        f"<style>{STYLE}</style><h1>{title}</h1>",
        f"<p>{summary['slides']:,} slides used, {len(left_out):,} left out. For research only.</p>",
        "<h2>Test metrics, mean ± sd over folds and seeds</h2>",
        _table(metric_table(summary)),
    ]
    for heading, note, rows in sections(summary):
        parts += [f"<h2>{escape(heading)}</h2><p>{escape(note)}</p>", _table(rows) if rows else ""]
    if left_out:
        parts += ["<h2>Left out</h2>", _table([("slide", "reason"), *left_out.items()])]
    if pictured := sorted((s for s in slides if s["picture"]), key=lambda s: s["tiles"]):
        parts += [
            "<h2>Tissue</h2><p>Kept tiles are outlined in green. Slides with the fewest tiles come "
            f"first, up to {MOST_PICTURES}; slides.csv gives the path of every picture.</p>",
            *map(_figure, pictured[:MOST_PICTURES]),
        ]
    return "\n".join(parts)


def _table(rows: Sequence[Iterable[str]]) -> str:
    def row(cells: Iterable[str], tag: str) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in cells) + "</tr>"

    return f"<table>{row(rows[0], 'th')}{''.join(row(cells, 'td') for cells in rows[1:])}</table>"


def _figure(slide: Mapping[str, Any]) -> str:
    picture = base64.b64encode(slide["picture"].read_bytes()).decode()
    return (
        f'<figure><img alt="" src="data:image/jpeg;base64,{picture}">'
        f"<figcaption>{escape(slide['slide_id'])}: {slide['tiles']:,} tiles</figcaption></figure>"
    )
