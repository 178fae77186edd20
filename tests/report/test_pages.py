"""report.html and evaluation.html in a real browser."""

from pathlib import Path

import pytest

import raydebias
from tests.helpers import cli, shapes, space_file, write_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages") / "leaves"
    rows = shapes(folder, ratio=0.9, grain=60)
    long = "with a very long name " * 3
    write_rows(
        folder / "labels.csv", [row | {"label": f"{row['label']} {long}", "bias": row["bias"] * 9} for row in rows]
    )
    methods = {"erm": {"train": {"lr": 1e-6}}, "group_dro": {}}
    space = space_file(folder.parent, methods=methods, model={"backbone": "mlp"}, search={"objective": "group_mean"})
    assert cli("tune", "--space", space, "--data", folder, "--out", folder.parent / "out").exit_code == 0
    return folder, folder.parent / "out"


def test_the_report_fits_the_window_and_names_the_data(browser_page, searched):
    browser_page.goto((searched[1] / "report.html").as_uri())
    assert browser_page.inner_text("h1") == "Search on leaves"
    overflowing = "[...document.querySelectorAll('html, table, pre')].filter(e => e.scrollWidth > e.clientWidth).length"
    assert browser_page.evaluate(overflowing) == 0
    assert "`" not in browser_page.inner_text("body")
    assert browser_page.locator(".strip").count() >= 1


def test_a_mistake_shows_its_file_and_group_and_enlarges(browser_page, searched, tmp_path):
    folder, out = searched
    model = next(row["model"] for row in raydebias.Output(out).results if row["label"] == "erm")
    card = raydebias.evaluate(out / model, folder, out=tmp_path)
    worst = card["mistakes"][0]
    browser_page.goto(Path(card["page"]).as_uri())
    assert f"Mistakes: {len(card['mistakes'])} of {card['images'] - card['correct']}" in browser_page.inner_text("body")
    figure = browser_page.locator("figure", has_text="taken for").first
    figure.dblclick(position={"x": 9, "y": 9})
    for text in (figure.inner_text(), browser_page.inner_text("#enlarged")):
        assert worst["path"] in text and worst["bias"] in text
    assert browser_page.locator("#enlarged img").bounding_box()["width"] > 3 * figure.bounding_box()["width"]
