"""The doctor's checks of decoding, encoders, search and training, on random weights."""

import copy
import io
from collections.abc import Callable
from functools import cache

import numpy as np
import timm
import torch
from PIL import Image
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from gigamil.data.features import Bag
from gigamil.data.jpeg import decode_tiles, encode_tile
from gigamil.data.synthetic import TEXTURES, draw_texture
from gigamil.jobs.doctor_slides import Finding, compare_pixels, rate_of
from gigamil.models import search
from gigamil.models.encoder import BATCH_TILES, Encoder, TileRunner
from gigamil.models.feeding import batches_on
from gigamil.models.hardware import Hardware
from gigamil.models.mil import MODEL_CONFIGS, Bags, MILModel, ModelConfig, Sizes
from gigamil.models.mil.base import Step
from gigamil.models.recipe import TrainConfig

MIN_COSINE = 0.999
TILE_SIDE, WIDTH, BAG_TILES, STEPS = 224, 512, 200, 3
# Enough batches that a GPU's copies overlap its work.
TIMED_BATCHES = {"cpu": 1, "cuda": 16}


def decoding(device: str, decoder: str) -> Finding:
    tiles = _timed_tiles(device)

    def decode() -> Tensor:
        return torch.cat(list(batches_on(device, tiles, BATCH_TILES[device], decoder)))

    pixels = decode().permute(0, 2, 3, 1)[-len(_tiles()) :].cpu().numpy()
    expected = np.stack([np.asarray(Image.open(io.BytesIO(tile))) for tile in _tiles()])
    rate = rate_of(lambda: decode()[-1, 0, 0, 0].item(), len(tiles))
    return compare_pixels(pixels, expected, rate, "Pillow")


def encoding(name: str, hardware: Hardware) -> Finding:
    torch.manual_seed(0)
    network = timm.create_model(name, num_classes=0)
    for module in network.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            # Some start at zero, which would hide the convolutions before them.
            torch.nn.init.uniform_(module.weight, 0.5, 1)
            torch.nn.init.normal_(module.running_mean, std=0.1)  # type: ignore[arg-type]
    encoder = Encoder(network, [0.7] * 3, [0.2] * 3, None).eval()
    pixels_BCHW = torch.from_numpy(decode_tiles(_tiles())).permute(0, 3, 1, 2)
    with torch.no_grad():
        expected = encoder(pixels_BCHW)
    device, tiles = hardware.device, _timed_tiles(hardware.device)
    runner = TileRunner(encoder, hardware)
    features = torch.from_numpy(runner(tiles, device)).view(-1, *expected.shape)
    cosine = torch.cosine_similarity(features.double(), expected.double(), -1).min().item()
    # Random weights give all tiles similar features, so the cosine alone proves too little.
    told_apart = (torch.cdist(features, expected).argmin(-1) == torch.arange(len(expected))).all()
    rate = rate_of(lambda: runner(tiles, device), len(tiles))
    batches = list(batches_on(device, tiles, BATCH_TILES[device], "cpu"))
    bare = rate_of(lambda: torch.cat([runner.bare(each) for each in batches]).cpu(), len(tiles))
    return Finding(
        cosine >= MIN_COSINE and bool(told_apart),
        f"{rate:,.0f} tiles/s",
        f"cosine {cosine:.5f} to eager float32; {rate / bare:.0%} of the bare network's rate",
    )


def searching() -> Finding:
    base = np.random.default_rng(0).standard_normal((10_000, WIDTH), np.float32)
    queries, count = base[:64], 50
    _, rows = search.propose(queries, base, count)
    wide = base.astype(np.float64)
    true = np.square(wide).sum(axis=1) - 2 * queries @ wide.T
    # Rows closer together than FAISS's rounding may swap; selection settles those itself.
    gaps = np.take_along_axis(true, rows, axis=1) - np.sort(true)[:, :count]
    share = np.mean(np.abs(gaps) <= 2 * search.rounding_bound(base))
    rate = rate_of(lambda: search.propose(queries, base, count), len(queries))
    agreement = f"{share:.1%} of neighbours as by brute force"
    return Finding(bool(share == 1), f"{rate:,.0f} queries/s", agreement)


def training(name: str, device: str) -> Finding:
    """A few steps of the paper's optimizer, beside the same on the CPU's plainest kernels."""
    torch.manual_seed(0)
    config = MODEL_CONFIGS[name](name=name)
    # Without dropout, whose draws differ between devices.
    model = config.build(Sizes(WIDTH, 2, top_k=BAG_TILES)).eval()
    plain, step = _stepper(copy.deepcopy(model), config, "cpu"), _stepper(model, config, device)
    with sdpa_kernel(SDPBackend.MATH):
        expected = torch.stack([plain() for _ in range(STEPS)])
    got = torch.stack([step() for _ in range(STEPS)]).cpu()
    error = ((got - expected) / expected).abs().max().item()
    rate = rate_of(lambda: torch.stack([step() for _ in range(STEPS)]).cpu(), STEPS)
    agreement = f"losses and gradient norms within {error:.0e} of plain CPU kernels"
    return Finding(error <= 1e-2, f"{rate:,.0f} steps/s", agreement)


def _stepper(model: MILModel, config: ModelConfig, device: str) -> Callable[[], Tensor]:
    rng = np.random.default_rng(0)
    drawn = [
        Bag(rng.random((BAG_TILES, WIDTH), np.float32), scores=rng.random(BAG_TILES, np.float32))
        for _ in range(2)
    ]
    bags, labels_B = Bags.of(drawn, device), torch.arange(2, device=device)
    optimizer = config.training(TrainConfig()).make_optimizer(model.to(device).parameters())

    def step() -> Tensor:
        optimizer.zero_grad()
        output = model(bags)
        extra = model.extra_losses(bags, output, Step(labels_B))
        loss = torch.nn.functional.cross_entropy(output.logits_BC, labels_B)
        loss = loss + sum(term.mean() for term in extra.values())
        loss.backward()
        gradients = [p.grad for p in model.parameters() if p.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        optimizer.step()
        return torch.stack([loss.detach(), norm])

    return step


@cache
def _tiles() -> list[bytes]:
    rng, kinds = np.random.default_rng(0), list(TEXTURES)
    drawn = [draw_texture(kinds[index % len(kinds)], TILE_SIDE, rng) for index in range(8)]
    # Each in a stain of its own, which even random weights tell apart.
    stains = 0.6 + 0.4 * np.argwhere(np.ones((2, 2, 2)))
    return [encode_tile((d * s).astype(np.uint8)) for d, s in zip(drawn, stains, strict=True)]


def _timed_tiles(device: str) -> list[bytes]:
    return _tiles() * (TIMED_BATCHES[device] * BATCH_TILES[device] // len(_tiles()))
