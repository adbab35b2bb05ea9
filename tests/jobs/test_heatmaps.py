"""Heat lies where it belongs, in the pictures and in QuPath's coordinates."""

import time

import h5py
import numpy as np
import pytest
import shapely
from PIL import Image

from gigamil.data.annotations import read_annotations
from gigamil.data.features import Bag
from gigamil.data.heatmaps import LEGEND_HEIGHT, Canvas, Heatmap, write_geojson, write_picture
from gigamil.data.jpeg import resize
from gigamil.data.synthetic import draw_texture
from gigamil.jobs import predict
from gigamil.models.bank import NOBODY, Shard
from gigamil.models.saved import open_model
from gigamil.models.sp_lnpl import Candidates, SelectConfig, sift, sift_by_bank
from gigamil.models.trained import judge, load_trained
from gigamil.models.weak import log_odds, probe_logits
from support import formats
from support.cohorts import SMALL_DGR, SMALL_TOD, read_table, slide_cohort
from support.predicting import measured_tiles, train_and_move

SIZE, MPP = 96, 0.5


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cohort")
    config = slide_cohort(folder, 8) | {
        "tiling": {"size": SIZE},
        "select": {"top_k": 4, "super_patch": 4},
        "models": [SMALL_TOD, SMALL_DGR | {"bag": "selected"}],
    }
    return train_and_move(config, folder, ["weak.method=probe", "train.epochs=1"]).models


def unscanned_margin(folder, pixels, mpp):
    return formats.mrxs(folder, pixels, mpp, offset=(3, 1))


def tinted(folder, backdrop):
    """The (left, top, right, bottom) of all that selected.jpg changes in the backdrop."""
    pixels = np.asarray(Image.open(folder / "selected.jpg"), int)[:-LEGEND_HEIGHT]
    changed = np.abs(pixels[:, : backdrop.shape[1]] - backdrop).max(axis=2) > 40
    (columns,), (rows,) = (np.nonzero(changed.sum(axis) > 8) for axis in (0, 1))
    return [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]


@pytest.mark.parametrize(
    ("write", "mpp", "width", "height", "corner"),
    [
        (formats.svs, 0.5, 701, 523, (5, 0)),
        (formats.ome, 0.23, 1333, 1111, (0, 3)),
        (formats.tiff_jpeg, 0.37, 811, 555, (4, 2)),
        (unscanned_margin, 0.5, 768, 512, (6, 3)),
    ],
)
def test_a_marker_in_a_corner(models, tmp_path, rng, write, mpp, width, height, corner):
    """Two tiles by two of tumour in stroma, which the model must select."""
    span, pixels = round(SIZE * MPP / mpp), draw_texture("stroma", 1400, rng)
    if write is formats.ome:
        span = 2 * round(span / 2 - 0.1)  # It is cut from the second level.
    x, y = np.multiply(corner, span)
    pixels[y : y + 2 * span, x : x + 2 * span] = draw_texture("tumor", 2 * span, rng)
    slide = write(tmp_path, pixels[:height, :width].copy(), mpp)
    predict(models / "tod_mil", slide, tmp_path / "out", heatmaps=True)
    folder = tmp_path / "out" / "heatmaps" / "a"

    # QuPath shows the scanned area only, so the marker lies where it was drawn.
    boxes, maps = measured_tiles(folder)
    chosen = shapely.union_all(shapely.box(*boxes[maps["selected"] == 1].T))
    assert chosen.bounds == pytest.approx((x, y, x + 2 * span, y + 2 * span), abs=2)
    assert ((maps["attention"] > 0) == (maps["selected"] > 0)).all()
    assert maps["attention"].sum() == pytest.approx(4, abs=1e-3)
    assert set(np.argsort(-maps["weak_score"])[:4]) == set(np.flatnonzero(maps["selected"]))
    assert (maps["weak_score_after"] <= maps["weak_score"]).all()
    assert (maps["weak_score_after"] == 0).any()
    assert len(read_annotations(folder / "tiles.geojson")) == len(boxes)

    marker, cells = 64 * np.r_[corner, np.add(corner, 2)], np.array([width, height]) // span
    backdrop = resize(pixels[: cells[1] * span, : cells[0] * span], *(64 * cells).tolist())
    assert tinted(folder, backdrop) == pytest.approx(marker, abs=1)

    picture = np.asarray(Image.open(folder / "weak_score.jpg"), int)[:-LEGEND_HEIGHT]
    centres = picture[32::64, 32 : backdrop.shape[1] : 64].reshape(-1, 3)
    warmth = centres[:, 0] - centres[:, 2]
    assert (warmth[maps["selected"] == 1] > 50).all() and np.median(warmth) < -50

    features = read_table(tmp_path / "out" / "slides.csv")[0]["features"]
    predict(models / "tod_mil", features, tmp_path / "blank", heatmaps=True)
    again = tmp_path / "blank" / "heatmaps" / "a"
    assert (again / "tiles.geojson").read_text() == (folder / "tiles.geojson").read_text()
    assert tinted(again, np.full_like(backdrop, 215)) == pytest.approx(marker, abs=1)


