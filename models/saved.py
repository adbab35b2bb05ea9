"""A saved model: what its `model.json` holds, and its folder checked and opened."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from pydantic import Field, ValidationError
from safetensors import SafetensorError

from gigamil.data.errors import InputError, some_of
from gigamil.data.grid import TilingConfig
from gigamil.data.paths import AnyPath, concurrently
from gigamil.data.settings import Settings
from gigamil.data.store import Entry
from gigamil.models.hardware import Hardware, Precision
from gigamil.models.mil import ModelConfig, Sizes, config_class
from gigamil.models.mil.own import carrying
from gigamil.models.mil.own_code import OwnCode, Source
from gigamil.models.sp_lnpl import SelectConfig
from gigamil.models.tasks import Classification, Survival
from gigamil.models.trained import load_trained

MODEL_FORMAT = 1
INDEX_NAME = "model.json"


class SavedFold(Settings):
    """Here and below, files and folders are named from the model's folder."""

    seed: int
    fold: int
    weights: str
    task: Classification | Survival
    calibration: dict[str, Any]
    weak: str | None
    weak_is_positive: tuple[bool, ...]
    weak_backbone: str | None
    bank: str | None


class SavedModule(Settings):
    module: str
    is_package: bool
    file: str


class Description(Settings):
    format: int = MODEL_FORMAT
    task: str
    model: dict[str, Any]
    code: list[SavedModule]
    """Of a user's own model."""
    sizes: Sizes
    tiling: TilingConfig | None
    """This and the next three are None for a model that was trained on feature files."""
    encoder: str | None
    precision: Precision | None
    hardware: Hardware | None
    features: dict[str, list[str | float]]
    """What the training features showed of how they were made."""
    placed_share: float
    """Of the training slides, those whose tiles had places in µm."""
    select: SelectConfig | None
    folds: list[SavedFold] = Field(min_length=1)
    files: dict[str, int]
    """Their sizes."""


@dataclass(frozen=True)
class SavedModel:
    folder: AnyPath
    description: Description
    config: ModelConfig

    def entry(self, name: str) -> Entry:
        return Entry(self.folder / name)


def open_model(path: AnyPath) -> SavedModel:
    """Runs the code of a user's own model."""
    folder = path.parent if path.name == INDEX_NAME else path
    description = read_description(folder)
    try:
        config = _config(folder, description)
        for fold in description.folds:
            load_trained(config, description.sizes, folder / fold.weights)
    except (ValueError, KeyError, RuntimeError, SafetensorError) as error:
        raise InputError(
            f"{folder}: the model does not load ({_cause(error)}); copy the folder again, and "
            "install what it was trained with"
        ) from None
    return SavedModel(folder, description, config)


def read_description(folder: AnyPath) -> Description:
    """Of a folder whose files are all there, and whole."""
    index = folder / INDEX_NAME
    if not index.is_file():
        raise InputError(_not_a_model(folder))
    try:
        tree = json.loads(index.read_bytes())
        if tree["format"] > MODEL_FORMAT:
            raise InputError(
                f"{index} is in format {tree['format']}, and this gigamil reads up to "
                f"{MODEL_FORMAT}; upgrade gigamil"
            )
        description = Description.model_validate(tree)
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{index} is damaged ({_cause(error)}); copy the folder again") from None

    def is_whole(name: str) -> bool:
        file = folder / name
        return file.is_file() and file.stat().st_size == description.files[name]

    whole = concurrently(is_whole, description.files, folder)
    if broken := [name for name, is_ in zip(description.files, whole, strict=True) if not is_]:
        raise InputError(
            f"{folder} is damaged: {some_of(broken, 3)} missing or of another size; "
            "copy the whole folder again"
        )
    return description


def _not_a_model(folder: AnyPath) -> str:
    for parent in (folder / "models", folder, folder.parent):
        inside: Iterable[AnyPath] = parent.iterdir() if parent.is_dir() else []
        if models := sorted(str(each) for each in inside if _has_index(each)):
            return f"{folder} is not a model's folder; name one of {some_of(models, 20)}"
    what = f"has no {INDEX_NAME}" if folder.exists() else "does not exist"
    return f"{folder} {what}; name the folder models/MODEL of a finished run"


def _has_index(folder: AnyPath) -> bool:
    try:
        return (folder / INDEX_NAME).is_file()
    except PermissionError:
        return False


def _config(folder: AnyPath, description: Description) -> ModelConfig:
    name = description.model["name"]
    sources = tuple(
        Source(each.module, each.is_package, (path := folder / each.file).read_bytes(), str(path))
        for each in description.code
    )
    kind = carrying(OwnCode(sources), name) if sources else config_class(name)
    return kind.model_validate(description.model)


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
    return f"no {error}" if isinstance(error, KeyError) else " ".join(str(error).split())[:300]
