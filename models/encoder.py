"""timm and Hugging Face encoders, from RGB bytes to features."""

import inspect
import json
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from gigamil.data.errors import InputError
from gigamil.data.store import Entry
from gigamil.models.encoder_files import CONFIG, PICKLED, PREPROCESSOR, SAFETENSORS
from gigamil.models.feeding import batches_on
from gigamil.models.hardware import Hardware
from gigamil.models.winograd import use_winograd

# Small batches stay in a core's cache. On a GPU, larger ones would pad too much of each piece.
BATCH_TILES = {"cpu": 8, "cuda": 128}


class Encoder(nn.Module):
    """[B, 3, H, W] in 0..255 to [B, width], with the network's own normalisation."""

    mean: Tensor
    std: Tensor

    def __init__(
        self, network: nn.Module, mean: Sequence[float], std: Sequence[float], side: int | None
    ) -> None:
        """`side`: the only image size that the network takes, if it has one."""
        super().__init__()
        self.network, self.side = network, side
        self.register_buffer("mean", 255 * torch.tensor(mean).view(1, 3, 1, 1), persistent=False)
        self.register_buffer("std", 255 * torch.tensor(std).view(1, 3, 1, 1), persistent=False)

    def forward(self, pixels_BCHW: Tensor) -> Tensor:
        images = (pixels_BCHW - self.mean) / self.std
        if self.side and images.shape[-1] != self.side:
            images = nn.functional.interpolate(images, self.side, mode="bicubic", antialias=True)
        features = self.network(images.to(next(self.network.parameters()).dtype)).float()
        # A network without pooling gives tokens, of which the first is the class token.
        return features[:, 0] if features.ndim == 3 else features.flatten(1)


class _TransformersNetwork(nn.Module):
    def __init__(self, model: Any, has_pooler: bool) -> None:
        super().__init__()
        self.model, self.has_pooler = model, has_pooler

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(pixel_values=images)
        pooled = output.get("pooler_output") if self.has_pooler else None
        if pooled is None and output.last_hidden_state.ndim == 4:
            return output.last_hidden_state.mean((2, 3))
        return output.last_hidden_state if pooled is None else pooled


def load_encoder(entry: Entry) -> Encoder:
    settings, folder = entry.record(), entry.folder
    assert isinstance(folder, Path), "the libraries read only local files"
    architecture = json.loads((folder / CONFIG).read_bytes())
    load = _load_timm if "architecture" in architecture else _load_transformers
    try:
        network, mean, std, side = load(folder, architecture, settings["args"])
    except (
        *(RuntimeError, ValueError, TypeError, OSError, AttributeError, KeyError),
        *(pickle.UnpicklingError, safetensors.SafetensorError),
    ) as error:
        raise InputError(
            f"encoder: '{settings['name']}' does not load ({' '.join(str(error).split())[:300]}); "
            "check encoder.name, encoder.weights and encoder.args"
        ) from None
    return Encoder(network, settings["mean"] or mean, settings["std"] or std, side).eval()


Loaded = tuple[nn.Module, Sequence[float], Sequence[float], int | None]


def _load_timm(folder: Path, architecture: dict[str, Any], args: dict[str, Any]) -> Loaded:
    import timm

    args = {"num_classes": 0, **architecture.get("model_args", {}), **args}
    for name, value in args.items():
        if name.endswith("_layer") and isinstance(value, str):
            args[name] = getattr(timm.layers, value, None) or getattr(nn, value, value)
    network: Any = timm.create_model(architecture["architecture"], **args)
    if (folder / SAFETENSORS).exists():
        state: Any = safetensors.torch.load((folder / SAFETENSORS).read_bytes())
    else:
        with (folder / PICKLED).open("rb") as file:
            state = torch.load(file, map_location="cpu", weights_only=True)
    state = timm.models.clean_state_dict(state.get("state_dict", state.get("model", state)))
    # timm's own renaming of the authors' checkpoints, and resizing of position codes.
    if adapt := getattr(inspect.getmodule(network), "checkpoint_filter_fn", None):
        state = adapt(state, network)
    missing, unused = network.load_state_dict(state, strict=False)
    # A stray weight outside the classifier means another architecture, and wrong features.
    heads = network.pretrained_cfg.get("classifier") or ()
    if wrong := missing + [name for name in unused if not name.startswith(heads)]:
        raise ValueError(f"{len(wrong)} weights do not fit, such as {wrong[0]}")
    preset = network.pretrained_cfg | architecture.get("pretrained_cfg", architecture)
    side = args.get("img_size", preset["input_size"][-1])
    is_fixed = network.pretrained_cfg.get("fixed_input_size") and not args.get("dynamic_img_size")
    return network, preset["mean"], preset["std"], side if is_fixed else None


