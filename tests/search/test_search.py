"""The search's rules, with its jobs run in this process."""

import math
from pathlib import Path
from statistics import fmean

import numpy as np
import optuna
import pytest

from raydebias import InputError, RunError, load_model
from raydebias.config.document import Document
from raydebias.config.planner import make_plan
from raydebias.config.sections import DataSpec, SearchSpec
from raydebias.images.preparing import prepare
from raydebias.parallel import DistContext
from raydebias.search.study import draw_config, sampler_for
from raydebias.selection.pruning import Rungs
from raydebias.trials.resolve import MethodCatalog
from raydebias.trials.run import run_job
from tests.helpers import class_folders, digits, digits_data, in_process, outcomes, recommendations, scripted, search

PAPERS = {"erm": {}, "meta_mixup": {"zeta": {"low": 0.1, "high": 10}}, "selecmix": {}}


@pytest.mark.slow
def test_tpe_beats_random_draws_at_the_shipped_budget():
    plan = make_plan(Document.read("meta_mixup"), MethodCatalog())
    tree, budget = plan.studies[-1].tree, plan.search.trials

    def objective(trial):
        config = draw_config(trial, tree)
        pairs = config["pairs"]
        branch = 1 - (pairs["q"] - 0.8) ** 2 if pairs["kind"] == "contradicting" else 0.3
        return branch - 20 * (config["gamma"] - 0.9) ** 2 - math.log10(max(config["zeta"], 0.1) / 3) ** 2

    def best(search):
        study = optuna.create_study(direction="maximize")
        for number in range(budget):
            study.sampler = sampler_for("study", search, number, budget)
            study.optimize(objective, 1)
        return study.best_value

    tpe = [best(SearchSpec(seed=seed)) for seed in range(20)]
    random = [best(SearchSpec(seed=seed, sampler="random")) for seed in range(60)]
    assert fmean(tpe) > fmean(random) + 0.03


def test_the_first_trial_is_the_defaults_and_a_fixed_method_runs_once(tmp_path):
    output = search(tmp_path, scripted(), methods={"meta_mixup": PAPERS["meta_mixup"], "erm": {"train": {"lr": 0.01}}})
    assert [row["label"] for row in output.trials] == ["meta_mixup"] * 3 + ["erm"]
    assert (output.trials[0]["zeta"], output.trials[0]["train.lr"]) == (1, 1e-3)


@pytest.mark.slow
def test_one_seed_gives_one_search(tmp_path):
    first, again, other = (
        search(tmp_path / f, methods=PAPERS, search={"seed": s}) for f, s in zip("abc", (5, 5, 6), strict=True)
    )
    assert (outcomes(first), first.results) == (outcomes(again), again.results)
    assert outcomes(first) != outcomes(other)


@pytest.mark.slow
def test_scrambled_bias_labels_and_test_labels_change_no_objective(tmp_path, monkeypatch):
    honest = search(tmp_path / "honest", methods=PAPERS)
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))
    prepare(DataSpec(max_images=300, bias_ratio=0.9))
    (copy,) = tmp_path.glob("cache/data/*/")
    for path in [*copy.glob("*-bias.npy"), copy / "test-labels.npy"]:
        np.save(path, np.random.default_rng(0).permutation(np.load(path)))
    scrambled = search(tmp_path / "scrambled", methods=PAPERS)
    assert outcomes(scrambled) == outcomes(honest) and recommendations(scrambled) == recommendations(honest)
    assert [row["test_accuracy"] for row in scrambled.results] != [row["test_accuracy"] for row in honest.results]


@pytest.mark.slow
def test_only_final_runs_are_given_test_images(tmp_path):
    jobs = []
    search(tmp_path, lambda job: jobs.append(job) or in_process(job), methods=PAPERS)
    assert {job.kind for job in jobs} >= {"proxy", "trial", "final"}
    for job in jobs:
        assert (job.test is not None) == (job.kind == "final")
        assert len(job.dataset) == len(job.dataset.inputs) == len(digits_data(300, 0.9).pooled)


def test_pruning_compares_trials_of_one_study_only(tmp_path):
    def scores(job):
        number = int(job.name.rpartition("-")[2])
        return [0.9 - number / 100 if job.spec.method == "erm" else 0.1 + number / 100] * 3

    output = search(tmp_path, scripted(scores), methods={"erm": {}, "mixup": {}}, search={"trials": 6})
    assert [row["state"] for row in output.trials] == ["complete"] * 3 + ["pruned"] * 3 + ["complete"] * 6


