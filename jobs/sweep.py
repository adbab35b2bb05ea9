"""A sweep: one run over a grid of settings, and each fold's winner on its validation patients."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import TYPE_CHECKING, Any

from gigamil.data.errors import InputError
from gigamil.models.mil import ModelConfig

if TYPE_CHECKING:
    from gigamil.jobs.config import Config

MAX_VARIANTS = 1000
MAX_ID_LENGTH = 64
SECTIONS = ("tiling", "encoder", "weak", "select", "models", "train")


@dataclass(frozen=True)
class Swept:
    model: str
    """The id that the config gives it."""
    settings: Mapping[str, Any]
    """Only those that can change this model."""


@dataclass(frozen=True)
class Variant:
    config: "Config"
    swept: Mapping[str, Swept]
    """By the ids of this config's models."""


def expand(
    sweep: Mapping[str, Sequence[Any]], configure: Callable[[Mapping[str, Any]], "Config"]
) -> list[Variant]:
    """`configure` gives the config with some keys set. No model is listed twice alike."""
    if fixed := [key for key in sweep if key.partition(".")[0] not in SECTIONS]:
        raise InputError(
            f"sweep: {fixed[0]} is in none of {', '.join(SECTIONS)}; the patients, task and folds "
            "of one run are fixed, so that its models can be compared"
        )
    if (count := prod(map(len, sweep.values()))) > MAX_VARIANTS:
        raise InputError(f"sweep: {count:,} combinations are past the limit of {MAX_VARIANTS:,}")
    variants, seen = [], dict[str, Swept]()
    for values in product(*sweep.values()):
        settings = dict(zip(sweep, values, strict=True))
        config, models, swept = configure(copy.deepcopy(settings)), [], {}
        for place, model in enumerate(config.chosen_models):
            own = Swept(model.label, {k: v for k, v in settings.items() if _moves(k, model, place)})
            if own not in seen.values():
                label = _label(own, seen)
                seen[label] = swept[label] = own
                models.append(model.model_copy(update={"id": label}))
        if models:
            variants.append(Variant(config.model_copy(update={"models": tuple(models)}), swept))
    return variants


def _moves(key: str, model: ModelConfig, place: int) -> bool:
    section, _, rest = key.partition(".")
    if section == "models" and rest:
        return rest.partition(".")[0] == str(place)
    if section == "train":
        return rest not in model.train.model_fields_set
    return section not in ("weak", "select") or model.bag == "selected"


def _label(swept: Swept, taken: Iterable[str]) -> str:
    words = [f"{key.rpartition('.')[2]}_{value}" for key, value in swept.settings.items()]
    label = ".".join([swept.model, *(re.sub(r"[^A-Za-z0-9_.-]+", "_", word) for word in words)])
    folded = [each.casefold() for each in taken]
    if len(label) > MAX_ID_LENGTH or label.casefold() in folded:
        return f"{swept.model[: MAX_ID_LENGTH - 6]}.{len(folded) + 1}"
    return label
