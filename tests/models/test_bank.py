import tracemalloc
from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from gigamil.data.bags import FeatureFile
from gigamil.data.store import Store
from gigamil.models import stored_bank
from gigamil.models.bank import Shard, merge
from gigamil.models.scoring import ScoredSlide
from gigamil.models.sp_lnpl import SelectConfig, select_key_instances
from support import literal_bank

seeds = st.integers(0, 2**32)


def rows(rng, count, offset=0):
    """Few distinct values, so that there are ties; far from zero, float32 misorders them."""
    return (offset + rng.integers(3, size=(count, 4)) / 8).astype(np.float32)


@given(seeds, st.integers(1, 80), st.integers(1, 9), st.integers(1, 30), st.sampled_from([0, 900]))
def test_any_sharding_finds_the_true_neighbours_of_other_patients(
    seed, size, shards, count, offset
):
    rng = np.random.default_rng(seed)
    bank, patients = rows(rng, size, offset), np.sort(rng.integers(4, size=size))
    queries, theirs = rows(rng, 6, offset), np.arange(-1, 5)
    cuts = sorted({0, size, *rng.integers(size, size=shards - 1).tolist()})
    parts = [Shard(bank[a:b], np.arange(a, b) / 2, patients[a:b], a) for a, b in pairwise(cuts)]
    found = merge((part.search(queries, theirs, count) for part in parts), count)
    for query, patient, distances, near, scores in zip(queries, theirs, *found, strict=True):
        real = np.isfinite(distances)
        assert near[real].tolist() == literal_bank.neighbours(query, patient, bank, patients, count)
        assert (scores[real] == near[real] / 2).all()


@given(seeds, st.integers(1, 60), st.integers(1, 40), st.integers(1, 5), st.floats(0, 1))
def test_the_cohort_rule_equals_brute_force(seed, tiles, size, top_k, threshold):
    rng = np.random.default_rng(seed)
    features, scores = rows(rng, tiles), rng.integers(6, size=tiles)
    bank = rows(rng, size), rng.integers(6, size=size)
    config = SelectConfig(rule="cohort", top_k=top_k, super_patch=4, roi_threshold=threshold)
    settings = config.model_dump(exclude={"bank_size"})
    expected = literal_bank.select(features, scores, -1, *bank, np.zeros(size), config)
    assert select_key_instances(features, scores, bank=bank, **settings).tolist() == expected


def test_twelve_million_tiles_are_planned_without_listing_them(tmp_path):
    slides = [ScoredSlide(FeatureFile(str(n), tmp_path), None, ()) for n in range(500)]
    donors = [stored_bank.Donor(slide, n // 2, 30_068) for n, slide in enumerate(slides)]
    tracemalloc.start()
    bank, layout = stored_bank.plan_bank(Store(tmp_path), donors, 512, 12_000_000, (0, 0))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    sizes = [sum(part.end - part.start for part in slices) for slices in layout.values()]
    assert sum(sizes) == 12_000_000 and max(sizes) * 512 * 4 == stored_bank.SHARD_BYTES
    assert list(layout) == np.cumsum([0, *sizes[:-1]]).tolist() and bank.shards == len(sizes)
    assert peak < 5e6
