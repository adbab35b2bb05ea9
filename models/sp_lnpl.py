"""SP-LNPL (Shao et al., ICCV 2023): the top-K tiles, less those whose look-alikes score low.

A tile is ROI when its score is above the slide's median. A super patch is `super_patch` tiles
that are close in feature space, and it survives when its share of ROI tiles is above
`roi_threshold`. The result is the best survivors, filled up with the best of the rest.
The `plain` rule is the ablation without all this: the K highest scores.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from pydantic import Field

from gigamil.data.settings import Settings
from gigamil.models.bank import NOBODY, Neighbours, Shard, lower_median
from gigamil.models.search import nearest, propose, rounding_bound

QUERY_BLOCK = 64
# Earlier groups of a block take some of a seed's neighbours, so it asks for more than it needs.
SPARE_FACTOR = 4
COMPACT_BELOW = 0.8
CANDIDATES_PER_PLACE = 10


class SelectConfig(Settings):
    rule: Literal["partition", "neighbourhood", "cohort", "plain"] = "partition"
    """`plain` takes the top K without SP-LNPL."""
    top_k: int = Field(200, ge=1, le=10_000)
    """Tiles in a selected bag."""
    super_patch: int = Field(50, ge=1, le=2000)
    """Tiles in a group of look-alikes."""
    roi_threshold: float = Field(0.4, ge=0, le=1)
    """A group survives if a larger share of it scores above the median."""
    bank_size: int | None = Field(1_000_000, ge=1)
    """Tiles in the `cohort` rule's bank; null for all."""


class Candidates(NamedTuple):
    """A slide's best tiles, best first, which are all that the `cohort` rule asks about."""

    tiles: np.ndarray
    features: np.ndarray
    patient: int

    @classmethod
    def of(cls, features: np.ndarray, scores: np.ndarray, top_k: int, patient: int) -> "Candidates":
        best = np.argsort(-scores, kind="stable")[: CANDIDATES_PER_PLACE * top_k]
        return cls(best, features[best], patient)


class Sifted(NamedTuple):
    chosen: np.ndarray
    """Best first."""
    dropped: np.ndarray
    """The tiles that the rule looked at and rejected. Some may still fill up `chosen`."""


Search = Callable[[np.ndarray, np.ndarray, int], Neighbours]
"""From queries, their patients and a count to their nearest tiles in a bank."""


