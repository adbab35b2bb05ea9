"""The epoch loop of one fold. It names no model, and leaves gradients to an engine."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gigamil.data.bags import BagReader, StoredBag
from gigamil.data.errors import InputError
from gigamil.data.features import Bag
from gigamil.data.outcomes import Outcome
from gigamil.data.store import Entry, write_arrays
from gigamil.models.mil.base import Bags, MILModel, ModelConfig, Sizes, Step
from gigamil.models.recipe import TrainConfig
from gigamil.models.tasks import Task

WEIGHTS_NAME = "weights.safetensors"
# Scoring joins bags into batches of up to this many tiles, padding included.
SCORING_TILES = 1024


@dataclass(frozen=True)
class Example:
    bag: StoredBag
    tiles: int
    outcome: Outcome


@dataclass(frozen=True)
class FoldJob:
    entry: Entry
    title: str
    model: ModelConfig
    sizes: Sizes
    train: TrainConfig
    task: Task
    seed: tuple[int, int]
    examples: Mapping[str, Sequence[Example]]
    """By role."""


class Engine(Protocol):
    device: torch.device

    def __call__(self, *inputs: object) -> dict[str, Tensor]:
        """Runs the objective."""

    def descend(self, loss: Tensor, rate: float) -> None: ...


class Objective(nn.Module):
    """A model and its task, from bags to each loss term per bag."""

    def __init__(self, model: MILModel, task: Task, precision: str) -> None:
        super().__init__()
        self.model, self._task, self._narrow = model, task, precision == "bfloat16"

    def forward(self, bags: Bags, targets_BT: Tensor, step: Step) -> dict[str, Tensor]:
        with torch.autocast(targets_BT.device.type, torch.bfloat16, enabled=self._narrow):
            output = self.model(bags)
        task_loss_B = self._task.loss(output.logits_BC.float(), targets_BT)
        return {"task": task_loss_B, **self.model.extra_losses(bags, output, step)}


def train_fold(
    job: FoldJob,
    make_engine: Callable[[Objective, torch.optim.Optimizer], Engine],
    device: torch.device,
    on_epoch: Callable[[int], None] = lambda epoch: None,
) -> None:
    """Trains, keeps the epoch with the lowest validation loss, and stores its logits."""
    config, read = job.train, BagReader()
    torch.manual_seed(_seed(*job.seed))
    model = job.model.build(job.sizes).to(device)
    if config.standardise:
        _standardise(model, job.examples["train"], read)
    objective = Objective(model, job.task, config.precision)
    engine = make_engine(objective, config.make_optimizer(model.parameters()))
    history: list[dict[str, float]] = []
    best_epoch, best_loss, best_state = -1, math.inf, {}
    for epoch in range(config.epochs):
        model.train()
        record = _train_epoch(job, engine, read, epoch)
        logits = score(model, job.examples["val"], read)
        losses = job.task.loss(logits, _targets(job.task, job.examples["val"], device))
        history.append(record | {"val_loss": losses.mean().item()})
        if not all(map(math.isfinite, history[-1].values())):
            raise InputError(
                f"{job.title}: the loss is not finite in epoch {epoch + 1}; lower "
                "train.learning_rate, or set train.standardise if the features are large"
            )
        on_epoch(epoch + 1)
        if epoch < config.warmup_epochs:
            continue
        if history[-1]["val_loss"] < best_loss:
            best_epoch, best_loss = epoch, history[-1]["val_loss"]
            best_state = copy.deepcopy(model.state_dict())
        elif config.patience and epoch - best_epoch >= config.patience:
            break
    model.load_state_dict(best_state)
    scored = {role: score(model, each, read).cpu().numpy() for role, each in job.examples.items()}
    write_arrays(
        job.entry.folder / WEIGHTS_NAME, {k: v.cpu().numpy() for k, v in best_state.items()}
    )
    job.entry.commit(scored, history=history, best_epoch=best_epoch + 1)


def _train_epoch(job: FoldJob, engine: Engine, read: BagReader, epoch: int) -> dict[str, float]:
    config, examples, device = job.train, job.examples["train"], engine.device
    torch.manual_seed(_seed(*job.seed, epoch + 1))
    order = np.random.default_rng([*job.seed, epoch]).permutation(len(examples))
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
    for start in range(0, len(order), config.batch):
        indices = order[start : start + config.batch]
        batch = [examples[index] for index in indices]
        bags = [
            _at_most(read(examples[index].bag), config.max_tiles, [*job.seed, epoch, index])
            for index in indices
        ]
        groups = torch.tensor([job.task.group(example.outcome) for example in batch], device=device)
        step = Step(groups, warmed_up=epoch >= config.warmup_epochs)
        terms = engine(Bags.of(bags, device), _targets(job.task, batch, device), step)
        sums = {name: term.expand(len(batch)).sum() for name, term in terms.items()}
        rate = config.rate_at(epoch + (start + len(batch)) / len(order))
        engine.descend(torch.stack(list(sums.values())).sum() / len(batch), rate)
        for name, value in sums.items():
            totals[name] += value.detach()
    means = {f"train_{name}_loss": total.item() / len(order) for name, total in totals.items()}
    return means | {"train_loss": sum(means.values()), "learning_rate": rate}


@torch.no_grad()
def score(model: MILModel, examples: Sequence[Example], read: BagReader) -> Tensor:
    """Logits of whole bags, in float32."""
    model.eval()
    order = sorted(range(len(examples)), key=lambda index: -examples[index].tiles)
    device = model.feature_mean.device
    rows: dict[int, Tensor] = {}
    while order:
        count = max(1, SCORING_TILES // examples[order[0]].tiles)
        batch, order = order[:count], order[count:]
        output = model(Bags.of([read(examples[index].bag) for index in batch], device))
        rows.update(zip(batch, output.logits_BC, strict=True))
    return torch.stack([rows[index] for index in range(len(examples))])


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _targets(task: Task, examples: Sequence[Example], device: torch.device) -> Tensor:
    return torch.tensor([task.target(example.outcome) for example in examples], device=device)


def _at_most(bag: Bag, tiles: int, seed: list[int]) -> Bag:
    if len(bag.features) <= tiles:
        return bag
    return bag.take(np.sort(np.random.default_rng(seed).permutation(len(bag.features))[:tiles]))


def _standardise(model: MILModel, examples: Sequence[Example], read: BagReader) -> None:
    """Each training slide counts the same, however many tiles it has."""
    moments = [
        (features.mean(axis=0, dtype=np.float64), features.var(axis=0))
        for features in (read(example.bag).features for example in examples)
    ]
    means, variances = np.transpose(moments, (1, 0, 2))
    spread = np.sqrt(means.var(axis=0) + variances.mean(axis=0))
    model.feature_mean.copy_(torch.from_numpy(means.mean(axis=0)))
    model.feature_scale.copy_(torch.from_numpy(1 / np.maximum(spread, 0.1 * spread.mean() + 1e-12)))