def _load_transformers(folder: Path, architecture: dict[str, Any], args: dict[str, Any]) -> Loaded:
    import transformers

    model, report = transformers.AutoModel.from_pretrained(
        str(folder), output_loading_info=True, trust_remote_code=False, dtype=torch.float32, **args
    )
    if wrong := [name for name in report["missing_keys"] if "pooler" not in name]:
        raise ValueError(f"{len(wrong)} weights are missing, such as {wrong[0]}")
    model = getattr(model, "vision_model", model)
    preset = json.loads((folder / PREPROCESSOR).read_bytes())
    mean, std = (0.0,) * 3, (1.0,) * 3
    if preset.get("do_normalize", True):
        processor = transformers.AutoImageProcessor.from_pretrained(str(folder))
        mean, std = processor.image_mean, processor.image_std
    # DINOv2 interpolates its position code, and records a size that it is seldom used at.
    is_fixed = hasattr(model.config, "patch_size") and "dino" not in model.config.model_type
    # A pooler that the checkpoint lacks would be a random projection.
    network = _TransformersNetwork(model, has_pooler=not report["missing_keys"])
    return network, mean, std, model.config.image_size if is_fixed else None


class TileRunner:
    """Runs a network over JPEG tiles as fast as the hardware allows. It takes the network over."""

    def __init__(self, encoder: Encoder, hardware: Hardware, head: nn.Module | None = None) -> None:
        self._device = hardware.device
        fold_batch_norm(encoder.eval())
        encoder.network.to(getattr(torch, hardware.precision))
        self._model = nn.Sequential(encoder, head or nn.Identity()).to(self._device)
        self._model.to(memory_format=torch.channels_last)
        if (hardware.device, hardware.precision) == ("cpu", "float32"):
            use_winograd(encoder)

    @torch.inference_mode()
    def __call__(self, tiles: Sequence[bytes], decoder: str = "cpu") -> np.ndarray:
        """`decoder`: "cuda" for nvJPEG, whose pixels can differ from libjpeg's by rounding."""
        batches = batches_on(self._device, tiles, BATCH_TILES[self._device], decoder)
        # Nothing waits for the device until the one copy back.
        outputs = torch.cat([self._model(pixels_BCHW) for pixels_BCHW in batches])
        return outputs[: len(tiles)].cpu().numpy()

    @torch.inference_mode()
    def bare(self, pixels_BCHW: Tensor) -> Tensor:
        """The network alone, on pixels that are on its device: the ceiling of its rate."""
        return self._model(pixels_BCHW)


def fold_batch_norm(encoder: Encoder) -> None:
    """Merges each batch norm into the convolution that it was seen to follow directly."""
    follows: dict[str, tuple[nn.Conv2d, nn.BatchNorm2d]] = {}
    made_by: dict[int, tuple[nn.Conv2d, Tensor]] = {}
    names = {module: name for name, module in encoder.named_modules()}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.Conv2d):
            made_by[id(output)] = module, output
        elif isinstance(module, nn.BatchNorm2d) and id(inputs[0]) in made_by:
            follows[names[module]] = made_by[id(inputs[0])][0], module

    plain = [m for m in names if type(m) is nn.Conv2d or isinstance(m, nn.BatchNorm2d)]
    if not any(isinstance(module, nn.BatchNorm2d) for module in plain):
        return
    hooks = [module.register_forward_hook(watch) for module in plain]
    probe = torch.rand(1, 3, 96, 96, generator=torch.Generator().manual_seed(0)) * 255
    with torch.no_grad():
        expected = encoder(probe)
        for hook in hooks:
            hook.remove()
        for name, (conv, norm) in follows.items():
            encoder.set_submodule(names[conv], nn.utils.fuse_conv_bn_eval(conv, norm))
            # timm's norms may have the activation inside.
            encoder.set_submodule(name, getattr(norm, "act", nn.Identity()))
        if not (encoder(probe) - expected).norm() <= 1e-3 * expected.norm():
            # Something else reads a convolution's output too.
            for name, (conv, norm) in follows.items():
                encoder.set_submodule(names[conv], conv)
                encoder.set_submodule(name, norm)
