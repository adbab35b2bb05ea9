import io
import os
import signal
import sys

import cv2
import numpy as np
import openslide
import pytest
import tifffile
import webdataset
from PIL import Image

from gigamil.data.errors import SlideError
from gigamil.data.grid import TilingConfig
from gigamil.data.isolation import isolated
from gigamil.data.jpeg import decode_tiles
from gigamil.data.shards import SlideTiles
from gigamil.data.slides.discovery import Source, index_slides
from gigamil.data.slides.opening import open_slide
from gigamil.data.slides.reader import Box
from gigamil.data.store import Store
from gigamil.data.synthetic import draw_slide, write_svs
from gigamil.data.tiling import cut_tiles, inspect_slide, survey_slide
from support import formats


@pytest.fixture(scope="module")
def pixels():
    return cv2.GaussianBlur(draw_slide(1024, True, np.random.default_rng(0)), None, 1.5)


def tile(path, listed_mpp=None, **settings):
    survey = survey_slide(path, TilingConfig(**settings), listed_mpp)
    tiles = cut_tiles(path, survey.grid, survey.cells)
    return survey.grid.coords(survey.cells), decode_tiles(tiles) if tiles else []


def difference(first, second):
    return np.abs(np.asarray(first, float) - second).mean()


@pytest.mark.parametrize("write", formats.WRITERS)
def test_each_format_gives_the_pixels_at_its_coordinates(tmp_path, pixels, write):
    path = write(tmp_path, pixels, 0.5)
    (source,) = index_slides(tmp_path).find("a")
    assert source.path == path
    coords, tiles = tile(path)
    assert len(coords) == 15
    assert coords.tolist() == sorted(coords.tolist(), key=lambda xy: xy[::-1])
    for (x, y), cut in zip(coords, tiles, strict=True):
        assert difference(cut, pixels[y : y + 224, x : x + 224]) < 2.5


@pytest.mark.skipif(sys.platform != "linux", reason="cuCIM is for Linux")
@pytest.mark.parametrize("write", [formats.svs, formats.svs_jpeg2000, formats.philips])
def test_the_real_cucim_reads_and_agrees_with_openslide(tmp_path, pixels, write, monkeypatch):
    path = write(tmp_path, pixels, 0.5)
    expected = np.asarray(openslide.OpenSlide(path).read_region((101, 203), 0, (700, 600)))
    with open_slide(path) as slide:
        assert slide.uses_cucim(0)
        monkeypatch.delattr(openslide.OpenSlide, "read_region")
        assert difference(slide.read(0, Box(101, 203, 700, 600)), expected[..., :3]) < 0.5


@pytest.mark.parametrize("downsamples", [(1,), (1, 2, 4), (1, 4, 16)])
@pytest.mark.parametrize("mpp", [0.25, 0.265, 0.31, 0.5])
def test_tiles_have_one_physical_size(tmp_path, pixels, mpp, downsamples):
    scanned = cv2.resize(pixels, None, fx=0.5 / mpp, fy=0.5 / mpp, interpolation=cv2.INTER_CUBIC)
    write_svs(tmp_path / "a.svs", scanned, mpp, downsamples)
    coords, tiles = tile(tmp_path / "a.svs")
    assert len(coords) in (15, 16)  # One corner tile is a quarter tissue.
    assert np.diff(np.unique(coords[:, 0])) * mpp == pytest.approx(112, rel=0.003)
    for (x, y), cut in zip(np.rint(coords * mpp / 0.5).astype(int), tiles, strict=True):
        assert difference(cut, pixels[y : y + 224, x : x + 224]) < 4


@pytest.mark.parametrize(
    ("recorded", "message"),
    [(None, "no resolution"), (352.8, "cannot be right"), (0.005, "cannot be right")],
)
def test_a_bad_resolution_is_supplied_or_the_slide_fails(tmp_path, pixels, recorded, message):
    path = formats.svs(tmp_path, pixels, recorded)
    with pytest.raises(SlideError, match=f"{message}.*tiling.slide_mpp"):
        inspect_slide(path, TilingConfig(), None)
    assert inspect_slide(path, TilingConfig(slide_mpp=0.25), None).span == 448
    assert inspect_slide(path, TilingConfig(slide_mpp=0.25), 0.5).span == 224


