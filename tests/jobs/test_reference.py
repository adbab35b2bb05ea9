from pathlib import Path

from gigamil.jobs.reference import config_reference


def test_the_config_page_is_that_of_the_schema():
    page = Path(__file__).parents[2] / "docs" / "config.md"
    assert page.read_text("utf-8") == config_reference(), "run `make docs`"
