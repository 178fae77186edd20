"""Damaged and vanished files cost time, never a result, and each message says what to do."""

import errno
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import raydebias
from raydebias import InputError, RunError
from raydebias.config.sections import DataSpec, ModelSpec, Settings, TrainSpec
from raydebias.images.decoding.pixels import pixels_of
from raydebias.images.preparing import prepare
from raydebias.methods.base import Stage
from raydebias.methods.erm import Erm
from raydebias.parallel import DistContext
from raydebias.training.factory import MethodFactory
from raydebias.trials.run import run_job
from tests.helpers import class_folders, cli, digits, outcomes, save_noise, search

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def truncate(folder, pattern):
    paths = list(Path(folder).rglob(pattern))
    for path in paths:
        data = path.read_bytes()
        path.unlink()  # This process may have it mapped.
        path.write_bytes(data[: len(data) // 2])
    assert paths


def interrupted(job):
    for report in run_job(job, DistContext()):
        yield report
        if job.kind == "trial":
            raise KeyboardInterrupt


@pytest.mark.parametrize(
    "pattern",
    [
        "checkpoint.safetensors",
        "proxy.safetensors",
        "stages/*.safetensors",
        "inputs.npy",
        "*.values.npy",
        "labels.npy",
    ],
)
def test_a_truncated_file_changes_no_result(tmp_path, caplog, pattern):
    class_folders(tmp_path / "images")
    sections = {"data": {"source": str(tmp_path / "images")}, "methods": {"selecmix": {}}, "search": {"trials": 1}}
    with pytest.raises(KeyboardInterrupt):
        search(tmp_path / "a", interrupted, **sections)
    truncate(tmp_path, pattern)
    resumed, unbroken = (search(tmp_path / name, **sections) for name in "ab")
    assert outcomes(resumed) == outcomes(unbroken) and resumed.results == unbroken.results
    assert ("starts again" in caplog.text) == pattern.startswith("checkpoint")


def test_a_truncated_benchmark_is_rebuilt(cache):
    before = pixels_of(prepare(spec := DataSpec(max_images=50)).pooled, range(50))
    truncate(cache, "train-inputs.npy")
    assert np.array_equal(pixels_of(prepare(spec).pooled, range(50)), before)


def test_a_full_cache_is_named(cache):
    with (
        mock.patch("numpy.save", side_effect=OSError("9 requested and 0 written")),
        pytest.raises(RunError, match=str(cache)),
    ):
        raydebias.train("erm", overrides={"data.max_images": 50})


def test_a_damaged_record_has_a_remedy_that_works(tmp_path):
    before = outcomes(search(tmp_path))
    truncate(tmp_path / "out", "study.json")
    with pytest.raises(InputError, match=r"Copy study\.backup\.json to study\.json"):
        search(tmp_path)
    shutil.copy(tmp_path / "out/study.backup.json", tmp_path / "out/study.json")
    assert outcomes(search(tmp_path)) == before


def test_audit_tries_its_output_folder_first(tmp_path, cache):
    class_folders(tmp_path / "images")
    with mock.patch("tempfile.TemporaryFile", side_effect=OSError(errno.EROFS, "Read-only file system")):
        result = cli("audit", "--data", tmp_path / "images", "--out", tmp_path / "out")
    assert result.exit_code == 2 and "Read-only" in result.stderr
    assert [path.name for path in cache.iterdir()] == ["running"]  # No image was read.


def test_a_refused_resume_says_what_changed(tmp_path):
    class_folders(images := tmp_path / "images", each=30)
    search(tmp_path, data={"source": "images"})
    for number in range(3):
        (images / f"cat/{number}.png").rename(images / f"dog/was-{number}.png")
    for number in range(10):
        save_noise(images / f"cat/new-{number}.png", 500 + number)
    with pytest.raises(InputError, match=r"(?s)began on: 3 labels, 10 new images\n.*another --out"):
        search(tmp_path, data={"source": "images"})


class Echo(Erm, Stage):
    def outputs(self):
        return {"seen": self.run.proxy_predictions}


def test_a_first_stage_is_cached_for_its_proxy():
    factory = MethodFactory(digits.__wrapped__(), ModelSpec(backbone="mlp"), DistContext())
    for guesses in (factory.train.labels, factory.train.bias):
        run = factory.build(Erm, Settings(), TrainSpec(), 0, guesses).run
        assert torch.equal(run.first_stage(Echo, Settings(), epochs=1)["seen"], guesses)
