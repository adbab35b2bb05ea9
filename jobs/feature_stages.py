"""From slides, or from users' feature files, to a checked feature file for each slide."""

from dataclasses import dataclass, field, replace
from functools import partial

from gigamil.data.bags import FeatureFile
from gigamil.data.errors import SlideError
from gigamil.data.features import check_bag_size, describe_bag
from gigamil.data.grid import Grid
from gigamil.data.shards import SlideTiles
from gigamil.data.store import Entry, file_name
from gigamil.jobs.dispatch import Dispatcher
from gigamil.models.encoder_files import EncoderFiles
from gigamil.models.scoring import Network, NetworkPass

NO_TISSUE = "no tissue was found on it; see its picture, or lower tiling.min_tissue"


@dataclass
class SlideResults:
    """What the stages have stored for each slide so far."""

    tiles: dict[str, SlideTiles] = field(default_factory=dict)
    tile_counts: dict[str, int] = field(default_factory=dict)
    features: dict[str, FeatureFile] = field(default_factory=dict)
    entries: list[Entry] = field(default_factory=list)
    """All that the run refers to."""


def network_of(dispatcher: Dispatcher, files: EncoderFiles) -> Network:
    """The encoder in the store, at the precision that this run settles on."""
    files.stow()
    hardware, precision = dispatcher.cluster.hardware, dispatcher.plan.config.encoder.precision
    chosen = hardware if precision == "auto" else replace(hardware, precision=precision)
    return Network(files.entry, chosen, dispatcher.plan.cache)


def prepare_slides(dispatcher: Dispatcher, results: SlideResults) -> None:
    plan, decoder = dispatcher.plan, dispatcher.plan.config.tiling.decoder
    device = dispatcher.cluster.device if decoder == "auto" else decoder
    tiles = results.tiles = {s: plan.slide_tiles(case, device) for s, case in plan.cases.items()}
    results.entries += [entry for each in tiles.values() for entry in (each.survey, each.entry)]
    unsurveyed = plan.store.missing(each.survey for each in tiles.values())
    works = [(slide, each.run_survey) for slide, each in tiles.items() if each.survey in unsurveyed]
    dispatcher.per_slide("tissue", works)
    for slide, record in plan.store.records({s: tiles[s].survey for s in plan.cases}).items():
        plan.grids[slide] = Grid(**record["grid"])
        count = results.tile_counts[slide] = record["tiles"]
        try:
            check_bag_size(count)
        except SlideError as error:
            plan.failed[slide] = str(error)
        if not count:
            plan.failed[slide] = NO_TISSUE
    plan.check_remaining()
    if plan.encoder:
        _embed(dispatcher, results, network_of(dispatcher, plan.encoder))
    else:
        # Tars are all that this run is for, so they are kept.
        kept = plan.config.tiling.model_copy(update={"keep": True})
        missing = plan.store.missing(tiles[slide].entry for slide in plan.cases)
        uncut = [
            (s, replace(tiles[s], config=kept)) for s in plan.cases if tiles[s].entry in missing
        ]
        dispatcher.per_piece("tile", uncut, gpu=device == "cuda")


def _embed(dispatcher: Dispatcher, results: SlideResults, network: Network) -> None:
    plan, passes = dispatcher.plan, {}
    for slide in plan.cases:
        tiles = results.tiles[slide]
        entry = plan.store.entry("features", pixels=tiles.pixels_key, network=network.identity)
        passes[slide] = NetworkPass(tiles, network, entry, f"{file_name(slide)}.h5")
    missing = plan.store.missing(each.entry for each in passes.values())
    dispatcher.per_piece("embed", [(s, p) for s, p in passes.items() if p.entry in missing], True)
    entries = {slide: passes[slide].entry for slide in plan.cases}
    plan.descriptions = plan.store.records(entries)
    for slide, entry in entries.items():
        path = entry.folder / plan.descriptions[slide]["file"]
        results.features[slide] = FeatureFile(entry.key, path, cache=plan.cache)
    results.entries += entries.values()


def prepare_feature_files(dispatcher: Dispatcher, results: SlideResults) -> None:
    plan = dispatcher.plan
    entries = {slide: plan.given_features(case) for slide, case in plan.cases.items()}
    results.features = {slide: plan.feature_file(case) for slide, case in plan.cases.items()}
    results.entries += entries.values()
    missing = plan.store.missing(entries.values())
    for slide in entries.keys() & plan.descriptions:
        if entries[slide] in missing:
            entries[slide].commit(**plan.descriptions[slide])
    unread = {slide: entry for slide, entry in entries.items() if slide not in plan.descriptions}
    works = [(s, partial(_describe, entry, results.features[s])) for s, entry in unread.items()]
    dispatcher.per_slide("read", works)
    plan.descriptions |= plan.store.records(unread)
    results.tile_counts = {slide: each["tiles"] for slide, each in plan.descriptions.items()}
    plan.drop_misfits()


def _describe(entry: Entry, file: FeatureFile) -> None:
    entry.commit(**describe_bag(file.load()))
