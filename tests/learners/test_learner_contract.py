"""What every learner must do. The epoch loop stands here with two methods; tests/methods/ has the others."""

from unittest import mock

import numpy as np
import pytest
import torch

from raydebias import InputError, load_model
from raydebias.config.sections import DataSpec
from raydebias.images.preparing import prepare
from raydebias.learners.base import Round
from raydebias.learners.registry import LEARNERS, find_learner
from tests.helpers import cli, in_process, outcomes, search, shapes, unseen, write_rows
from tests.toys import NearestMean

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def with_toy():
    with mock.patch.dict(LEARNERS, toy=NearestMean()):
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    rows = shapes(folder, ratio=0.8, each=60, tested=15, grain=60)
    write_rows(folder / "labels.csv", rows)
    return folder, rows


@pytest.fixture(scope="module", params=["erm", "logit_adjust", *LEARNERS, "toy"])
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(name, data, pretrained, tmp_path_factory, with_toy):
    def searching(source="labels.csv", reports_of=None, folder=None, **changes):
        sections = {
            "data": {"source": str(data[0] / source)},
            "model": {"backbone": pretrained, "pretrained": True, "frozen": True},
            "train": {"lr": 3e-3, "min_steps": 10, "precision": "fp32"},
            "methods": {name: {}},
            "search": {"trials": 1, "final_seeds": 2} | changes,
        }
        return search(folder or tmp_path_factory.mktemp(name), reports_of, **sections)

    return searching


@pytest.fixture(scope="module")
def searched(run):
    reports = []

    def recording(job):
        for report in in_process(job):
            reports.append((job, report))
            yield report

    return run(reports_of=recording), reports


def test_it_reports_up_to_its_last_epoch_with_the_models_score(searched):
    output, reports = searched
    epochs = [
        (job, *report.results.values()) for job, report in reports if job.kind == "trial" and isinstance(report, Round)
    ]
    job, last = epochs[-1]
    assert [report.number for _, report in epochs] == sorted({report.number for _, report in epochs})
    assert last.number == job.spec.train.epochs
    assert last.objective == output.trials[0]["objective"]
    assert "validation/accuracy" in last.metrics


def test_it_learns_and_its_saved_model_predicts_what_was_tested(searched, data):
    output, _ = searched
    folder = f"{output.path}/{output.results[0]['model']}"
    images = unseen(prepare(DataSpec(source=str(data[0] / "labels.csv")))).inputs / 255
    assert output.results[0]["test_accuracy"] > 0.65
    assert load_model(folder)(images).argmax(dim=1).tolist() == np.load(f"{folder}/tested.npz")["predictions"].tolist()


def test_it_has_one_final_run_only_if_the_seed_changes_nothing(name, searched, run):
    output, _ = searched
    other = run(seed=7)
    weights = [load_model(f"{each.path}/{each.results[0]['model']}").head.state_dict() for each in (output, other)]
    same = all(torch.equal(weights[0][key], weights[1][key]) for key in weights[0])
    assert same == (not find_learner(name).seeded)
    assert len(output.results) == (1 if same else 2)


def test_bias_labels_and_test_images_change_no_trial(searched, run, data):
    folder, rows = data
    others = [row | {"bias": "ab"[number // 3 % 2]} for number, row in enumerate(rows)]
    write_rows(folder / "others.csv", others)
    assert outcomes(run("others.csv", final_seeds=0)) == outcomes(searched[0])


def test_interrupted_it_resumes_to_the_same_model(searched, run, tmp_path):
    def interrupted(job):
        for report in in_process(job):
            yield report
            if job.kind == "final":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run(reports_of=interrupted, folder=tmp_path)
    assert run(folder=tmp_path).results == searched[0].results


def test_a_new_learner_is_listed_and_says_what_it_needs(tmp_path):
    assert "toy           Gives each image the class" in cli("methods").stdout
    with pytest.raises(InputError, match=r"toy cannot run: it needs a frozen backbone\. Try --set model\.frozen=true"):
        search(tmp_path, methods={"toy": {}})
    assert [row["label"] for row in search(tmp_path, methods={"erm": {}, "toy": {}}).results] == ["erm"]
