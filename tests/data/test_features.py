import pathlib

import h5py
import numpy as np
import pytest
import torch

from gigamil.data.errors import SlideError
from gigamil.data.features import describe_bag, read_bag

COORDS = np.array([[512, 1024], [1024, 0], [0, 1024]])
FEATURES = np.arange(15, dtype=np.float32).reshape(3, 5) / 8
ORDER = [1, 2, 0]


def h5(path, root=(), on_coords=(), **datasets):
    with h5py.File(path / "a.h5", "w") as file:
        file.update(datasets)
        file.attrs.update(root)
        if on_coords:
            file["coords"].attrs.update(on_coords)
    return path / "a.h5"


def pt(path, content):
    torch.save(content, path / "a.pt")
    return path / "a.pt"


def trident(path):
    attributes = {"patch_size_level0": 512, "level0_magnification": 40}
    return h5(path, on_coords=attributes, features=FEATURES, coords=COORDS)


def stamp(path):
    attributes = {"unit": "um", "tile_size_um": 128}
    return h5(path, attributes, feats=FEATURES.astype("f2"), coords=COORDS * 0.25)


def clam(path):
    return h5(path, features=FEATURES, coords=COORDS)


def lnpl(path):
    return pt(path, torch.tensor(np.c_[[0.5, 0.9, 0.0], COORDS, FEATURES]))


@pytest.mark.parametrize("write", [clam, trident, stamp, lnpl])
def test_each_tools_layout(tmp_path, write):
    bag = read_bag(write(tmp_path), 0.25)
    assert bag.features.tolist() == FEATURES[ORDER].tolist()
    assert bag.coords.tolist() == COORDS[ORDER].tolist()
    assert bag.microns.tolist() == (COORDS[ORDER] / 4).tolist()
    unaided = read_bag(write(tmp_path)).microns
    assert unaided is None if write in (clam, lnpl) else (unaided == bag.microns).all()


def test_lnpl_scores_become_log_odds_and_a_bare_tensor_keeps_its_order(tmp_path):
    scores = read_bag(lnpl(tmp_path)).scores
    assert scores[[0, 2]] == pytest.approx([np.log(9), 0])
    assert -np.inf < scores[1] < -50
    bag = read_bag(pt(tmp_path, torch.tensor(FEATURES).bfloat16()))
    assert (bag.features.tolist(), bag.coords, bag.scores) == (FEATURES.tolist(), None, None)


def test_pickled_code_is_not_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    with pytest.raises(SlideError, match="never run"):
        read_bag(pt(tmp_path, Trap()))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("datasets", "message"),
    [
        ({"features": [[1, np.nan]]}, "NaN or infinite"),
        ({"features": [[1, -np.inf]]}, "NaN or infinite"),
        ({"features": np.zeros((0, 4))}, "empty"),
        ({"features": np.zeros(4)}, "shape"),
        ({"features": FEATURES, "coords": COORDS[:2]}, "3 tiles have coords"),
        ({"coords": COORDS}, "no 'features'"),
    ],
)
def test_bad_features(tmp_path, datasets, message):
    with pytest.raises(SlideError, match=message):
        describe_bag(read_bag(h5(tmp_path, **datasets)))


def test_a_bag_past_the_limit_is_refused_unread(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("features", (10**9, 512), "f4", chunks=True)
    with pytest.raises(SlideError, match="limit of 1,000,000 tiles"):
        read_bag(tmp_path / "a.h5")


def test_public_files(shared):
    shapes = [read_bag(path).features.shape for path in sorted((shared / "features").iterdir())]
    assert shapes == [(180, 512), (777, 512)]
