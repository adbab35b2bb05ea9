"""The epoch loop of one fold. It names no model, and leaves gradients to an engine."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from gigamil.data.bags import StoredBag
from gigamil.data.errors import InputError
from gigamil.data.outcomes import Outcome
from gigamil.data.store import Entry, write_arrays
from gigamil.models.averaging import Averaged
from gigamil.models.bag_pool import BagPool, at_most, feature_moments, join, pool_of
from gigamil.models.checkpoints import Checkpoints
from gigamil.models.mil.base import Bags, MILModel, ModelConfig, Sizes, Step
from gigamil.models.recipe import TrainConfig
from gigamil.models.site_shifts import shifted, site_offsets
from gigamil.models.tasks import Task
from gigamil.models.team import Team

WEIGHTS_NAME = "weights.safetensors"
# Scoring joins bags into batches of up to this many tiles, padding included.
SCORING_TILES = 1024


@dataclass(frozen=True)
class Example:
    bag: StoredBag
    tiles: int
    outcome: Outcome
    site: str | None = None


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
    make_engine: Callable[[Objective, torch.optim.Optimizer, int], Engine],
    device: torch.device,
    on_epoch: Callable[[int], None] = lambda epoch: None,
) -> None:
    """Trains, keeps the epoch with the lowest validation loss, and stores its logits."""
    training = job.examples["train"]
    job = replace(job, train=job.train.suited_to([each.tiles for each in training]))
    config, read, team = job.train, pool_of(device), Team()
    read.keep_only({each.bag.key for role in job.examples.values() for each in role})
    torch.manual_seed(_seed(*job.seed))
    model = job.model.build(job.sizes).to(device)
    averaged = Averaged(model, config.average_epochs * _steps_an_epoch(job))
    checkpoints = Checkpoints(job.entry, team, sharded=config.zero_stage > 0)
    progress = checkpoints.restore_model(averaged)
    history, resumed_after = progress.history, len(progress.history)
    if not resumed_after:
        _prepare(model, job, read)
    slides = ((read(each.bag), each.outcome.label, each.site) for each in training)
    offsets = site_offsets(slides) if config.site_shift else None
    optimizer = config.make_optimizer(model.parameters())
    engine = make_engine(Objective(model, job.task, config.precision), optimizer, config.zero_stage)
    checkpoints.restore_optimizer(optimizer)
    for epoch in range(resumed_after, config.epochs):
        model.train()
        record = _train_epoch(job, engine, read, averaged, offsets, epoch)
        candidate = averaged.model()
        logits = score(candidate, job.examples["val"], read)
        losses = job.task.loss(logits, _targets(job.task, job.examples["val"], device))
        history.append(record | {"val_loss": losses.mean().item()})
        if not all(map(math.isfinite, history[-1].values())):
            raise InputError(
                f"{job.title}: the loss is not finite in epoch {epoch + 1}; lower "
                "train.learning_rate, and leave train.standardise on"
            )
        on_epoch(epoch + 1)
        if epoch >= config.skipped_epochs:
            if history[-1]["val_loss"] < progress.best_loss:
                progress.best_epoch = epoch
                progress.best_state = copy.deepcopy(candidate.state_dict())
            elif config.patience and epoch - progress.best_epoch >= int(config.patience):
                break
        checkpoints.save_if_due(averaged, optimizer, progress)
    model.load_state_dict(progress.best_state)
    scored = {role: score(model, each, read).cpu().numpy() for role, each in job.examples.items()}
    if team.leads:
        if not job.entry.exists():  # Or else a run that shares the store was first.
            weights = {name: value.cpu().numpy() for name, value in progress.best_state.items()}
            write_arrays(job.entry.folder / WEIGHTS_NAME, weights)
            best_epoch = progress.best_epoch + 1
            job.entry.commit(
                scored, history=history, best_epoch=best_epoch, resumed_after=resumed_after
            )
        checkpoints.discard()


def _prepare(model: MILModel, job: FoldJob, read: BagPool) -> None:
    training = job.examples["train"]
    if job.train.standardise:
        model.feature_mean, model.feature_scale = feature_moments(read(e.bag) for e in training)
    if job.train.neutral_start:
        # Half a count more, so that a time bin without events has a finite logit.
        tally = np.sum([job.task.tally(each.outcome) for each in training], axis=0) + 0.5
        model.start_from(torch.tensor(job.task.logits_of(tally)))


def _steps_an_epoch(job: FoldJob) -> int:
    return math.ceil(len(job.examples["train"]) / int(job.train.batch))


def _train_epoch(
    job: FoldJob,
    engine: Engine,
    read: BagPool,
    averaged: Averaged,
    offsets: Tensor | None,
    epoch: int,
) -> dict[str, float]:
    config, examples, device, team = job.train, job.examples["train"], engine.device, Team()
    size = int(config.batch)

    def drawn(index: int) -> Bags:
        seed = [*job.seed, epoch, index]
        single = at_most(read(examples[index].bag), config.max_tiles, seed)
        return shifted(single, offsets, float(config.site_shift), [*seed, 1])

    torch.manual_seed(_seed(*job.seed, epoch + 1, team.rank))
    order = np.random.default_rng([*job.seed, epoch]).permutation(len(examples))
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=device))
    for start in range(0, len(order), size):
        everyones = order[start : start + size]
        # A worker that gets no bag must still join in the step, with one that weighs nothing.
        counts = team.rank < len(everyones)
        indices = everyones[team.rank :: team.size] if counts else everyones[:1]
        batch = [examples[index] for index in indices]
        groups = [job.task.group(example.outcome) if counts else -1 for example in batch]
        step = Step(_sent(groups, device), epoch >= config.warmup_epochs, team.sum)
        terms = engine(join([*map(drawn, indices)]), _targets(job.task, batch, device), step)
        sums = {name: term.expand(len(batch)).sum() * counts for name, term in terms.items()}
        rate = config.rate_at(epoch + (start + len(everyones)) / len(order))
        # The engine averages the workers' gradients.
        engine.descend(torch.stack(list(sums.values())).sum() / (len(everyones) / team.size), rate)
        averaged.follow(epoch * _steps_an_epoch(job) + start // size + 1)
        for name, value in sums.items():
            totals[name] += value.detach()
    means = {f"train_{k}_loss": team.sum(total).item() / len(order) for k, total in totals.items()}
    return means | {"train_loss": sum(means.values()), "learning_rate": rate}


@torch.no_grad()
def score(model: MILModel, examples: Sequence[Example], read: BagPool) -> Tensor:
    """Logits of whole bags, in float32."""
    model.eval()
    team, device = Team(), model.feature_mean.device
    order = sorted(range(len(examples)), key=lambda index: -examples[index].tiles)
    order = order[team.rank :: team.size]
    rows: dict[int, Tensor] = {}
    while order:
        count = max(1, SCORING_TILES // examples[order[0]].tiles)
        batch, order = order[:count], order[count:]
        output = model(join([read(examples[index].bag) for index in batch]))
        rows.update(zip(batch, output.logits_BC, strict=True))
    if team.size > 1:
        for theirs in team.gather({index: row.cpu() for index, row in rows.items()}):
            rows |= {index: row.to(device) for index, row in theirs.items()}
    return torch.stack([rows[index] for index in range(len(examples))])


def _seed(*parts: int) -> int:
    return int(np.random.SeedSequence(parts).generate_state(1)[0])


def _targets(task: Task, examples: Sequence[Example], device: torch.device) -> Tensor:
    return _sent([task.target(example.outcome) for example in examples], device)


def _sent(values: Sequence[object], device: torch.device) -> Tensor:
    """Made straight on a GPU, a tensor would wait for all the work before it."""
    return torch.tensor(values).to(device, non_blocking=True)
