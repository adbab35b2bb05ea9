"""The baselines as their papers write them. Each gives logits, attention and its extra loss."""

import math

import torch
from torch.nn import functional as F

from support.literal import gated, linear, norm, nystrom, per_head, weights


def led(rows, logits):
    first = rows[int(logits.argmax())] if len(logits) == len(rows) else sum(rows) / len(rows)
    return torch.stack([first, *rows])


def cross_entropy(logits, group):
    return -logits.softmax(0)[group].log() if group >= 0 else 0 * logits.sum()


def mean_pool(model, x, microns, group):
    h = linear(model.project, x).relu()
    return linear(model.classifier, sum(h) / len(h)), torch.full((1, len(h)), 1 / len(h)), None


def max_pool(model, x, microns, group):
    z = linear(model.project, x)
    holders = [int(channel.argmax()) for channel in z.T]
    attention = torch.tensor([[holders.count(tile) / len(holders) for tile in range(len(z))]])
    return linear(model.classifier, z.relu().amax(0)), attention, None


def abmil(model, x, microns, group):
    h = linear(model.project, x).relu()
    a = gated(model.attention, h)
    return linear(model.classifier, (a.T * h).sum(0)), a, None


def clam(model, x, microns, group):
    h = linear(model.project, x).relu()
    a, head = gated(model.attention, h), model.classifier
    if len(a) == len(head.bias):
        logits = torch.stack([head.weight[c] @ (a[c] @ h) + head.bias[c] for c in range(len(a))])
    else:
        logits = linear(head, torch.cat([row @ h for row in a]))

    def svm(c, tile, label):
        s = linear(model.clusters, h[tile])[2 * c : 2 * c + 2]
        return sum((s[j] + (j != label)).exp() for j in (0, 1)).log() - s[label]

    k, loss = min(8, len(h) // 2), 0 * h.sum()
    for c in range(model.groups if group >= 0 else 0):
        ranked = a[c % len(a)].argsort(descending=True).tolist()
        most, least = ranked[: max(k, 1)], ranked[len(h) - k :]
        if c == group:
            terms = [svm(c, tile, 1) for tile in most] + [svm(c, tile, 0) for tile in least]
        elif model.config.subtyping:
            terms = [svm(c, tile, 0) for tile in most]
        else:
            continue
        loss = loss + sum(terms) / len(terms) / (model.groups if model.config.subtyping else 1)
    return logits, a if len(a) == 1 else led(a, logits), loss * 0.3 / 0.7


def dsmil(model, x, microns, group):
    s, q, v = (linear(layer, x) for layer in (model.tile_classifier, model.query, model.value))
    rows = [weights(q[int(column.argmax())][None], q)[0] for column in s.T]
    pooled = torch.stack([row @ v for row in rows])
    kernels = model.classifier.weight.view(-1, *pooled.shape)
    logits = F.conv1d(pooled[None], kernels, model.classifier.bias).flatten()
    return logits, led(rows, logits), cross_entropy(s.amax(0), group)


def transmil(model, x, microns, group):
    side, h = math.ceil(len(x) ** 0.5), linear(model.project, x).relu()
    tiles = [place % len(x) for place in range(side**2)]
    h = torch.cat([model.token, h[tiles]])
    h = h + nystrom(model.first, norm(model.norms[0], h))
    image = h[1:].T.reshape(1, -1, side, side)
    image = image + sum(
        F.conv2d(image, conv.weight, conv.bias, padding=size // 2, groups=h.shape[1])
        for conv, size in zip(model.positions.convs, (7, 5, 3), strict=True)
    )
    h = torch.cat([h[:1], image[0].flatten(1).T])
    last, normed = model.second, norm(model.norms[1], h)
    heads = per_head(last.heads, linear(last.query, normed), linear(last.key, normed))
    seen = sum(weights(q[:1], k[1:])[0] for q, k in heads) / len(heads)
    attention = torch.zeros(len(x)).index_add(0, torch.tensor(tiles), seen)
    h = h + nystrom(last, normed)
    return linear(model.classifier, norm(model.norms[2], h)[0]), attention[None], None


def dtfd_mil(model, x, microns, group):
    count, distilled, owners, losses, within = min(4, len(x)), [], [], [], []
    for hand in range(count):
        h = linear(model.project, x[hand::count]).relu()
        within.append(a := gated(model.within, h)[0])
        losses.append(cross_entropy(linear(model.pseudo_classifier, a @ h), group))
        chance = ((a[:, None] * h) @ model.pseudo_classifier.weight.T).softmax(1)[:, -1]
        best, worst = h[chance.argmax()], h[chance.argmin()]
        rows = {"afs": [a @ h], "maxs": [best], "maxmins": [best, worst]}[model.config.distil]
        distilled, owners = distilled + rows, owners + [hand] * len(rows)
    distilled, attention = torch.stack(distilled).detach(), torch.zeros(1, len(x))
    across = gated(model.across, distilled)[0]
    for hand, share in zip(owners, across, strict=True):
        attention[0, hand::count] += share * within[hand]
    return linear(model.classifier, across @ distilled), attention, sum(losses) / count


def patch_gcn(model, x, microns, group):
    points, graph, tiles = (x if microns is None else microns).double(), model.graph, range(len(x))
    far = (points[:, None] - points).norm(dim=2).tolist()
    edges = [sorted((j for j in tiles if j != i), key=far[i].__getitem__)[:8] for i in tiles]

    def conv(layer, h):
        sent = [h[theirs].relu() + 1e-7 for theirs in edges]
        got = torch.stack([((layer.temperature * m).softmax(0) * m).sum(0) for m in sent])
        return linear(layer.narrow, norm(layer.norm, linear(layer.widen, h + got)).relu())

    h0 = linear(graph.project, x).relu()
    h1 = conv(graph.convs[0], h0)
    h2 = h1 + norm(graph.norms[0], conv(graph.convs[1], h1)).relu()
    h3 = h2 + norm(graph.norms[1], conv(graph.convs[2], h2)).relu()
    h = linear(graph.join, torch.cat([h0, h1, h2, h3], dim=1)).relu()
    a = gated(graph.attention, h)
    return linear(model.classifier, linear(model.head, a[0] @ h).relu()), a, None
