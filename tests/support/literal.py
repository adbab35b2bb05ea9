"""The methods as the papers write them: one bag, float32, loops, nothing fused or folded."""

import math

import numpy as np
import torch
from torch.nn import functional as F


def select(features, scores, top_k, super_patch, roi_threshold, rule):
    features, n = features.astype(np.float64), len(scores)
    is_roi = scores > np.median(scores.astype(np.float64))

    def group_of(tile, among):
        distance = {other: ((features[other] - features[tile]) ** 2).sum() for other in among}
        others = sorted((o for o in among if o != tile), key=lambda o: (distance[o], o))
        return [tile, *others[: super_patch - 1]]

    survivors, remaining = set(), list(range(n))
    if rule == "neighbourhood":
        survivors = {t for t in remaining if is_roi[group_of(t, remaining)].mean() > roi_threshold}
    while rule == "partition" and remaining:
        group = group_of(remaining[0], remaining)
        remaining = [tile for tile in remaining if tile not in group]
        if is_roi[group].mean() > roi_threshold:
            survivors.update(group)
    chosen = sorted(range(n), key=lambda t: (t not in survivors, -scores[t], t))[:top_k]
    return sorted(chosen, key=lambda t: (-scores[t], t))


def linear(layer, x):
    return x @ layer.weight.T + (0 if layer.bias is None else layer.bias)


def norm(layer, x):
    centred = x - x.mean(-1, keepdim=True)
    return (
        centred / (centred.pow(2).mean(-1, keepdim=True) + 1e-5).sqrt() * layer.weight + layer.bias
    )


def weights(q, k):
    return (q @ k.T / math.sqrt(q.shape[1])).softmax(-1)


def per_head(heads, *matrices):
    return list(zip(*(matrix.chunk(heads, dim=1) for matrix in matrices), strict=True))


def mlp(layers, x):
    return linear(layers[3], F.gelu(linear(layers[1], norm(layers[0], x))))


def gated(layer, h):
    """[queries, tiles]"""
    gate = linear(layer.content, h).tanh() * linear(layer.gate, h).sigmoid()
    return linear(layer.score, gate).T.softmax(1)


def position_code(microns, width):
    quarter, rows = width // 4, []
    for place in microns.tolist():
        rows.append(
            [
                wave(coordinate // 300 / 10000 ** (i / quarter))
                for coordinate in place
                for wave in (math.sin, math.cos)
                for i in range(quarter)
            ]
        )
    return torch.tensor(rows)


def tod_mil(model, features, microns, scores):
    """Logits, attention and the IDA loss, with the config's ablations."""
    width, n = model.config.width, len(features)
    h = linear(model.project, features).relu()
    if microns is not None:
        h = h + 0.01 * position_code(microns, width)
    for layer in model.layers:
        kernel = layer.conv.weight.view(width, 3, width).transpose(1, 2)
        h = h + F.conv1d(h.T[None], kernel, layer.conv.bias, padding=1)[0].T
        heads = per_head(layer.heads, *linear(layer.qkv, norm(layer.norm, h)).chunk(3, dim=1))
        h = h + linear(layer.out, torch.cat([weights(q, k) @ v for q, k, v in heads], dim=1))
        h = h + mlp(layer.mlp, h)
    if model.config.ioa_mlp:
        order = model.order
        across = torch.cat([norm(order.norm, h), torch.zeros(model.top_k - n, width)]).T
        h = h + linear(order.narrow, F.gelu(linear(order.widen, across))).T[:n]
        h = h + mlp(order.channels, h)
    if model.config.pooling == "bg_attn":
        evidence = linear(model.classifier, h).exp().sum(dim=1)
    else:
        evidence = (
            gated(model.attention, h)[0] if model.config.pooling == "abmil" else torch.ones(n)
        )
    attention = evidence / evidence.sum()
    bag = (attention[:, None] * h).sum(dim=0)
    share = (scores.sigmoid() > 0.5).double().mean()
    quarter = sum(bool(share >= edge) for edge in (0.25, 0.5, 0.75))
    ida = -linear(model.distribution, bag).softmax(0)[quarter].log()
    return linear(model.classifier, bag), attention, ida


def nystrom(layer, x):
    n, m = len(x), layer.landmarks
    heads = per_head(layer.heads, *(linear(p, x) for p in (layer.query, layer.key, layer.value)))
    if n <= m:
        mixed = [weights(q, k) @ v for q, k, v in heads]
    else:
        runs = [[i for i in range(n) if i * m // n == run] for run in range(m)]
        marks = [[torch.stack([t[r].mean(0) for r in runs]) for t in (q, k)] for q, k, _ in heads]
        middles = [weights(*pair) for pair in marks]
        scale = max(a.sum(1).max() for a in middles) * max(a.sum(0).max() for a in middles)
        mixed, eye = [], torch.eye(m)
        for (q, k, v), (q_marks, k_marks), a in zip(heads, marks, middles, strict=True):
            z = a.T / scale
            for _ in range(6):
                z = z @ (13 * eye - a @ z @ (15 * eye - a @ z @ (7 * eye - a @ z))) / 4
            mixed.append(weights(q, k_marks) @ z @ weights(q_marks, k) @ v)
    values = torch.stack([v for _, _, v in heads])[None]
    along = F.conv2d(values, layer.taps[:, None, :, None], padding=(16, 0), groups=layer.heads)[0]
    return linear(layer.out, torch.cat([a + b for a, b in zip(mixed, along, strict=True)], dim=1))


def dgr_project(model, x, first=1, second=1):
    return linear(model.project[1], linear(model.project[0], x).relu() * first).relu() * second


def dgr_mil(model, features, factors=(1, 1, 1, 1)):
    """Logits and each query's attention.

    `factors` are dropout's, as columns: after each projection, on the queries, on the tiles.
    """

    def encode(layer, x, factor):
        return norm(layer.after, x + factor * nystrom(layer.attention, norm(layer.before, x)))

    cross, vectors = model.cross, dgr_project(model, model.global_vectors)
    tiles = encode(model.tile_encoder, dgr_project(model, features, *factors[:2]), factors[3])
    queries = encode(model.global_encoder, torch.cat([model.token, vectors]), factors[2])
    projected = linear(cross.query, queries), linear(cross.key, tiles), linear(cross.value, tiles)
    heads = per_head(cross.heads, *projected)
    mixed = torch.cat([weights(q, k) @ v for q, k, v in heads], dim=1)
    token = norm(cross.out[1], linear(cross.out[0], mixed))[0]
    return linear(model.classifier, token), sum(weights(q, k) for q, k, _ in heads) / len(heads)


def dgr_losses(model, centres):
    """Alignment and diversity."""
    vectors, terms = dgr_project(model, model.global_vectors), []
    for index, vector in enumerate(vectors):
        own = 1 if len(centres) == 2 else index % len(centres)
        distances = [1 - F.cosine_similarity(vector, centre, dim=0) for centre in centres]
        other = min(distance for c, distance in enumerate(distances) if c != own)
        terms.append((distances[own] - other + 1).clamp(min=0))
    unit = vectors / vectors.norm(dim=1, keepdim=True)
    return sum(terms) / len(terms), -torch.det(unit @ unit.T + 1e-4 * torch.eye(len(unit))).log()


def survival_loss(logits, last_bin, event):
    hazards = logits.sigmoid()
    survived = torch.prod(1 - hazards[:last_bin])
    return -(survived * (hazards[last_bin] if event else 1 - hazards[last_bin])).log()
