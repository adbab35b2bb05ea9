"""Each recipe on a stand-in that is laid out as the real download is."""

import json
import signal
import uuid
from collections import Counter
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tifffile
import timm
from PIL import Image

from gigamil.data.synthetic import write_svs
from gigamil.jobs import cli
from gigamil.jobs.config import load_config
from gigamil.jobs.recipes import prepare
from gigamil.models import encoder_files
from support.cohorts import write_table

RECIPES = sorted(path.stem for path in Path(prepare.__file__).parent.glob("*.yaml"))
TISSUES = ("ADI", "BACK", "DEB", "LYM", "MUC", "MUS", "NORM", "STR", "TUM")
OUTLINE = """<?xml version="1.0"?>
<ASAP_Annotations><Annotations>
<Annotation Name="Annotation 0" Type="Polygon" PartOfGroup="Tumor"><Coordinates>
<Coordinate Order="0" X="0" Y="0"/><Coordinate Order="1" X="400" Y="0"/>
<Coordinate Order="2" X="0" Y="400"/></Coordinates></Annotation>
</Annotations></ASAP_Annotations>"""


def pixels(number):
    return np.full((512, 512, 3), (200, 5 * number, 180), np.uint8)


def camelyon16(folder):
    rows = [(f"{kind}_{n:03}", kind) for kind in ("normal", "tumor") for n in range(1, 5)]
    rows += [("test_001", "tumor"), ("test_002", "normal")]
    for name in ("images", "masks", "annotations", "evaluation"):
        (folder / name).mkdir()
    for number, (name, kind) in enumerate(rows):
        for path in (f"images/{name}.tif", f"masks/{name}_mask.tif"):
            scale = {"resolution": (1e4 / 0.243,) * 2, "resolutionunit": "CENTIMETER"}
            tifffile.imwrite(
                folder / path, pixels(number), tile=(256, 256), compression="jpeg", **scale
            )
        if kind == "tumor":
            (folder / "annotations" / f"{name}.xml").write_text(OUTLINE)
    sizes = {"normal": "negative", "tumor": "micro"}
    table = [{"image": f"{n}.tif", "type": k, "class": sizes[k], "center": 0} for n, k in rows]
    write_table(folder / "evaluation" / "reference.csv", table)


def tcga(folder, kinds):
    book = openpyxl.Workbook()
    book.active.title = "TCGA-CDR"
    for sheet in (book.active, book.create_sheet("ExtraEndpoints")):
        sheet.append([None, "bcr_patient_barcode", "type", "OS", "OS.time"])
    book.active.append([0, "TCGA-OR-0000", "ACC", "#N/A", "#N/A"])
    for number in range(16):
        patient = f"TCGA-A{number % 3}-{1000 + number}"
        book.active.append([number, patient, kinds[number % len(kinds)], number % 2, 50 + number])
        for part in ("01Z-00-DX1", "01A-01-TS1")[: 1 if number else 2]:
            download = folder / "slides" / str(uuid.uuid4())
            download.mkdir(parents=True)
            write_svs(download / f"{patient}-{part}.{uuid.uuid4()}.svs", pixels(number), 0.25)
    book.save(folder / "TCGA-CDR-SupplementalTableS1.xlsx")


def tcga_coad(folder):
    tcga(folder, ["COAD"])
    for tissue in TISSUES:
        (patches := folder / "NCT-CRC-HE-100K" / tissue).mkdir(parents=True)
        for number in range(90):
            Image.new("RGB", (8, 8)).save(patches / f"{tissue}-AAAA{number:04}.tif")


STAND_INS = {
    "camelyon16": (camelyon16, "10 slides of 10 patients", "6 train, 2 val, 2 test"),
    "tcga-coad": (tcga_coad, "16 slides of 16 patients", "8 events, 8 censored"),
    "tcga-nsclc": (lambda folder: tcga(folder, ["LUAD", "LUSC"]), "LUAD: 8 slides", "LUSC: 8"),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    made = {dataset: tmp_path_factory.mktemp(dataset) for dataset in STAND_INS}
    for dataset, folder in made.items():
        STAND_INS[dataset][0](folder)
        assert prepare.main([dataset, str(folder)]) == 0
    return made


@pytest.fixture
def no_hub(tmp_path, monkeypatch):
    def download(repository, name):
        assert repository.removeprefix("timm/") in timm.list_pretrained()
        (tmp_path / name).write_text(json.dumps({"architecture": repository}))
        return tmp_path / name

    monkeypatch.setattr(encoder_files, "_download", download)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_passes_check(folders, no_hub, capsys, recipe):
    (dataset,) = (name for name in STAND_INS if recipe.startswith(name))
    path = folders[dataset] / f"{recipe}.yaml"
    status, said = cli.main(["check", str(path)]), "".join(capsys.readouterr())
    assert status == 0, said
    assert all(line in said for line in STAND_INS[dataset][1:]), said
    config = load_config(path)
    for model in config.models:
        train = model.training(config.train).model_dump()
        assert train.items() >= (model.recipe | {"standardise": False, "average_epochs": 0}).items()


def test_the_patch_budgets_are_even_and_nested(folders):
    few, many = (
        {path.name for path in (folders["tcga-coad"] / f"nct-crc-{budget}").glob("*/*")}
        for budget in (80, 800)
    )
    assert (len(few), len(many)) == (80, 800) and few < many
    assert sorted(Counter(name.split("-")[0] for name in few).values()) == [8] + [9] * 8


def test_an_edited_recipe_is_kept(tmp_path):
    camelyon16(tmp_path)
    (edited := prepare.prepare("camelyon16", tmp_path)[0]).write_text("mine")
    prepare.prepare("camelyon16", tmp_path)
    assert edited.read_text() == "mine"


@pytest.mark.parametrize(
    ("dataset", "missing"),
    [("camelyon16", "reference.csv"), ("tcga-coad", "NCT-CRC-HE-100K"), ("tcga-nsclc", "slides")],
)
def test_a_missing_download_is_named(tmp_path, capsys, dataset, missing):
    assert prepare.main([dataset, str(tmp_path)]) == 2
    assert missing in capsys.readouterr().err and not any(tmp_path.iterdir())
