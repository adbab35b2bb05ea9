"""Slide to ResNet-18 features: `gigamil run --until embed` beside the usual loop.

Both are timed as whole commands on all cores and embed the same tiles. Only gigamil also finds
the tissue and writes tars. Give a slide's path, or a mosaic slide is built.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

MOSAIC = Path(__file__).resolve().parents[3] / "shared" / "tools" / "mosaic.py"
MOSAIC_SIDE = 24_000
CONFIG = "output: out\ncohort: {table: table.csv, slides: slides}\ntask: {type: classification}\n"


def usual_loop(slide_path, ours_path, theirs_path):
    import openslide
    import timm
    import torch
    from torchvision import transforms

    with h5py.File(ours_path) as file:
        coords, span = file["coords"][()].tolist(), int(file["coords"].attrs["patch_size_level0"])
    model = timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
    normalise = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    prepare = transforms.Compose([transforms.Resize(224), transforms.ToTensor(), normalise])
    slide = openslide.OpenSlide(slide_path)

    class Tiles(torch.utils.data.Dataset):
        def __len__(self):
            return len(coords)

        def __getitem__(self, index):
            return prepare(slide.read_region(coords[index], 0, (span, span)).convert("RGB"))

    loader = torch.utils.data.DataLoader(
        Tiles(), batch_size=32, num_workers=os.cpu_count(), multiprocessing_context="fork"
    )
    with torch.inference_mode():
        np.save(theirs_path, torch.cat([model(batch) for batch in loader]).numpy())


def timed(*command):
    start = time.perf_counter()
    subprocess.run(command, check=True)
    return time.perf_counter() - start


def compare(folder, slide):
    if slide is None:
        timed(sys.executable, MOSAIC, folder / "mosaic", "--slides=1", f"--side={MOSAIC_SIDE}")
        (slide,) = (folder / "mosaic" / "slides").iterdir()
    (folder / "slides").mkdir()
    (folder / "slides" / f"slide{slide.suffix}").symlink_to(slide.resolve())
    (folder / "table.csv").write_text("slide_id,label\nslide,any\n")
    (folder / "run.yaml").write_text(CONFIG)
    gigamil = Path(sys.executable).with_name("gigamil")
    ours = timed(gigamil, "run", folder / "run.yaml", "--until", "embed")
    (stored,) = folder.glob("out/features/*/slide.h5")
    theirs = timed(sys.executable, __file__, slide, stored, folder / "theirs.npy")
    with h5py.File(stored) as file:
        a, b = file["features"][()], np.load(folder / "theirs.npy")
    cosine = np.mean((a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1))
    for name, seconds in (("gigamil", ours), ("usual loop", theirs)):
        print(f"{name:<11}{len(a):,} tiles in {seconds:.0f} s, {len(a) / seconds:.1f} a second")
    print(f"{theirs / ours:.2f}× as fast; mean cosine between the two's features {cosine:.4f}")


if len(sys.argv) == 4:
    usual_loop(*sys.argv[1:])
else:
    with tempfile.TemporaryDirectory() as scratch:
        compare(Path(scratch), Path(sys.argv[1]) if sys.argv[1:] else None)
