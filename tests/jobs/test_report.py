"""The report of whole runs, in a real browser. Work is done in process."""

import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import simplejpeg
import tifffile

from gigamil.data.errors import SlideError
from gigamil.data.features import read_bag
from gigamil.distributed.cluster import Cluster
from gigamil.jobs import run
from gigamil.jobs.clean import clean
from gigamil.models.mil import MODEL_CONFIGS, Sizes
from gigamil.models.trained import judge, load_trained
from support.browser import browser_page
from support.cohorts import (
    SMALL_DGR,
    SMALL_TOD,
    feature_cohort,
    read_table,
    slide_cohort,
    write_table,
)

MARKUP, MATH = "<img src=x onerror=alert(1)>", "_$\\frac{a$ 癌 {x}"
SIZES = "all => all.map(each => each.naturalWidth ?? each.getBoundingClientRect().height)"


def mislabel(config, names=None):
    """So that no model can be right about every slide."""
    table = Path(config["cohort"]["table"])
    rows = read_table(table)
    rows[0]["label"], rows[1]["label"] = rows[1]["label"], rows[0]["label"]
    for each in rows:
        each["label"] = (names or {}).get(each["label"], each["label"])
        each["patient_id"] += MARKUP
    write_table(table, [*rows, rows[0] | {"slide_id": MARKUP, "label": ""}])


def top_tiles(config, mistake):
    folder = Path(config["output"], "attention", mistake["top_tiles"])
    return folder, json.loads((folder / "result.json").read_text())["tiles"]


@pytest.fixture
def features(tmp_path, without_ray):
    config = feature_cohort(tmp_path, 16) | {"train": {"epochs": 1}}
    mislabel(config)
    return config


@pytest.fixture
def slides(tmp_path, without_ray, monkeypatch):
    monkeypatch.delattr(Cluster, "start")
    config = slide_cohort(tmp_path, 8) | {"train": {"epochs": 1}, "name": f"</title>{MARKUP}"}
    config["weak"] |= {"method": "probe"}
    config["task"]["positive"] = MATH
    mislabel(config, {"normal": MARKUP, "tumor": MATH})
    return config


def assert_pictures_are_the_slides(config, mistakes):
    assert mistakes
    for mistake in mistakes:
        pixels = tifffile.imread(Path(config["cohort"]["slides"], f"{mistake['slide_id']}.svs"))
        folder, tiles = top_tiles(config, mistake)
        assert len(tiles) == 6
        for place, tile in enumerate(tiles):
            (x, y), shown = tile["place"], (folder / f"{place}.jpg").read_bytes()
            gap = simplejpeg.decode_jpeg(shown) - pixels[y : y + 64, x : x + 64].astype(float)
            assert np.abs(gap).mean() < 8
            assert tile["at"] == [(x + 32) / 512, (y + 32) / 512]


def test_the_page_works_offline_and_shows_names_as_text(slides):
    slides["models"] = [SMALL_DGR | {"id": "_first"}]
    summary, folder = run(slides).summary, Path(slides["output"], "results")
    assert_pictures_are_the_slides(slides, summary["mistakes"]["_first"])
    address, requests, complaints = (folder / "report.html").as_uri(), [], []
    with browser_page() as page:
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(complaint))
        page.goto(address)
        assert [url for url in requests if not url.startswith("data:")] == [address]
        assert not complaints and page.title() == slides["name"]
        assert page.locator("section").first.get_attribute("id") == "model-comparison"
        heights, widths = (page.locator(each).evaluate_all(SIZES) for each in (".plot svg", "img"))
        assert len(heights) == 6 and min(heights) > 80
        assert len(widths) == 8 + 7 * len(summary["mistakes"]["_first"]) and min(widths) >= 64
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert {MARKUP, MATH} <= set(page.locator("#confusion text").all_text_contents())
        assert "_first" in page.locator("#calibration text").all_text_contents()
        assert MARKUP in page.locator("#left-out td").all_text_contents()
        assert MARKUP in page.locator("article").first.inner_text()
    figure = ElementTree.parse(folder / "figures" / "confusion.svg")
    assert MATH in [each.text for each in figure.findall(".//{*}text")]
    (row,), auc = read_table(folder / "table.csv"), summary["models"]["_first"]["metrics"]["auc"]
    assert [float(row[f"auc{end}"]) for end in ("", "_low", "_high")] == [
        auc["mean"],
        *auc["interval"],
    ]
    assert f"\\_first & {auc['mean']:.3f} (" in (folder / "table.tex").read_text()


def test_selected_tiles_are_cut_again_where_no_tars_are_kept(slides):
    slides["tiling"]["keep"] = False
    summary = run(slides | {"models": [SMALL_TOD]}).summary
    assert_pictures_are_the_slides(slides, summary["mistakes"]["tod_mil"])
    assert not list(Path(slides["output"]).rglob("*.tar"))


def test_top_tiles_are_the_models_own_and_a_rerun_loses_nothing(features, monkeypatch, capsys):
    first, out = run(features), Path(features["output"])
    mistake = first.summary["mistakes"]["dgr_mil"][0]
    folder = out / "models" / "dgr_mil"
    saved = json.loads((folder / "model.json").read_text())
    weights = folder / saved["folds"][mistake["fold"]]["weights"]
    model = load_trained(
        MODEL_CONFIGS["dgr_mil"](**saved["model"]), Sizes(**saved["sizes"]), weights
    )
    bag = read_bag(Path(features["cohort"]["features"], f"{mistake['slide_id']}.h5"))
    best = np.argsort(-judge(model, bag).attention_QN[0])[:6]
    assert [tile["place"] for tile in top_tiles(features, mistake)[1]] == bag.coords[best].tolist()

    (out / "mlflow.db").touch()
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "gigamil.jobs.report.figures", None)
        assert run(features).seconds == {}
    clean(str(out), remove=False)
    assert "Every result is in use" in capsys.readouterr().out
    roc = out / "results" / "figures" / "roc.svg"
    drawn = roc.read_bytes()
    roc.unlink()
    again = run(features)
    assert again.seconds == {} and roc.read_bytes() == drawn
    assert again.summary["seconds"] == first.seconds and {"train", "explain"} <= set(first.seconds)

    roc.with_name("mine.svg").touch()
    run(features | {"task": {"type": "survival", "event": "event"}})
    names = {path.stem for path in roc.parent.iterdir()}
    assert names == {"mine", "comparison", "kaplan_meier", "calibration", "learning"}


def test_a_slide_that_can_no_longer_be_read_stays_in_the_results(features, monkeypatch):
    def fail_on_gpu_work(cluster, works, gpu=False):
        return ((n, SlideError("gone") if gpu else work()) for n, work in enumerate(works))

    monkeypatch.setattr(Cluster, "run", fail_on_gpu_work)
    assert list(run(features).left_out) == [MARKUP]
    assert "tiles could not be read" in Path(features["output"], "results/report.html").read_text()


def test_mean_pooling_has_no_top_tiles(features):
    run(features | {"models": ["mean_pool"]})
    report = Path(features["output"], "results/report.html").read_text()
    assert "weighs all of its tiles alike" in report and "Tile 1" not in report
