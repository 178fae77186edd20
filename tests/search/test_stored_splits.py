"""A resumed search takes its splits from its folder, and names what has changed in the data."""

import csv
import shutil

import pytest

from raydebias import InputError
from raydebias.api import tuning
from raydebias.images import splits as splitting
from raydebias.search import driver
from raydebias.store import layout
from tests.helpers import ROOT, class_folders, in_process, outcomes, read_splits, save_noise, search, write_rows

pytestmark = pytest.mark.slow


def table(folder):
    names = class_folders(folder, each=20)
    return [
        {"path": name, "label": name[:3], "bias": "xy"[n % 2], "split": "test" if n % 5 == 0 else "train"}
        for n, name in enumerate(names)
    ]


def resume(stored):
    plan, out = tuning.plan_search(stored / "space.yaml", stored / "out", None, None, None)
    driver.execute(plan, out, "tune", None, reports_of=in_process)


@pytest.mark.parametrize("settings", [{}, {"max_images": 20, "label_noise": 0.2}, {"split_rule": "stratified"}])
def test_a_release_that_cuts_other_splits_resumes_on_the_stored_ones(tmp_path, monkeypatch, settings):
    class_folders(tmp_path / "pets", each=20)
    shutil.copy(tmp_path / "pets/cat/0.png", tmp_path / "pets/cat/9.png")
    data = {"source": "pets", **settings}
    space = {"data": data, "matrix": {"train.epochs": [1]}, "search": {"trials": 2}}
    search(tmp_path, **space | {"search": {"trials": 1}})
    unbroken = search(tmp_path, out=tmp_path / "unbroken", **space)
    splits = read_splits(tmp_path / "out")

    cut_splits = splitting.cut_splits
    monkeypatch.setattr(splitting, "cut_splits", lambda *arguments: cut_splits(*arguments)[::-1])
    monkeypatch.setenv("RAYDEBIAS_CACHE", str(tmp_path / "another cache"))
    search(tmp_path, out=tmp_path / "fresh", **space)
    assert read_splits(tmp_path / "fresh") != splits
    assert outcomes(search(tmp_path, **space)) == outcomes(unbroken)
    extended = search(tmp_path, **space | {"matrix": {"train.epochs": [2, 1]}})
    assert read_splits(tmp_path / "out") == splits
    assert len(extended.study["datasets"]) == 1


@pytest.mark.parametrize("noise", [0, 0.2])
def test_each_change_is_named(tmp_path, noise):
    rows = table(tmp_path)
    save_noise(tmp_path / "new.png", 999)

    def searched(rows):
        write_rows(tmp_path / "labels.csv", rows)
        return search(tmp_path, data={"source": "labels.csv", "label_noise": noise}, search={"trials": 1})

    before = searched(rows).results
    first, *others = rows
    changes = {
        "1 label": [first | {"label": "dog"}, *others],
        "1 bias value": [first | {"bias": "y"}, *others],
        "1 split": [first | {"split": "train"}, *others],
        "40 ids": [row | {"patient_id": n // 2} for n, row in enumerate(rows)],
        "1 missing image": others,
        "1 new image": [*rows, first | {"path": "new.png"}],
        "the order of its images": rows[::-1],
    }
    for change, changed in changes.items():
        with pytest.raises(InputError, match=f"began on: {change}\n"):
            searched(changed)
    assert searched(rows).results == before


def test_a_new_image_is_noticed_though_few_are_used(tmp_path):
    class_folders(tmp_path / "pets", each=30)
    search(tmp_path, data={"source": "pets", "max_images": 20}, search={"trials": 1})
    save_noise(tmp_path / "pets/cat/new.png", 999)
    with pytest.raises(InputError, match="began on: 1 new image\n"):
        search(tmp_path, data={"source": "pets", "max_images": 20}, search={"trials": 1})


def test_a_damaged_record_of_the_splits_is_named_and_may_be_deleted(tmp_path):
    class_folders(tmp_path / "pets")
    output = search(tmp_path, data={"source": "pets"}, search={"trials": 1})
    (fingerprint,) = output.study["datasets"]
    record = tmp_path / "out" / layout.ROWS / f"{fingerprint}.npz"
    record.write_bytes(record.read_bytes()[:100])
    with pytest.raises(InputError, match="the record of the splits, is damaged"):
        search(tmp_path, data={"source": "pets"})
    record.unlink()
    assert len(search(tmp_path, data={"source": "pets"}).trials) == 3
    assert record.exists()


@pytest.mark.parametrize(
    ("version", "change"), [(1, "some of its labels or images"), (2, "1 new image, 1 missing"), (3, "1 new image, 1 m")]
)
def test_a_replaced_image_is_noticed_in_every_format(tmp_path, version, change):
    stored = shutil.copytree(ROOT / f"tests/stored/study-{version}", tmp_path / "study")
    save_noise(min((stored / "images").rglob("*.png")), 999)
    with pytest.raises(InputError, match=f"began on: {change}"):
        resume(stored)


def test_splits_that_were_edited_since_format_3_are_noticed(tmp_path):
    stored = shutil.copytree(ROOT / "tests/stored/own-images-3", tmp_path / "study")
    with (stored / "images/labels.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    write_rows(stored / "images/labels.csv", [row | {"split": row["path"].split("/")[0]} for row in rows])
    with pytest.raises(InputError, match=r"began on: \d+ splits\n"):
        resume(stored)
