"""The fast ways to a tile's pixels give what the plain way gives, and miss no damage."""

import sys
from functools import partial

import numpy as np
import openslide
import pytest
import simplejpeg
import tifffile
import torch

from gigamil.data import device_tiles
from gigamil.data.errors import SlideError
from gigamil.data.grid import TilingConfig
from gigamil.data.jpeg import decode_tiles, encode_tile, resize, resize_tile
from gigamil.data.slides import cucim_image, cucim_reader
from gigamil.data.slides.opening import open_slide
from gigamil.data.slides.reader import Box
from gigamil.data.slides.tiff_layout import sound_segment, tile_box
from gigamil.data.synthetic import draw_texture
from gigamil.data.tiling import cut_tiles, inspect_slide
from support import formats

needs_cucim = pytest.mark.skipif(sys.platform != "linux", reason="cuCIM is for Linux")


@pytest.fixture(scope="module")
def pixels():
    return draw_texture("tumor", 1024, np.random.default_rng(0))


@pytest.fixture
def batched(monkeypatch):
    """Runs `cut_tiles`' GPU path on the CPU, and lists how many tiles each call of it gave."""
    counts, real = [], device_tiles.tiles_from_device

    def on_cpu(*args):
        found = list(real(*args[:-1], "cpu"))
        counts.append(len(found))
        return found

    monkeypatch.setattr(device_tiles, "tiles_from_device", on_cpu)
    monkeypatch.setattr(device_tiles, "BATCH_PIXELS", 5 * 224**2)
    return counts


def cut_all(path, device="cpu", **settings):
    grid = inspect_slide(path, TilingConfig(**settings), None)
    return cut_tiles(path, grid, np.argwhere(np.ones((grid.columns, grid.rows))), device)


def difference(first, second):
    return np.abs(np.asarray(first, float) - second).mean()


def jpeg_tiff(folder, encoded):
    options = {"shape": (1024, 1024, 3), "dtype": "u1"} | formats.JPEG_TILES
    return formats.tiff(folder, iter(encoded), 0.5, **options)


def encoded_tiles(pixels):
    encode = partial(simplejpeg.encode_jpeg, colorsubsampling="420")
    return [encode(tile) for tile in formats.tiles_of(pixels)]


@pytest.mark.parametrize("span", [190, 224, 226, 257, 300, 423, 448, 461, 900])
def test_resizing_is_near_area_averaging_and_alike_on_any_device(pixels, span):
    tile = pixels[:span, :span]
    resized = resize_tile(tile, 224)
    assert difference(resized, resize(tile, 224, 224)) < 1
    (on_device,) = device_tiles.resize_batch(torch.from_numpy(tile[None]), 224).numpy()
    assert np.abs(on_device.astype(int) - resized).max() <= 1


@pytest.mark.parametrize("sides", [(64, 32), (32, 64)])
def test_tiles_of_two_sizes_are_not_decoded_together(pixels, sides):
    with pytest.raises(ValueError, match=r"differ in size|too small"):
        decode_tiles([encode_tile(pixels[:side, :side]) for side in sides])


@needs_cucim
@pytest.mark.parametrize("side", [240, 256, 512])
def test_cucim_decodes_each_file_tile_once(tmp_path, pixels, side, monkeypatch):
    options = formats.JPEG_TILES | {"tile": (side, side)}
    path = formats.tiff(tmp_path, pixels[:900, :1000], 0.5, **options)
    region = openslide.OpenSlide(path).read_region((0, 0), 0, (1000, 900))
    expected, boxes, read = np.asarray(region)[..., :3], [], cucim_image.CuCimImage.read
    with open_slide(path) as slide:
        assert slide.uses_cucim(0)
        assert cucim_image.complains_of_damage()
        monkeypatch.delattr(openslide.OpenSlide, "read_region")
        monkeypatch.delattr(simplejpeg, "decode_jpeg")
        monkeypatch.setattr(
            cucim_image.CuCimImage, "read", lambda *args: boxes.append(args[-1]) or read(*args)
        )
        tiles = cut_all(path)
        past_the_edge = slide.read(0, Box(950, 850, 100, 100))
    assert len(boxes) == len(set(boxes)) > 0
    assert tiles[6] == encode_tile(expected[448:672, 224:448])
    assert (past_the_edge[:50, :50] == expected[850:, 950:]).all()
    assert past_the_edge[50:].min() == past_the_edge[:, 50:].min() == 255


