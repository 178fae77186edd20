import html
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

from raydebias import Output
from raydebias.report.gain import Runs, gain_over_groups, paired_interval
from raydebias.report.summary import Summary
from raydebias.report.verdict import verdicts
from raydebias.selection.recommendation import Contender, recommend
from raydebias.store.findings import Cost, Cue, Reliance, Survey
from raydebias.wording.audit import Audited, audit_statement
from raydebias.wording.verdict import Advice, NextCommands, describe_gain, verdict_statement
from tests.helpers import cli, said, save_noise, search, shapes, summary_of, write_rows


def test_the_interval_is_paired_and_counts_ids_not_images():
    changes, groups = np.repeat([1.0, 0, 0, 1, 0, -1, 1, 0, 1, 1], 40), np.zeros(400, int)
    images, ids = (paired_interval(changes, groups, np.arange(400) // size) for size in (1, 40))
    assert images == pytest.approx((0.4, 0.335, 0.465), abs=0.01) and ids[1] < 0.05 and ids[2] > 0.75
    assert paired_interval(changes * 0, groups, np.arange(400)) == (0, 0, 0)


def test_each_group_counts_the_same():
    changes, groups = np.r_[np.zeros(90), np.ones(10)], np.r_[np.zeros(90, int), np.ones(10, int)]
    assert paired_interval(changes, groups, np.arange(100))[0] == 0.5


def runs(*accuracies, images=2000, seeded=True):
    return Runs(np.stack([np.arange(images) < accuracy * images for accuracy in accuracies]), seeded)


def one_class(images=2000):
    return {"labels": np.zeros(images, int), "bias": np.full(images, -1), "units": np.arange(images)}


def test_a_gains_interval_covers_the_seeds():
    steady = gain_over_groups(one_class(), runs(0.7, 0.7, 0.7), runs(0.75, 0.75, 0.75))
    erratic = gain_over_groups(one_class(), runs(0.7, 0.7, 0.7), runs(0.68, 0.75, 0.82))
    assert steady.points == pytest.approx(erratic.points) == 0.05
    assert (steady.outcome, erratic.outcome) == ("gain", "unclear")
    assert erratic.interval[0] < 0.68 - 0.7 and erratic.interval[1] > 0.82 - 0.7
    assert "over images and seeds" in describe_gain(erratic, "it", "ERM")[1]
    alone = gain_over_groups(one_class(), runs(0.7), runs(0.75, seeded=False))
    assert "from one seed" in describe_gain(alone, "it", "ERM")[1]


@pytest.mark.parametrize("images", [1, 9])
def test_a_few_images_give_no_interval(images):
    gain = gain_over_groups(one_class(images), runs(0, images=images), runs(1, images=images))
    assert gain.outcome == "unclear" and "interval" not in " ".join(describe_gain(gain, "it", "ERM"))


@pytest.mark.parametrize(
    ("erm", "plain", "searched", "says"),
    [(0.9, 0.9, 0.9, "tied"), (0.5, 0.9, 0.9, "tied"), (0.5, 0.89, 0.9, "may be luck"), (0.5, 0.6, 0.9, "scored best")],
)
def test_validation_is_credited_only_where_it_decided(erm, plain, searched, says):
    labels = ["erm", "selecmix", "heads"]
    contenders = [Contender(erm, True, True), Contender(searched, False, True), Contender(plain, False, False)]
    chosen, leader, why = recommend(contenders, "blind", summary_of())
    advice = Advice(labels[chosen], labels[leader], why, not chosen, False, NextCommands("", "", ""), "erm", "heads")
    statement = verdict_statement(advice, summary_of())
    assert says in statement.model[0] and "validation" not in statement.headline


def test_a_tie_on_the_target_images_is_not_credited_to_them():
    contenders = [Contender(0.8, True, True), Contender(0.803, False, False)]
    assert recommend(contenders, "target", summary_of(), target_images=36).why == "tie"


def test_a_rival_that_does_better_on_the_test_images_is_named_where_erm_stays():
    gain = gain_over_groups(one_class(), runs(0.5), runs(0.8))
    advice = Advice("erm", "heads", "no evidence", True, False, NextCommands("", "", ""), "erm", "heads", gain)
    said = " ".join(verdict_statement(advice, summary_of()).model)
    assert f"heads does better by 30.0 points, {gain.where}." in said


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    methods = {"erm": {"train": {"lr": 1e-6}}, "group_dro": {"train": {"lr": 3e-3, "epochs": 20}}}
    sections = {"data": {"max_images": 2500, "bias_ratio": 0.8}, "search": {"objective": "group_mean"}}
    return search(tmp_path_factory.mktemp("verdict"), methods=methods, **sections)


@pytest.mark.parametrize(
    ("winner", "headline"), [("group_dro", "Gain"), ("erm", "Not confirmed"), (None, "Not proven")]
)
@pytest.mark.slow
def test_the_test_set_changes_the_headline_and_never_the_model(output, winner, headline):
    for row in output.results:
        tested = dict(np.load(path := Path(output.path, row["model"], "tested.npz")))
        np.savez(path, **tested | {"predictions": (tested["labels"] + (row["label"] != winner)) % 10})
    assert cli("report", output.path).exit_code == 0
    (verdict,) = json.loads(Path(output.path, "verdict.json").read_bytes())
    assert (verdict["label"], verdict["model"]) == ("group_dro", output.results[1]["model"])
    assert verdict["headline"].startswith(headline) and "It read bias labels" in verdict["headline"]
    printed = cli("status", output.path).stdout
    assert f"ERM's model: {output.path}/{verdict['erm_model']}" in printed
    harms = [warning for warning in verdict["statement"]["warnings"] if "does worse than ERM" in warning]
    assert bool(harms) == (winner == "erm")
    assert all(printed.index(harm) < printed.index(verdict["headline"]) for harm in harms)


def test_the_page_and_the_terminal_give_the_same_three_parts(output, tmp_path, monkeypatch):
    monkeypatch.chdir(output.path)
    assert cli("report", ".").exit_code == 0
    printed = cli("status", ".").stdout
    page = html.unescape(Path("report.html").read_text(encoding="utf-8"))
    statement = json.loads(Path("verdict.json").read_bytes())[0]["statement"]
    said = [
        statement["headline"],
        *statement["data"],
        *statement["model"],
        *(step["text"] for step in statement["next"]),
    ]
    for shown in (printed, page):
        assert all(sentence in shown for sentence in said)
        assert shown.index("The data") < shown.index(statement["data"][0]) < shown.index("What to do next")
    assert not re.search("proxy|out of fold|`", " ".join(said))
    assert "<title>Search on colored-digits</title>" in page
    monkeypatch.chdir(tmp_path)
    save_noise(tmp_path / "FOLDER/1.png", 0)
    assert cli(*shlex.split(re.search(r"raydebias (predict [^<]*)", page)[1])).exit_code == 0


def test_a_caption_counts_the_runs_that_there_are(output, tmp_path):
    out = shutil.copytree(output.path, tmp_path / "out")
    study = json.loads((out / "study.json").read_bytes())
    for entry in study["studies"].values():
        entry["final_seeds"] = 3
    (out / "study.json").write_text(json.dumps(study))
    assert "from one fresh seed" in Summary(Output(out)).caption()


def test_empty_and_tiny_groups_are_named(tmp_path):
    rows = shapes(tmp_path, each=20, tested=10)
    rows = [row for row in rows if (row["split"], row["label"], row["bias"]) != ("test", "ring", "red")]
    data = {"source": str(write_rows(tmp_path / "labels.csv", rows))}
    (verdict,) = verdicts(Summary(search(tmp_path, data=data, model={"backbone": "mlp"})))
    assert "no image of ring with red" in said(verdict.statement) and "bar with blue (5)" in said(verdict.statement)
    assert verdict.headline.startswith("Use erm")
    assert said(verdict.statement).startswith("The model scored 100% in validation, but only 75% on the test images.")
    assert "too few conflicts" in said(verdict.statement) and "Only such images can settle it" in said(
        verdict.statement
    )


def test_surroundings_that_most_answers_follow_are_the_headline_with_their_command():
    reliance = Reliance(changed=0.82, followed=0.8, cost=Cost(with_it=0.9, without_it=0.9, images=96))
    survey = Survey(images=96, reliance={"surroundings": reliance}, shortcuts=[])
    cue = Cue(name="the top right corner", accuracy=0.56, tells="all classes")
    for says in ("found", "cannot tell"):
        findings = summary_of(proxy_says=says, survey=survey, cues=[cue])
        statement = audit_statement(Audited(findings, 0, False, None, None, "raydebias tune"))
        assert statement.headline == "A shortcut was found: 82% of a plain model's answers follow the surroundings."
        assert statement.next[0].command == "raydebias tune --ignore surroundings"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ratio", "columns", "lead"),
    [(0.9, ("bias",), "group_mean"), (0.9, (), "hard"), (0.5, (), "class_balanced")],
)
def test_the_table_leads_with_the_verdicts_measure(tmp_path, pretrained, ratio, columns, lead):
    labels = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio, grain=170), "path", "label", "split", *columns)
    model = {"backbone": pretrained, "pretrained": True, "frozen": True}
    data = {"source": str(labels), "max_images": None}
    summary = Summary(search(tmp_path, data=data, model=model, methods={"erm": {}, "heads": {}}, search={"trials": 1}))
    (verdict,) = verdicts(summary)
    assert summary.metrics == [f"test_{lead}_accuracy", "test_accuracy"]
    assert f"{dict(summary.table(summary.metrics[0]))[verdict.label]}%" in " ".join(verdict.statement.model)
