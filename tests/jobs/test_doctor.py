import pytest

from gigamil.data import tiling
from gigamil.jobs import doctor, doctor_models, doctor_slides
from gigamil.jobs.cli import main
from gigamil.models import feeding, search, winograd
from gigamil.models.hardware import Hardware


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    for module in (doctor_models, doctor_slides):
        monkeypatch.setattr(module, "rate_of", lambda work, items: 1.0)


def test_a_sound_machine_passes(capsys):
    assert main(["doctor"]) == 0
    lines = capsys.readouterr().out.splitlines()
    for name in ("corrupt slide", "JPEG decoding", "resnet18", "FAISS", "tod_mil", "dgr_mil"):
        assert any(line.startswith("ok") and name in line for line in lines)


def test_a_check_that_fails_does_not_stop_the_others(monkeypatch, capsys):
    checks = [("first", lambda: 1 / 0), ("second", lambda: doctor_slides.Finding(True, "", ""))]
    monkeypatch.setattr(doctor, "_checks", lambda hardware: checks)
    assert main(["doctor"]) == 1
    first, second = capsys.readouterr().out.splitlines()[-4:-2]
    assert first.split()[:3] == ["WRONG", "first", "ZeroDivisionError:"]
    assert second.split() == ["ok", "second"]


def test_tiles_one_pixel_off_are_noticed(monkeypatch):
    real = tiling.resize_tile
    monkeypatch.setattr(tiling, "resize_tile", lambda pixels, size: real(pixels[1:, 1:], size))
    assert not doctor_slides.tiling("cpu").right


def test_swapped_colours_are_noticed(monkeypatch):
    real = feeding.decode_on_host
    monkeypatch.setattr(feeding, "decode_on_host", lambda *args: real(*args).flip(-1))
    assert doctor_models.decoding("cpu", "cpu").right is False


def test_a_wrong_convolution_is_noticed(monkeypatch):
    real = winograd.WinogradConv.forward
    monkeypatch.setattr(winograd.WinogradConv, "forward", lambda *args: real(*args) * 0.9)
    assert doctor_models.encoding("resnet18", Hardware("cpu", "float32")).right is False


def test_a_search_that_skips_rows_is_noticed(monkeypatch):
    real = search.propose
    monkeypatch.setattr(search, "propose", lambda q, base, count: real(q, base[:-500], count))
    assert doctor_models.searching().right is False
