import errno
import itertools
import json
import os
import shutil
from collections import Counter
from pathlib import Path
from unittest import mock

import pytest
import torch

from raydebias import InputError, Output, RunError, load_model, predict
from raydebias.methods.meta_mixup import MetaMixup
from raydebias.parallel import DistContext
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.locked_output import lock_output
from raydebias.trials.job import failure
from raydebias.trials.run import run_job
from tests.helpers import (
    ROOT,
    class_folders,
    cli,
    in_process,
    outcomes,
    read_splits,
    save_noise,
    scripted,
    search,
    space_file,
)

SPACE = {"methods": {"erm": {}, "meta_mixup": {}}, "search": {"trials": 5}}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return search(tmp_path_factory.mktemp("unbroken"), **SPACE)


def noting(names):
    def reports_of(job):
        names.append(job.name)
        return scripted()(job)

    return reports_of


@pytest.mark.slow
def test_a_search_that_is_stopped_again_and_again_equals_an_unbroken_one(tmp_path, unbroken):
    fresh = itertools.count(1)
    seen = set()

    def reports_of(job):
        for report in run_job(job, DistContext()):
            key = job.name, max((epoch.number for epoch in getattr(report, "results", {}).values()), default=None)
            if key not in seen and (seen.add(key) or next(fresh) % 5 == 0):
                raise KeyboardInterrupt
            yield report

    for stops in itertools.count():  # noqa: B007
        try:
            output = search(tmp_path, reports_of, **SPACE)
            break
        except KeyboardInterrupt:
            with (tmp_path / "out" / layout.JOURNAL).open("a") as journal:
                journal.write('{"op_code": 4, "cut sho')
    assert stops > 5
    assert (outcomes(output), output.results) == (outcomes(unbroken), unbroken.results)


@pytest.mark.parametrize("writes", [0, 3, 9, 20, 47])
@pytest.mark.slow
def test_a_full_disk_is_one_message_and_the_study_resumes(tmp_path, unbroken, writes):
    words, count = ["tune", "--space", space_file(tmp_path, **SPACE), "--out", tmp_path / "out"], itertools.count()

    def fsync(descriptor):
        if next(count) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with mock.patch("os.fsync", fsync):
        result = cli(*words)
    assert result.exit_code == 1 and "No space left" in result.stderr
    assert outcomes(search(tmp_path, **SPACE)) == outcomes(unbroken)
    assert not list(tmp_path.rglob("*.partial"))


def test_an_unwritable_folder_is_the_users_fault(tmp_path):
    result = cli("tune", "--space", space := space_file(tmp_path), "--out", space / "out")
    assert result.exit_code == 2 and "Cannot write" in result.stderr


def test_an_extension_runs_only_what_is_new(tmp_path):
    space = {"matrix": {"data.bias_ratio": [0.9]}, "search": {"trials": 2}}
    before = outcomes(search(tmp_path, scripted(), **space))

    def new_runs(**change):
        space.update(change)
        search(tmp_path, noting(names := []), **space)
        return [name for name in names if "/" in name]

    assert new_runs() == []
    (final,) = new_runs(search={"trials": 2, "final_seeds": 2})
    assert final.endswith("seed-2")
    assert {name.partition(",")[0] for name in new_runs(methods={"erm": {}, "mixup": {}})} == {"mixup"}
    assert all("=0.8/" in name for name in new_runs(matrix={"data.bias_ratio": [0.8, 0.9]}))
    trials = [name for name in new_runs(search={"trials": 3, "final_seeds": 2}) if "seed" not in name]
    assert len(trials) == 4 and all(name.endswith("trial-2") for name in trials)
    assert outcomes(Output(tmp_path / "out"))[:2] == before


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"data": {"bias_ratio": 0.8}}, "data.bias_ratio: was 0.9, now 0.8"),
        ({"search": {"objective": "accuracy"}}, "search.objective: was auto, now accuracy"),
        ({"train": {"epochs": 4}}, "methods.erm.train.epochs: was 3, now 4"),
        ({"train": {"lr": {"low": 0.1, "high": 1}}}, "train.lr: was {low: 0.0001"),
        ({"model": {"head_width": 7}}, "model.head_width: was 100, now 7"),
    ],
)
def test_an_incomparable_change_is_refused_with_the_difference(unbroken, change, shown):
    before = unbroken.study
    with pytest.raises(InputError) as caught:
        search(Path(unbroken.path).parent, **SPACE | change)
    assert shown in str(caught.value) and unbroken.study == before


