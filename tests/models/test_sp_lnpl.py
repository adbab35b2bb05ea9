import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gigamil.models.sp_lnpl import select_key_instances
from support import literal

RULES = ["partition", "neighbourhood"]
FEATURES = {
    "smooth": lambda rng, shape: rng.normal(size=shape),
    "tied distances": lambda rng, shape: rng.integers(3, size=shape),
    "duplicates": lambda rng, shape: rng.normal(size=shape)[
        rng.integers(shape[0], size=shape[0]) // 5
    ],
    "far from the origin": lambda rng, shape: 1000 + rng.normal(size=shape) / 100,
    "all zero": lambda rng, shape: np.zeros(shape),
}


@settings(max_examples=300)
@given(
    seed=st.integers(0, 10**6),
    shape=st.tuples(st.integers(1, 120), st.sampled_from([1, 3, 64])),
    kind=st.sampled_from(list(FEATURES)),
    score_values=st.sampled_from([1, 3, 10**6]),
    top_k=st.integers(1, 40),
    super_patch=st.integers(1, 12) | st.just(50),
    roi_threshold=st.sampled_from([0, 0.2, 0.4, 0.5, 1]),
    rule=st.sampled_from(RULES),
)
def test_it_gives_the_literal_indices(seed, shape, kind, score_values, **options):
    rng = np.random.default_rng(seed)
    features = FEATURES[kind](rng, shape).astype(np.float32)
    scores = rng.integers(score_values, size=shape[0]).astype(np.float32)
    chosen = select_key_instances(features, scores, **options)
    assert chosen.tolist() == literal.select(features, scores, **options)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("kind", FEATURES)
def test_over_many_blocks(rng, kind, rule):
    features, scores = FEATURES[kind](rng, (500, 64)).astype(np.float32), rng.normal(size=500)
    options = {"top_k": 200, "super_patch": 4, "roi_threshold": 0.5, "rule": rule}
    chosen = select_key_instances(features, scores, **options)
    assert chosen.tolist() == literal.select(features, scores, **options)


@pytest.mark.parametrize("rule", RULES)
def test_a_high_score_among_low_look_alikes_is_dropped(rule):
    features = np.repeat([[0.0], [9.0]], 5, axis=0)
    scores = np.array([9, 0, 0, 0, 0, 1, 2, 3, 4, 5])
    assert select_key_instances(features, scores, top_k=2, super_patch=5, rule=rule).tolist() == [
        9,
        8,
    ]


def test_bad_arguments():
    for scores, options in (([1], {}), ([1, np.nan], {}), ([1, 2], {"rule": "other"})):
        with pytest.raises(ValueError, match=r"scores|rule"):
            select_key_instances(np.zeros((2, 3)), scores, **options)
