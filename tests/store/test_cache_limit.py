"""The cache keeps to its size, and never at a running command's cost."""

import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import ray

import raydebias
from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.decoding.store import PictureStore
from raydebias.images.preparing import prepare
from raydebias.launch import request
from raydebias.launch.request import RemoteArrays
from raydebias.parallel import DistContext
from raydebias.store import cache
from raydebias.store.cache import using_the_cache
from raydebias.store.folder import Folder
from tests.helpers import ROOT, class_folders, pixels_dataset, started

QUICK = {"model.backbone": "mlp", "proxy.epochs": 1, "train.epochs": 1}
ENTRY_BYTES = 1000
DRIVER = "ab" * 28  # A node's id.


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RAYDEBIAS_CACHE_GB", "0")


def entry(name, used=None):
    folder = cache.entry("data", cache.digest(name), lambda new: (new / "file").write_bytes(bytes(ENTRY_BYTES)))
    if used:
        os.utime(folder, (used, used))
    return folder


def entries():
    return sorted(path for path in Path("cache").glob("*/*") if path.is_dir())


def make_old():
    for path in entries():
        os.utime(path, (1, 1))


def test_the_entries_used_longest_ago_go_until_the_rest_fits(monkeypatch):
    monkeypatch.setenv("RAYDEBIAS_CACHE_GB", f"{3.5 * ENTRY_BYTES / 10**9:.10f}")
    folders = [entry(number, used=number) for number in (4, 1, 2, 5, 3)]
    with using_the_cache():
        entry(1)
    assert [folder.exists() for folder in folders] == [True, True, False, True, False]
    assert len(entries()) == 3


def test_what_a_command_used_stays_past_the_size_until_another_uses_the_cache():
    store = PictureStore("features")
    store.add([b"key"], np.zeros((1, 4)))
    unused = entry("unused")
    make_old()
    with using_the_cache():
        PictureStore("features")
    assert store.folder.exists() and not unused.exists()
    make_old()
    with pytest.raises(InputError, match="mistyped"):
        raydebias.audit("mistyped")
    assert store.folder.exists()
    with using_the_cache():
        entry("other")
    assert not store.folder.exists()


def test_another_commands_entry_stays_until_that_command_is_dead():
    theirs, unused = entry("theirs", used=1), entry("unused", used=2)
    program = (
        "import time\nfrom raydebias.store import cache\n"
        "with cache.using_the_cache():\n"
        "    print(cache.entry('data', cache.digest('theirs'), None), flush=True)\n"
        "    time.sleep(600)"
    )
    with started([sys.executable, "-c", program]) as process:
        assert process.stdout.readline().strip() == str(theirs)
        (running,) = Path("cache", cache.RUNNING).glob("command-*")
        assert theirs.stat().st_mtime >= running.stat().st_mtime
        os.utime(running, (3, 3))  # As if both were long ago.
        os.utime(theirs, (4, 4))
        with using_the_cache():
            entry("mine")
        assert theirs.exists() and not unused.exists()
    with using_the_cache():
        entry("mine")
    assert not theirs.exists() and not running.exists()


@pytest.mark.parametrize("node", [DRIVER, "cd" * 28], ids=["driver", "another"])
def test_a_job_trims_the_cache_of_a_node_that_has_no_command(monkeypatch, node):
    unused = entry("unused", used=1)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: SimpleNamespace(get_node_id=lambda: node))
    monkeypatch.setattr(request, "run_job", lambda job, dist: iter(["report"]))
    job = SimpleNamespace(out=Folder.at(ROOT / "tests/stored/study-3/out"))
    datasets = {cache.digest("fetched"): RemoteArrays(DRIVER, {})}
    resources = SimpleNamespace(cpus=1, device="cpu")
    reports = request.run_request(request.JobRequest(job, datasets, resources), DistContext)
    assert next(reports) == "report"
    reports.close()
    assert Path("cache/data", *datasets).exists() and unused.exists() == (node == DRIVER)


def test_a_users_files_in_the_caches_folder_stay():
    names = class_folders("cache/data")
    make_old()
    with using_the_cache():
        entry("mine")
    assert all(Path("cache/data", name).exists() for name in names)


@pytest.mark.parametrize("size", ["20GB", "-1", "nan"])
def test_a_size_that_is_no_number_is_named(monkeypatch, size):
    monkeypatch.setenv("RAYDEBIAS_CACHE_GB", size)
    with pytest.raises(InputError, match=f"RAYDEBIAS_CACHE_GB .* not '{size}'"):
        raydebias.train("erm")


def test_edits_of_the_corrections_do_not_grow_the_cache():
    class_folders("data", each=20)
    counts = []
    for edit in range(3):
        Path("fixes.csv").write_text(f"path,exclude\ncat/{edit}.png,yes\n")
        make_old()
        raydebias.train("erm", data="data", overrides=QUICK | {"data.corrections": "fixes.csv"}, out=f"out-{edit}")
        counts.append(len([*Path("cache").glob("data/*/")]))
    assert counts == [5] * 3  # The sets of copies, and the pixels and the table of each side.


def test_labels_and_marks_share_the_cached_pixels():
    class_folders("data", each=20)
    Path("fixes.csv").write_text("path,label,bias,confirm\ncat/0.png,dog\ncat/1.png,,dark\ncat/2.png,,,yes\n")
    plain, corrected = (prepare(DataSpec(source="data", corrections=file)) for file in (None, "fixes.csv"))
    for test in (False, True):
        assert pixels_dataset(plain, test).table != pixels_dataset(corrected, test).table
        assert pixels_dataset(plain, test).arrays == pixels_dataset(corrected, test).arrays


@pytest.mark.slow
def test_any_one_entry_may_go(monkeypatch):
    monkeypatch.delenv("RAYDEBIAS_CACHE_GB")
    class_folders("data", each=20)

    def outcome(out):
        cues = raydebias.audit("data", overrides=QUICK, out=out)["cues"]
        return cues, raydebias.train("erm", data="data", overrides=QUICK, out=out).results

    expected = outcome("first")
    assert len(entries()) >= 8
    for number, path in enumerate(entries()):
        shutil.rmtree(path, ignore_errors=True)
        assert outcome(f"out-{number}") == expected, path
