"""A trained fold's model, and what it makes of one bag."""

from typing import NamedTuple

import numpy as np
import torch

from gigamil.data.features import Bag
from gigamil.data.paths import AnyPath
from gigamil.data.store import read_arrays
from gigamil.models.mil import Bags, MILModel, ModelConfig, Sizes


class Verdict(NamedTuple):
    logits_C: np.ndarray
    attention_QN: np.ndarray
    """The first query is the one behind the prediction."""


def load_trained(
    config: ModelConfig, sizes: Sizes, weights: AnyPath, device: str = "cpu"
) -> MILModel:
    model = config.build(sizes)
    model.load_state_dict({k: torch.tensor(v) for k, v in read_arrays(weights).items()})
    return model.to(device).eval()


@torch.no_grad()
def judge(model: MILModel, bag: Bag) -> Verdict:
    output = model(Bags.of([bag], model.feature_mean.device))
    return Verdict(output.logits_BC[0].cpu().numpy(), output.attention_BQN[0].cpu().numpy())
