"""A tracker, and two backbones side by side, need nothing but their own file and a line in a registry."""

from collections import defaultdict
from unittest import mock

import numpy as np
import pytest

from raydebias import load_model, predict
from raydebias.models.backbones import BACKBONES
from raydebias.search import results_writer
from tests.helpers import on_scenes, search, write_rows
from tests.toys import Diary, two_backbones


@pytest.mark.parametrize("batch", [1, 2])
def test_a_tracker_hears_of_every_trial_and_final_run(tmp_path, batch):
    with mock.patch.object(results_writer, "LISTENERS", [*results_writer.LISTENERS, Diary]):
        search(tmp_path, train={"epochs": 2}, search={"trials": 2, "batch": batch})
    heard = defaultdict(list)
    for line in (tmp_path / "out/diary.txt").read_text().splitlines():
        run, _, text = line.partition(": ")
        heard[run].append(text)
    epochs = ["begins as erm", "epoch 1", "epoch 2"]
    assert list(heard)[:2] == ["erm/trial-0", "erm/trial-1"]
    assert list(heard.values()) == [[*epochs, "complete"], [*epochs, "complete"], [*epochs, "complete, tested"]]


@pytest.mark.slow
def test_two_backbones_side_by_side_are_searched_saved_and_loaded(tmp_path):
    rows = on_scenes(tmp_path, each=20)
    data = {"source": str(write_rows(tmp_path / "labels.csv", rows)), "copies": "exact"}
    model = {"backbone": "two", "pretrained": True, "frozen": True, "ignore": "surroundings"}
    with mock.patch.dict(BACKBONES, two=two_backbones):
        output = search(tmp_path, data=data, model=model, methods={"heads": {}}, train={"precision": "fp32"})
        loaded = load_model(f"{output.path}/{output.results[0]['model']}")
    assert loaded.feature_size == 48 + 16
    answers = predict(loaded, [tmp_path / row["path"] for row in rows if row["split"] == "test"])
    tested = np.load(f"{loaded.location}/tested.npz")
    assert [row["confidence"] for row in answers] == pytest.approx(tested["confidence"].tolist(), abs=1e-3)
