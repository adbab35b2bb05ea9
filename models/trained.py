"""A trained fold's model, and what it makes of one bag."""

import threading
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from gigamil.data.bags import StoredBag
from gigamil.data.errors import SlideError
from gigamil.data.features import Bag
from gigamil.data.paths import AnyPath
from gigamil.data.store import Entry, read_arrays
from gigamil.models.mil import Bags, MILModel, ModelConfig, Sizes

_loaded = threading.local()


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


@dataclass(frozen=True)
class Judging:
    """Stores one fold's verdict on one slide."""

    bag: StoredBag
    config: ModelConfig
    sizes: Sizes
    weights: AnyPath
    placed: bool
    """Whether the model has ever seen tiles' places."""
    device: str
    entry: Entry

    def __call__(self) -> None:
        bag = self.bag.load()
        verdict = judge(self._model(), bag if self.placed else replace(bag, microns=None))
        if not np.isfinite(verdict.logits_C).all():
            raise SlideError("the model gives NaN or infinite values for it; check its features")
        self.entry.commit(verdict._asdict(), tiles=len(bag.features))

    def _model(self) -> MILModel:
        """A worker's next slide is mostly for the same fold."""
        if getattr(_loaded, "of", None) != (self.weights, self.device):
            _loaded.model = load_trained(self.config, self.sizes, self.weights, self.device)
            _loaded.of = self.weights, self.device
        return _loaded.model


def stored_verdict(entry: Entry) -> Verdict:
    return Verdict(**entry.arrays())
