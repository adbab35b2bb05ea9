"""The weak classifier: fitted on a few labelled patches, it scores every tile."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from gigamil.data.jpeg import decode_tiles
from gigamil.data.store import Arrays
from gigamil.models.encoder import Encoder

BATCH_PATCHES = 16
LEARNING_RATE = 3e-5
PROBE_C = 0.1


def log_odds(logits: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Of the positive classes together. Probabilities would saturate and tie."""
    positive, negative = (
        np.logaddexp.reduce(logits[:, classes], axis=1) for classes in (is_positive, ~is_positive)
    )
    return (positive - negative).astype(np.float32)


def fit_probe(features: np.ndarray, labels: np.ndarray) -> Arrays:
    """Class-balanced logistic regression on standardised features, as one linear layer."""
    from sklearn.linear_model import LogisticRegression

    mean, spread = features.mean(axis=0, dtype=np.float64), features.std(axis=0, dtype=np.float64)
    # A feature that hardly moves among a few patches must not be blown up for all tiles.
    spread = np.maximum(spread, 0.1 * spread.mean() + 1e-12)
    fitted = LogisticRegression(C=PROBE_C, class_weight="balanced", max_iter=1000)
    fitted.fit((features - mean) / spread, labels)
    weight = fitted.coef_ / spread
    bias = fitted.intercept_ - weight @ mean
    if len(weight) == 1:
        weight, bias = np.concatenate([-weight, weight]) / 2, np.concatenate([-bias, bias]) / 2
    return {"head.weight": weight.astype(np.float32), "head.bias": bias.astype(np.float32)}


def probe_logits(features: np.ndarray, weights: Arrays) -> np.ndarray:
    return features @ weights["head.weight"].T + weights["head.bias"]


def finetune(
    encoder: Encoder, tiles: Sequence[bytes], labels: np.ndarray, epochs: int, device: str
) -> Arrays:
    """Trains the whole network, from a head that a probe has already fitted.

    A random head would wreck the features before it learnt anything, and batch norm keeps its
    ImageNet statistics, since a few patches cannot estimate them.
    """
    torch.manual_seed(0)
    encoder.to(device).eval()

    def pixels(batch: Tensor) -> Tensor:
        decoded = decode_tiles([tiles[index] for index in batch.tolist()])
        return torch.from_numpy(decoded).to(device).permute(0, 3, 1, 2)

    with torch.no_grad():
        batches = torch.arange(len(tiles)).split(BATCH_PATCHES)
        features = torch.cat([encoder(pixels(batch)) for batch in batches]).cpu().numpy()
    model = nn.ModuleDict({"encoder": encoder, "head": linear_head(fit_probe(features, labels))})
    model.to(device)
    targets = torch.from_numpy(labels).long().to(device)
    class_weights = 1 / torch.bincount(targets)
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))
    for _ in range(epochs):
        for batch in torch.randperm(len(tiles)).split(BATCH_PATCHES):
            logits = model["head"](encoder(augment(pixels(batch))))
            optimizer.zero_grad()
            nn.functional.cross_entropy(logits, targets[batch], class_weights).backward()
            optimizer.step()
            schedule.step()
    return {name: tensor.cpu().numpy() for name, tensor in model.state_dict().items()}


def augment(pixels_BCHW: Tensor) -> Tensor:
    """Flips, quarter turns and colour jitter, drawn for each patch."""
    from torchvision.transforms import v2

    change = v2.Compose([v2.RandomHorizontalFlip(), v2.ColorJitter(0.2, 0.2, 0.2, 0.04)])
    turned = (patch.rot90(int(torch.randint(4, ())), (1, 2)) for patch in pixels_BCHW)
    batch = torch.stack([change(patch) for patch in turned])
    return batch.contiguous(memory_format=torch.channels_last)


def linear_head(weights: Arrays) -> nn.Linear:
    head = nn.Linear(*weights["head.weight"].shape[::-1])
    head.load_state_dict(_under("head.", weights))
    return head


def restore_finetuned(encoder: Encoder, weights: Arrays) -> None:
    encoder.load_state_dict(_under("encoder.", weights))


def _under(prefix: str, weights: Arrays) -> dict[str, Tensor]:
    return {
        k.removeprefix(prefix): torch.tensor(v) for k, v in weights.items() if k.startswith(prefix)
    }
