"""TOD-MIL, DGR-MIL and Ranger as they are usually written: eager, with nothing fused or folded.

They follow docs/methods.md, except that the Nyström layers pad and invert as the authors' do.
"""

import math

import torch
from torch import nn
from torch.nn import functional as F

HEADS = 8


def split(x):
    return x.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def merge(x):
    return x.transpose(1, 2).flatten(2)


def weights(q, k):
    return (q * q.shape[-1] ** -0.5 @ k.mT).softmax(-1)


def mlp(width, hidden):
    return nn.Sequential(nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width))


class CTrans(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv = nn.Conv1d(width, width, 3, padding=1)
        self.norm, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.LayerNorm(width), *mlp(width, 1024))

    def forward(self, x):
        x = x + self.conv(x.mT).mT
        q, k, v = map(split, self.qkv(self.norm(x)).chunk(3, dim=-1))
        x = x + self.out(merge(weights(q, k) @ v))
        return x + self.mlp(x)


class TODMIL(nn.Module):
    batch = 2

    def __init__(self, features, top_k=200, width=256):
        super().__init__()
        self.project = nn.Linear(features, width)
        self.register_buffer("rates", 10000 ** -(torch.arange(width // 4) / (width // 4)))
        self.layers = nn.Sequential(*(CTrans(width) for _ in range(4)))
        self.norm, self.across = nn.LayerNorm(width), mlp(top_k, 2 * top_k)
        self.channels = nn.Sequential(nn.LayerNorm(width), *mlp(width, 128))
        self.classifier, self.distribution = nn.Linear(width, 2), nn.Linear(width, 4)

    def optimizer(self):
        return Ranger(self.parameters(), 2e-4, 1e-5)

    def schedule(self, epochs):
        """The warm-up's epochs, and the rate as a function of the epoch."""
        return 0, lambda epoch: 2e-4

    def forward(self, features, microns, scores, labels=None, warmed_up=True):
        """Logits; or with labels, the loss."""
        angles = (microns // 300)[..., None] * self.rates
        code = torch.cat([angles.sin(), angles.cos()], dim=-1).flatten(2)
        x = self.layers(self.project(features).relu() + 0.01 * code)
        x = x + self.across(self.norm(x).mT).mT
        x = x + self.channels(x)
        bag = (self.classifier(x).logsumexp(-1).softmax(-1)[..., None] * x).sum(1)
        logits = self.classifier(bag)
        if labels is None:
            return logits
        quarter = (4 * (scores > 0).float().mean(1)).long().clamp(max=3)
        ida = F.cross_entropy(self.distribution(bag), quarter)
        return F.cross_entropy(logits, labels) + 0.001 * ida


class NystromLayer(nn.Module):
    landmarks = 256

    def __init__(self, width):
        super().__init__()
        self.before, self.after = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width)
        self.conv = nn.Conv2d(HEADS, HEADS, (33, 1), padding=(16, 0), groups=HEADS, bias=False)
        self.drop = nn.Dropout1d(0.4)

    def forward(self, x):
        tokens = x.shape[1]
        padded = F.pad(self.before(x), (0, 0, -tokens % self.landmarks, 0))
        q, k, v = map(split, self.qkv(padded).chunk(3, dim=-1))
        q_marks, k_marks = (t.unflatten(2, (self.landmarks, -1)).mean(3) for t in (q, k))
        inverse = self.pinv(weights(q_marks, k_marks))
        mixed = (weights(q, k_marks) @ inverse) @ (weights(q_marks, k) @ v) + self.conv(v)
        return self.after(x + self.drop(self.out(merge(mixed)))[:, -tokens:])

    @staticmethod
    def pinv(a):
        z = a.mT / (a.abs().sum(-1).max() * a.abs().sum(-2).max())
        eye = torch.eye(a.shape[-1], device=a.device)
        for _ in range(6):
            az = a @ z
            z = 0.25 * z @ (13 * eye - az @ (15 * eye - az @ (7 * eye - az)))
        return z


class DGRMIL(nn.Module):
    batch = 1

    def __init__(self, features, width=512):
        super().__init__()
        self.project = nn.ModuleList([nn.Linear(features, width), nn.Linear(width, width)])
        self.global_vectors = nn.Parameter(torch.randn(5, features))
        self.token = nn.Parameter(torch.randn(1, width))
        self.tile_encoder, self.global_encoder = NystromLayer(width), NystromLayer(width)
        self.query, self.key, self.value = (nn.Linear(width, width, bias=False) for _ in range(3))
        self.out = nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width))
        self.classifier = nn.Linear(width, 2)
        self.register_buffer("centres", torch.zeros(2, width))

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 5e-4, momentum=0.9, weight_decay=1e-4)

    def schedule(self, epochs):
        warmup = min(math.ceil(epochs / 20), epochs - 1)

        def rate(epoch):
            if epoch < warmup:
                return 5e-4 * epoch / warmup
            return (
                1e-5 + 4.9e-4 * (1 + math.cos(math.pi * (epoch - warmup) / (epochs - warmup))) / 2
            )

        return warmup, rate

    def forward(self, features, microns, scores, labels=None, warmed_up=True):
        tiles, vectors = features, self.global_vectors
        for layer in self.project:
            tiles, vectors = layer(tiles).relu(), layer(vectors).relu()
            if self.training:
                tiles = tiles * (torch.rand(*tiles.shape[:2], 1, device=tiles.device) >= 0.1)
        x = self.tile_encoder(tiles)
        queries = self.global_encoder(torch.cat([self.token, vectors])[None])
        attention = weights(split(self.query(queries)), split(self.key(x)))
        mixed = F.dropout(attention, 0.4, self.training) @ split(self.value(x))
        logits = self.classifier(self.out(merge(mixed))[:, 0])
        if labels is None:
            return logits
        self.centres[labels] = 0.4 * self.centres[labels] + 0.6 * tiles.detach().float().mean(1)
        loss = F.cross_entropy(logits, labels)
        if not warmed_up:
            return loss
        with torch.autocast(features.device.type, enabled=False):
            unit = F.normalize(vectors.float())
            negative, positive = 1 - F.normalize(self.centres) @ unit.T
            gram = unit @ unit.T + 1e-4 * torch.eye(len(unit), device=unit.device)
            return loss + 0.1 * (positive - negative + 1).relu().mean() - 0.1 * gram.logdet()


