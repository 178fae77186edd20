"""A model scores the same in its search as in `evaluate` and `predict`, though it trained in bf16."""

from pathlib import Path

import numpy as np
import pytest

import raydebias
from tests.helpers import search, shapes, write_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("kind", ["from scratch", "frozen"])
def test_each_test_image_gets_the_same_prediction_and_confidence(tmp_path, request, kind):
    rows = shapes(tmp_path, ratio=0.5, each=30, tested=15, grain=90)
    model = {"backbone": "mlp"}
    if kind == "frozen":
        model = {"backbone": request.getfixturevalue("tiny_vit"), "pretrained": True, "frozen": True}
    source = write_rows(tmp_path / "labels.csv", rows)
    train = {"precision": "bf16", "lr": 1e-3}
    output = search(tmp_path, data={"source": str(source)}, model=model, train=train, search={"trials": 1})
    (run,) = output.results
    folder = Path(output.path, run["model"])
    tested = np.load(folder / "tested.npz")
    predicted = raydebias.predict(folder, [tmp_path / row["path"] for row in rows if row["split"] == "test"])
    assert [row["prediction"] for row in predicted] == [("bar", "ring")[label] for label in tested["predictions"]]
    assert [row["confidence"] for row in predicted] == pytest.approx(tested["confidence"], abs=2e-5)
    assert raydebias.evaluate(folder, source)["accuracy"] == run["test_accuracy"]
