import contextlib

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gigamil.models.mil import Bags, DGRMILConfig, Sizes, TODMILConfig, dgr_mil
from gigamil.models.mil.banded import convolve
from gigamil.models.mil.base import Step
from support import literal
from support.literal_inputs import CLOSE, bag_of, gradients

TOD = TODMILConfig(width=32, layers=2, heads=4, mlp_width=48)
DGR = DGRMILConfig(width=32, heads=4, landmarks=16)


@pytest.mark.parametrize(("tiles", "placed"), [(1, True), (7, False), (20, True)])
def test_tod_mil_is_its_equations(rng, tiles, placed):
    model, bags = TOD.build(Sizes(12, 3, top_k=20)), Bags.of([bag_of(rng, tiles, placed)])
    microns = bags.microns_BN2[0] if placed else None
    logits, attention, ida = literal.tod_mil(
        model, bags.features_BND[0], microns, bags.scores_BN[0]
    )
    output = model(bags)
    ours = model.extra_losses(bags, output, Step(torch.tensor([0])))["ida"][0]
    assert_close(output.logits_BC[0], logits, **CLOSE)
    assert_close(output.attention_BQN[0, 0], attention, **CLOSE)
    assert_close(ours / 0.001, ida, **CLOSE)
    assert_close(gradients(model, output.logits_BC[0, 0]), gradients(model, logits[0]), **CLOSE)


@pytest.mark.parametrize(
    ("config", "tiles"), [(DGR, 1), (DGR, 16), (DGR, 17), (DGR, 150), (DGRMILConfig(), 300)]
)
def test_dgr_mil_is_its_equations(rng, config, tiles):
    model, bags = config.build(Sizes(12, 3)).eval(), Bags.of([bag_of(rng, tiles)])
    logits, attention = literal.dgr_mil(model, bags.features_BND[0])
    output = model(bags)
    assert_close(output.logits_BC[0], logits, **CLOSE)
    assert_close(output.attention_BQN[0], attention, **CLOSE)
    assert_close(gradients(model, output.logits_BC[0, 0]), gradients(model, logits[0]), **CLOSE)


@pytest.mark.parametrize("classes", [2, 3])
def test_dgr_mil_centres_and_losses(rng, classes):
    model, centres = DGR.build(Sizes(12, classes, classes)).eval(), torch.zeros(classes, 32)
    for groups in ([0, 1, 1], [classes - 1, -1, 0], [1, 1, -1]):
        each = [bag_of(rng, tiles) for tiles in (3, 9, 20)]
        for group in set(groups) - {-1}:
            tiles = np.concatenate(
                [b.features for b, g in zip(each, groups, strict=True) if g == group]
            )
            mean = literal.dgr_project(model, torch.tensor(tiles)).mean(0).detach()
            centres[group] = 0.4 * centres[group] + 0.6 * mean
        bags = Bags.of(each)
        losses = model.extra_losses(bags, model(bags), Step(torch.tensor(groups)))
        assert_close(model.state_dict()["centres"], centres, **CLOSE)
    alignment, diversity = literal.dgr_losses(model, centres)
    assert_close(losses, {"alignment": 0.1 * alignment, "diversity": 0.1 * diversity}, **CLOSE)
    expected = gradients(model, 0.1 * (alignment + diversity))
    assert_close(gradients(model, sum(losses.values())), expected, **CLOSE)
    assert model.extra_losses(bags, model(bags), Step(torch.tensor(groups), warmed_up=False)) == {}


def record_draws(monkeypatch):
    draws, draw = [], dgr_mil.draw_kept
    monkeypatch.setattr(
        dgr_mil, "draw_kept", lambda *given: draws.append(draw(*given)) or draws[-1]
    )
    return draws


