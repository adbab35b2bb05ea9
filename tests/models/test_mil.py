import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gigamil.data.features import Bag
from gigamil.models.mil import Bags, DGRMILConfig, Sizes, TODMILConfig
from gigamil.models.mil.base import Step
from support import literal

CLOSE = {"atol": 2e-5, "rtol": 1e-3}
TOD = TODMILConfig(width=32, layers=2, heads=4, mlp_width=48)
DGR = DGRMILConfig(width=32, heads=4, landmarks=16)


def bag_of(rng, tiles, placed=True):
    features, microns, scores = (
        rng.normal(size=(tiles, 12)),
        rng.uniform(0, 90_000, (tiles, 2)),
        rng.normal(size=tiles),
    )
    microns = microns.astype("f4") if placed else None
    return Bag(features.astype("f4"), microns=microns, scores=scores.astype("f4"))


def gradients(model, loss):
    found = torch.autograd.grad(
        loss, list(model.parameters()), retain_graph=True, materialize_grads=True
    )
    return torch.cat([gradient.flatten() for gradient in found])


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
    assert model.extra_losses(bags, model(bags), Step(torch.tensor(groups), warmed_up=False)) == {}


def test_dgr_mil_zeroes_whole_tiles_and_never_global_vectors(rng):
    model, seen = DGR.build(Sizes(12, 2)), {}
    for name in ("tile_encoder", "global_encoder"):
        layer = getattr(model, name)
        layer.register_forward_pre_hook(
            lambda _, inputs, name=name: seen.update({name: inputs[0][0]})
        )
    model(Bags.of([bag_of(rng, 3000)]))
    assert (seen["tile_encoder"] == 0).all(dim=1).float().mean() == pytest.approx(0.1, abs=0.02)
    assert_close(seen["global_encoder"][1:], literal.dgr_project(model, model.global_vectors))


@pytest.mark.parametrize("config", [TOD, DGR])
def test_padding_and_batching_change_nothing(rng, config):
    model = config.build(Sizes(12, 2, top_k=50)).eval()
    each = [bag_of(rng, tiles, placed=tiles != 5) for tiles in (1, 5, 16, 17, 45)]
    for chosen in (each, each[:3]):
        batch = Bags.of(chosen)
        batch.features_BND[~batch.mask_BN] = torch.nan
        batch.microns_BN2[~batch.mask_BN] = 1e6
        together = model(batch)
        for row, bag in enumerate(chosen):
            alone, tiles = model(Bags.of([bag])), len(bag.features)
            assert_close(together.logits_BC[row], alone.logits_BC[0], **CLOSE)
            assert_close(together.attention_BQN[row, :, :tiles], alone.attention_BQN[0], **CLOSE)
            assert not together.attention_BQN[row, :, tiles:].any()