def select_key_instances(
    features: np.ndarray,
    scores: np.ndarray,
    *,
    top_k: int = 200,
    super_patch: int = 50,
    roi_threshold: float = 0.4,
    rule: str = "partition",
    bank: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Indices of at most `top_k` tiles, by falling score. `features` is [n, d], `scores` [n].

    For the `cohort` rule, `bank` holds the features and scores of other patients' tiles.
    """
    config = SelectConfig.model_validate(
        {"rule": rule, "top_k": top_k, "super_patch": super_patch, "roi_threshold": roi_threshold}
    )
    if (rule == "cohort") != (bank is not None):
        raise ValueError("the cohort rule needs a bank, and no other rule takes one")
    if bank is not None:
        (features, scores), (rows, theirs) = _checked(features, scores), _checked(*bank)
        if rows.shape[1] != features.shape[1] or not len(rows):
            raise ValueError(f"a bank of {rows.shape} does not fit features of {features.shape}")
        shard = Shard(rows, theirs, np.zeros(len(rows), int))
        slide = Candidates.of(features, scores, top_k, NOBODY)
        return select_by_bank([slide], shard.search, lower_median(theirs), config)[0]
    return sift(features, scores, config).chosen


def sift(features: np.ndarray, scores: np.ndarray, config: SelectConfig) -> Sifted:
    """The rules that need only the slide."""
    (features, scores), top_k = _checked(features, scores), config.top_k
    ranking = np.argsort(-scores, kind="stable")
    if config.rule == "plain" or len(scores) <= top_k:
        return Sifted(ranking[:top_k], ranking[:0])
    is_roi = scores > lower_median(scores)
    survives, asked = np.zeros(len(scores), bool), len(scores)
    if config.rule == "partition":
        for group in _partition(features, config.super_patch):
            survives[group] = is_roi[group].mean() > config.roi_threshold
    else:
        found = asked = 0
        for tile, group in _neighbourhoods(features, ranking, config.super_patch):
            survives[tile] = is_roi[group].mean() > config.roi_threshold
            found, asked = found + survives[tile], asked + 1
            if found == top_k:
                break
    dropped = ranking[:asked][~survives[ranking[:asked]]]
    return Sifted(best_with_survivors_first(ranking, survives, top_k), dropped)


def _checked(features: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    features, scores = np.asarray(features, np.float32, "C"), np.asarray(scores, np.float64)
    if features.ndim != 2 or scores.shape != features.shape[:1]:
        raise ValueError(
            f"need features [n, d] and scores [n], got {features.shape}, {scores.shape}"
        )
    if np.isnan(scores).any() or not np.isfinite(features).all():
        raise ValueError("features must be finite, and scores not NaN")
    return features, scores


def select_by_bank(
    slides: Sequence[Candidates], search: Search, median: float, config: SelectConfig
) -> list[np.ndarray]:
    return [each.chosen for each in sift_by_bank(slides, search, median, config)]


def sift_by_bank(
    slides: Sequence[Candidates], search: Search, median: float, config: SelectConfig
) -> list[Sifted]:
    """The `cohort` rule, in rounds that ask only about slides which still lack survivors."""
    top_k, step = config.top_k, 2 * config.top_k
    # A row for the tiles that survive, and one for those that are dropped.
    fates = [np.zeros((2, len(slide.tiles)), bool) for slide in slides]
    for start in range(0, CANDIDATES_PER_PLACE * top_k, step):
        asking = [
            (slide.features[start : start + step], slide.patient, theirs[:, start : start + step])
            for slide, theirs in zip(slides, fates, strict=True)
            if len(slide.tiles) > max(start, top_k) and theirs[0].sum() < top_k
        ]
        if not asking:
            break
        queries, patients, verdicts = zip(*asking, strict=True)
        sizes = list(map(len, queries))
        found = search(np.concatenate(queries), np.repeat(patients, sizes), config.super_patch)
        real = np.isfinite(found.distances)
        shares = (real & (found.scores > median)).sum(axis=1) / real.sum(axis=1).clip(1)
        for verdict, share in zip(verdicts, np.split(shares, np.cumsum(sizes)), strict=False):
            verdict[:] = share > config.roi_threshold, share <= config.roi_threshold
    return [
        Sifted(tiles[best_with_survivors_first(np.arange(len(tiles)), kept, top_k)], tiles[dropped])
        for (tiles, *_), (kept, dropped) in zip(slides, fates, strict=True)
    ]


def best_with_survivors_first(ranking: np.ndarray, survives: np.ndarray, top_k: int) -> np.ndarray:
    return ranking[np.sort(np.argsort(~survives[ranking], kind="stable")[:top_k])]


def _partition(features: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Algorithm 1: the first remaining tile and its nearest remaining tiles, again and again."""
    bound = rounding_bound(features)
    base, tiles, remains = features, np.arange(len(features)), np.ones(len(features), bool)
    while remains.any():
        if remains.mean() < COMPACT_BELOW:
            base, tiles, remains = base[remains], tiles[remains], remains[remains]
        seeds = np.flatnonzero(remains)[:QUERY_BLOCK]
        proposals = propose(base[seeds], base, SPARE_FACTOR * size + 8)
        for seed, distances, rows in zip(seeds, *proposals, strict=True):
            if remains[seed]:
                remains[seed] = False
                others = nearest(base[seed], base, (distances, rows), remains, size - 1, bound)
                remains[others] = False
                yield tiles[np.append(others, seed)]


def _neighbourhoods(
    features: np.ndarray, order: np.ndarray, size: int
) -> Iterator[tuple[int, np.ndarray]]:
    bound, others = rounding_bound(features), np.ones(len(features), bool)
    for start in range(0, len(order), 4 * QUERY_BLOCK):
        block = order[start : start + 4 * QUERY_BLOCK]
        proposals = propose(features[block], features, size + 16)
        for tile, distances, rows in zip(block, *proposals, strict=True):
            others[tile] = False
            found = nearest(features[tile], features, (distances, rows), others, size - 1, bound)
            others[tile] = True
            yield tile, np.append(found, tile)