@pytest.mark.parametrize(
    ("tiles", "dropout"), [(1, 0.4), (12, 0.4), (150, 0.4), (3, 0.9999), (40, 0.9999), (40, 0)]
)
def test_dgr_mil_skipping_what_drops_out_changes_nothing(rng, monkeypatch, tiles, dropout):
    config = DGR.model_copy(update={"dropout": dropout, "tile_dropout": dropout})
    model, bags = config.build(Sizes(12, 3)), Bags.of([bag_of(rng, tiles)])
    model.cross.drop.eval()
    draws = record_draws(monkeypatch)
    output = model(bags)
    first, second, queries, tokens = (kept[:, None] for kept in draws)
    factors = first, second, queries / (1 - dropout), tokens / (1 - dropout)
    logits, attention = literal.dgr_mil(model, bags.features_BND[0], factors)
    projected = literal.dgr_project(model, bags.features_BND[0], first, second)
    assert_close(output.logits_BC[0], logits, **CLOSE)
    assert_close(output.attention_BQN[0], attention, **CLOSE)
    assert_close(output.summary_BW[0], projected.sum(dim=0), **CLOSE)
    # Even if all drops out, every parameter has a gradient: a fold's other workers wait for it.
    output.logits_BC[0, 0].backward()
    found = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    assert_close(found, gradients(model, logits[0]), **CLOSE)


def test_dgr_mil_drops_at_the_papers_rates(rng, monkeypatch):
    draws = record_draws(monkeypatch)
    DGR.build(Sizes(12, 2))(Bags.of([bag_of(rng, 5000)]))
    first, second, _, tokens = draws
    shares = [kept.float().mean().item() for kept in (first, second, first & second, tokens)]
    assert shares == pytest.approx([0.9, 0.9, 0.81, 0.6], abs=0.02)


@pytest.mark.parametrize("tokens", [1, 31, 32, 33, 100])
def test_the_banded_convolution_is_a_depthwise_one(rng, tokens):
    x, taps = (torch.randn(*shape).double().requires_grad_() for shape in ((tokens, 6), (3, 33)))
    kernels = taps.repeat_interleave(2, dim=0)[:, None]
    plain, ours = torch.conv1d(x.T, kernels, padding=16, groups=6).T, convolve(x, taps)
    upstream = torch.randn_like(x)
    assert_close(ours, plain)
    assert_close(*(torch.autograd.grad(y, (x, taps), upstream) for y in (ours, plain)))


@pytest.mark.parametrize("config", [TOD, DGR])
def test_a_step_reads_nothing_back_from_its_device(rng, monkeypatch, config):
    """The meta device holds no values, so whatever would wait for a GPU raises there."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    model = config.build(Sizes(12, 2, top_k=50)).to("meta")
    bags = Bags.of([bag_of(rng, tiles) for tiles in (5, 45)], "meta")
    output = model(bags)
    terms = model.extra_losses(bags, output, Step(torch.tensor([0, 1], device="meta")))
    (output.logits_BC.sum() + sum(term.sum() for term in terms.values())).backward()
    assert all(parameter.grad.shape == parameter.shape for parameter in model.parameters())


@pytest.mark.parametrize("config", [TOD, DGR])
def test_a_step_under_autocast_is_close_to_float32(rng, config):
    model, found = config.build(Sizes(12, 2, top_k=50)), []
    model.apply(lambda part: part.eval() if isinstance(part, torch.nn.Dropout) else None)
    bags = Bags.of([bag_of(rng, tiles) for tiles in (5, 45)])
    for narrow in (False, True):
        torch.manual_seed(0)
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            output = model(bags)
        terms = model.extra_losses(bags, output, Step(torch.tensor([0, 1])))
        loss = output.logits_BC[:, 0].float().sum() + sum(term.sum() for term in terms.values())
        found.append(gradients(model, loss))
    assert torch.cosine_similarity(*found, dim=0) > 0.99


@pytest.mark.parametrize("config", [TOD, DGR])
def test_padding_and_batching_change_nothing(rng, config):
    model = config.build(Sizes(12, 2, top_k=50)).eval()
    each = [bag_of(rng, tiles, placed=tiles != 5) for tiles in (1, 5, 16, 17, 45)]
    for chosen in (each, each[:3]):
        batch = Bags.of(chosen)
        batch.features_BND[~batch.mask_BN] = torch.nan
        batch.microns_BN2[~batch.mask_BN] = 1e6
        together = model(batch)
        assert_close(model(batch._replace(counts=None)), together)
        for row, bag in enumerate(chosen):
            alone, tiles = model(Bags.of([bag])), len(bag.features)
            assert_close(together.logits_BC[row], alone.logits_BC[0], **CLOSE)
            assert_close(together.attention_BQN[row, :, :tiles], alone.attention_BQN[0], **CLOSE)
            assert not together.attention_BQN[row, :, tiles:].any()
