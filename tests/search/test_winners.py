"""Which trial wins, when that is settled, and which studies get no trials."""

from pathlib import Path

import numpy as np
import pytest

from raydebias import Output
from raydebias.api import tuning
from raydebias.report.summary import Summary
from raydebias.report.verdict import verdicts
from raydebias.search import driver
from tests.helpers import class_folders, in_process, scripted, search, space_file

BRIEF = {"epochs": 1}
RANDOM = {"trials": 12, "sampler": "random", "final_seeds": 0}


def winners(output):
    return {name: study["winner"] for name, study in output.study["studies"].items()}


def noise(job):
    return [0.8 + np.random.default_rng(int(job.spec.train.lr * 1e9)).normal(0, 0.01)]


def test_the_defaults_win_against_noise_and_the_summary_says_so(tmp_path):
    output = search(tmp_path, scripted(noise), train=BRIEF, search=RANDOM)
    assert max(output.trials, key=lambda row: row["objective"])["number"] != 0
    assert Summary(output).entries[0].winner_text.startswith("trial 0")
    assert Summary(output).entries[0].winner_text.endswith("which no trial clearly beat")


@pytest.mark.parametrize("batch", [1, 6])
def test_the_model_of_the_defaults_is_kept_beside_the_best_three(tmp_path, batch):
    faster = {"epochs": 3, "min_steps": 4, "lr": {"low": 3e-3, "high": 1e-2}}  # The default is the slowest.
    output = search(tmp_path, train=faster, search=RANDOM | {"batch": batch, "objective": "accuracy"})
    complete = [row for row in output.trials if row["state"] == "complete"]
    best = [row["number"] for row in sorted(complete, key=lambda row: -row["objective"])[:3]]
    assert 0 not in best and output.trials[0]["state"] == "complete"
    assert {path.name for path in Path(output.path).glob("best-trials/*/*")} == {f"trial-{n}" for n in (0, *best)}


def test_final_runs_wait_for_the_trials_at_every_ratio_and_a_new_ratio_moves_no_winner(tmp_path):
    kinds = []

    def recording(job):
        kinds.append(job.kind)
        return scripted()(job)

    sections = {"train": BRIEF, "search": RANDOM | {"final_seeds": 1}}
    before = winners(search(tmp_path, recording, matrix={"data.bias_ratio": [0.8, 0.9]}, **sections))
    assert kinds == ["proxy", "proxy", "trial", "trial", "final", "final"]
    reverse = scripted(lambda job: [abs(np.log10(job.spec.train.lr / 3e-3)) / 2])
    after = search(tmp_path, reverse, matrix={"data.bias_ratio": [0.8, 0.9, 0.85]}, **sections)
    assert winners(after).items() >= before.items() and len(after.results) == 3


def test_where_only_erm_can_be_recommended_nothing_else_is_searched(tmp_path):
    sections = {"data": {"bias_ratio": 0.1}, "methods": {"erm": {}, "logit_adjust": {}}}
    output = search(tmp_path, search={"erm_alone": True}, **sections)
    summary = Summary(output)
    (verdict,) = verdicts(summary)
    assert {row["label"] for row in output.trials + output.results} == {"erm"}
    assert summary.table()[2] == ["logit_adjust", "not searched"]
    assert verdict.headline.startswith("No gain") and verdict.statement.model[0].startswith("Only ERM was searched")

    (whole,) = verdicts(Summary(search(tmp_path, in_process, **sections)))
    assert len(output.trials) == 6 and whole.model == verdict.model


@pytest.mark.parametrize("sections", [{"proxy": {"guard": False}}, {"search": {"objective": "group_mean"}}])
def test_all_are_searched_where_another_could_be_recommended(tmp_path, sections):
    sections = sections | {"search": sections.get("search", {}) | {"erm_alone": True, "final_seeds": 0}}
    output = search(tmp_path, scripted(), data={"bias_ratio": 0.1}, methods={"erm": {}, "lff": {}}, **sections)
    assert {row["label"] for row in output.trials} == {"erm", "lff"}


def test_methods_that_the_user_names_are_searched(tmp_path):
    class_folders(tmp_path / "pets")

    def erm_alone(*overrides):
        plan, _ = tuning.plan_search("own_images", tmp_path / "out", tmp_path / "pets", None, overrides)
        return plan.search.erm_alone

    assert erm_alone() and not erm_alone("methods=[erm, heads]")
    assert erm_alone("methods=[erm, heads]", "search.erm_alone=true")


def test_at_a_time_limit_a_finished_study_has_a_winner_though_its_other_ratio_has_not_begun(tmp_path):
    sections = {"methods": {"erm": {}, "lff": {}}, "train": {"lr": 0.01}, "matrix": {"data.bias_ratio": [0.8, 0.9]}}
    plan, out = tuning.plan_search(space_file(tmp_path, **sections), tmp_path / "out", None, None, None)
    driver.execute(plan, out, "tune", None, driver.Limits(deadline=0), reports_of=scripted())
    entries = Summary(Output(str(out))).entries
    assert [bool(entry.study.winner) for entry in entries] == [True, True, True, False]
