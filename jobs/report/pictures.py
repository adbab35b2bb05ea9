"""The parts of the report that show tissue: the worst mistakes, and the slides' overviews."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gigamil.data.paths import concurrently
from gigamil.data.shards import PICTURE_NAME
from gigamil.data.store import Entry, Store
from gigamil.data.thumbnails import thumbnail
from gigamil.jobs.mistakes import top_tiles_entry
from gigamil.jobs.report.markup import box, folded, note, picture, tag
from gigamil.jobs.report.tables import Summary
from gigamil.jobs.report.variants import MOST_EXPLAINED
from gigamil.models.top_tiles import tile_picture

OPEN_PICTURES, MOST_PICTURES, PICTURE_SIDE = 12, 60, 320

Slides = Sequence[Mapping[str, Any]]


def tissue(slides: Slides, store: Store) -> Iterator[str]:
    pictured = sorted((s for s in slides if s["picture"]), key=lambda s: s["tiles"])
    if not pictured:
        return

    def figure(slide: Mapping[str, Any]) -> str:
        image = picture(thumbnail(slide["picture"].read_bytes(), PICTURE_SIDE), "The slide")
        count = tag("span", f"{slide['tiles']:,} tiles" + ", left out" * (slide["status"] != "ok"))
        return box("figure", image, box("figcaption", tag("strong", slide["slide_id"]), count))

    yield note(
        "The tiles that were used are outlined in green, and the rest is dimmed. Look for tissue "
        "that was missed, and for ink or dirt that was kept. The slides with the fewest tiles "
        f"come first, up to {MOST_PICTURES}; slides.csv gives the path of every picture."
    )
    figures = concurrently(figure, pictured[:MOST_PICTURES], store.root)
    yield box("div", *figures[:OPEN_PICTURES], kind="tissue")
    if rest := figures[OPEN_PICTURES:]:
        yield folded(f"{len(rest)} more", box("div", *rest, kind="tissue"))


def mistakes(summary: Summary, store: Store) -> Iterator[str]:
    is_survival = summary["config"]["task"]["type"] == "survival"
    which = (
        "Patients with an early event whom the model ranked lowest in risk, and long survivors "
        "whom it ranked highest; early is before the median time of an event."
        if is_survival
        else "The test slides that the model was surest of and got wrong, each class in turn."
    )
    yield note(
        f"{which} With each are the tiles that had the largest share of its attention. Look for a "
        "wrong label, an artefact or a mimic. Attention shows where a model looked, not why."
    )
    if len(summary["mistakes"]) < len(summary["models"]):
        yield note(
            f"Up to {MOST_EXPLAINED} models are shown, chosen on validation patients; a sweep's "
            ".best stands for its variants."
        )
    for place, (label, theirs) in enumerate(summary["mistakes"].items()):
        cards = concurrently(lambda m: _card(m, top_tiles_entry(store, m)), theirs, store.root)
        html = "".join(cards) or tag("p", "It made no such mistake.")
        yield folded(label, html) if place and cards else tag("h3", label) + html


def _card(mistake: Summary, entry: Entry) -> str:
    if "label" in mistake:
        what = "Labelled {label}, but called {called} with a chance of {chance:.0%}"
        what += "." if mistake["threshold"] is None else " (the threshold is {threshold:.0%})."
    else:
        what = "An event at time {time:g}" if mistake["event"] else "No event up to time {time:g}"
        side = "only " * (mistake["rank"] < 0.5)
        what += f", but given a higher risk than {side}{{rank:.0%}} of training patients."
    origin = "Patient {patient_id}. Tiles by the model of seed {seed}, fold {fold}".format_map(
        mistake
    )
    head = box("p", tag("strong", mistake["slide_id"]), " ", tag("span", what.format_map(mistake)))
    if not entry.exists():
        return box("article", head, note(f"{origin}: these tiles could not be read."))
    record = entry.record()
    if not record["tiles"]:
        return box("article", head, note(f"{origin}, which weighs all of its tiles alike."))
    tiles = [_tile(tile, place, entry, record) for place, tile in enumerate(record["tiles"])]
    read, overview = f"{origin}, which read {record['among']:,} tiles", ""
    if microns := record["picture_microns"]:
        read, overview = f"{read}, each {microns:g} µm wide", _overview(record["tiles"], entry)
    return box("article", head, note(f"{read}."), box("div", overview, *tiles, kind="tiles"))


def _tile(tile: Summary, place: int, entry: Entry, record: Summary) -> str:
    where = f"row {tile['index']:,} of the file"
    if "place" in tile:
        where = "x {:.0f}, y {:.0f} {}".format(*tile["place"], tile["unit"])
    share = tag("strong", f"Tile {place + 1}: {100 * tile['attention']:.3g}%")
    pictured = record["picture_microns"]
    image = picture(tile_picture(entry, place).read_bytes(), "A tile") if pictured else ""
    return box("figure", image, box("figcaption", share, tag("span", where)))


def _overview(tiles: Sequence[Summary], entry: Entry) -> str:
    marks = [
        '<i style="left:{:.2%};top:{:.2%}">{}</i>'.format(*tile["at"], place)
        for place, tile in enumerate(tiles, 1)
    ]
    image = picture((entry.folder / PICTURE_NAME).read_bytes(), "Where the tiles lie")
    return box("figure", box("div", image, *reversed(marks)), kind="overview")  # The first on top.
