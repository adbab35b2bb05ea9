"""What the figures share: their look, their layout, and SVG in which text stays text.

Sizes are in inches. They are set by hand, as matplotlib's own layout draws everything twice.
"""

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path

from gigamil.data.errors import printable

INK, GREY, FAINT = "#1c2733", "#66727f", "#e6eaee"
# Okabe and Ito's, which colour-blind readers can tell apart, and four more.
COLOURS = (
    *("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00"),
    *("#56b4e9", "#332288", "#882255", "#999933", "#444444"),
)
PAGE_WIDTH, LINE, POINTS = 11.0, 0.19, 9
# The page may scale a figure down this far, where that saves a row of panels.
SHRINKING = 0.86
LONGEST_NAME = 28
REFERENCE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1}
SETTINGS = {
    "svg.fonttype": "none",
    "svg.hashsalt": "gigamil",  # The same results give the same file.
    "text.parse_math": False,
    "font.size": POINTS,
    "font.sans-serif": ["Arial", "Helvetica", "Liberation Sans", "DejaVu Sans"],
    "axes.titlesize": POINTS + 1,
    "axes.titlelocation": "left",
    "axes.titley": 1.0,
    "axes.titlepad": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": FAINT,
    "legend.frameon": False,
    "legend.labelspacing": 0.4,
    **dict.fromkeys(("text.color", "axes.labelcolor"), INK),
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color"), GREY),
    **dict.fromkeys(("xtick.labelcolor", "ytick.labelcolor"), INK),
}


@contextmanager
def drawing() -> Iterator[None]:
    """Whatever the user's matplotlibrc says. The viewer's fonts draw the glyphs that ours lack."""
    with style.context(["default", SETTINGS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def short(name: str) -> str:
    """A user's name for something on one line and without what XML forbids."""
    name = printable(name)
    half = LONGEST_NAME // 2
    return name if len(name) <= LONGEST_NAME else f"{name[: half - 1]}…{name[-half:]}"


def width_of(texts: Iterable[str], points: float = POINTS) -> float:
    """Of the widest, in a font that is wider than those a viewer may put in its place."""
    font = FontProperties(family=["DejaVu Sans"], size=points)
    return max(text_to_path.get_text_width_height_descent(t, font, False)[0] for t in texts) / 72


def panels(
    titles: Sequence[str],
    size: tuple[float, float],
    left: float = 0.65,
    below: float = 0.55,
    right: float = 0.2,
) -> tuple[Figure, list[Axes]]:
    """One for each title, in even rows that fit the page. The margins are each panel's."""
    width, height = size
    across = left + max(width + right, width_of(titles, POINTS + 1))
    down = (0.4 if any(titles) else 0.1) + height + below
    rows = -(-len(titles) // max(1, int(PAGE_WIDTH / SHRINKING // across)))
    columns = -(-len(titles) // rows)
    figure, all_axes = Figure((columns * across, rows * down)), []
    for place, title in enumerate(titles):
        row, column = divmod(place, columns)
        x, y = (column + left / across) / columns, (rows - 1 - row + below / down) / rows
        axes = figure.add_axes((x, y, width / across / columns, height / down / rows))
        axes.set_title(title)
        all_axes.append(axes)
    return figure, all_axes


def under(axes: Axes, inches: float) -> float:
    """That far below a panel, in the panel's own coordinates."""
    return -inches * axes.figure.dpi / axes.bbox.height


def legend(axes: Axes, entries: Sequence[tuple[Any, str]], **where: Any) -> None:
    """Under the panel, unless told where. Labels are passed, or a leading _ would hide them."""
    if entries:
        where = where or {"loc": "upper left", "bbox_to_anchor": (0, under(axes, 0.52))}
        axes.legend(*zip(*entries, strict=True), borderpad=0, borderaxespad=0, **where)


def svg(figure: Figure) -> str:
    """Fit to stand alone, or inside HTML, where the names of its groups would not be unique."""
    text = io.StringIO()
    figure.savefig(
        text, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type"))
    )
    drawn = text.getvalue()
    return re.sub(r'(?m)^ *(<g) id="\w+"|^ +', r"\1", drawn[drawn.index("<svg") :])
