"""How to set the parameters: in effects.csv, its figure, the terminal and the page."""

import csv
import html
from pathlib import Path

import pytest
from PIL import Image

from raydebias.report.effects import effects_table, find_curves
from raydebias.report.page import write_report
from raydebias.report.summary import Summary
from raydebias.selection.effects import Effects
from raydebias.store.output import StudyEntry
from raydebias.store.tables import TrialRow
from tests.helpers import cli, scripted, search

LABEL = "=<b>$x$"
SEARCHED = {"gamma": {"low": 0.5, "high": 0.99}, "zeta": {"low": 0.1, "high": 10, "log": True}}


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """The score is best at γ = 0.99, and ζ does nothing."""
    output = search(
        tmp_path_factory.mktemp("effects"),
        scripted(lambda job: [0.9 * job.spec.params["gamma"]]),
        methods={LABEL: {"method": "meta_mixup", **SEARCHED}},
        train={"epochs": 1},
        matrix={"data.bias_ratio": [0.8, 0.9]},
        search={"trials": 12, "sampler": "random"},
    )
    return cli("report", output.path).stdout, Path(output.path)


def test_the_file_has_each_parameters_curve_at_each_ratio(reported):
    with (reported[1] / "effects.csv").open(encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["label", "data.bias_ratio", "parameter", "value", "score", "low", "high", "ties"]
    assert len(rows) == 2 * 3 * 9 and {row["label"] for row in rows} == {f"'{LABEL}"}
    for row in rows:
        assert float(row["low"]) <= float(row["score"]) <= float(row["high"])
        if row["parameter"] == "gamma":
            assert float(row["score"]) == pytest.approx(0.9 * float(row["value"]), abs=0.02)
        assert (row["ties"] == "yes") == (row["parameter"] != "gamma" or row["value"] == "0.99")


def test_the_figure_is_there_in_both_kinds(reported):
    with Image.open(reported[1] / "effects.png") as image:
        assert image.width > 600
    assert (reported[1] / "effects.pdf").read_bytes().startswith(b"%PDF")


def test_the_terminal_and_the_page_have_the_table_and_explain_its_parameters(reported):
    printed, out = reported
    page = (out / "report.html").read_text(encoding="utf-8")
    assert LABEL not in page
    rows = {line.split()[1]: line for line in printed.splitlines() if line.startswith(LABEL)}
    assert rows["γ"].count("0.99 (0.0)") == 2 and rows["ζ"].count("no clear difference") == 2
    for text in (printed, html.unescape(page)):
        assert "γ is the weight" in text and "ζ is the weight" in text and "τ is" not in text


@pytest.mark.slow
def test_the_table_is_on_the_first_screen(reported, browser_page):
    browser_page.goto((reported[1] / "report.html").as_uri())
    box = browser_page.locator("table.effects").bounding_box()
    assert box["y"] + box["height"] < 400


def table_of(tmp_path, score, trials=12, *, train, **sections):
    scores = scripted(lambda job: [score(job.spec)])
    settings = {"trials": trials, "sampler": "random", "final_seeds": 0}
    output = search(tmp_path, scores, train={"epochs": 1, "lr": 0.01} | train, search=settings, **sections)
    write_report(output)
    summary = Summary(output)
    return [row[2].rpartition(" (")[0] for row in effects_table(summary, find_curves(summary)).rows[1:]]


@pytest.mark.parametrize(
    ("key", "node", "best", "expected"),
    [
        ("clip", {"choices": [None, 1.0, 5.0]}, None, "null"),
        ("crop", {"choices": ["auto", {"low": 1, "high": 6}]}, "auto", "auto"),
        ("flip", {"choices": [False, True]}, True, "true"),
        ("warmup", {"low": 0.0625, "high": 0.1875, "step": 0.0625}, 0.1875, "0.1875"),
    ],
)
def test_the_best_value_of_any_type_is_named(tmp_path, key, node, best, expected):
    assert table_of(tmp_path, lambda spec: 0.6 + 0.3 * (getattr(spec.train, key) == best), train={key: node}) == [
        expected
    ]


def test_a_narrow_range_keeps_its_digits(tmp_path):
    narrow = {"average": {"low": 0.999, "high": 0.9999}}
    assert table_of(tmp_path, lambda spec: 0.9 - 500 * (0.9999 - spec.train.average), train=narrow) == ["0.9999"]


def test_choices_may_be_lists():
    heads = {"heads": {"etas": {"choices": [[1.0], [1.0, 2.0]]}}}
    entry = StudyEntry.model_construct(
        label="heads", method="heads", cell={}, searched=["etas"], settings={"methods": heads}
    )
    about = {"label": "heads", "method": "heads", "state": "complete"}
    rows = [TrialRow(**about, number=n, objective=0.6 + 0.3 * (n % 2), etas=[1.0, 2.0][: 1 + n % 2]) for n in range(8)]
    (curve,) = Effects({"heads": entry}, {"heads": rows}).curves("heads", 1)
    assert {point.value: point.ties for point in curve.points} == {"[1.0, 2.0]": True, "[1.0]": False}


def test_cells_that_drew_other_choices_share_a_panel(tmp_path):
    sizes = {"batch_size": {"choices": [16, 24, 32, 48, 64, 96, 128, 256]}}
    table_of(tmp_path, lambda spec: spec.train.batch_size / 300, 10, train=sizes, matrix={"data.seed": [0, 1]})
    assert (tmp_path / "out/effects.png").exists()