def test_a_trial_that_averages_its_weights_is_never_pruned(tmp_path):
    def scores(job):
        number = int(job.name.rpartition("-")[2])
        return [0.5 - number / 100, 0.5 - number / 100, 0.9 + number / 100]

    output = search(tmp_path, scripted(scores), train={"average": 0.5}, search={"trials": 6})
    assert [row["state"] for row in output.trials] == ["complete"] * 6
    assert output.study["studies"]["erm"]["winner"]["number"] == 5


def test_scores_of_weights_that_are_not_yet_averaged_prune_no_other_trial(tmp_path):
    def scores(job):
        return [0.9, 0.9, 0.5] if job.spec.train.average else [0.1, 0.1, 0.6]

    for trials in (6, 12):  # The second command reads the first one's scores back.
        train = {"average": {"choices": [0, 0.3, 0.5, 0.7]}}
        output = search(tmp_path, scripted(scores), train=train, search={"trials": trials, "final_seeds": 0})
    assert {row["train.average"] > 0 for row in output.trials[6:]} == {False, True}
    assert {row["state"] for row in output.trials} == {"complete"}


def test_rungs_are_shares_of_the_schedule_after_a_grace_period():
    rungs = Rungs(0.5)
    for epoch, epochs in ((1, 2), (5, 10), (2, 4)):
        rungs.add(epoch, {"epochs": epochs}, 0.9)
    rungs.add(10, {"epochs": 20}, 0.1)
    assert [epoch for epoch in range(1, 21) if rungs.should_stop(epoch, 20, 0.1)] == [10]


@pytest.mark.slow
def test_the_score_and_the_weights_come_from_the_same_epoch(tmp_path):
    assert search(tmp_path / "a", scripted(lambda job: [0.5, 0.9, 0.6])).trials[0]["objective"] == 0.6
    output = search(tmp_path / "b", search={"objective": "accuracy"}, train={"precision": "fp32"})
    val, winner = digits(300, 0.9).val, output.study["studies"]["erm"]["winner"]
    for folder, score in (
        (f"best-trials/erm/trial-{winner['number']}", winner["objective"]),
        (output.results[0]["model"], output.results[0]["objective"]),
    ):
        predictions = load_model(f"{output.path}/{folder}")(val.inputs / 255).argmax(dim=1)
        assert (predictions == val.labels).sum().item() / len(val) == score


@pytest.mark.slow
def test_a_nan_trial_fails_once_and_never_wins(tmp_path):
    runs = []

    def reports_of(job):
        runs.append(job.name)
        return run_job(job, DistContext())

    train = {"lr": {"choices": [1e30, 0.003]}}
    output = search(tmp_path, reports_of, train=train, search={"trials": 6})
    failed = [row for row in output.trials if row["state"] == "failed"]
    assert failed and all(
        row["train.lr"] == 1e30 and "nan" in row["error"] and row["objective"] is None for row in failed
    )
    assert len(runs) == len(set(runs))
    assert output.study["studies"]["erm"]["winner"]["config"]["train"]["lr"] == 0.003


def test_when_every_trial_fails_the_first_cause_is_given(tmp_path):
    with pytest.raises(RunError, match=r"Every trial failed.*nan"):
        search(tmp_path, train={"lr": {"low": 1e14, "high": 1e15}})


@pytest.mark.slow
def test_only_the_best_few_keep_weights(tmp_path):
    output = search(tmp_path, search={"trials": 12, "grace": 1})
    best = sorted(output.trials, key=lambda row: -row["objective"])[:3]
    kept = {path.parent.name for path in Path(output.path).glob("[bc]*/**/*.safetensors")}
    assert kept == {f"trial-{row['number']}" for row in best}


def test_a_matrix_cannot_vary_the_bias_of_own_data(tmp_path):
    class_folders(tmp_path / "pets")
    with pytest.raises(InputError, match=r"matrix=\{\}"):
        search(tmp_path, data={"source": "pets"}, matrix={"data.bias_ratio": [0.9, 0.99]})
    with pytest.raises(InputError, match=r"methods\.group_dro reads bias labels"):
        search(tmp_path, data={"source": "pets"}, methods={"group_dro": {}})
    with pytest.raises(InputError, match="Use blind"):
        search(tmp_path, data={"source": "pets"}, search={"objective": "worst_group"})
