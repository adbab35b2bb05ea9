"""hs2p and slide2vec on the benchmark's slides. Run by the Python of their own environment:

    python -m venv PEERS && PEERS/bin/pip install hs2p==6.1.0 slide2vec==7.1.4

    peers.py hs2p SLIDES OUT MPP CORES
    peers.py slide2vec SLIDES OUT MPP CORES TIMM_NAME

Both find the tissue themselves, so each prints how many tiles it made. They read with cuCIM and
draw no previews, which is their fastest setting. hs2p stores 4:2:0 JPEG, which is less work than
gigamil's 4:4:4, and slide2vec stores no tiles.
"""

import sys
from pathlib import Path

import hs2p
import numpy as np

SIZE, MIN_TISSUE = 224, 0.25


def settings(mpp):
    # A small tolerance, so that they resample wherever gigamil does.
    tiling = hs2p.TilingConfig(
        requested_spacing_um=mpp,
        requested_tile_size_px=SIZE,
        tolerance=0.002,
        overlap=0.0,
        backend="cucim",
    )
    return {
        "tiling": tiling,
        "segmentation": hs2p.SegmentationConfig(method="hsv", downsample=16),
        "masks": hs2p.MaskSamplingConfig(
            pixel_mapping={"background": 0, "tissue": 1}, min_coverage={"tissue": MIN_TISSUE}
        ),
        "preview": hs2p.PreviewConfig(save_mask_preview=False, save_tiling_preview=False),
    }


def with_hs2p(slides, out, mpp, cores):
    specs = [hs2p.SlideSpec(sample_id=path.stem, image_path=path) for path in slides]
    hs2p.tile_slides(specs, **settings(mpp), output_dir=out, num_workers=cores, save_tiles=True)
    return sum(len(path.read_text().splitlines()) - 1 for path in out.rglob("*.manifest.csv"))


def with_slide2vec(slides, out, mpp, cores, name):
    import slide2vec
    from slide2vec.encoders.base import TimmTileEncoder
    from slide2vec.encoders.registry import register_encoder

    # It ships only pathology encoders; this is its way to add another.
    @register_encoder(
        "benchmarked",
        encode_dim=512 if name.startswith("resnet18") else 2048,
        input_size=SIZE,
        supports_variable_input_size=False,
        supported_spacing_um=mpp,
        patch_size=32,  # Required, though only dense features use it.
        precision="fp32",
    )
    class Benchmarked(TimmTileEncoder):
        patch_size = (32, 32)

        def __init__(self, *, output_variant=None):
            super().__init__(name, output_variant=output_variant)

        def get_transform(self):
            return self.get_normalization_transform()

    out.mkdir()
    manifest = out / "slides.csv"
    manifest.write_text("sample_id,image_path\n" + "".join(f"{p.stem},{p}\n" for p in slides))
    slide2vec.Pipeline(
        model=slide2vec.Model.from_preset("benchmarked"),
        preprocessing=slide2vec.PreprocessingConfig(**settings(mpp), num_cucim_workers=cores),
        execution=slide2vec.ExecutionOptions(output_dir=out, output_format="npz"),
    ).run(manifest_path=manifest)
    return sum(len(np.load(path)["features"]) for path in out.glob("tile_embeddings/*.npz"))


if __name__ == "__main__":
    peer, folder, output, spacing, core_count, *rest = sys.argv[1:]
    paths = sorted(Path(folder).iterdir())
    run = {"hs2p": with_hs2p, "slide2vec": with_slide2vec}[peer]
    print(f"tiles={run(paths, Path(output), float(spacing), int(core_count), *rest)}")
