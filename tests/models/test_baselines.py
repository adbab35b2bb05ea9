import copy

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gigamil.models.mil import MODEL_CONFIGS, Bags, Sizes, Step, patch_gcn
from gigamil.models.training import Objective, train_fold
from support import literal_baselines
from support.folds import TASKS, PlainEngine, fold_job
from support.literal_inputs import CLOSE, bag_of, gradients

SMALL = {"width": 16, "attention_width": 8, "query_width": 8, "heads": 2, "landmarks": 8}
NAMES = ["mean_pool", "max_pool", "abmil", "clam_sb", "clam_mb"]
NAMES += ["dsmil", "transmil", "dtfd_mil", "patch_gcn"]


def small(name, **settings):
    kind = MODEL_CONFIGS[name]
    return kind(name=name, **{k: v for k, v in SMALL.items() if k in kind.model_fields}, **settings)


BASELINES = [pytest.param(small(name), id=name) for name in NAMES]
VARIANTS = [
    *BASELINES,
    *(pytest.param(small(name, subtyping=True), id=f"{name}-subtyping") for name in NAMES[3:5]),
    *(pytest.param(small("dtfd_mil", distil=way), id=way) for way in ("maxs", "maxmins")),
]


@pytest.mark.parametrize("config", VARIANTS)
@pytest.mark.parametrize(
    ("outputs", "groups", "group", "tiles", "placed"),
    [(2, 2, 1, 1, True), (3, 3, 2, 27, True), (4, 2, 0, 14, False), (4, 2, -1, 2, True)],
)
def test_each_is_its_equations(rng, monkeypatch, config, outputs, groups, group, tiles, placed):
    monkeypatch.setattr(patch_gcn, "DISTANCES_AT_ONCE", 60)
    model = config.build(Sizes(12, outputs, groups)).eval()
    bags = Bags.of([bag_of(rng, tiles, placed)])
    literal = getattr(literal_baselines, "clam" if "clam" in config.name else config.name)
    microns = bags.microns_BN2[0] if placed else None
    logits, attention, loss = literal(model, bags.features_BND[0], microns, group)
    output = model(bags)
    assert_close(output.logits_BC[0], logits, **CLOSE)
    assert_close(output.attention_BQN[0], attention, **CLOSE)
    assert_close(gradients(model, output.logits_BC[0, 0]), gradients(model, logits[0]), **CLOSE)
    terms = model.extra_losses(bags, output, Step(torch.tensor([group])))
    assert len(terms) == (loss is not None)
    for term in terms.values():
        assert_close(term[0], loss, **CLOSE)
        assert_close(gradients(model, term[0]), gradients(model, loss), **CLOSE)
        assert gradients(model, term[0]).any() == (group >= 0)


@pytest.mark.parametrize("config", VARIANTS)
def test_padding_batching_and_saving_change_nothing(rng, config):
    model, loaded = (config.build(Sizes(12, 2)).eval() for _ in range(2))
    model.feature_mean.normal_()
    loaded.load_state_dict(model.state_dict())
    each = [bag_of(rng, tiles, placed=tiles != 5) for tiles in (1, 5, 30)]
    batch = Bags.of(each)
    batch.features_BND[~batch.mask_BN] = torch.nan
    together = model(batch)
    for row, bag in enumerate(each):
        alone, tiles = loaded(Bags.of([bag])), len(bag.features)
        assert_close(together.logits_BC[row], alone.logits_BC[0])
        assert_close(together.summary_BW[row], alone.summary_BW[0])
        assert_close(together.attention_BQN[row, :, :tiles], alone.attention_BQN[0])
        assert not together.attention_BQN[row, :, tiles:].any()
    assert (together.attention_BQN.sum(dim=2) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("config", VARIANTS)
def test_a_seeded_step_is_the_same_with_lent_weights(rng, config, precision):
    """As under ZeRO-2. Every weight needs a gradient, since a fold's other workers wait for it."""
    task, sizes = TASKS["survival"], Sizes(12, 4, 2)
    own, other = (Objective(config.build(sizes), task, precision) for _ in range(2))
    bags = Bags.of([bag_of(rng, tiles) for tiles in (1, 20)])
    inputs = bags, torch.tensor([[0, 1], [2, 0]]), Step(torch.tensor([-1, -1]))
    lent, found = copy.deepcopy(dict(own.named_parameters())), []
    for run, weights in (
        (lambda: own(*inputs), list(own.parameters())),
        (lambda: torch.func.functional_call(other, lent, inputs), list(lent.values())),
    ):
        torch.manual_seed(1)
        found.append(torch.autograd.grad(sum(term.sum() for term in run().values()), weights))
    assert_close(*found)


@pytest.mark.parametrize("kind", TASKS)
@pytest.mark.parametrize("config", BASELINES)
def test_each_learns_every_task(tmp_path, config, kind):
    job = fold_job(tmp_path, config, kind, epochs=8, batch=4, optimizer="adamw", learning_rate=0.02)
    train_fold(job, PlainEngine, torch.device("cpu"))
    logits = torch.tensor(job.entry.arrays()["test"])
    targets = torch.tensor([job.task.target(each.outcome) for each in job.examples["test"]])
    # The classes, and the times, are equally common.
    guessing = torch.tensor(job.task.outputs).log()
    assert job.task.loss(logits, targets).mean() < 0.7 * guessing


class Largest(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        for each in result if isinstance(result, tuple | list) else [result]:
            self.values = max(self.values, each.numel() if torch.is_tensor(each) else 0)
        return result


@pytest.mark.parametrize("config", BASELINES)
def test_no_tensor_of_a_large_bag_outgrows_its_tiles(rng, config):
    model, bags = config.build(Sizes(12, 2)), Bags.of([bag_of(rng, 100_000)])
    with Largest() as largest:
        output = model(bags)
        terms = model.extra_losses(bags, output, Step(torch.tensor([1])))
        sum(terms.values(), output.logits_BC[:, 0]).backward()
    assert 100_000 <= largest.values <= 100_000 * 16 * 8


def test_dtfd_mil_deals_anew_in_training_only(rng):
    model, bags = small("dtfd_mil").build(Sizes(12, 2)), Bags.of([bag_of(rng, 30)])
    assert not model(bags).logits_BC.equal(model(bags).logits_BC)
    assert model.eval()(bags).logits_BC.equal(model(bags).logits_BC)


def test_patch_gcn_recomputes_with_the_same_dropout(rng, monkeypatch):
    model, bags, found = small("patch_gcn").build(Sizes(12, 2)), Bags.of([bag_of(rng, 30)]), []
    for _ in range(2):
        torch.manual_seed(1)
        found.append(gradients(model, model(bags).logits_BC[0, 0]))
        monkeypatch.setattr(patch_gcn, "checkpoint", lambda run, *given, **_: run(*given))
    assert_close(*found)
