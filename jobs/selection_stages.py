"""From features to each fold's weak classifier, tile scores and selected tiles."""

from dataclasses import dataclass, field, replace
from functools import partial

from gigamil.data.bags import Selection
from gigamil.data.errors import InputError
from gigamil.data.splits import Fold
from gigamil.data.store import Entry
from gigamil.distributed.search import select_across_nodes
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults, network_of
from gigamil.models.bank import NOBODY
from gigamil.models.detection import Detecting
from gigamil.models.instance_scorer import InstanceFitting
from gigamil.models.scoring import NetworkPass, ProbeScoring, ScoredSlide, Selecting
from gigamil.models.stored_bank import Donor, StoredBank, plan_bank
from gigamil.models.weak_fitting import AnnotatedSlide, WeakFitting


@dataclass
class FoldTiles:
    """One fold's view of its slides. Folds that share a classifier share the stored results."""

    fold: Fold
    fitting: WeakFitting | InstanceFitting | None = None
    bank: StoredBank | None = None
    scores: dict[str, Entry] = field(default_factory=dict)
    selections: dict[str, Selection] = field(default_factory=dict)
    detections: dict[str, Entry] = field(default_factory=dict)
    """For the test slides whose lesions are known."""


def score_tiles(dispatcher: Dispatcher, results: SlideResults, views: list[FoldTiles]) -> None:
    plan = dispatcher.plan
    fittings = {}
    for view in views:
        view.fitting = _fitting(dispatcher, results, view.fold)
        fittings[view.fitting.entry] = view.fitting
    unfitted = [fitting for entry, fitting in fittings.items() if not entry.exists()]
    dispatcher.per_cohort("weak", unfitted, "classifiers", gpu=True)
    width = plan.descriptions[next(iter(plan.cases))]["width"]
    probes: dict[Entry, tuple[str, ProbeScoring]] = {}
    passes: dict[Entry, tuple[str, NetworkPass]] = {}
    for view in views:
        assert isinstance(view.fitting, WeakFitting)
        classifier, network = view.fitting.entry, view.fitting.network
        is_probe = view.fitting.config.method == "probe"
        if is_probe and (theirs := classifier.record()["width"]) != width:
            raise InputError(
                f"encoder: it gives {theirs} features and the feature files have {width}; "
                "name the encoder that made them"
            )
        for slide in view.fold.roles:
            if is_probe:
                features = results.features[slide]
                entry = plan.store.entry("scores", features=features.key, weak=classifier.key)
                probes[entry] = slide, ProbeScoring(features, classifier, entry)
            else:
                assert network
                tiles, tuned = results.tiles[slide], replace(network, classifier=classifier)
                entry = plan.store.entry("scores", pixels=tiles.pixels_key, network=tuned.identity)
                passes[entry] = slide, NetworkPass(tiles, tuned, entry)
            view.scores[slide] = entry
    results.entries += [*fittings, *probes, *passes]
    missing = plan.store.missing([*probes, *passes])
    dispatcher.per_slide("score", [job for entry, job in probes.items() if entry in missing])
    dispatcher.per_piece("score", [job for entry, job in passes.items() if entry in missing], True)


def _fitting(dispatcher: Dispatcher, results: SlideResults, fold: Fold) -> WeakFitting:
    plan, weak = dispatcher.plan, dispatcher.plan.weak
    assert weak
    config, patches = weak.config, weak.patches_for(fold)
    files = plan.backbone or (plan.encoder if patches else None)
    network = network_of(dispatcher, files) if files else None
    slides = {
        slide: AnnotatedSlide(
            results.features[slide], results.tiles.get(slide), weak.annotations.get(slide), negative
        )
        for slide, negative in weak.slides_for(fold).items()
    }
    is_probe = config.method == "probe"
    drawing = {"positive", "exclude", "exhaustive", "per_class"}
    settings = {"method", *(["mpp"] if patches else drawing), *([] if is_probe else ["epochs"])}
    entry = plan.store.entry(
        "weak",
        settings=config.model_dump(include=settings),
        tile=[plan.config.tiling.mpp, plan.config.tiling.size],
        network=network and network.identity,
        patches=[(patch.name, weak.hashes[patch.path]) for patch in patches],
        slides=[
            [
                each.features.key if is_probe else each.tiles and each.tiles.pixels_key,
                each.annotations and weak.hashes[each.annotations],
                each.negative,
            ]
            for each in slides.values()
        ],
    )
    return WeakFitting(entry, config, plan.config.tiling, network, patches, slides)


