"""The usual way from feature files to test predictions: one process, one fold after another.

It is given every core, holds all bags in memory, and selects each slide's tiles only once.
As a command: FEATURES TABLE SPLITS OUT EPOCHS DEVICE MODEL,MODEL.
"""

import copy
import csv
import json
import sys
from collections import defaultdict
from pathlib import Path

import faiss
import numpy as np
import torch
from baseline_models import MODELS

MPP = 0.5


def hnsw_select(features, scores, top_k=200, super_patch=50, roi_threshold=0.4):
    """One query a tile, at the authors' settings. FAISS spreads building and queries over cores."""
    index = faiss.IndexHNSWFlat(features.shape[1], 16)
    index.hnsw.efConstruction, index.hnsw.efSearch = 400, super_patch
    index.add(features)
    _, neighbours = index.search(features, super_patch)
    survives = (scores > np.median(scores))[neighbours].mean(axis=1) > roi_threshold
    chosen = np.lexsort((-scores, ~survives))[:top_k]
    return chosen[np.argsort(-scores[chosen])]


def batch_of(bags, device):
    """Each bag is (features, microns, scores)."""
    return [torch.stack(parts).to(device) for parts in zip(*bags, strict=True)]


def descend(model, optimizer, bags, labels, device, warmed_up=True, narrow=False):
    optimizer.zero_grad()
    with torch.autocast(device, torch.bfloat16, enabled=narrow):
        loss = model(*batch_of(bags, device), torch.tensor(labels, device=device), warmed_up)
    loss.backward()
    optimizer.step()


@torch.no_grad()
def logits_of(model, examples, device):
    model.eval()
    return torch.cat([model(*batch_of([bag], device)) for bag, _ in examples]).cpu()


def train_fold(model, roles, epochs, device):
    optimizer, (warmup, rate_at) = model.optimizer(), model.schedule(epochs)
    best_loss, val_labels = np.inf, torch.tensor([label for _, label in roles["val"]])
    for epoch in range(epochs):
        model.train()
        batches = torch.randperm(len(roles["train"])).split(model.batch)
        for done, indices in enumerate(batches, 1):
            optimizer.param_groups[0]["lr"] = rate_at(epoch + done / len(batches))
            bags, labels = zip(*(roles["train"][index] for index in indices), strict=True)
            descend(model, optimizer, bags, labels, device, epoch >= warmup)
        loss = torch.nn.functional.cross_entropy(logits_of(model, roles["val"], device), val_labels)
        if epoch >= warmup and loss < best_loss:
            best_loss, best = loss, copy.deepcopy(model.state_dict())
    model.load_state_dict(best)


def read_bag(path, selected):
    table = torch.load(path)
    bag = table[:, 3:].contiguous(), table[:, 1:3] * MPP, table[:, 0].logit()
    if not selected:
        return bag
    chosen = hnsw_select(bag[0].numpy(), bag[2].numpy())
    return tuple(part[chosen] for part in bag)


def rows_of(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


def cross_validate(features, table, splits, out, epochs, device, models):
    labels = {row["slide_id"]: int(row["label"] == "tumor") for row in rows_of(table)}
    folds = defaultdict(lambda: defaultdict(list))
    for row in rows_of(splits):
        folds[int(row["seed"]), int(row["fold"])][row["role"]].append(row["slide_id"])
    found = defaultdict(list)
    for name in models.split(","):
        bags = {s: read_bag(Path(features) / f"{s}.pt", name == "tod_mil") for s in labels}
        for (seed, fold), slides in folds.items():
            torch.manual_seed(1000 * seed + fold)
            roles = {role: [(bags[s], labels[s]) for s in each] for role, each in slides.items()}
            model = MODELS[name](bags[slides["train"][0]][0].shape[1]).to(device)
            train_fold(model, roles, int(epochs), device)
            torch.save(model.state_dict(), Path(out).with_name(f"{name}-{seed}-{fold}.pt"))
            chances = logits_of(model, roles["test"], device).softmax(1)[:, 1].tolist()
            found[name].append(([labels[s] for s in slides["test"]], chances))
    Path(out).write_text(json.dumps(found))


if __name__ == "__main__":
    cross_validate(*sys.argv[1:])