def test_a_recorded_resolution_beats_the_cohorts_and_a_coarse_slide_fails(tmp_path, pixels):
    path = formats.svs(tmp_path, pixels, 1.0)
    with pytest.raises(SlideError, match="too coarse"):
        inspect_slide(path, TilingConfig(slide_mpp=0.5), None)


def test_a_bounds_offset_moves_coordinates_and_nothing_else(tmp_path, pixels):
    coords, tiles = tile(formats.mrxs(tmp_path, pixels, 0.5, offset=(3, 2)))
    assert len(coords) == 15
    for (x, y), cut in zip(coords - (768, 512), tiles, strict=True):
        assert difference(cut, pixels[y : y + 224, x : x + 224]) < 2.5


@pytest.mark.parametrize("ome", [False, True])
def test_absent_tiff_tiles_are_left_out(tmp_path, pixels, ome):
    tiles = (None if index == 5 else each for index, each in enumerate(formats.tiles_of(pixels)))
    options = {"shape": pixels.shape, "dtype": "u1", "ome": ome} | formats.JPEG_TILES
    coords, _ = tile(formats.tiff(tmp_path, tiles, 0.5, **options))
    assert len(coords) == 11
    assert not {(224, 224), (448, 224), (224, 448), (448, 448)} & set(map(tuple, coords))


@pytest.mark.parametrize(
    ("write", "start"),
    [(write, 0) for write in (formats.svs, formats.svs_jpeg2000, formats.ome, formats.tiff_deflate)]
    + [(write, 0.5) for write in (formats.svs, formats.svs_jpeg2000, formats.ome, formats.philips)],
)
def test_a_corrupt_tile_fails_the_slide(tmp_path, pixels, write, start):
    path = write(tmp_path, pixels, 0.5)
    formats.damage_tile(path, 5, start)
    with pytest.raises(SlideError, match="corrupt"):
        tile(path)


@pytest.mark.parametrize(("kept", "message"), [(0, "empty"), (0.001, "corrupt"), (0.6, "")])
@pytest.mark.parametrize("write", [formats.svs, formats.tiff_jpeg, formats.tiff_strips])
def test_a_truncated_file_fails_on_its_header(tmp_path, pixels, write, kept, message):
    path = write(tmp_path, pixels, 0.5)
    os.truncate(path, int(path.stat().st_size * kept))
    with pytest.raises(
        SlideError, match=f"{message}|truncated" if message else "truncated|corrupt"
    ):
        inspect_slide(path, TilingConfig(), None)


def test_a_crash_costs_one_call():
    with pytest.raises(SlideError, match=r"crashed its reader \(SIGSEGV\)"):
        isolated(signal.raise_signal, signal.SIGSEGV)
    assert isolated(print, "noise") is None
    assert isolated(os.getpid) == isolated(os.getpid) != os.getpid()


@pytest.mark.parametrize("kind", ["svs", "generic", "ome"])
def test_label_images_reach_no_output(tmp_path, pixels, kind):
    def outputs(name, label):
        with tifffile.TiffWriter(tmp_path / name, ome=kind == "ome") as file:
            aperio = (
                {"description": "Aperio Image\nlabel", "metadata": None} if kind == "svs" else {}
            )
            file.write(pixels, **formats.JPEG_TILES, **aperio)
            if kind == "ome":
                file.write(label, metadata={"Name": "label"})
            else:
                file.write(label, subfiletype=1, **(aperio or formats.JPEG_TILES))
        survey = survey_slide(tmp_path / name, TilingConfig(), 0.5)
        return survey.picture, cut_tiles(tmp_path / name, survey.grid, survey.cells)

    assert outputs("a.tif", pixels[:200, :100]) == outputs("b.tif", 255 - pixels[:200, :100])