@pytest.mark.slow
def test_changed_images_are_refused(tmp_path):
    class_folders(tmp_path / "pets")
    search(tmp_path, data={"source": "pets"})
    (tmp_path / "pets").rename(tmp_path / "moved")
    assert search(tmp_path, data={"source": "moved"}).results
    save_noise(tmp_path / "moved/cat/0.png", 999)
    with pytest.raises(InputError, match="differs from what the search began on: 1 "):
        search(tmp_path, data={"source": "moved"})


def test_a_later_releases_defaults_leave_a_study_valid(tmp_path, monkeypatch):
    search(tmp_path, scripted(), methods={"meta_mixup": {}}, search={"trials": 1})
    monkeypatch.setattr(MetaMixup, "train_defaults", {"weight_decay": 0.123})
    output = search(tmp_path, scripted(), methods={"meta_mixup": {}}, search={"trials": 2})
    assert output.study["studies"]["meta_mixup"]["winner"]["config"]["train"]["weight_decay"] == 1


def test_the_order_of_matrix_keys_does_not_matter(tmp_path):
    matrix = {"data.bias_ratio": [0.9], "train.epochs": [1]}
    before = search(tmp_path, scripted(), matrix=matrix).trials
    assert search(tmp_path, scripted(), matrix=dict(reversed(matrix.items()))).trials == before


def test_a_final_run_that_ran_out_of_memory_is_tried_again(tmp_path):
    def reports_of(job):
        return iter([failure(torch.OutOfMemoryError())]) if job.kind == "final" else in_process(job)

    with pytest.raises(RunError, match=r"Lower train\.batch_size"):
        search(tmp_path, reports_of)
    assert search(tmp_path).results[0]["error"] is None


@pytest.mark.slow
def test_a_deleted_proxy_is_trained_again(tmp_path, unbroken):
    search(tmp_path, search={"trials": 1})
    shutil.rmtree(tmp_path / "out" / layout.PROXIES)
    assert outcomes(search(tmp_path, search={"trials": 2})) == outcomes(unbroken)[:2]


def test_a_second_search_on_one_folder_is_refused(tmp_path):
    with lock_output(Folder.at(tmp_path / "out")), pytest.raises(InputError, match="Another search"):
        search(tmp_path)
    assert search(tmp_path).results


