import numpy as np
import pytest
import torch
from torch.testing import assert_close

from gigamil.models.mil import Bags, Sizes, Step, TODMILConfig
from gigamil.models.sp_lnpl import select_key_instances
from support import literal
from support.literal_inputs import CLOSE, bag_of, gradients


def tod_mil(**settings):
    config = TODMILConfig(**{"width": 16, "layers": 1, "heads": 2, "mlp_width": 16} | settings)
    return config.build(Sizes(12, 3, top_k=20))


def literally(model, bag):
    return literal.tod_mil(model, *map(torch.tensor, (bag.features, bag.microns, bag.scores)))


@pytest.mark.parametrize(
    "setting", [{"layers": 0}, {"ioa_mlp": False}, {"pooling": "mean"}, {"pooling": "abmil"}]
)
def test_each_part_can_be_taken_out(rng, setting):
    model, each = tod_mil(**setting), [bag_of(rng, tiles) for tiles in (1, 7, 20)]
    bags = Bags.of(each)
    bags.features_BND[~bags.mask_BN] = torch.nan
    output = model(bags)
    for row, bag in enumerate(each):
        logits, attention, _ = literally(model, bag)
        assert_close(output.logits_BC[row], logits, **CLOSE)
        assert_close(output.attention_BQN[row, 0, : len(attention)], attention, **CLOSE)
    terms = model.extra_losses(bags, output, Step(torch.tensor([0, 1, 2])))
    (output.logits_BC[:, 0] + terms["ida"]).sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


def test_shuffling_reorders_each_bag_in_training_only(rng):
    model, each = tod_mil(shuffle=True), [bag_of(rng, tiles) for tiles in (7, 20)]
    torch.manual_seed(1)
    output = model(Bags.of(each))
    torch.manual_seed(1)
    for row, bag in enumerate(each):
        order = torch.randperm(len(bag.features))
        logits, attention, _ = literally(model, bag.take(order.numpy()))
        assert_close(output.logits_BC[row], logits, **CLOSE)
        assert_close(output.attention_BQN[row, 0, order], attention, **CLOSE)
    in_order = model.eval()(Bags.of(each)).logits_BC[1]
    assert_close(in_order, literally(model, each[1])[0], **CLOSE)
    assert not torch.allclose(in_order, output.logits_BC[1], **CLOSE)


@pytest.mark.parametrize("power", [1, 2])
def test_a_norm_of_the_weights_can_replace_the_ida_task(rng, power):
    model, bags = tod_mil(ida_weight=0, **{f"l{power}_weight": 0.001}), Bags.of([bag_of(rng, 5)])
    terms = model.extra_losses(bags, model(bags), Step(torch.tensor([0])))
    expected = sum((each.abs() ** power).sum() for each in model.parameters()) ** (1 / power)
    total = 1000 * sum(term.sum() for term in terms.values())
    assert_close(total, expected, **CLOSE)
    assert_close(gradients(model, total), gradients(model, expected), **CLOSE)


def test_the_plain_rule_keeps_the_false_positive_that_sp_lnpl_drops(rng):
    features = np.repeat([[0.0], [9.0]], 10, axis=0) + rng.normal(size=(20, 1)) / 10
    scores = np.array([5, *[-1] * 9, *np.linspace(2, 1, 10)])

    def chosen(rule):
        return select_key_instances(features, scores, top_k=3, super_patch=10, rule=rule).tolist()

    assert (chosen("plain"), chosen("partition")) == ([0, 10, 11], [10, 11, 12])
