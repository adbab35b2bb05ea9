"""MLflow's own UI in a real browser, from a server started by the command that a run prints."""

import os
from contextlib import contextmanager

from playwright.sync_api import expect
from pytest import approx

from gigamil.jobs import run
from gigamil.jobs.config import load_config
from gigamil.jobs.tracking import tracking
from support.browser import browser_page
from support.cohorts import SMALL_DGR, SMALL_TOD, feature_cohort
from support.servers import await_answer, process
from support.tracked import train_here

PATIENCE_MS = 120_000


@contextmanager
def dashboard(config, folder):
    """Does as the closing lines say, in a shell whose PATH is a new terminal's."""
    with tracking(load_config(config), print) as tracker:
        _, command, _, address = map(str.strip, tracker.how_to_open().splitlines())
    folder.mkdir()
    log = folder.with_suffix(".log")
    with process(["sh", "-c", command], log, cwd=folder, env=os.environ) as server:
        await_answer(server, address.partition("#")[0] + "health", log)
        yield address


def test_the_printed_command_and_address_show_a_row_per_model(tmp_path, monkeypatch):
    train_here(monkeypatch)
    config = feature_cohort(tmp_path) | {
        "name": "lymph nodes",
        "output": str(tmp_path / "Zoë's run #1 (100%?) $HOME"),
        "models": [SMALL_TOD, SMALL_DGR],
        "select": {"super_patch": 4},
        "sweep": {"select.top_k": [3, 5]},
    }
    summary = run(config).summary
    monkeypatch.setenv("PATH", os.defpath)
    with dashboard(config, tmp_path / "elsewhere") as address, browser_page(1900) as page:
        page.set_default_timeout(PATIENCE_MS)
        expect.set_options(timeout=PATIENCE_MS)
        asked = []
        page.on("request", lambda request: asked.append(request.url))
        page.goto(address)

        def cell(label, column):
            named = page.get_by_role("row").filter(has=page.get_by_text(label, exact=True))
            row = named.first.get_attribute("row-id")
            return page.locator(f'[row-id="{row}"] [col-id$=".`{column}`"]')

        for label, model in summary["models"].items():
            figure = model["metrics"]["auc"]
            names = ("auc", "auc_low", "auc_high")
            shown = [float(cell(label, name).inner_text()) for name in names]
            assert shown == approx([figure["mean"], *figure["interval"]], abs=1e-3)
        expect(cell("tod_mil.top_k_3", "select.top_k")).to_have_text("3")
        expect(cell("tod_mil.best", "select.top_k")).to_have_text("fold's best")
        expect(page.get_by_text("4 matching runs")).to_be_visible()

        page.get_by_role("link", name="dgr_mil", exact=True).click()
        expect(page.get_by_role("link", name="dgr_mil, seed 0, fold 1")).to_be_visible()
        expect(page.get_by_text("Logged models (1)")).to_be_visible()
        page.get_by_role("link", name="lymph nodes").last.click()
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("predictions.csv").first.click()
        expect(page.get_by_text("prob_tumor").first).to_be_visible()
    assert all(url.startswith((address.partition("#")[0], "data:", "blob:")) for url in asked)
    assert not list((tmp_path / "elsewhere").iterdir())