def select_tiles(dispatcher: Dispatcher, results: SlideResults, views: list[FoldTiles]) -> None:
    plan, config = dispatcher.plan, dispatcher.plan.config.select
    jobs: dict[Entry, tuple[str, Selecting]] = {}
    for view in views:
        positive = view.fitting.is_positive if view.fitting else ()
        slides = {
            slide: ScoredSlide(results.features[slide], view.scores.get(slide), positive)
            for slide in view.fold.without(plan.failed).roles
        }
        if config.rule == "cohort":
            _select_with_bank(dispatcher, results, view, slides)
            continue
        settings = config.model_dump(exclude={"bank_size"})
        for slide, scored in slides.items():
            entry = plan.store.entry("selections", source=scored.identity, settings=settings)
            view.selections[slide] = Selection(entry)
            jobs[entry] = slide, Selecting(scored, config, entry)
    results.entries += jobs
    missing = plan.store.missing(jobs)
    dispatcher.per_slide("select", [job for entry, job in jobs.items() if entry in missing], True)
    if plan.reaches("train") and plan.weak and plan.weak.annotations:
        _detect(dispatcher, results, views)


def _detect(dispatcher: Dispatcher, results: SlideResults, views: list[FoldTiles]) -> None:
    plan, weak = dispatcher.plan, dispatcher.plan.weak
    assert weak
    settings = weak.config.model_dump(include={"positive", "exclude", "exhaustive"})
    jobs: dict[Entry, tuple[str, Detecting]] = {}
    for view in views:
        assert view.fitting
        # Test slides get their tiles' labels by the rule that training slides do.
        known = weak.known(view.fold.roles)
        for slide in filter(known.__contains__, view.fold.without(plan.failed).slides("test")):
            negative = known[slide]
            features, path = results.features[slide], weak.annotations.get(slide)
            selection, truth = view.selections[slide].entry, [path and weak.hashes[path], negative]
            entry = plan.store.entry("selections", of=selection.key, truth=truth, settings=settings)
            scored = ScoredSlide(features, view.scores[slide], view.fitting.is_positive)
            annotated = AnnotatedSlide(features, results.tiles.get(slide), path, negative)
            jobs[entry] = slide, Detecting(scored, annotated, weak.config, selection, entry)
            view.detections[slide] = entry
    results.entries += jobs
    missing = plan.store.missing(jobs)
    dispatcher.per_slide("detect", [job for entry, job in jobs.items() if entry in missing])


def _select_with_bank(
    dispatcher: Dispatcher, results: SlideResults, view: FoldTiles, slides: dict[str, ScoredSlide]
) -> None:
    plan, config, fold = dispatcher.plan, dispatcher.plan.config.select, view.fold
    cases, training = plan.cases, fold.without(plan.failed).slides("train")
    numbers = {p: n for n, p in enumerate(sorted({cases[s].patient_id for s in training}))}
    patients = {slide: numbers.get(cases[slide].patient_id, NOBODY) for slide in slides}
    donors = [Donor(slides[s], patients[s], results.tile_counts[s]) for s in training]
    width, seed = plan.descriptions[training[0]]["width"], (fold.seed, fold.index)
    bank, layout = plan_bank(plan.store, donors, width, config.bank_size, seed)
    view.bank, jobs = bank, {}
    if not bank.entry.exists():
        works = [partial(bank.build_shard, n, *shard) for n, shard in enumerate(layout.items())]
        dispatcher.per_cohort("bank", works, "shards")
        dispatcher.per_cohort("collect", [bank.finish], "banks")
    for slide, scored in slides.items():
        source = [*scored.identity, bank.entry.key, patients[slide]]
        entry = plan.store.entry("selections", source=source, settings=config)
        view.selections[slide] = Selection(entry)
        jobs[slide] = Selecting(scored, config, entry, patients[slide])
    results.entries += [bank.entry, *(job.entry for job in jobs.values())]
    missing = plan.store.missing(job.entry for job in jobs.values())
    jobs = {slide: job for slide, job in jobs.items() if job.entry in missing}
    outcomes = select_across_nodes(dispatcher.cluster, bank, list(jobs.values()))
    dispatcher.follow("select", "slides", [(slide, 1) for slide in jobs], outcomes)
