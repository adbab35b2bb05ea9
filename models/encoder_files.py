"""Finds an encoder's files on the model hub or on disk, and copies them into the store."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from gigamil.data.errors import InputError
from gigamil.data.identity import Identities
from gigamil.data.paths import AnyPath
from gigamil.data.settings import Location, Settings
from gigamil.data.store import Entry, Store, copy_whole, write_json

CONFIG, PREPROCESSOR = "config.json", "preprocessor_config.json"
SAFETENSORS, PICKLED = "model.safetensors", "pytorch_model.bin"
SHARD_INDEX = "model.safetensors.index.json"


def _typed(value: Any) -> Any:
    """Config values arrive as text, and no schema says what the network's arguments are."""
    if isinstance(value, list):
        return [_typed(item) for item in value]
    try:
        return json.loads(value.lower())
    except (AttributeError, ValueError):
        return value


class EncoderConfig(Settings):
    name: str = "resnet18.tv_in1k"
    """A timm name, or a Hugging Face repository of a timm or transformers model. Code in a
    repository is never run."""
    weights: Location | None = None
    """A checkpoint file for the timm model `name`, or a folder in the hub's layout."""
    args: dict[str, Annotated[Any, BeforeValidator(_typed)]] = Field(default_factory=dict)
    """Passed to the network, as in `{img_size: 224, init_values: 1e-5}`."""
    mean: tuple[float, float, float] | None = None
    """For local weights that were trained with another normalisation than the encoder's own."""
    std: tuple[float, float, float] | None = None
    """As `mean`."""
    precision: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """`auto` takes half precision where the hardware has it."""


@dataclass(frozen=True)
class EncoderFiles:
    """A folder in the hub's layout, so that workers and saved models never need the hub."""

    entry: Entry
    config: EncoderConfig
    files: dict[str, AnyPath]
    architecture: dict[str, Any]

    def stow(self) -> None:
        if self.entry.exists():
            return
        for name, path in self.files.items():
            copy_whole(path, self.entry.folder / name)
        write_json(self.entry.folder / CONFIG, self.architecture)
        self.entry.commit(**self.config.model_dump(include={"name", "args", "mean", "std"}))


def find_encoder(config: EncoderConfig, store: Store, identities: Identities) -> EncoderFiles:
    local = config.weights
    if local and not local.exists():
        raise InputError(f"encoder.weights: {local} does not exist")
    if local and local.is_file():
        files = {SAFETENSORS if local.suffix == ".safetensors" else PICKLED: local}
        architecture = _timm_architecture(config.name)
    elif local:
        files, architecture = _gather(
            lambda name: local / name if (local / name).is_file() else None, str(local)
        )
    else:
        repository = _repository(config.name)
        files, architecture = _gather(lambda name: _download(repository, name), repository)
    entry = store.entry(
        "encoders",
        files={name: identities.whole(path) for name, path in files.items()},
        architecture=architecture,
        **config.model_dump(include={"args", "mean", "std"}),
    )
    return EncoderFiles(entry, config, files, architecture)


def _gather(
    fetch: Callable[[str], AnyPath | None], where: str
) -> tuple[dict[str, AnyPath], dict[str, Any]]:
    def needed(*names: str) -> dict[str, AnyPath]:
        for name in names:
            if path := fetch(name):
                return {name: path}
        raise InputError(f"encoder: {where} has no {names[0]}, so it is no timm or hub encoder")

    architecture = json.loads(needed(CONFIG)[CONFIG].read_bytes())
    files = needed(SAFETENSORS, SHARD_INDEX, PICKLED)
    if SHARD_INDEX in files:
        for shard in set(json.loads(files[SHARD_INDEX].read_bytes())["weight_map"].values()):
            files |= needed(Path(shard).name)
    if "architecture" not in architecture:
        files |= needed(PREPROCESSOR)
    return files, architecture


def _repository(name: str) -> str:
    name = name.removeprefix("hf-hub:").removeprefix("hf_hub:")
    if "/" in name:
        return name
    if "." not in name:
        name += "." + _timm_architecture(name)["pretrained_cfg"].get("tag", "")
    return f"timm/{name}"


def _timm_architecture(name: str) -> dict[str, Any]:
    import timm

    try:
        preset = timm.get_pretrained_cfg(name)
    except RuntimeError:
        preset = None
    if preset is None:
        raise InputError(f"encoder.name: timm has no model '{name}'; see timm.list_models()")
    settings = preset.to_dict(remove_source=True)
    return {"architecture": name.partition(".")[0], "pretrained_cfg": settings}


def _download(repository: str, name: str) -> AnyPath | None:
    """From the cache if it is there: a run does not change because the hub did."""
    import huggingface_hub as hub

    try:
        cached = hub.try_to_load_from_cache(repository, name)
        if cached is not None:
            return Path(cached) if isinstance(cached, str) else None
        return Path(hub.hf_hub_download(repository, name))
    except hub.errors.RemoteEntryNotFoundError:
        return None
    except (OSError, ValueError, hub.errors.HfHubHTTPError) as error:
        raise InputError(
            f"encoder: cannot get '{repository}' from the model hub ({type(error).__name__}); "
            "check the name and your access (HF_TOKEN), or give encoder.weights"
        ) from None
