"""Small cohorts and a small encoder, for runs that take seconds."""

import csv
import json

import h5py
import numpy as np
import safetensors.torch
import timm
import torch
from PIL import Image

from gigamil.data.store import copy_whole
from gigamil.data.synthetic import TEXTURES, draw_slide, draw_texture, write_svs

SMALL_TOD = {"name": "tod_mil", "width": 16, "layers": 1, "heads": 2, "mlp_width": 16}
SMALL_DGR = {"name": "dgr_mil", "width": 16, "heads": 2, "landmarks": 8}


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_table(path):
    with path.open(newline="") as file:
        return list(csv.DictReader(file))


def upload(folder, target, *names):
    for name in names:
        for path in filter(
            lambda each: each.is_file(), [folder / name, *(folder / name).rglob("*")]
        ):
            copy_whole(path, target / path.relative_to(folder).as_posix())


def small_encoder(folder):
    torch.manual_seed(0)
    path = folder / "encoder.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), path)
    return {"name": "test_resnet", "weights": str(path)}


def row(number, classes=("normal", "tumor")):
    label = classes[number % len(classes)]
    return {
        "slide_id": f"s{number:02}",
        "patient_id": f"P{number:02}",
        "label": label,
        "split": "test" if number % 8 >= 6 else "train",
        "time": (number if label == "tumor" else 100 + number),
        "event": int(number % 5 != 4),
    }


def slide_cohort(folder, slides=12):
    rng = np.random.default_rng(0)
    (folder / "slides").mkdir()
    rows = [row(number) for number in range(slides)]
    for each in rows:
        pixels = draw_slide(512, each["label"] == "tumor", rng)
        write_svs(folder / "slides" / f"{each['slide_id']}.svs", pixels, 0.5)
    for kind in TEXTURES:
        (folder / "patches" / kind).mkdir(parents=True)
        for number in range(4):
            patch = Image.fromarray(draw_texture(kind, 64, rng))
            patch.save(folder / "patches" / kind / f"{number}.png")
    return {
        "output": str(folder / "out"),
        "cohort": {
            "table": str(write_table(folder / "cohort.csv", rows)),
            "slides": str(folder / "slides"),
        },
        "task": {"type": "classification", "positive": "tumor"},
        "tiling": {"size": 64},
        "encoder": small_encoder(folder),
        "weak": {
            "patches": str(folder / "patches"),
            "mpp": 0.5,
            "positive": ["tumor"],
            "backbone": "test_resnet",
            "epochs": 1,
        },
        "select": {"top_k": 6, "super_patch": 4},
        "models": [SMALL_TOD, SMALL_DGR],
        "cv": {"folds": 2},
        "train": {"epochs": 3},
    }


def write_outline(path, box, name="Tumor"):
    x0, y0, x1, y1 = box
    ring = [[x0, y0], [x1, y0], [x1, y1], [x0, y1], [x0, y0]]
    geometry = {"type": "Polygon", "coordinates": [ring]}
    properties = {"classification": {"name": name}}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "Feature", "geometry": geometry, "properties": properties}))


def feature_cohort(folder, slides=24, classes=("normal", "tumor")):
    """CLAM-style files. In all but the first class, the top row of tiles shows the class."""
    rng = np.random.default_rng(0)
    (folder / "features").mkdir()
    rows = [row(number, classes) for number in range(slides)]
    for number, each in enumerate(rows):
        tiles = 6 + number % 7
        features = rng.normal(size=(tiles, 8)).astype(np.float32)
        if index := classes.index(each["label"]):
            features[:3, index] += 8
            write_outline(folder / "annotations" / f"{each['slide_id']}.geojson", (0, 0, 768, 256))
        with h5py.File(folder / "features" / f"{each['slide_id']}.h5", "w") as file:
            file["features"] = features
            file["coords"] = [[tile % 3 * 256, tile // 3 * 256] for tile in range(tiles)]
    return {
        "output": str(folder / "out"),
        "cohort": {
            "table": str(write_table(folder / "cohort.csv", rows)),
            "features": str(folder / "features"),
        },
        "task": {"type": "classification"},
        "models": [SMALL_DGR],
        "cv": {"folds": 2},
        "train": {"epochs": 3},
    }
