"""Scores, and copies of a model with other class offsets."""

import csv
import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import raydebias
from raydebias import InputError, load_model
from raydebias.evaluating.evaluate import _odds
from raydebias.maths.calibration import offsets_for_recall, offsets_for_shares
from raydebias.report.scorecard import by_class, curves
from raydebias.wording.statement import describe_shares
from tests.helpers import cli, write_rows


def plates(folder, count, seed, brighter=0):
    """A defect is a little brighter. So is everything at the new site."""
    rng, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for number in range(count):
        label = number % 2
        pixels = rng.normal(90 + 40 * label + brighter + rng.normal(0, 14), 10, (8, 8, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.png")
        rows.append({"path": f"{number}.png", "label": ("good", "defect")[label]})
    return write_rows(folder / "labels.csv", rows)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    settings = {"data.copies": "exact", "train.epochs": 5, "proxy.epochs": 1, "proxy.scored_on": "val"}
    output = raydebias.train("erm", data=plates(folder / "home", 300, 0), overrides=settings, out=folder / "out")
    return (
        folder / "out" / output.results[0]["model"],
        plates(folder / "new", 200, 1, -35),
        plates(folder / "more", 400, 2, -35),
    )


def scored(model, data, out, **options):
    return raydebias.evaluate(model, data, out=out, overrides={"data.copies": "exact"}, **options)


def test_stated_shares_mend_a_model_at_a_darker_site_and_predict_points_there(site, tmp_path):
    model, new, more = site
    assert "raydebias calibrate" in cli("predict", model, new).stderr
    assert "calibrate" not in cli("predict", model, model.parents[3] / "home").stderr
    result = cli("calibrate", model, "--data", new.parent, "--shares", "same", "--out", tmp_path / "same")
    assert result.exit_code == 0, result.output
    assert "calibrate" not in cli("predict", tmp_path / "same", more).stderr
    before, after = scored(model, more, tmp_path / "a"), scored(tmp_path / "same", more, tmp_path / "b")
    assert before["accuracy"] < 0.75 < 0.88 < after["accuracy"]
    assert after["auc"] == pytest.approx(before["auc"], abs=1e-4)
    raydebias.calibrate(tmp_path / "same", new, shares={"good": 0.2, "defect": 0.8}, out=tmp_path / "other")
    rows = raydebias.predict(tmp_path / "other", new, scores=True)
    assert np.mean([row["score_defect"] for row in rows]) == pytest.approx(0.8, abs=1e-3)


@pytest.mark.slow
def test_a_recall_is_met_on_other_images_and_through_onnx(site, tmp_path):
    pytest.importorskip("onnxruntime")
    model, new, more = site
    found = raydebias.calibrate(model, new, recall="defect=0.9", out=tmp_path / "new", overrides=["data.copies=exact"])
    assert found["before"]["recall"] < 0.5
    assert found["after"]["recall"] == 0.91
    assert found["after"]["false_alarms"] > found["before"]["false_alarms"]
    low, high = found["interval"]
    own = scored(tmp_path / "new", more, tmp_path / "a")["by_class"]["defect"]
    assert low < own["recall"] < high
    assert cli("export", tmp_path / "new", "--out", tmp_path / "model.onnx").exit_code == 0
    assert scored(tmp_path / "model.onnx", more, tmp_path / "b")["by_class"]["defect"] == pytest.approx(own, abs=1e-4)
    assert "flatters it" in scored(tmp_path / "new", new, tmp_path / "c")["scored"]


def test_a_calibrated_model_leaves_out_its_patients_but_not_their_folder(site, tmp_path):
    model, _, more = site
    rows = [
        {"path": more.with_name(f"{n}.png"), "label": ("good", "defect")[n % 2], "patient": f"P{n // 4}"}
        for n in range(200)
    ]
    first = write_rows(tmp_path / "first.csv", rows[:98])
    raydebias.calibrate(model, first, recall="defect=0.9", out=tmp_path / "new", overrides=["data.copies=exact"])
    card = scored(tmp_path / "new", write_rows(tmp_path / "second.csv", rows[98:]), tmp_path / "scored")
    assert (card["images"], card["left_out"]) == (100, 2)


def test_the_interval_of_a_recall_holds_it_19_times_in_20():
    generator, held, recalls = torch.Generator().manual_seed(0), [], []
    for _ in range(600):
        logits = torch.stack([torch.randn(50, generator=generator), torch.zeros(50)], dim=1)
        offsets, (low, high) = offsets_for_recall(logits, 0, 0.9)
        recalls.append(float(torch.special.ndtr(offsets[0])))
        held.append(low <= recalls[-1] <= high)
    assert np.mean(held) == pytest.approx(0.95, abs=0.025)
    assert np.mean(recalls) == pytest.approx(0.9, abs=0.01)


def test_shares_are_met_however_sure_the_model_is():
    logits = 20 * torch.randn(500, 3, generator=torch.Generator().manual_seed(0)) + torch.tensor([300, 0, -50])
    shares = torch.tensor([0.1, 0.3, 0.6])
    torch.testing.assert_close(
        (logits + offsets_for_shares(logits, shares)).softmax(1).mean(0), shares, atol=2e-3, rtol=0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "No shares are assumed"),
        ({"shares": "same", "recall": "good=0.9"}, "Give one of"),
        ({"shares": "good=0.7"}, "lacks: defect"),
        ({"shares": "good=0.7,defect=0.7"}, "add up to 1.4"),
        ({"shares": "good=70,defect=30"}, "between 0 and 1"),
        ({"shares": "good=0,7,defect=0,3"}, "between 0 and 1"),
        ({"shares": "good=0.5,good=0.5"}, "twice"),
        ({"recall": "defekt=0.9"}, "no class of this model.*defect"),
        ({"recall": {"defect": 1}}, "between 0 and 1"),
        ({"recall": "defect=0.9, good=0.9"}, "takes one class"),
        ({"recall": "defect=0.999"}, "at least 999 images of defect"),
    ],
)
def test_bad_requests_write_nothing(site, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        raydebias.calibrate(*site[:2], out=tmp_path / "new", **options)
    assert not (tmp_path / "new").exists()


def test_it_overwrites_nothing_and_passes_over_test_and_training_images(site, tmp_path):
    model, new, _ = site
    card = (model / "model.json").read_bytes()
    for taken in (model, new):
        assert cli("calibrate", model, "--data", new, "--shares=same", "--out", taken).exit_code == 2
    assert (model / "model.json").read_bytes() == card
    rows = list(csv.DictReader(new.read_text().splitlines()))
    for tested, says in ((50, "set on 150 labelled images"), (200, "can no longer test the new model")):
        split = [
            row | {"path": new.with_name(row["path"]), "split": "test" if at < tested else "train"}
            for at, row in enumerate(rows)
        ]
        data = write_rows(tmp_path / "labels.csv", split)
        found = raydebias.calibrate(model, data, recall="good=0.5", out=tmp_path / str(tested))
        assert says in " ".join(found["statement"]["data"])
    found = raydebias.calibrate(model, model.parents[3] / "home", recall="good=0.5", out=tmp_path / "b")
    assert int(found["statement"]["data"][0].split()[4]) < 100
    assert "Left out: " in " ".join(found["statement"]["data"])
    again = raydebias.calibrate(tmp_path / "200", new, recall="good=0.5", out=tmp_path / "again")
    assert "flatters it" in " ".join(again["statement"]["data"])


def test_predict_expects_the_answers_that_the_model_gave_and_not_the_true_shares(site, tmp_path):
    model, _, more = site
    found = raydebias.calibrate(model, more, shares="good=0.9,defect=0.1", out=tmp_path / "rare")
    answers = [row["prediction"] for row in raydebias.predict(found["model"], more)]
    assert load_model(found["model"]).expected_shares == [answers.count(name) / 400 for name in ("defect", "good")]
    assert "rare classes: defect" in found["statement"]["warnings"][0]


def test_a_stored_model_can_be_calibrated_to_stated_shares(site, tmp_path):
    model = load_model("tests/stored/model-4")
    images = np.random.default_rng(0).integers(0, 256, (10 * len(model.classes), 16, 16, 3), np.uint8)
    with pytest.raises(InputError, match="no record of its training shares"):
        raydebias.calibrate(model, images, shares="same", out=tmp_path)
    found = raydebias.calibrate(
        model, images, shares=dict.fromkeys(model.classes, 1 / len(model.classes)), out=tmp_path
    )
    inputs = torch.rand(2, *model.input_shape)
    torch.testing.assert_close(load_model(tmp_path)(inputs), model(inputs) + torch.tensor([*found["offsets"].values()]))


def test_a_file_of_scores_is_evaluated_as_its_model_is(site, tmp_path):
    model, new, _ = site
    assert cli("predict", model, new, "--scores", "--out", tmp_path / "with.csv").exit_code == 0
    assert cli("predict", model, new, "--out", tmp_path / "without.csv").exit_code == 0
    assert (tmp_path / "with.csv").read_text().splitlines()[0].endswith("unfamiliar,score_defect,score_good")
    cards = [
        scored(each, new, tmp_path / each.stem) for each in (model, tmp_path / "with.csv", tmp_path / "without.csv")
    ]
    assert cards[0]["auc"] > 0.9
    assert cards[1]["auc"] == pytest.approx(cards[0]["auc"], abs=1e-3)
    assert cards[2]["auc"] is None
    assert cards[2]["by_class"]["good"]["recall"] == cards[0]["by_class"]["good"]["recall"]
    assert (tmp_path / "with/evaluation.html").read_text().count("<polyline") == 2
    assert json.loads((tmp_path / "with/evaluation.json").read_text())["by_class"] == cards[1]["by_class"]


def test_recall_precision_auc_and_curve_by_hand():
    labels, predictions = np.array([0, 0, 1, 1]), np.array([0, 1, 1, 1])
    scores = np.array([[4, -4, 0], [1, -1, 0], [2, -2, 0], [0, 0, 0]])
    found = by_class(labels, predictions, scores, "abc")
    assert found["a"] == {"recall": 0.5, "precision": 1, "auc": 0.75}
    assert found["b"] == {"recall": 1, "precision": 2 / 3, "auc": 0.75}
    assert set(found["c"].values()) == {None}
    assert curves(labels, scores, "abc")["a"] == [1] * 50 + [2 / 3] * 50


@pytest.mark.parametrize(("a", "b", "says"), [(80, 20, True), (60, 40, False), (21, 9, False), (20, 0, False)])
def test_predict_speaks_of_shares_only_where_they_are_surely_far_off(a, b, says):
    assert bool(describe_shares(["a"] * a + ["b"] * b, ["a", "b"], [0.5, 0.5])) == says


def test_a_classs_odds_are_against_all_the_others():
    logits = torch.randn(5, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    np.testing.assert_allclose(_odds(SimpleNamespace(logits=logits)), logits.softmax(dim=1).logit())
