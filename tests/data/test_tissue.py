"""Each scene is 8 × 8 tiles, and each test names the tiles that must be kept."""

import cv2
import numpy as np
import pytest
from PIL import Image

from gigamil.data.grid import TilingConfig
from gigamil.data.synthetic import draw_texture
from gigamil.data.tiling import survey_slide
from support import formats

T = 224
LEFT = {(x, y) for x in (1, 2) for y in range(1, 7)}
RIGHT = {(x + 4, y) for x, y in LEFT}


@pytest.fixture
def glass(rng):
    return rng.normal(240, 1.5, (8 * T, 8 * T, 3)).astype(np.uint8)


@pytest.fixture
def scene(glass, rng):
    glass[T : 7 * T, T : 3 * T] = draw_texture("lymphocytes", 6 * T, rng)[:, : 2 * T]
    return glass


@pytest.fixture
def kept(tmp_path):
    def survey(pixels, write=formats.svs):
        cells = survey_slide(write(tmp_path, pixels, 0.5), TilingConfig(), None).cells
        return set(map(tuple, cells.tolist()))

    return survey


@pytest.mark.parametrize("tint", [(1, 1, 1), (0.85, 0.85, 0.85), (1, 0.98, 0.92), (0.95, 0.97, 1)])
def test_glass_of_any_tint_is_not_tissue(scene, kept, tint):
    assert kept((scene * np.array(tint)).astype(np.uint8)) == LEFT


def test_a_blank_slide_has_no_tiles_even_with_dust_and_a_coverslip_edge(glass, kept, rng):
    cv2.line(glass, (0, 300), (8 * T, 330), (150, 150, 150), 25)
    for centre in rng.integers(8 * T, size=(30, 2)).tolist():
        cv2.circle(glass, centre, 8, (90, 90, 90), -1)
    assert kept(glass) == set()


def test_pale_tissue_beside_dark_tissue(scene, kept, rng):
    pale = 240 - (240.0 - draw_texture("stroma", 6 * T, rng)[:, : 2 * T]) * 0.2
    scene[T : 7 * T, 5 * T : 7 * T] = pale
    assert kept(scene) == LEFT | RIGHT


def test_tissue_with_no_glass_around_it(kept, rng):
    assert len(kept(draw_texture("stroma", 8 * T, rng))) == 64


def test_a_tiny_biopsy_across_four_tiles(glass, kept, rng):
    glass[3 * T - 90 : 3 * T + 90, 3 * T - 90 : 3 * T + 90] = draw_texture("tumor", 180, rng)
    assert kept(glass) == {(2, 2), (2, 3), (3, 2), (3, 3)}


def test_real_fat(scene, kept, shared):
    patches = sorted((shared / "kather2016" / "07_ADIPOSE").iterdir())[::20][:27]
    rows = np.reshape([np.array(Image.open(path)) for path in patches], (9, 3, 150, 150, 3))
    fat = rows.transpose(0, 2, 1, 3, 4).reshape(1350, 450, 3)
    scene[T : 7 * T, 5 * T : 7 * T] = fat[: 6 * T, : 2 * T]
    assert kept(scene) == LEFT | RIGHT


@pytest.mark.parametrize("fill", [0, 255])
def test_unscanned_areas(scene, kept, fill):
    scene[:, 3 * T + 100 :] = fill
    assert kept(scene) == LEFT


@pytest.mark.parametrize("fill", [0, 12, 255])
def test_a_small_tinted_scan_on_a_large_canvas(scene, kept, fill):
    canvas = np.full((24 * T, 24 * T, 3), fill, np.uint8)
    canvas[: 8 * T, : 4 * T] = scene[:, : 4 * T] * np.array([1, 0.98, 0.92])
    assert kept(canvas) == LEFT


def test_transparent_areas(scene, kept):
    rgba = np.dstack([scene, np.full(scene.shape[:2], 255, np.uint8)])
    rgba[:, 4 * T :] = (200, 100, 180, 0)
    assert kept(rgba, formats.png) == LEFT


@pytest.mark.parametrize(
    "ink",
    [(30, 60, 170), (110, 150, 220), (20, 130, 70), (90, 190, 170), (25, 25, 30), (215, 35, 45)],
)
def test_pen_on_glass_and_on_tissue(scene, kept, ink):
    stroke = np.zeros(scene.shape[:2], np.float32)
    cv2.line(stroke, (0, 3 * T + T // 2), (8 * T, 3 * T + T // 2), 1, 120)
    cv2.circle(stroke, (6 * T, 5 * T), 250, 1, 140)
    opacity = 0.92 * cv2.GaussianBlur(stroke, None, 6)[..., None]
    marked = (scene * (1 - opacity) + opacity * ink).astype(np.uint8)
    assert kept(marked) == LEFT - {(1, 3), (2, 3)}
