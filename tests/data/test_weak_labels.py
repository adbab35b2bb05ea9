import json

import numpy as np
import pytest
import shapely
from PIL import Image

from gigamil.data.annotations import read_annotations
from gigamil.data.cohort import Case
from gigamil.data.errors import InputError
from gigamil.data.grid import TilingConfig
from gigamil.data.jpeg import decode_tiles
from gigamil.data.outcomes import Outcome
from gigamil.data.patches import find_patches, patch_as_tile
from gigamil.data.weak_labels import WeakConfig, draw_tiles, label_tiles
from support.cohorts import write_outline, write_table

ROW = np.array([[x, 0] for x in range(0, 800, 100)])


def box(left, right):
    return [[left, 0], [right, 0], [right, 100], [left, 100], [left, 0]]


# Tumour over tiles 0 to 2 and a sliver of 3, a hole at 1, stroma at 4, and a tumour point in 6.
TUMOUR, HOLE, STROMA, POINT = box(0, 320), box(100, 200), box(400, 500), [[600, 50]]


def asap(path):
    def annotation(group, vertices, kind="Polygon"):
        inner = "".join(f'<Coordinate X="{x},0" Y="{y}"/>' for x, y in vertices)
        return f'<Annotation Type="{kind}" PartOfGroup="{group}">{inner}</Annotation>'

    shapes = [("Tumor", TUMOUR), ("negative", HOLE), ("Stroma", STROMA), ("tumor", POINT, "Dot")]
    body = "".join(annotation(*shape) for shape in shapes)
    (path / "a.xml").write_text(f"<ASAP_Annotations>{body}</ASAP_Annotations>")
    return path / "a.xml"


def imagescope(path):
    def region(vertices, negative=0, kind=0):
        inner = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in vertices)
        return f'<Region Type="{kind}" NegativeROA="{negative}">{inner}</Region>'

    tumour = region(TUMOUR) + region(HOLE, 1) + region(POINT) + region(box(700, 800)[:3], kind=4)
    layers = {"Tumor": tumour, "Stroma": region([[400, 0], [500, 100]], kind=2)}
    body = "".join(
        f'<Annotation Name="{n}">{regions}</Annotation>' for n, regions in layers.items()
    )
    (path / "a.xml").write_text(f"<Annotations>{body}</Annotations>")
    return path / "a.xml"


def qupath(path):
    taller = [[x, y * 1.2 - 10] for x, y in TUMOUR]
    shapes = [
        ("Tumor", "Polygon", [taller, HOLE]),
        ("Stroma", "Polygon", [STROMA]),
        ("Tumor", "MultiPoint", POINT),
        ("Tumor", "LineString", box(700, 800)),
    ]
    features = [
        {
            "geometry": {"type": kind, "coordinates": xy},
            "properties": {"classification": {"name": n}},
        }
        for n, kind, xy in shapes
    ]
    (path / "a.geojson").write_text("\ufeff" + json.dumps({"features": features}))
    return path / "a.geojson"


def labels(shapes, negative=False, **settings):
    config = WeakConfig(annotations="a", positive="TUMOR", **settings)
    return "".join("-+?"[label] for label in label_tiles(ROW, 100, shapes, config, negative))


@pytest.mark.parametrize("write", [asap, imagescope, qupath])
def test_outlines_holes_and_points(tmp_path, write):
    shapes = read_annotations(write(tmp_path))
    # An exclusion group is an outline of something else; a hole only takes away.
    assert labels(shapes) == ("+-+?-?+?" if write is asap else "+?+?-?+?")
    assert labels(shapes, exhaustive=True) == "+-+?--+-"


def test_slides_without_outlines():
    assert labels([], negative=True) == "--------"
    assert labels([], exhaustive=True) == "????????"


def test_qupath_counts_from_the_scanned_area(tmp_path):
    write_outline(tmp_path / "a.geojson", (0, 0, 100, 100))
    assert labels(read_annotations(tmp_path / "a.geojson", (300, 0))) == "???+????"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", "<html/>"),
        ("a.xml", "<Annotations>"),
        ("a.xml", '<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>'),
        ("a.json", '{"slide": 1}'),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}: not ASAP"):
        read_annotations(tmp_path / name)


def test_public_annotations(shared):
    found = {path.name: read_annotations(path) for path in (shared / "annotations").iterdir()}
    names = {name: {shape.name for shape in shapes} for name, shapes in found.items()}
    assert names["tumor_036.xml"] == {"metastasis", "negative"}
    assert names["qupath05.geojson"] == {"ut", "i"}
    assert "cap" in names["TCGA-EJ-5518-01Z-00-DX1.xml"]
    assert [name for name, shapes in found.items() if not shapes] == ["qupath-line.json"]
    shapes = found["tumor_036.xml"]
    hole = max((s.geometry for s in shapes if s.name == "negative"), key=shapely.area)
    corner = shapely.get_coordinates(shapely.maximum_inscribed_circle(hole))[:1] - 4
    for exclude, expected in ((["negative"], 0), ([], 1)):
        config = WeakConfig(annotations="a", positive="metastasis", exclude=exclude)
        assert label_tiles(corner, 8, shapes, config, False) == expected


def test_the_draw_takes_per_class_tiles():
    every = {"a": np.array([1, 1, -1, 0]), "b": np.array([-1]), "c": np.zeros(50, int)}
    drawn = draw_tiles(every, 5)
    assert (
        sorted(np.concatenate([every[s][tiles] for s, tiles in drawn.items()])) == [0] * 5 + [1] * 2
    )


def test_patches_are_tied_to_patients_by_name_or_table(tmp_path):
    names = ["tumor/tumor_01_x5", "tumor/tumor_011", "tumor/7_3", "other/img_7", "other/listed"]
    for name in names:
        (tmp_path / "p" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(tmp_path / "p" / f"{name}.png")
    table = write_table(tmp_path / "t.csv", [{"patch": "listed.png", "slide_id": "7"}])
    cases = [Case("tumor_01.svs", "A", Outcome("x")), Case("7", "B", Outcome("x"))]
    config = WeakConfig(patches=tmp_path / "p", positive="Tumor", mpp=0.5, table=table)
    tied = {patch.path.stem: "".join(patch.patients) for patch in find_patches(config, cases)}
    assert tied == {"tumor_01_x5": "A", "tumor_011": "", "7_3": "B", "img_7": "", "listed": "B"}


@pytest.mark.parametrize(("mpp", "side"), [(0.25, 600), (0.5, 150), (1.0, 150)])
def test_a_patch_is_brought_to_the_tiles_scale(tmp_path, mpp, side):
    microns = np.abs(np.arange(side) + 0.5 - side / 2) * mpp
    stripe = np.where(microns < 10, 0, 255).astype(np.uint8)
    Image.fromarray(np.tile(stripe, (side, 1))).convert("RGB").save(tmp_path / "a.png")
    (tile,) = decode_tiles([patch_as_tile(tmp_path / "a.png", mpp, TilingConfig())])
    assert tile.shape == (224, 224, 3)
    assert (tile[0, :, 0] < 128).sum() == 40
