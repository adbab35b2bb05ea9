"""The usual code for slides, on every core: OpenSlide a tile at a time, Pillow, eager float32.

It is told where the tissue is, and `features` writes no tars; gigamil does both itself.

    usual.py tars TILES.json OUT
    usual.py features TILES.json OUT ENCODER
"""

import io
import json
import multiprocessing
import sys
import tarfile
from functools import lru_cache
from pathlib import Path

import openslide
from harness import CORES
from PIL import Image

SIZE, SHARD_TILES, BATCH = 224, 512, 32
opened = lru_cache(maxsize=1)(openslide.OpenSlide)


def read(path, corner, level, span):
    tile = opened(path).read_region(corner, level, (span, span)).convert("RGB")
    return tile if span == SIZE else tile.resize((SIZE, SIZE), Image.Resampling.BILINEAR)


def write_shard(path, tiles):
    with tarfile.open(path, "w") as tar:
        for index, tile in enumerate(tiles):
            encoded = io.BytesIO()
            read(*tile).save(encoded, "JPEG", quality=90, subsampling="4:4:4")
            member = tarfile.TarInfo(f"{index}.jpg")
            member.size = encoded.tell()
            encoded.seek(0)
            tar.addfile(member, encoded)


def tars(tiles, out):
    shards = [
        (out / f"{start}.tar", tiles[start : start + SHARD_TILES])
        for start in range(0, len(tiles), SHARD_TILES)
    ]
    with multiprocessing.get_context("fork").Pool(CORES) as pool:
        pool.starmap(write_shard, shards, chunksize=1)


def eager_encoder(name, device="cpu"):
    """The network as its library gives it, and what prepares an image for it."""
    from torchvision import transforms

    if "/" in name:
        import transformers

        model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        mean, std = processor.image_mean, processor.image_std
    else:
        import timm

        model = timm.create_model(name, pretrained=True, num_classes=0)
        mean, std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    model.eval().to(device)

    def embed(images):
        output = model(images.to(device))
        return (output.last_hidden_state[:, 0] if "/" in name else output).cpu()

    return embed, transforms.Compose([transforms.ToTensor(), transforms.Normalize(mean, std)])


def features(tiles, out, name):
    import torch

    embed, prepare = eager_encoder(name, "cuda" if torch.cuda.is_available() else "cpu")

    class Tiles(torch.utils.data.Dataset):
        def __len__(self):
            return len(tiles)

        def __getitem__(self, index):
            return prepare(read(*tiles[index]))

    on_gpu = torch.cuda.is_available()
    loader = torch.utils.data.DataLoader(
        Tiles(),
        batch_size=256 if on_gpu else BATCH,
        num_workers=CORES,
        pin_memory=on_gpu,
        multiprocessing_context="fork",
    )
    with torch.inference_mode():
        torch.save(torch.cat([embed(batch) for batch in loader]), out / "features.pt")


if __name__ == "__main__":
    work, listing, folder, *rest = sys.argv[1:]
    Path(folder).mkdir()
    {"tars": tars, "features": features}[work](
        json.loads(Path(listing).read_text()), Path(folder), *rest
    )
