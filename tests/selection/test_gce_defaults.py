"""What the GCE proxy's defaults do, and say, on each kind of data."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from raydebias import Output
from raydebias.config.sections import ModelSpec, ProxySpec
from raydebias.maths.screening import screening_pays
from raydebias.methods.erm import Erm
from raydebias.parallel import DistContext
from raydebias.report.page import retrain_command
from raydebias.report.summary import Summary
from raydebias.selection.folds import scoring_folds
from raydebias.selection.gce import GceProxy
from raydebias.selection.validation import Validation
from raydebias.training.factory import MethodFactory
from tests.helpers import cli, digits, search, space_file

MLP = ModelSpec(backbone="mlp")


def test_a_weak_shortcut_is_never_reported_as_none(tmp_path):
    space = space_file(tmp_path, data={"bias_ratio": 0.5}, search={"trials": 1})
    printed = cli("tune", "--space", space, "--out", tmp_path / "out").output
    proxy = json.loads(Path(tmp_path, "out/study.json").read_bytes())["studies"]["erm"]["proxy_summary"]
    assert proxy["evidence"] == 0 and proxy["hard_train"] > 20
    assert json.loads(Path(tmp_path, "out/verdict.json").read_bytes())[0]["shortcut"] == "cannot tell"
    for text in (" ".join(printed.split()), Path(tmp_path, "out/report.html").read_text(encoding="utf-8")):
        assert "Cannot tell whether there is a shortcut" in text and "No shortcut" not in text


def fitted(dataset, **settings):
    return GceProxy.fit(MethodFactory(dataset, MLP, DistContext()), ProxySpec(**settings), "fp32")


def test_wrong_labels_are_screened_by_default_and_clean_data_is_left_alone():
    clean, noisy = digits(2000, 0.95), digits(2000, 0.95, 0.05)
    assert not fitted(clean).suspects.any()
    hard = fitted(noisy).hard("train", noisy.train.labels)
    wrong = noisy.train.labels != clean.train.labels
    conflicts = ~wrong & (noisy.train.bias != clean.train.labels)
    assert hard[wrong].float().mean() < 0.3
    assert hard[conflicts].float().mean() > 0.7


def test_screening_pays_only_with_both_wrong_labels_and_learnt_conflicts():
    relabelled, learnt = torch.linspace(-10, 0, 1000), torch.full([100], 5.0)
    wrong = relabelled[::10]
    assert screening_pays(torch.cat([wrong, learnt]), relabelled)
    assert not screening_pays(learnt, relabelled)
    assert not screening_pays(wrong, relabelled)  # Or conflicts that the judge could not learn.


@pytest.mark.parametrize(
    ("given", "hard_train", "hard_val", "evidence", "folds"),
    [
        ("auto", 900, 100, 1, 0),
        ("auto", 550, 50, 1, 1),
        ("auto", 230, 60, 1, 2),
        ("auto", 40, 8, 1, 5),
        ("auto", 40, 8, 0, 0),
        ("auto", 0, 0, 1, 0),
        ("val", 40, 8, 1, 0),
        ("one_fold", 40, 8, 1, 1),
        ("all_folds", 900, 100, 0, 5),
    ],
)
def test_auto_takes_the_fewest_folds_that_hold_enough_hard_images(given, hard_train, hard_val, evidence, folds):
    assert scoring_folds(ProxySpec(scored_on=given), hard_train, hard_val, evidence) == folds


def test_each_scoring_fold_has_a_network_that_never_saw_it():
    dataset = digits(2000, 0.96)
    proxy = fitted(dataset, screen_labels=False)
    assert proxy.summary(dataset).hard_val < 100
    factory = MethodFactory(dataset, MLP, DistContext(), pooled=True)
    trial, final = (Validation(factory, proxy, proxy.spec, kind, seed) for seed, kind in enumerate(["trial", "final"]))
    assert trial.hard.sum() >= 100
    assert 1 < len(trial.held) < 5
    assert trial.held != final.held
    for fold, (part, _) in zip(trial.held, trial.training_sets(Erm), strict=True):
        assert fold not in trial.folds[part.train.positions]
    assert len(final.training_sets(Erm)[-1][0].train) == 4000


@pytest.mark.slow
def test_a_search_takes_folds_in_place_of_a_warning_and_its_winner_can_be_retrained(tmp_path):
    sections = {"data": {"max_images": 2000, "bias_ratio": 0.96}, "search": {"trials": 1}}
    on_val = search(tmp_path / "val", **sections, proxy={"epochs": 3})
    assert "the pick is noisy" in " ".join(Summary(on_val).warnings())
    output = search(tmp_path / "auto", **sections, proxy={"epochs": 3, "scored_on": "auto"})
    summary = Summary(output)
    assert summary.warnings() == []
    words = shlex.split(retrain_command(summary.entries[0], summary).replace("\\\n", ""))
    assert cli(*words[1:], "--out", tmp_path / "again").exit_code == 0
    assert Output(tmp_path / "again").results[0]["test_accuracy"] == output.results[0]["test_accuracy"]
