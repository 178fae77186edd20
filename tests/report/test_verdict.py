import json
from pathlib import Path

import numpy as np
import pytest

from raydebias.report.gain import paired_interval
from raydebias.report.summary import Summary
from raydebias.report.verdict import verdicts
from tests.helpers import cli, search, shapes, write_rows


def test_the_interval_is_paired_and_counts_ids_not_images():
    changes, groups = np.repeat([1.0, 0, 0, 1, 0, -1, 1, 0, 1, 1], 40), np.zeros(400, int)
    images, ids = (paired_interval(changes, groups, np.arange(400) // size) for size in (1, 40))
    assert images == pytest.approx((0.4, 0.335, 0.465), abs=0.01) and ids[1] < 0.05 and ids[2] > 0.75
    assert paired_interval(changes * 0, groups, np.arange(400)) == (0, 0, 0)


def test_each_group_counts_the_same():
    changes, groups = np.r_[np.zeros(90), np.ones(10)], np.r_[np.zeros(90, int), np.ones(10, int)]
    assert paired_interval(changes, groups, np.arange(100))[0] == 0.5


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    methods = {"erm": {"train": {"lr": 1e-6}}, "group_dro": {"train": {"lr": 3e-3, "epochs": 20}}}
    sections = {"data": {"max_images": 2500, "bias_ratio": 0.8}, "search": {"objective": "group_mean"}}
    return search(tmp_path_factory.mktemp("verdict"), methods=methods, **sections)


@pytest.mark.parametrize(
    ("winner", "headline"), [("group_dro", "Gain"), ("erm", "Not confirmed"), (None, "Not proven")]
)
def test_the_test_set_changes_the_headline_and_never_the_model(output, winner, headline):
    for row in output.results:
        tested = dict(np.load(path := Path(output.path, row["model"], "tested.npz")))
        np.savez(path, **tested | {"predictions": (tested["labels"] + (row["label"] != winner)) % 10})
    assert cli("report", output.path).exit_code == 0
    (verdict,) = json.loads(Path(output.path, "verdict.json").read_bytes())
    assert (verdict["label"], verdict["model"]) == ("group_dro", output.results[1]["model"])
    assert verdict["headline"].startswith(headline) and "It read bias labels" in verdict["headline"]


def test_empty_and_tiny_groups_are_named(tmp_path):
    rows = shapes(tmp_path, each=20, tested=10)
    rows = [row for row in rows if (row["split"], row["label"], row["bias"]) != ("test", "ring", "red")]
    data = {"source": str(write_rows(tmp_path / "labels.csv", rows))}
    (verdict,) = verdicts(Summary(search(tmp_path, data=data, model={"backbone": "mlp"})))
    assert "no image of ring with red" in verdict.detail and "bar with blue (5)" in verdict.detail
    assert verdict.headline.startswith("Use erm")
    assert "too few conflicts" in verdict.detail and "To settle it" in verdict.detail
