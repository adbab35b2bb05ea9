import h5py
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from gigamil.data.bags import FeatureFile
from gigamil.data.store import Entry
from gigamil.models.instance_scorer import SCORERS, InstanceFitting, Labelled
from gigamil.models.scoring import ProbeScoring, ScoredSlide


def slide(folder, rng, group, part):
    """In all but the first class, the first 3 of 40 tiles show the class."""
    features = rng.normal(5, 2, (40, 6)).astype("f4")
    features[:3, group] += 8 * bool(group)
    path = folder / f"{rng.integers(2**60)}.h5"
    with h5py.File(path, "w") as file:
        file["features"] = features
    return Labelled(FeatureFile(str(path), path), group, part)


def fitted(folder, slides, groups):
    fitting = InstanceFitting(Entry(folder), slides, groups, "cpu")
    fitting()
    return fitting


@pytest.mark.parametrize("groups", [2, 3])
def test_slide_labels_alone_find_the_key_tiles(groups, tmp_path, rng):
    slides = [slide(tmp_path, rng, n % groups, n // groups % SCORERS) for n in range(54)]
    fitting, new = fitted(tmp_path / "fit", slides, groups), slide(tmp_path, rng, 1, 0)
    for scorer in range(SCORERS):
        entry = Entry(tmp_path / str(scorer))
        ProbeScoring(new.features, fitting.entry, entry, scorer)()
        scores = ScoredSlide(new.features, entry, fitting.is_positive).load().scores
        assert roc_auc_score(np.arange(40) < 3, scores) > 0.95 and scores[:3].min() > 0


def test_a_slides_label_never_reaches_its_own_scorer(tmp_path, rng):
    slides = [slide(tmp_path, rng, n % 2, n // 2 % SCORERS) for n in range(12)]
    swapped = [each._replace(group=1 - each.group) if each.part == 0 else each for each in slides]
    before, after = (
        fitted(tmp_path / name, theirs, 2).entry.arrays()["head.weight"]
        for name, theirs in (("a", slides), ("b", swapped))
    )
    assert (before[0] == after[0]).all() and not np.allclose(before[1], after[1], atol=1e-3)
