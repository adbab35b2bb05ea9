"""The rates that no pipeline can pass, and where one worker's time goes. None of it needs Ray."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import simplejpeg
import tifffile
from harness import CORES

from gigamil.data.grid import TilingConfig
from gigamil.data.jpeg import decode_tiles, encode_tile
from gigamil.data.tiling import cut_tiles, survey_slide
from gigamil.distributed.worker import prepare_worker

SECONDS, SAMPLES = 2.0, 64


def codec_rate(path, mpp):
    """Tiles a second on all cores: each pixel decoded once and each tile encoded, in memory."""
    return _together(CORES, _codec_work, path, mpp)


def encoder_rate(path, mpp, name):
    """Tiles a second on all cores, or on one GPU: gigamil's network on pixels that are there."""
    import torch

    return _together(1 if torch.cuda.is_available() else CORES, _encoder_work, path, mpp, name)


def sample_tiles(path, mpp, count):
    """Indices spread over the slide, and their tiles."""
    survey = survey_slide(path, TilingConfig(mpp=mpp), None)
    indices = np.linspace(0, len(survey.cells) - 1, count).astype(int)
    return indices, cut_tiles(path, survey.grid, survey.cells[indices])


def stage_costs(path, mpp, name, most_tiles):
    """Milliseconds a tile of each stage, in one warm worker on the best device."""
    from gigamil.models.feeding import batches_on

    runner, hardware, size = _runner(name)
    config, device = TilingConfig(mpp=mpp), hardware.device
    survey = survey_slide(path, config, None)
    cells = survey.cells[len(survey.cells) // 3 :][:most_tiles]
    cells = cells[: len(cells) // size * size or None]
    tiles = cut_tiles(path, survey.grid, cells, device)
    runner(tiles[:size], device)
    yield "find tissue", _milliseconds(len(survey.cells), survey_slide, path, config, None)
    # The whole slide, so that the reader's cache helps no more than it does in a run.
    whole = path, survey.grid, survey.cells
    for each in dict.fromkeys(["cpu", device]):
        yield f"cut on {each}", _milliseconds(len(survey.cells), cut_tiles, *whole, each)
        yield f"decode on {each} and embed", _milliseconds(len(tiles), runner, tiles, each)
    pixels = list(decode_tiles(tiles))
    yield "JPEG encoding alone", _milliseconds(len(tiles), list, map(encode_tile, pixels))
    yield "JPEG decoding alone", _milliseconds(len(tiles), decode_tiles, tiles)
    batches = list(batches_on(device, tiles, size, "cpu"))
    yield "network alone", _milliseconds(len(batches) * size, _bare, runner, batches)


def _milliseconds(items, function, *args):
    start = time.perf_counter()
    function(*args)
    return 1000 * (time.perf_counter() - start) / items


def _bare(runner, batches):
    return [runner.bare(batch) for batch in batches][-1].cpu()


def _runner(name):
    from gigamil.data.identity import Identities
    from gigamil.data.store import Store
    from gigamil.models.encoder import BATCH_TILES, TileRunner, load_encoder
    from gigamil.models.encoder_files import EncoderConfig, find_encoder
    from gigamil.models.hardware import detect_hardware

    prepare_worker()
    hardware = detect_hardware()
    with tempfile.TemporaryDirectory() as scratch:
        store, identities = Store(Path(scratch)), Identities(Path(scratch, "identities"))
        files = find_encoder(EncoderConfig(name=name), store, identities)
        files.stow()
        runner = TileRunner(load_encoder(files.entry), hardware)
    return runner, hardware, BATCH_TILES[hardware.device]


def _codec_work(path, mpp):
    survey = survey_slide(path, TilingConfig(mpp=mpp), None)
    grid, pixels = survey.grid, decode_tiles(sample_tiles(path, mpp, SAMPLES)[1])
    with tifffile.TiffFile(path) as tiff:
        page, encoded = [page for page in tiff.pages if page.is_tiled][grid.level], []
        side, across = page.tilewidth, -(-page.imagewidth // page.tilewidth)
        count = round(SAMPLES * (grid.span / side) ** 2)
        cells = survey.cells[np.linspace(0, len(survey.cells) - 1, count).astype(int)]
        for column, row in (cells * grid.span + grid.span // 2) // side:
            tiff.filehandle.seek(page.dataoffsets[row * across + column])
            encoded.append(tiff.filehandle.read(page.databytecounts[row * across + column]))
    buffer = np.empty((side, side, 3), np.uint8)

    def work():
        for each in encoded:
            simplejpeg.decode_jpeg(each, buffer=buffer)
        for each in pixels:
            encode_tile(each)

    return work, SAMPLES


def _encoder_work(path, mpp, name):
    from gigamil.models.feeding import batches_on

    runner, hardware, size = _runner(name)
    batches = list(batches_on(hardware.device, sample_tiles(path, mpp, size)[1], size, "cpu"))
    batches *= 16 if hardware.device == "cuda" else 1
    return lambda: _bare(runner, batches), size * len(batches)


def _together(workers, prepare, *args):
    """All at once, since cores share caches and memory."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(workers, context) as pool:
        ready = manager.Barrier(workers, timeout=600)
        rates = [pool.submit(_rate, ready, prepare, *args) for _ in range(workers)]
        return sum(rate.result() for rate in rates)


def _rate(ready, prepare, *args):
    work, items = prepare(*args)
    work()
    ready.wait()
    start, done = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        work()
        done += items
    return done / (time.perf_counter() - start)
