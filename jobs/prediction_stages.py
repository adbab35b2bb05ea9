"""From new slides' features to each saved fold's scores, selected tiles and verdicts."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from gigamil.data.bags import Selection, StoredBag
from gigamil.data.store import Entry
from gigamil.distributed.search import select_across_nodes
from gigamil.jobs.dispatch import Dispatcher
from gigamil.jobs.feature_stages import SlideResults, network_of
from gigamil.models.instance_scorer import scorer_of_new_slide
from gigamil.models.saved import SavedFold, SavedModel
from gigamil.models.scoring import NetworkPass, ProbeScoring, ScoredSlide, Selecting
from gigamil.models.stored_bank import StoredBank
from gigamil.models.trained import Judging

Job = TypeVar("Job", ProbeScoring, NetworkPass, Selecting, Judging)


@dataclass
class FoldWork:
    """By slide. Folds that share a classifier share the stored results."""

    fold: SavedFold
    scores: dict[str, Entry] = field(default_factory=dict)
    selectings: dict[str, Selecting] = field(default_factory=dict)
    judgings: dict[str, Judging] = field(default_factory=dict)


def run_folds(dispatcher: Dispatcher, results: SlideResults, saved: SavedModel) -> list[FoldWork]:
    works = [FoldWork(fold) for fold in saved.description.folds]
    if saved.description.select:
        _score(dispatcher, results, saved, works)
        _select(dispatcher, results, saved, works)
    _judge(dispatcher, results, saved, works)
    return works


def _score(
    dispatcher: Dispatcher, results: SlideResults, saved: SavedModel, works: Sequence[FoldWork]
) -> None:
    plan, probes = dispatcher.plan, []
    sharing: dict[tuple[str, str | None], list[FoldWork]] = defaultdict(list)
    for work in works:
        if work.fold.weak:
            sharing[work.fold.weak, work.fold.weak_backbone].append(work)
    for (weak, backbone), theirs in sharing.items():
        classifier, passes, scores = saved.entry(weak), {}, {}
        is_several = classifier.record()["method"] == "instances"
        if backbone:
            assert plan.encoder
            network = network_of(dispatcher, plan.encoder)
            network = replace(network, encoder=saved.entry(backbone), classifier=classifier)
        for slide in plan.cases:
            features = results.features[slide]
            # The features' key stands for the pixels and the precision too.
            entry = scores[slide] = plan.store.entry("scores", of=features.key, weak=classifier.key)
            if backbone:
                passes[slide] = NetworkPass(results.tiles[slide], network, entry)
            else:
                scorer = scorer_of_new_slide(results.tile_counts[slide]) if is_several else None
                probes.append({slide: ProbeScoring(features, classifier, entry, scorer)})
        # One network at a time, since a worker keeps only one loaded.
        dispatcher.per_piece("score", _undone(dispatcher, [passes]), gpu=True)
        for work in theirs:
            work.scores = scores
    dispatcher.per_slide("score", _undone(dispatcher, probes))


def _select(
    dispatcher: Dispatcher, results: SlideResults, saved: SavedModel, works: Sequence[FoldWork]
) -> None:
    plan, config = dispatcher.plan, saved.description.select
    assert config
    for work in works:
        fold = work.fold
        for slide in plan.cases:
            scores = work.scores.get(slide)
            scored = ScoredSlide(results.features[slide], scores, fold.weak_is_positive)
            source = [*scored.identity, fold.bank]
            entry = plan.store.entry("selections", source=source, settings=config)
            work.selectings[slide] = Selecting(scored, config, entry)
        if fold.bank:
            entry, jobs = saved.entry(fold.bank), _undone(dispatcher, [work.selectings])
            bank = StoredBank(entry, entry.record()["shards"])
            outcomes = select_across_nodes(dispatcher.cluster, bank, [job for _, job in jobs])
            dispatcher.follow("select", "slides", [(slide, 1) for slide, _ in jobs], outcomes)
    alone = (work.selectings for work in works if not work.fold.bank)
    dispatcher.per_slide("select", _undone(dispatcher, alone), gpu=True)


def _judge(
    dispatcher: Dispatcher, results: SlideResults, saved: SavedModel, works: Sequence[FoldWork]
) -> None:
    plan, sizes, device = dispatcher.plan, saved.description.sizes, dispatcher.cluster.device
    placed = saved.description.placed_share > 0
    for work in works:
        weights = saved.folder / work.fold.weights
        for slide in plan.cases:
            selecting = work.selectings.get(slide)
            bag: StoredBag = Selection(selecting.entry) if selecting else results.features[slide]
            entry = plan.store.entry("scores", of=bag.key, model=work.fold.weights, placed=placed)
            work.judgings[slide] = Judging(bag, saved.config, sizes, weights, placed, device, entry)
    jobs = _undone(dispatcher, (work.judgings for work in works))
    outcomes = dispatcher.cluster.run([job for _, job in jobs], gpu=True)
    dispatcher.follow("predict", "bags", [(slide, 1) for slide, _ in jobs], outcomes)


def _undone(dispatcher: Dispatcher, jobs: Iterable[Mapping[str, Job]]) -> list[tuple[str, Job]]:
    distinct = {(slide, job.entry): job for each in jobs for slide, job in each.items()}
    missing = dispatcher.plan.store.missing(entry for _, entry in distinct)
    return [(slide, job) for (slide, entry), job in distinct.items() if entry in missing]
