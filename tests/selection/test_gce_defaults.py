"""What the GCE proxy's defaults do, and say, on each kind of data."""

import json
import shlex
from pathlib import Path

import pytest
import torch

from raydebias import Output
from raydebias.config.sections import ModelSpec, ResolvedProxy
from raydebias.examine.folds import scoring_folds
from raydebias.examine.proxies.gce import GceProxy, weigh_odds
from raydebias.maths.evidence import screening_pays
from raydebias.methods.erm import Erm
from raydebias.parallel import DistContext
from raydebias.report.page import retrain_command
from raydebias.report.summary import Summary
from raydebias.selection.validation import Validation
from raydebias.training.factory import MethodFactory
from tests.helpers import cli, digits, proxy_inputs, search, space_file

MLP = ModelSpec(backbone="mlp")


def test_a_weak_shortcut_is_never_reported_as_none(tmp_path):
    space = space_file(tmp_path, data={"bias_ratio": 0.3}, search={"trials": 1})
    printed = cli("tune", "--space", space, "--out", tmp_path / "out").output
    findings = json.loads(Path(tmp_path, "out/study.json").read_bytes())["studies"]["erm"]["findings"]
    assert findings["evidence"] == 0 and findings["train_conflicts"] > 20
    assert json.loads(Path(tmp_path, "out/verdict.json").read_bytes())[0]["shortcut"] == "cannot tell"
    for text in (" ".join(printed.split()), Path(tmp_path, "out/report.html").read_text(encoding="utf-8")):
        assert "Cannot tell whether there is a shortcut" in text and "No shortcut" not in text


@pytest.mark.parametrize(
    ("odds", "conflicts", "reason"),
    [(20, 99, "sure errors"), (4, 99, "some sure errors"), (2, 99, "unsure errors"), (20, 3, "too few conflicts")],
)
def test_what_the_odds_show(odds, conflicts, reason):
    assert weigh_odds(odds, conflicts) == reason


def test_wrong_labels_are_screened_by_default_and_clean_data_is_left_alone():
    clean, noisy = digits(2000, 0.95), digits(2000, 0.95, 0.05)
    assert not GceProxy.fit(proxy_inputs(clean)).findings.suspects.any()
    found = GceProxy.fit(proxy_inputs(noisy)).findings.conflicts(noisy.whole.labels)[:2000]
    wrong = noisy.train.labels != clean.train.labels
    true_conflicts = ~wrong & (noisy.train.bias != clean.train.labels)
    assert found[wrong].float().mean() < 0.3
    assert found[true_conflicts].float().mean() > 0.7


def test_screening_pays_only_with_both_wrong_labels_and_learnt_conflicts():
    relabelled, learnt = torch.linspace(-10, 0, 1000), torch.full([100], 5.0)
    wrong = relabelled[::10]
    assert screening_pays(torch.cat([wrong, learnt]), relabelled)
    assert not screening_pays(learnt, relabelled)
    assert not screening_pays(wrong, relabelled)  # Or conflicts that the judge could not learn.


@pytest.mark.parametrize(
    ("given", "in_train", "in_val", "evidence", "folds"),
    [
        ("enough_folds", 900, 100, 1, 0),
        ("enough_folds", 550, 50, 1, 1),
        ("enough_folds", 230, 60, 1, 2),
        ("val_or_fold", 230, 60, 1, 1),
        ("val_or_fold", 900, 100, 1, 0),
        ("enough_folds", 40, 8, 1, 5),
        ("enough_folds", 40, 8, 0, 0),
        ("enough_folds", 0, 0, 1, 0),
        ("val", 40, 8, 1, 0),
        ("one_fold", 40, 8, 1, 1),
        ("all_folds", 900, 100, 0, 5),
    ],
)
def test_auto_takes_the_fewest_folds_that_hold_enough_conflicts(given, in_train, in_val, evidence, folds):
    assert scoring_folds(ResolvedProxy(kind="gce", scored_on=given), in_train, in_val, evidence) == folds


def test_each_scoring_fold_has_a_network_that_never_saw_it():
    dataset = digits(2000, 0.96)
    inputs = proxy_inputs(dataset, screen_labels=False)
    proxy = GceProxy.fit(inputs)
    assert proxy.findings.summary.val_conflicts < 100
    factory = MethodFactory(dataset, MLP, DistContext(), pooled=True)
    trial = Validation(factory, proxy, inputs.spec)
    final = Validation(factory, proxy, inputs.spec, final=True, seed=1)
    assert trial.conflicts.sum() >= 100
    assert 1 < len(trial.held) < 5
    assert trial.held != final.held
    for fold, (part, _) in zip(trial.held, trial.training_sets(Erm), strict=True):
        assert fold not in trial.folds[part.train.positions]
    assert len(final.training_sets(Erm)[-1][0].train) == 4000


@pytest.mark.slow
def test_a_search_takes_folds_in_place_of_a_warning_and_its_winner_can_be_retrained(tmp_path):
    sections = {"data": {"max_images": 2000, "bias_ratio": 0.96}, "search": {"trials": 1}}
    on_val = search(tmp_path / "val", **sections, proxy={"epochs": 3})
    assert "is noisy. Score on more" in " ".join(Summary(on_val).warnings())
    output = search(tmp_path / "auto", **sections, proxy={"epochs": 3, "scored_on": "auto"})
    summary = Summary(output)
    assert summary.warnings() == []
    words = shlex.split(retrain_command(summary.entries[0], summary).replace("\\\n", ""))
    assert cli(*words[1:], "--out", tmp_path / "again").exit_code == 0
    assert Output(tmp_path / "again").results[0]["test_accuracy"] == output.results[0]["test_accuracy"]


@pytest.mark.parametrize(("scored_on", "folds"), [("val_or_fold", 3), ("all_folds", 5)])
def test_only_a_lone_fold_is_a_third_of_the_images(scored_on, folds):
    assert ResolvedProxy(kind="gce", scored_on=scored_on, cv_folds=5).cv_folds == folds