def test_global_vectors_are_one_folds_and_missing_places_are_told(models, tmp_path, rng):
    saved = open_model(models / "dgr_mil")
    sizes, first = saved.description.sizes, saved.description.folds[0]
    features = rng.normal(size=(9, sizes.features)).astype("f4")
    for name in ("pixels", "microns", "nowhere"):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["features"] = features
            if name != "nowhere":
                file["coords"] = 300 * np.argwhere(np.ones((3, 3)))[:, ::-1] + 1000
                file.attrs["unit"] = "um" if name == "microns" else "px"
    found = predict(models / "dgr_mil", tmp_path, tmp_path / "out", heatmaps=True)
    assert len(found.rows) == 3
    assert "No heatmaps for nowhere" in found.notes[1] and "GeoJSON for microns" in found.notes[2]
    folder = tmp_path / "out" / "heatmaps"
    boxes, maps = measured_tiles(folder / "pixels")
    assert boxes[1].tolist() == [1300, 1000, 1600, 1300]
    vectors = [maps[f"global_vector_{number}_seed_0_fold_0"] for number in range(1, 6)]
    model, chosen = (
        load_trained(saved.config, sizes, saved.folder / first.weights),
        maps["selected"] > 0,
    )
    logits = probe_logits(features, saved.entry(first.weak).arrays())
    order = np.argsort(-log_odds(logits, np.array(first.weak_is_positive)))
    tiles = order[chosen[order]]
    expected = 4 * judge(model, Bag(features[tiles])).attention_QN[1:]
    assert np.array(vectors)[:, tiles] == pytest.approx(expected, abs=1e-3)
    assert {path.name for path in (folder / "microns").iterdir()} == {f"{m}.jpg" for m in maps}
    assert not (folder / "nowhere").exists()


@pytest.mark.parametrize("rule", ["partition", "neighbourhood", "cohort"])
def test_a_lone_false_positive_is_dropped(rng, rule):
    features = rng.normal(size=(40, 2)).astype("f4") + np.repeat([0, 50], 20)[:, None].astype("f4")
    scores = np.repeat([1.0, -1.0], 20) + rng.uniform(0, 0.1, 40)
    scores[30] = 9
    config = SelectConfig(rule=rule, top_k=5, super_patch=10)
    if rule == "cohort":
        search = Shard(features, scores, np.zeros(40, int)).search
        (sifted,) = sift_by_bank([Candidates.of(features, scores, 5, NOBODY)], search, 0, config)
    else:
        sifted = sift(features, scores, config)
    assert set(sifted.dropped) == (set(range(20, 40)) if rule == "partition" else {30})


def test_a_hundred_thousand_tiles_take_seconds(tmp_path, rng):
    corners, start = 448 * np.argwhere(np.ones((400, 250))), time.process_time()
    heatmap = Heatmap("heat", "Heat", rng.uniform(size=len(corners)), (0, 1))
    write_picture(tmp_path / "heat.jpg", Canvas.blank(corners, 448), heatmap, "a slide")
    write_geojson(tmp_path / "tiles.geojson", corners, 448, [heatmap])
    assert time.process_time() - start < 10
    assert Image.open(tmp_path / "heat.jpg").size == (1600, 1000 + LEGEND_HEIGHT)
    assert (tmp_path / "tiles.geojson").read_text().count('"objectType":"tile"') == 100_000
