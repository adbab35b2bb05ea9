import copy

import torch
from torch.testing import assert_close

from gigamil.models.optimizers import Ranger

RATE, DECAY = 0.1, 0.01


def parameters(*shapes):
    return [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]


def descend(optimizer, gradients):
    for parameter, gradient in zip(optimizer.param_groups[0]["params"], gradients, strict=True):
        parameter.grad = gradient
    optimizer.step()


def test_it_is_torchs_radam_until_it_first_looks_ahead_and_between(rng):
    (ours,) = parameters((7, 5))
    theirs, slow = copy.deepcopy(ours), ours.detach().clone()
    ranger = Ranger([ours], RATE, DECAY)
    radam = torch.optim.RAdam(
        [theirs], RATE, (0.95, 0.999), 1e-5, DECAY, decoupled_weight_decay=True
    )
    for step in range(1, 100):
        # Gradients from far below ε to far above it, under a changing rate.
        gradient = torch.randn(7, 5) * torch.logspace(-7, 1, 5)
        for optimizer in (ranger, radam):
            optimizer.param_groups[0]["lr"] = RATE * (step % 10) / 10
            descend(optimizer, [gradient])
        if step % 6 == 0:
            theirs.data.copy_(slow.lerp_(theirs.data, 0.5))
        assert_close(ours, theirs)


def test_a_parameter_without_a_gradient_waits(rng):
    together = parameters(4, 3)
    alone = copy.deepcopy(together)
    joint, singles = Ranger(together, RATE, DECAY), [Ranger([p], RATE, DECAY) for p in alone]
    for step in range(30):
        gradients = [torch.randn(4), torch.randn(3) if step % 3 else None]
        descend(joint, gradients)
        for single, gradient in zip(singles, gradients, strict=True):
            if gradient is not None:
                descend(single, [gradient])
    assert_close(together, alone, atol=0, rtol=0)
    assert [joint.state[parameter]["step"] for parameter in together] == [30, 20]


def test_one_flat_tensor_moves_as_its_parts_do(rng):
    parts = parameters((4, 5), 3)
    flat = torch.nn.Parameter(torch.nn.utils.parameters_to_vector(parts).detach())
    optimizers = Ranger(parts, RATE, DECAY), Ranger([flat], RATE, DECAY)
    for _ in range(14):
        gradients = [torch.randn_like(part) for part in parts]
        descend(optimizers[0], gradients)
        descend(optimizers[1], [torch.nn.utils.parameters_to_vector(gradients)])
    assert_close(torch.nn.utils.parameters_to_vector(parts), flat)


def test_its_state_is_all_that_resuming_needs(rng):
    (first,) = parameters((4, 5))
    gradients, running = torch.randn(20, 1, 4, 5), Ranger([first], RATE, DECAY)
    for gradient in gradients[:8]:
        descend(running, gradient)
    second = copy.deepcopy(first)
    resumed = Ranger([second], RATE, DECAY)
    resumed.state[second] = {name: value.clone() for name, value in running.state[first].items()}
    for gradient in gradients[8:]:
        descend(running, gradient)
        descend(resumed, gradient)
    assert torch.equal(first, second)
