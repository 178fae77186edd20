"""Scores by group, calibration and heat maps."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.stats import binomtest

import raydebias
from raydebias.config.sections import DataSpec
from raydebias.images.readers.choose import list_data
from raydebias.maths.calibration import temperature
from raydebias.models.nuisances.registry import Ignored
from raydebias.models.saved import SavedModel
from raydebias.serving.predict import heat_maps
from tests.helpers import ROOT, class_folders, cli, save_noise, shapes, space_file, write_rows


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("evaluate")
    data = write_rows(folder / "labels.csv", rows := shapes(folder, grain=60))
    sections = {"methods": {"erm": {}, "group_dro": {}}, "search": {"objective": "group_mean"}}
    space = space_file(folder, data={"source": str(data)}, model={"backbone": "mlp"}, **sections)
    assert cli("tune", "--space", space, "--out", folder / "out", "--set", "train.precision=fp32").exit_code == 0
    run = raydebias.Output(folder / "out").results[0]
    return folder, rows, run, folder / "out" / run["model"]


@pytest.mark.slow
def test_the_test_split_scores_as_it_did_in_the_search(searched, tmp_path):
    folder, _, run, model = searched
    result = cli("evaluate", model, "--data", folder / "labels.csv", "--out", tmp_path)
    card = json.loads((tmp_path / "evaluation.json").read_bytes())
    assert (card["accuracy"], card["worst_group_accuracy"]) == (run["test_accuracy"], run["test_worst_group_accuracy"])
    expected = [(("bar", "ring")[y], ("blue", "red")[b], size, right) for y, b, size, right in run["test_groups"]]
    assert [(g["label"], g["bias"], g["images"], g["correct"]) for g in card["groups"]] == expected
    wilson = binomtest(card["correct"], 80).proportion_ci(method="wilson")
    assert card["interval"] == pytest.approx(wilson, abs=1e-4) and "Worst group" in result.stdout
    assert np.trace(card["confusion"]["counts"]) == card["correct"] < 80
    page = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert page.count(" sure)<span") == len(card["mistakes"]) == min(80 - card["correct"], 40)


@pytest.mark.slow
def test_data_without_splits_is_scored_whole_even_with_one_class(searched):
    folder, rows, _, model = searched
    rings = [row for row in rows if row["label"] == "ring"][-30:]
    card = raydebias.evaluate(model, write_rows(folder / "rings.csv", rings, "path", "label"))
    assert [(group["label"], group["bias"], group["images"]) for group in card["groups"]] == [("ring", None, 30)]
    with pytest.raises(raydebias.InputError, match=r"does not know these classes.*star"):
        raydebias.evaluate(model, write_rows(folder / "stars.csv", [rings[0] | {"label": "star"}]))


@pytest.mark.slow
def test_the_report_opens_with_the_recommended_model_against_erm(searched):
    page = (searched[0] / "out/report.html").read_text(encoding="utf-8")
    parts = ["What to do next", "raydebias predict", "Worst group", "Confusion matrix of", "Mistakes:", "All methods"]
    assert sorted(parts, key=page.index) == parts
    assert cli("report", searched[0] / "out").exit_code == 0
    assert (searched[0] / "out/report.html").read_text(encoding="utf-8").count("<figure") == page.count("<figure")


@pytest.mark.parametrize("columns", [("path",), ("label", "path", "split")])
@pytest.mark.slow
def test_predict_takes_a_label_file_and_draws_heat_maps(searched, tmp_path, columns):
    folder, rows, _, model = searched
    listed = write_rows(folder / "some.csv", [row | {"label": ""} for row in rows[-3:]], *columns)
    found = list(csv.DictReader(io.StringIO(cli("predict", model, listed, "--heat-maps", tmp_path).stdout)))
    assert [row["path"] for row in found] == [row["path"] for row in rows[-3:]]
    stored = np.load(model / "tested.npz")["confidence"][-3:]
    assert [float(row["confidence"]) for row in found] == pytest.approx(stored, abs=1e-4)
    assert {Path(row["heat_map"]) for row in found} == set(tmp_path.iterdir())
    assert Image.open(found[0]["heat_map"]).size == (336, 336)


def test_the_temperature_undoes_overconfidence():
    generator = torch.Generator().manual_seed(0)
    logits = 2 * torch.randn(4000, 3, generator=generator)
    labels = torch.multinomial(logits.softmax(dim=1), 1, generator=generator)[:, 0]
    assert temperature(4 * logits, labels, torch.ones(4000)) == pytest.approx(4, rel=0.1)
    found = temperature(logits, labels, torch.ones(4000))
    assert temperature(1.03 * logits, labels, torch.ones(4000)) == pytest.approx(1.03 * found, rel=0.005)
    flawless = 20 * torch.eye(2).repeat(5, 1)
    assert (flawless / temperature(flawless, flawless.argmax(dim=1), torch.ones(10))).softmax(dim=1).max() < 0.97


@pytest.mark.slow
def test_a_model_divides_its_logits_by_its_temperature(searched):
    model, images = raydebias.load_model(searched[3]), torch.rand(2, 3, 32, 32)
    assert model.temperature != 1
    assert torch.allclose(model(images) * model.temperature, model.head(model.features(images)), atol=1e-5)


def test_a_heat_map_lies_where_the_model_looks():
    card = {"preprocessing": {"shape": (3, 16, 16)}, "backbone": "mlp", "encoders": 1, "head_width": 8, "classes": "ab"}
    card |= {"input_size": None, "temperature": 1, "ignores": [], "zoom": 1, "first_look": None, "frozen": None}
    card |= dict.fromkeys(["offsets", "training_shares", "expected_shares"])
    model = SavedModel(card, Ignored()).requires_grad_(False)
    model.encoder[1].weight.view(-1, 3, 16, 16)[..., 4:] = 0
    heat = heat_maps(model, torch.rand(4, 3, 16, 16))
    assert heat[..., :4].amax(dim=(1, 2)).min() > 0.5 and heat[..., 5:].max() == 0


def test_heat_maps_and_pages_among_the_images_do_not_become_data(tmp_path):
    names = class_folders(tmp_path)
    model = ROOT / "tests/stored/model-1"
    raydebias.evaluate(model, tmp_path, out=tmp_path / "scores")
    for folder in ("maps", "cat", "dog/maps"):
        assert len(raydebias.predict(model, tmp_path, heat_maps=tmp_path / folder)) == len(names)
    save_noise(tmp_path / "cat/7-own.png", 99)  # Named as a heat map is.
    listing = list_data(DataSpec(source=str(tmp_path)))
    assert {item.name for item in listing.items} == {*names, "cat/7-own.png"} and not listing.notes
