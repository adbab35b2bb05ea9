import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics import adjusted_rand_score, roc_curve

from gigamil.data.weak_labels import NEGATIVE, POSITIVE, UNKNOWN
from gigamil.models.detection import FALSE_POSITIVE_RATES, Detections, findings, number_lesions


def test_lesions_are_scipys_connected_components(rng):
    mask = rng.random((20, 20)) < 0.25
    lesions = number_lesions(np.argwhere(np.ones_like(mask)) * 224, 1 * mask.ravel())
    assert adjusted_rand_score(ndimage.label(mask, np.ones((3, 3)))[0].ravel(), lesions) == 1
    assert number_lesions(np.zeros((1, 2)), np.array([POSITIVE])).tolist() == [0]


def test_a_worked_example():
    labels = np.array([POSITIVE, POSITIVE, NEGATIVE, POSITIVE, UNKNOWN, NEGATIVE, POSITIVE])
    lesions = number_lesions(np.c_[np.arange(7), np.zeros(7)], labels)
    tumour = findings(np.arange(5), np.array([9.0, 8, 7, 4, 6, 1, 0]), labels, lesions)
    assert tumour == {"precision": 0.6, "lesions": 3, "found": [9, 4], "false": [7]}
    normal = findings(np.arange(2), np.array([5.0, 4]), np.zeros(2, int), np.full(2, -1))
    found = Detections.of({"t": tumour, "n": normal}).measure(np.array([[1.0, 0], [1, 1]]))
    # The second lesion costs three false positives on two slides; the third is never found.
    assert [each[0] for each in found.values()] == pytest.approx(
        [0.6, 8 / 15, 1 / 3, 1 / 3, 2 / 3, 2 / 3, 2 / 3]
    )
    assert all(np.isnan(each[1]) for each in found.values())
    assert np.isnan(Detections.of({}).measure(np.ones((0, 1)))["froc"]).all()


def test_sensitivities_lie_on_scikit_learns_curve(rng):
    found, false = rng.normal(1.5, 1, (12, 3)).round(1), rng.normal(size=(12, 60)).round(1)
    weights = rng.poisson(1, (12, 5)).astype(np.float32)
    detections = Detections(np.arange(12), np.ones(12), np.full(12, 4), found, false)
    measured = detections.measure(weights)
    for draw, counts in enumerate(weights.T.astype(int)):
        scores = np.repeat(np.c_[found, false], counts, axis=0)
        truth = np.tile(np.arange(63) < 3, len(scores))
        wrong, right, _ = roc_curve(truth, scores.ravel(), drop_intermediate=False)
        for rate in FALSE_POSITIVE_RATES:
            expected = right[wrong * 60 <= rate + 1e-9].max() * 3 / 4
            assert measured[f"sensitivity_at_{rate:g}"][draw] == pytest.approx(expected)