class TestStoredFormats:
    """tests/stored/ holds an interrupted study and a model of each format. They are never rewritten."""

    @pytest.fixture(params=range(1, layout.STUDY_FORMAT + 1))
    def stored(self, request, tmp_path):
        return shutil.copytree(ROOT / f"tests/stored/study-{request.param}", tmp_path / "study")

    def test_a_study_opens_whole_and_resumes(self, stored):
        before = outcomes(Output(stored / "out"))
        assert cli("status", stored / "out").exit_code == cli("report", stored / "out").exit_code == 0
        assert any(row["state"] == "running" for row in before) and list(stored.rglob(layout.CHECKPOINT))
        result = cli("tune", "--space", stored / "space.yaml", "--out", stored / "out")
        assert result.exit_code == 0, result.output
        after = Output(stored / "out")
        assert all(row in outcomes(after) for row in before if row["state"] != "running")
        assert {row["state"] for row in after.trials} == {"complete"} and len(after.results) == 2

    @pytest.mark.slow
    def test_a_study_of_an_earlier_own_images_space_resumes_and_extends(self, tmp_path):
        stored = shutil.copytree(ROOT / "tests/stored/own-images-1", tmp_path / "study")
        before = [row for row in outcomes(Output(stored / "out")) if row["state"] == "complete"]
        words = ["tune", "--space", "own_images", "--data", stored / "images", "--out", stored / "out", "--trials", 2]
        words += ["--set", "model.head_width=4", "--set", "search.final_seeds=1", "--set", "train.epochs=1"]
        refused = cli(*words)
        assert refused.exit_code == 2 and "was 10, now 1" in refused.stderr and "frozen" not in refused.stderr
        result = cli(*words[:-2])
        assert result.exit_code == 0, result.output
        after = Output(stored / "out")
        assert len(before) == 2 and all(row in outcomes(after) for row in before)
        assert [row["label"] for row in after.trials] == sorted(["erm", "logit_adjust", "meta_mixup"] * 2)
        assert after.study["space"]["data"]["split_rule"] == "stratified" and len(after.results) == 3

    @pytest.mark.slow
    def test_a_study_on_data_with_leaks_keeps_its_splits_and_marks(self, tmp_path):
        stored = shutil.copytree(ROOT / "tests/stored/own-images-3", tmp_path / "study")
        before = [row for row in outcomes(Output(stored / "out")) if row["state"] == "complete"]
        (began,) = Output(stored / "out").study["datasets"]
        for trials in (1, 2):  # The second time, it is of the present format.
            result = cli("tune", "--space", stored / "space.yaml", "--out", stored / "out", "--trials", trials)
            assert result.exit_code == 0, result.output
        after = Output(stored / "out")
        assert before and all(row in outcomes(after) for row in before)
        assert [row["state"] for row in after.trials] == ["complete"] * 4
        assert list(after.study["datasets"]) == [began]
        splits = Counter(row["split"] for row in read_splits(stored / "out").values())
        assert splits == {"train": 35, "val": 6, "test": 9, "left out": 1}

    def test_a_study_of_scans_keeps_its_splits_and_its_model_its_grey_levels(self, tmp_path):
        stored = shutil.copytree(ROOT / "tests/stored/scans-4", tmp_path / "study")
        before = {path: row["split"] for path, row in read_splits(stored / "out").items()}
        scans = [stored / f"images/{number}.dcm" for number in range(4)]
        confidences = [row["confidence"] for row in predict(stored / "out/best-trials/erm/trial-0", scans)]
        assert confidences == pytest.approx(json.loads((stored / "confidences.json").read_text()), abs=1e-5)
        for trials in (2, 3):
            result = cli("tune", "--space", stored / "space.yaml", "--out", stored / "out", "--trials", trials)
            assert result.exit_code == 0 and "An id stands in two of your splits" in result.output, result.output
        assert {path: row["split"] for path, row in read_splits(stored / "out").items()} == before
        assert len(Output(stored / "out").study["datasets"]) == 1

    @pytest.mark.slow
    def test_a_study_that_ignores_the_surroundings_keeps_its_findings_and_its_model(self, tmp_path, default_backbone):
        stored = shutil.copytree(ROOT / "tests/stored/subjects-4", tmp_path / "study")
        before = Output(stored / "out").study["studies"]["erm"]
        splits = read_splits(stored / "out")
        photos = [stored / f"images/{number}.jpg" for number in range(52, 56)]
        confidences = [row["confidence"] for row in predict(stored / "out/models/erm/trial-0-seed-1", photos)]
        assert confidences == pytest.approx(json.loads((stored / "confidences.json").read_text()), abs=1e-4)
        words = ["tune", "--space", stored / "space.yaml", "--out", stored / "out", "--set", "search.final_seeds=2"]
        result = cli(*words, "--trials", 2)
        assert result.exit_code == 0, result.output
        after = Output(stored / "out").study["studies"]["erm"]
        assert all(after[key] == before[key] for key in ("fingerprint", "proxy", "examination", "findings"))
        assert [row["error"] for row in Output(stored / "out").results] == [None, None]
        assert [row["split"] for row in read_splits(stored / "out").values()] == [
            row["split"] for row in splits.values()
        ]

    @pytest.mark.parametrize("version", range(1, layout.MODEL_FORMAT + 1))
    def test_a_model_gives_its_stored_logits(self, version):
        folder = ROOT / f"tests/stored/model-{version}"
        model = load_model(folder)
        logits = model(torch.linspace(0, 1, 3 * 8 * 8).view(1, *model.input_shape))
        assert logits[0].tolist() == pytest.approx(json.loads((folder / "logits.json").read_text()), abs=1e-5)

    def test_a_newer_format_is_refused(self, stored, tmp_path):
        model = shutil.copytree(ROOT / "tests/stored/model-1", tmp_path / "model")
        for path in (stored / "out" / layout.STUDY, model / layout.MODEL_CARD):
            path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 999}))
        for words in (
            ("tune", "--space", stored / "space.yaml", "--out", stored / "out"),
            ("status", stored / "out"),
            ("predict", model, tmp_path),
        ):
            result = cli(*words)
            assert result.exit_code == 2 and "Upgrade raydebias" in result.stderr