class Ranger(torch.optim.Optimizer):
    """A parameter at a time, in place."""

    def __init__(self, parameters, rate, decay):
        super().__init__(parameters, {"lr": rate, "weight_decay": decay})
        self.steps = 0

    @torch.no_grad()
    def step(self):
        self.steps = t = self.steps + 1
        (group,), limit = self.param_groups, 2 / (1 - 0.999) - 1
        length, size = limit - 2 * t * 0.999**t / (1 - 0.999**t), group["lr"] / (1 - 0.95**t)
        trust = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
        for p in group["params"]:
            if not (state := self.state[p]):
                state.update(mean=torch.zeros_like(p), square=torch.zeros_like(p), slow=p.clone())
            state["mean"].mul_(0.95).add_(p.grad, alpha=0.05)
            state["square"].mul_(0.999).addcmul_(p.grad, p.grad, value=0.001)
            p.mul_(1 - group["lr"] * group["weight_decay"])
            if length > 5:
                rectified = size * math.sqrt(trust * (1 - 0.999**t))
                p.addcdiv_(state["mean"], state["square"].sqrt().add_(1e-5), value=-rectified)
            else:
                p.add_(state["mean"], alpha=-size)
            if t % 6 == 0:
                p.copy_(state["slow"].lerp_(p, 0.5))


MODELS = {"tod_mil": TODMIL, "dgr_mil": DGRMIL}