def test_what_is_not_one_rgb_scan_is_refused(tmp_path, pixels):
    tifffile.imwrite(tmp_path / "grey.ome.tif", pixels[..., 0].astype("u2"), tile=(256, 256))
    tifffile.imwrite(tmp_path / "stack.tif", np.stack([pixels] * 2), **formats.JPEG_TILES)
    (tmp_path / "alone.mrxs").write_bytes(b"x")
    for name, message in {
        "grey.ome.tif": "RGB",
        "stack.tif": "RGB",
        "alone.mrxs": "folder",
    }.items():
        with pytest.raises(SlideError, match=message):
            inspect_slide(tmp_path / name, TilingConfig(), 0.5)


def test_a_slide_past_the_limit_is_refused_from_its_header(tmp_path):
    nothing = iter([np.zeros((512, 512, 3), "u1")] + [None] * 488)
    options = {"shape": (512, 250_000, 3), "dtype": "u1", "tile": (512, 512)}
    with pytest.raises(SlideError, match="limit of 120 mm"):
        inspect_slide(
            formats.tiff(tmp_path, nothing, 0.5, ome=True, **options), TilingConfig(), None
        )


@pytest.mark.parametrize(
    ("name", "mpp", "expected"),
    [
        ("cmu-1-small-region.svs", None, 67),
        ("CMU-1-Small-Region.jpeg.tiff", None, "0.00499 µm/px cannot be right"),
        ("CMU-1-Small-Region.jpeg.tiff", 0.499, 67),
        ("tcga-cr-7395-01a-01-ts1.svs", None, "no resolution"),
        ("tcga-cr-7395-01a-01-ts1.svs", 0.5, 213),
        ("boxes.tiff", None, "352.8 µm/px cannot be right"),
        ("boxes.tiff", 0.5, 0),
        ("kidney-48-5.tif", None, "no resolution"),
        ("synthetic-jpeg.ome.tiff", None, "no resolution"),
        ("synthetic-jpeg.ome.tiff", 0.5, 4),
        ("test3-DAPI-2-(387).ndpi", None, "fluorescence"),
        ("boxes_0.dcm", None, "smaller than one tile"),
        ("boxes_1.dcm", None, "smaller than one tile"),
        ("sm_image.dcm", None, "smaller than one tile"),
    ],
)
def test_public_slides_tile_or_are_refused(shared, name, mpp, expected):
    if isinstance(expected, str):
        with pytest.raises(SlideError, match=expected):
            tile(shared / "slides" / name, mpp)
    else:
        assert len(tile(shared / "slides" / name, mpp)[0]) == pytest.approx(expected, rel=0.05)


def test_public_untiled_tiff_and_dicom_series(shared):
    path = shared / "slides" / "kidney-48-5.tif"
    with open_slide(path) as slide:
        assert (
            slide.read(0, Box(5, 7, 900, 800)) == np.array(Image.open(path))[7:807, 5:905]
        ).all()
    index = index_slides(shared / "slides")
    assert index.find("boxes_0") == index.find("boxes_1") != index.find("sm_image")


def test_webdataset_reads_the_tars_of_a_real_slide(shared, tmp_path):
    path = shared / "slides" / "cmu-1-small-region.svs"
    tiles = SlideTiles(Store(tmp_path), Source(path, (path,)), "cmu", TilingConfig(piece_tiles=20))
    tiles.run_survey()
    tiles.run_pieces(range(len(tiles.pieces())))
    tiles.finish()
    shards = [str(tiles.entry.folder / name) for name in tiles.entry.record()["shards"]]
    samples = list(webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8"))
    assert len(shards) > 1
    assert len({sample["__key__"] for sample in samples}) == len(samples) == len(tiles.coords())
    slide = openslide.OpenSlide(path)
    for sample in samples:
        region = slide.read_region((sample["json"]["x"], sample["json"]["y"]), 0, (224, 224))
        assert difference(region.convert("RGB"), sample["jpg"]) < 6
    assert Image.open(io.BytesIO((tiles.survey.folder / "tissue.jpg").read_bytes())).height == 768
