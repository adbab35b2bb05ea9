import copy

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from gigamil.data.errors import InputError
from gigamil.data.identity import Identities
from gigamil.data.jpeg import decode_tiles, encode_tile
from gigamil.data.store import Store
from gigamil.data.synthetic import TEXTURES, draw_texture
from gigamil.models import weak
from gigamil.models.encoder import Encoder, TileRunner, fold_batch_norm, load_encoder
from gigamil.models.encoder_files import EncoderConfig, find_encoder
from gigamil.models.feeding import decode_on_device
from gigamil.models.hardware import Hardware
from gigamil.models.winograd import WinogradConv

CPU = Hardware("cpu", "float32")


@pytest.fixture
def load(tmp_path):
    def load(**settings):
        store = Store(tmp_path / "store")
        files = find_encoder(EncoderConfig(**settings), store, Identities(tmp_path / "memory"))
        files.stow()
        return load_encoder(files.entry)

    return load


def tiles_of(rng, side, each=1):
    return [encode_tile(draw_texture(kind, side, rng)) for kind in TEXTURES for _ in range(each)]


def through_timm(model, tiles):
    config = timm.data.resolve_model_data_config(model) | {"crop_pct": 1}
    prepare = timm.data.create_transform(**config)
    with torch.no_grad():
        return model.eval()(torch.stack([prepare(Image.fromarray(t)) for t in decode_tiles(tiles)]))


def cosine(first, second):
    return torch.cosine_similarity(torch.as_tensor(first), second).min().item()


def test_the_default_encoder_is_imagenet_resnet18(load, rng):
    tiles, encoder = tiles_of(rng, 224), load()
    expected = through_timm(timm.create_model("resnet18.tv_in1k", True, num_classes=0), tiles)
    narrow = TileRunner(copy.deepcopy(encoder), Hardware("cpu", "bfloat16"))
    assert TileRunner(encoder, CPU)(tiles) == pytest.approx(expected.numpy(), abs=1e-3)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in encoder.modules())
    assert cosine(narrow(tiles), expected) > 0.999


@pytest.mark.parametrize("side", [224, 100])
def test_a_feature_does_not_depend_on_its_batch(load, rng, side):
    tiles, encoder = tiles_of(rng, side, 3), load()
    runner = TileRunner(encoder, CPU)
    assert sum(isinstance(module, WinogradConv) for module in encoder.modules()) == 13
    assert (runner(tiles)[:0:-1] == runner(tiles[:0:-1])).all()


def test_the_devices_decoder_gives_the_stored_pixels(rng):
    tiles = tiles_of(rng, 64)
    assert (decode_on_device(tiles, "cpu").numpy() == decode_tiles(tiles)).all()


@pytest.mark.parametrize(
    ("name", "side"), [("test_vit", 160), ("test_vit", 224), ("test_efficientnet", 160)]
)
def test_local_weights_with_their_own_normalisation(load, tmp_path, rng, name, side):
    model, tiles = timm.create_model(name), tiles_of(rng, side, 4)
    torch.save(
        {"state_dict": {f"module.{k}": v for k, v in model.state_dict().items()}},
        tmp_path / "w.pth",
    )
    model.reset_classifier(0)
    runner = TileRunner(load(name=name, weights=tmp_path / "w.pth"), CPU)
    assert cosine(runner(tiles), through_timm(model, tiles)) > 0.9999
    assert (runner(tiles)[9:10] == runner(tiles[9:10])).all()
    with pytest.raises(InputError, match="does not load"):
        load(name="test_resnet", weights=tmp_path / "w.pth")


def test_a_transformers_checkpoint_gives_its_class_token(load, tmp_path, rng):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.ViTConfig(image_size=64, intermediate_size=16, **sizes)
    model, tiles = transformers.ViTForImageClassification(config).eval(), tiles_of(rng, 64)
    processor = transformers.ViTImageProcessor(size=64, image_mean=[0.7, 0.5, 0.6])
    for part in (model, processor):
        part.save_pretrained(tmp_path / "vit")
    inputs = processor(list(decode_tiles(tiles)), return_tensors="pt")
    expected = model.vit(**inputs).last_hidden_state[:, 0].detach().numpy()
    assert TileRunner(load(weights=tmp_path / "vit"), CPU)(tiles) == pytest.approx(
        expected, abs=1e-4
    )


def test_an_unknown_name(load):
    with pytest.raises(InputError, match="timm has no model 'resnet19'"):
        load(name="resnet19")


def test_batch_norm_stays_where_folding_would_be_wrong(rng):
    class Forked(torch.nn.Sequential):
        def forward(self, images):
            convolved = self[0](images)
            return (convolved + self[1](convolved)).mean((2, 3))

    encoder = Encoder(
        Forked(torch.nn.Conv2d(3, 4, 1), torch.nn.BatchNorm2d(4)), [0] * 3, [1] * 3, None
    )
    encoder.network[1].running_mean += 1
    pixels = torch.rand(1, 3, 8, 8)
    expected = encoder.eval()(pixels)
    fold_batch_norm(encoder)
    assert torch.equal(encoder(pixels), expected)


@pytest.mark.parametrize("method", ["probe", "finetune"])
def test_the_weak_classifier_tells_new_patches_apart(load, rng, method):
    training, unseen, labels = tiles_of(rng, 64, 5), tiles_of(rng, 64, 5), np.repeat([0, 1, 2], 5)
    encoder = load()
    if method == "probe":
        runner = TileRunner(encoder, CPU)
        logits = weak.probe_logits(runner(unseen), weak.fit_probe(runner(training), labels))
    else:
        weights = weak.finetune(load(), training, labels, 2, "cpu")
        assert (
            weights["encoder.network.conv1.weight"] != encoder.network.conv1.weight.data.numpy()
        ).any()
        weak.restore_finetuned(encoder, weights)
        logits = TileRunner(encoder, CPU, weak.linear_head(weights))(unseen)
    assert np.mean(logits.argmax(axis=1) == labels) > 0.9


def test_scores_are_the_log_odds_of_the_summed_probability():
    logits, is_positive = np.log([[0.2, 0.5, 0.3]]), np.array([True, False, True])
    assert weak.log_odds(logits, is_positive) == pytest.approx([0], abs=1e-6)
    saturated = weak.log_odds(np.array([[900.0, 0, 0], [901.0, 0, 0]]), is_positive)
    assert saturated.tolist() == [900, 901]