@needs_cucim
def test_cucim_complains_of_all_that_a_strict_parse_refuses(tmp_path, pixels, rng, capfd):
    sound, refusals = encoded_tiles(pixels), []
    for _ in range(8):
        damaged = [bytearray(tile) for tile in sound]
        for tile in damaged:
            start, length = rng.integers(700, len(tile) - 300), 4 ** rng.integers(5)
            tile[start : start + length] = rng.bytes(length) if start % 2 else bytes(length)
        path = jpeg_tiff(tmp_path, map(bytes, damaged))
        image = cucim_image.CuCimImage(path)
        with tifffile.TiffFile(path) as tiff:
            for index in range(len(damaged)):
                try:
                    refusals.append(not sound_segment(tiff.pages.first, index))
                except ValueError:
                    refusals.append(True)
                assert (image.read(0, tile_box(tiff.pages.first, index)) is None) == refusals[-1]
    assert 0.2 < np.mean(refusals) < 1
    print("still here")
    assert capfd.readouterr().out == "still here\n"


@needs_cucim
def test_a_cucim_that_stays_silent_is_not_trusted(tmp_path, pixels, monkeypatch):
    def silent(image, level, box):
        return np.asarray(image._image.read_region(box[:2], box[2:], level))

    monkeypatch.setattr(cucim_image.CuCimImage, "read", silent)
    asked_afresh = cucim_image.complains_of_damage.__wrapped__
    monkeypatch.setattr(cucim_reader, "complains_of_damage", asked_afresh)
    encoded = encoded_tiles(pixels)
    encoded[5] = encoded[5][:2000]
    with pytest.raises(SlideError, match="corrupt"):
        cut_all(jpeg_tiff(tmp_path, encoded))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("damage", ["cut short", "too small"])
def test_a_bad_file_tile_is_never_tissue(tmp_path, pixels, batched, device, damage):
    encoded = encoded_tiles(pixels)
    small = simplejpeg.encode_jpeg(pixels[:64, :64].copy(), colorsubsampling="420")
    encoded[5] = small if damage == "too small" else encoded[5][:2000]
    with pytest.raises(SlideError, match="corrupt"):
        cut_all(jpeg_tiff(tmp_path, encoded), device)


@needs_cucim
@pytest.mark.parametrize(("mpp", "count"), [(0.5, 16), (0.52, 16), (1.03, 4), (2.0, 1)])
def test_the_batched_path_gives_the_same_tiles(tmp_path, pixels, batched, mpp, count):
    path = formats.svs(tmp_path, pixels, 0.5)
    plain, fast = cut_all(path, mpp=mpp), cut_all(path, "cuda", mpp=mpp)
    assert sum(batched) == count
    assert (plain == fast) if mpp == 0.5 else difference(*map(decode_tiles, (plain, fast))) < 1.5


@pytest.mark.parametrize("write", [formats.svs_jpeg2000, formats.ome])
def test_the_cpu_reads_what_nvjpeg_cannot(tmp_path, pixels, batched, write):
    path = write(tmp_path, pixels[:512, :512], 0.5)
    assert cut_all(path, "cuda") == cut_all(path)
    assert batched == [0]


@pytest.mark.parametrize("write", [formats.svs, formats.mrxs])
def test_a_tile_does_not_depend_on_those_cut_with_it(tmp_path, pixels, write):
    path = write(tmp_path, pixels, 0.48)
    grid = inspect_slide(path, TilingConfig(), None)
    together = cut_all(path)
    assert cut_tiles(path, grid, np.array([[3, 2], [1, 1]])) == [together[14], together[5]]
