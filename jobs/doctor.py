"""`gigamil doctor`: what this machine has, and whether its fast paths give right answers."""

import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata

import faiss
import torch

from gigamil.data.isolation import isolated
from gigamil.distributed.worker import prepare_worker
from gigamil.jobs import doctor_models, doctor_slides
from gigamil.jobs.doctor_slides import Finding
from gigamil.models.hardware import Hardware, detect_hardware
from gigamil.models.mil import DEFAULT_MODELS

# A library may be installed under any of its names.
LIBRARIES = (
    *("torch", "torchvision", "timm", "cucim-cu13", "cucim-cu12", "openslide-bin"),
    *("faiss-cpu", "faiss-gpu", "ray", "deepspeed", "mlflow"),
)
# On a CPU the larger ones would take minutes, and run no other code.
ENCODERS = {"cpu": ["resnet18"], "cuda": ["resnet18", "resnet50", "vit_base_patch16_224"]}
_VERDICTS = {True: "ok", False: "WRONG", None: "unused"}


def examine() -> bool:
    """Prints each check as it ends. False if any gave a wrong answer, or failed."""
    hardware = detect_hardware()
    prepare_worker()
    faiss.omp_set_num_threads(1)
    print(*_description(hardware), "", "Rates are one worker's, which has one core.", sep="\n")
    wrong = 0
    for name, check in _checks(hardware):
        try:
            finding = check()
        except Exception as error:  # Whatever it was, the other checks still have their say.
            cause = str(error).partition("\n")[0]
            finding = Finding(False, "", f"{type(error).__name__}: {cause}")
        wrong += finding.right is False
        verdict = _VERDICTS[finding.right]
        print(f"{verdict:<7}{name:<38}{finding.rate:>18}  {finding.agreement}", flush=True)
    print(f"\nWrong or failed: {wrong}." if wrong else "\nEvery fast path gave the right answer.")
    return not wrong


def _checks(hardware: Hardware) -> Iterator[tuple[str, Callable[[], Finding]]]:
    device = hardware.device
    for each in dict.fromkeys(["cpu", device]):
        # In the reader's own process, as in a run: a crash is then a finding.
        yield f"slide to tiles, cuCIM on {each}", partial(isolated, doctor_slides.tiling, each)
        yield f"corrupt slide on {each}", partial(isolated, doctor_slides.corruption, each)
        yield f"JPEG decoding on {each}", partial(doctor_models.decoding, device, each)
    for name in ENCODERS[device]:
        yield f"{name} in {hardware.precision}", partial(doctor_models.encoding, name, hardware)
    yield f"FAISS on {'cuda' if faiss.get_num_gpus() else 'cpu'}", doctor_models.searching
    for name in DEFAULT_MODELS:
        yield f"{name} training on {device}", partial(doctor_models.training, name, device)


def _description(hardware: Hardware) -> Iterator[str]:
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    yield f"System     {platform.system()} {platform.machine()}, Python {platform.python_version()}"
    vectors = torch.backends.cpu.get_cpu_capability()
    yield f"CPU        {os.cpu_count()} cores, {vectors}, {memory / 1e9:.0f} GB"
    gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    listed = ", ".join(f"{gpu.name} ({gpu.total_memory / 1e9:.0f} GB)" for gpu in gpus)
    yield f"GPU        {listed or 'none'}"
    yield f"Encoders   run on {hardware.device} in {hardware.precision}"
    yield f"Libraries  {', '.join(_installed())}"
    if gpus and not faiss.get_num_gpus():
        yield "           FAISS has no GPU support here; `make install-gpu` adds it"


def _installed() -> Iterator[str]:
    for name in LIBRARIES:
        try:
            yield f"{name} {metadata.version(name)}"
        except metadata.PackageNotFoundError:
            continue
