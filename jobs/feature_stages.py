"""From slides, or from users' feature files, to a checked feature file for each slide."""

from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from gigamil.data.bags import FeatureFile
from gigamil.data.errors import SlideError
from gigamil.data.features import check_bag_size, describe_bag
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


def network_of(dispatcher: Dispatcher, files: EncoderFiles) -> Network:
    """The encoder in the store, at the precision that this run settles on."""
    files.stow()
    hardware, precision = dispatcher.cluster.hardware, dispatcher.plan.config.encoder.precision
    return Network(
        files.entry, hardware if precision == "auto" else replace(hardware, precision=precision)
    )


def prepare_slides(dispatcher: Dispatcher, results: SlideResults) -> None:
    plan, decoder = dispatcher.plan, dispatcher.plan.config.tiling.decoder
    device = dispatcher.cluster.hardware.device if decoder == "auto" else decoder
    tiles = results.tiles = {s: plan.slide_tiles(case, device) for s, case in plan.cases.items()}
    unsurveyed = [
        (slide, each.run_survey) for slide, each in tiles.items() if not each.survey.exists()
    ]
    dispatcher.per_slide("tissue", unsurveyed)
    for slide in plan.cases:
        count = results.tile_counts[slide] = tiles[slide].survey.record()["tiles"]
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
        uncut = [
            (s, replace(tiles[s], config=kept)) for s in plan.cases if not tiles[s].tars.exists()
        ]
        dispatcher.per_piece("tile", uncut, gpu=device == "cuda")


def _embed(dispatcher: Dispatcher, results: SlideResults, network: Network) -> None:
    plan, passes = dispatcher.plan, {}
    for slide in plan.cases:
        tiles = results.tiles[slide]
        entry = plan.store.entry("features", pixels=tiles.pixels_key, network=network.identity)
        passes[slide] = NetworkPass(tiles, network, entry, f"{file_name(slide)}.h5")
    missing = [(slide, each) for slide, each in passes.items() if not each.entry.exists()]
    dispatcher.per_piece("embed", missing, gpu=True)
    for slide in plan.cases:
        entry = passes[slide].entry
        record = plan.descriptions[slide] = entry.record()
        results.features[slide] = FeatureFile(entry.key, entry.folder / record["file"])


def prepare_feature_files(dispatcher: Dispatcher, results: SlideResults) -> None:
    plan, unread = dispatcher.plan, []
    entries = {slide: plan.given_features(case) for slide, case in plan.cases.items()}
    for slide, case in plan.cases.items():
        assert case.source
        entry, path, mpp = entries[slide], case.source.path, plan.feature_mpp(case)
        results.features[slide] = FeatureFile(entry.key, path, mpp)
        if slide not in plan.descriptions:
            unread.append((slide, partial(_describe, entry, path, mpp)))
        elif not entry.exists():
            entry.commit(**plan.descriptions[slide])
    dispatcher.per_slide("read", unread)
    plan.descriptions |= {s: entries[s].record() for s, _ in unread if s not in plan.failed}
    results.tile_counts = {slide: each["tiles"] for slide, each in plan.descriptions.items()}
    plan.drop_odd_widths()


def _describe(entry: Entry, path: Path, mpp: float | None) -> None:
    entry.commit(**describe_bag(path, mpp))
