"""What the report and the terminal say of the trials themselves."""

import html
from pathlib import Path

import pytest

from raydebias import Output
from raydebias.report.answers import answers, trends
from raydebias.report.summary import Summary
from raydebias.wording.answers import describe_answers
from tests.helpers import cli, space_file

META_MIXUP = {
    "gamma": {"low": 0.5, "high": 0.99},
    "zeta": {"choices": [0, {"low": 0.1, "high": 10, "log": True}]},
    "mixing": {"kind": "uniform", "upper": {"low": 0.1, "high": 1}},
}


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    space = space_file(
        folder,
        methods={"meta_mixup": META_MIXUP},
        train={"epochs": 1},
        matrix={"data.bias_ratio": [0.8, 0.9]},
        search={"trials": 30, "final_seeds": 2, "sampler": "random"},
    )
    return cli("tune", "--space", space, "--out", folder / "out").stdout, Output(folder / "out")


def scored_by(output, score):
    """The search, as if its trials had got these scores."""
    summary = Summary(output)
    for entry in summary.entries:
        for row in entry.trials:
            row.objective = score(row)
        best = entry.best_trials[0]
        entry.study.winner.number, entry.study.winner.objective = best.number, best.objective
        entry.study.winner.config = {key: best.column(key) for key in entry.study.searched}
    return summary


def said(summary):
    return describe_answers(answers(summary.entries, summary))


@pytest.mark.slow
def test_the_terminal_and_the_page_give_the_same_answers(searched):
    printed, output = searched
    page = html.unescape(Path(output.path, "report.html").read_text(encoding="utf-8"))
    sentences = said(Summary(output))
    assert all(sentence in printed and sentence in page for sentence in sentences)
    assert all(name in sentences[0] for name in ("γ", "ζ", "the mixing distribution"))
    assert "between final runs" in sentences[1] and "How the best values move with the bias ratio" in page


def test_the_parameter_that_decides_the_score_comes_first_and_its_edge_is_named(searched):
    summary = scored_by(searched[1], lambda row: row.column("gamma"))
    for entry in summary.entries:
        entry.study.winner.config["gamma"] = 0.985
    mattered, _, edges, _ = said(summary)
    assert mattered.startswith("What mattered: γ (") and "γ near its high end of 0.99 at data.bias_ratio=0.8" in edges
    gamma = next(trend for trend in trends(summary.entries) if trend.key == "gamma")
    assert gamma.ratios == [0.8, 0.9]
    assert [values[0] for values in gamma.best] == [
        max(row.column("gamma") for row in each.trials) for each in summary.entries
    ]


@pytest.mark.parametrize(("step", "expected"), [(0.03, "would probably help at"), (-0.03, "would probably not help")])
def test_more_trials_help_where_the_best_score_still_rises(searched, step, expected):
    assert expected in said(scored_by(searched[1], lambda row: 0.5 + step * (row.number - 15)))[3]


def test_what_a_trial_drew_and_did_not_use_is_left_out(searched):
    rows = [row for entry in Summary(searched[1]).entries for row in entry.trials]
    assert {(row.column("zeta") == 0, row.column("mixing.upper") is None) for row in rows} == {
        (True, True),
        (False, False),
    }
