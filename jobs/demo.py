"""The demo's cohort: drawn slides, half of them with a focus of tumour."""

from pathlib import Path

import numpy as np

from gigamil.data.errors import InputError
from gigamil.data.jpeg import encode_tile
from gigamil.data.store import write_bytes
from gigamil.data.synthetic import TEXTURES, draw_slide, draw_texture, write_svs
from gigamil.jobs.results import write_csv

SLIDES, SLIDE_SIDE, PATCHES_PER_CLASS, MPP = 24, 1344, 6, 0.5
MARKER = ".gigamil-demo"
CONFIG = f"""\
name: demo
output: run
cohort: {{table: cohort.csv, slides: slides/, slide: slide_id, patient: patient_id}}
task: {{type: classification, label: label, positive: tumor}}
weak: {{patches: patches/, mpp: {MPP}, positive: [tumor], method: finetune}}
# These slides have about 30 tiles; the defaults suit slides with thousands.
select: {{top_k: 6, super_patch: 4}}
models: [tod_mil, dgr_mil]
train: {{epochs: 15}}
"""


def build_demo(folder: Path) -> Path:
    """The config's path. A finished demo is left as it is, with any edits."""
    config = folder / "config.yaml"
    is_free = not folder.exists() or (folder.is_dir() and not any(folder.iterdir()))
    if not is_free and not (folder / MARKER).exists():
        raise InputError(f"{folder} holds other files; give the demo a new or empty folder")
    if config.exists():
        return config
    write_bytes(folder / MARKER, b"")
    (folder / "slides").mkdir(exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for number in range(SLIDES):
        slide_id, lesion = f"slide_{number:02}", number % 2 == 0
        write_svs(folder / "slides" / f"{slide_id}.svs", draw_slide(SLIDE_SIDE, lesion, rng), MPP)
        label = "tumor" if lesion else "normal"
        rows.append({"slide_id": slide_id, "patient_id": f"P{number:02}", "label": label})
    write_csv(folder / "cohort.csv", rows)
    for kind in TEXTURES:
        for number in range(PATCHES_PER_CLASS):
            patch = encode_tile(draw_texture(kind, 224, rng))
            write_bytes(folder / "patches" / kind / f"{number}.jpg", patch)
    write_bytes(config, CONFIG.encode())
    return config
