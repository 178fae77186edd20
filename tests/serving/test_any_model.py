"""`evaluate` on models that raydebias did not train."""

import csv
import json
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn

import raydebias
from raydebias import InputError
from raydebias.evaluating.probes import Probed
from raydebias.examine.examination import Edits
from raydebias.models.nuisances.base import Sample
from tests.helpers import ROOT, class_folders, cli, on_scenes, save_noise, shapes, write_rows

CLASSES = ["bar", "ring"]
SMALL = {"data.image_size": 16}  # Too small to seek a subject in, which spares the backbone.
BY_TINT = np.float32([[9, 0], [0, 0], [0, 9]])


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shapes")
    rows = shapes(folder, ratio=0.95, each=60, tested=20)
    return write_rows(folder / "labels.csv", rows), rows


def by_tint(images):
    return images.mean(dim=(2, 3)) @ torch.from_numpy(BY_TINT)


def onnx_by_tint(path, shape=("n", 3, 32, 32), kind=TensorProto.FLOAT, softmax=False, **metadata):
    axes = [2, 3] if shape[1] != 32 else [1, 2]
    nodes = [
        helper.make_node("Cast", ["x"], ["floats"], to=TensorProto.FLOAT),
        helper.make_node("ReduceMean", ["floats"], ["means"], axes=axes[: len(shape) - 2], keepdims=0),
        helper.make_node("MatMul", ["means", "weights"], ["scores"]),
        helper.make_node("Softmax" if softmax else "Identity", ["scores"], ["y"]),
    ]
    weights = BY_TINT if 3 in shape[1:] else BY_TINT[:1]
    graph = helper.make_graph(
        nodes,
        "tint",
        [helper.make_tensor_value_info("x", kind, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(weights, "weights")],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
    helper.set_model_props(model, metadata)
    onnx.save(model, path)
    return path


def evaluate(model, data, out, **options):
    return raydebias.evaluate(model, data[0], overrides=SMALL, out=out / "out", **options)


def groups(card):
    return {(group["label"], group["bias"]): group["accuracy"] for group in card["groups"]}


FOLLOWS_TINT = {("bar", "red"): 1, ("bar", "blue"): 0, ("ring", "red"): 0, ("ring", "blue"): 1}


def test_a_callable_is_scored_by_group_and_by_cue(data, tmp_path):
    card = evaluate(by_tint, data, tmp_path, classes=CLASSES, image_size=24)
    assert card == json.loads((tmp_path / "out/evaluation.json").read_bytes())
    assert groups(card) == FOLLOWS_TINT and "24×24, with values from 0 to 1" in card["input"]
    colour = next(cue for cue in card["cues"] if cue["name"] == "colour at the border")
    assert [(side["images"], side["accuracy"]) for side in (colour["agreeing"], colour["contradicting"])] == [
        (20, 1),
        (20, 0),
    ]
    assert card["reliance"] == {"surroundings": None, "camera": 0}
    assert "reliance on the surroundings is unknown" in " ".join(card["statement"]["model"])
    assert "but only 0%" in card["statement"]["headline"] and not card["statement"]["warnings"]
    card = evaluate(by_tint, data, tmp_path / "at its size", classes=CLASSES, image_size=16)
    audited = raydebias.audit(data[0], overrides=SMALL | {"proxy.epochs": 1}, out=tmp_path / "audit")
    assert {cue["name"] for cue in card["cues"]} >= {cue["name"] for cue in audited["cues"] if cue["sentence"]}


def test_a_module_runs_in_evaluation_mode_and_is_left_as_it_was(data, tmp_path):
    layer = nn.Linear(3, 2, bias=False)
    layer.weight.data = torch.from_numpy(BY_TINT.T)
    module = nn.Sequential(nn.BatchNorm2d(3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.9), layer).double()
    assert groups(evaluate(module, data, tmp_path, classes=CLASSES, image_size=(16, 20))) == FOLLOWS_TINT
    assert module.training and module[3].training and module[0].num_batches_tracked == 0


@pytest.mark.parametrize(
    "form",
    [
        {},
        {"shape": (1, 3, 32, 32)},
        {"shape": (7, 3, 20, 30)},
        {"shape": ("n", 32, 32, 3)},
        {"kind": TensorProto.UINT8},
        {"kind": TensorProto.FLOAT16},
        {"classes": "not JSON"},
        {"names": "{0: 'bar', 1: 'ring'}"},
    ],
    ids=str,
)
def test_an_onnx_file_in_its_usual_forms(data, tmp_path, form):
    model = onnx_by_tint(tmp_path / "m.onnx", **form)
    result = cli(
        "evaluate",
        model,
        "--classes",
        "bar, ring",
        "--data",
        data[0],
        "--set=data.image_size=16",
        "--out",
        tmp_path / "o",
    )
    assert groups(json.loads((tmp_path / "o/evaluation.json").read_bytes())) == FOLLOWS_TINT
    assert "The model was fed RGB images" in result.stdout and "What to do next" in result.stdout


def test_probabilities_give_the_confidence_that_logits_do(data, tmp_path):
    models = [onnx_by_tint(tmp_path / f"{softmax}.onnx", softmax=softmax) for softmax in (False, True)]
    first, second = (evaluate(model, data, tmp_path, classes=CLASSES)["mistakes"][0] for model in models)
    assert first["confidence"] == pytest.approx(second["confidence"], abs=1e-5)


@pytest.mark.parametrize(
    ("form", "options", "message"),
    [
        ({}, {}, "names no classes.*--classes a,b,c"),
        ({}, {"classes": "bar,ring,star"}, r"shape \(\d+, 2\). With 3 classes"),
        ({}, {"classes": "bar,bar"}, "different names"),
        ({}, {"classes": "bar,star"}, "does not know these classes.*ring"),
        ({}, {"classes": CLASSES, "image_size": 64}, r"takes images of shape \(32, 32\)"),
        ({}, {"classes": CLASSES, "scale": "imagnet"}, "Did you mean 'imagenet'"),
        ({"classes": '["bar", "ring"]'}, {"classes": "ring,bar"}, "names its own classes"),
        ({"shape": ("n", 3, "h", "w")}, {"classes": CLASSES}, "--image-size"),
        ({"shape": ("n", 1, 28, 28)}, {"classes": CLASSES}, r"takes 'x' of shape \(n, 1, 28, 28\)"),
        ({"shape": ("n", 3, 64)}, {"classes": CLASSES}, "a batch of RGB images"),
    ],
)
def test_an_onnx_file_that_does_not_fit_is_refused(data, tmp_path, form, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(onnx_by_tint(tmp_path / "m.onnx", **form), data, tmp_path, **options)
    assert not (tmp_path / "out/evaluation.json").exists()


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda images: images.mean(dim=(1, 2, 3)), "a score for each class"),
        (lambda images: by_tint(images) * torch.nan, "not finite"),
        (lambda images: "bar", "array of numbers"),
        (lambda images: images @ torch.ones(5, 5), r"failed on a batch of RGB images of shape \(\d+, 3, 16, 16\)"),
        (3, "not int"),
    ],
)
def test_a_callable_that_does_not_fit_is_refused(data, tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        evaluate(model, data, tmp_path, classes=CLASSES, image_size=16)


@pytest.mark.parametrize(("name", "message"), [("m.onnx", "not an ONNX model"), ("m.pt", "an ONNX file, a CSV")])
def test_another_kind_of_file_is_refused(data, tmp_path, name, message):
    (tmp_path / name).write_text("no model")
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path / name, data, tmp_path)


def test_a_model_that_breaks_on_other_scales_is_still_scored(data, tmp_path):
    card = evaluate(
        lambda images: images.sqrt().mean(dim=(2, 3))[:, :2], data, tmp_path, classes=CLASSES, image_size=16
    )
    assert card["images"] == 40 and not card["statement"]["warnings"]


@pytest.mark.parametrize(("model", "images"), [(by_tint, 2), (lambda images: by_tint(images) * 0, 40)])
def test_no_reliance_is_claimed_for_a_few_images_or_a_constant_model(data, tmp_path, model, images):
    few = write_rows(data[0].with_name(f"{images}.csv"), data[1][-images:])
    card = evaluate(model, [few], tmp_path, classes=CLASSES, image_size=16)
    assert card["reliance"] == {"surroundings": None, "camera": None} and "rely" not in card["statement"]["headline"]


def predictions(data):
    return [{"path": row["path"], "prediction": CLASSES[row["bias"] == "blue"]} for row in data[1]]


@pytest.mark.parametrize("start", ["", "./", "{folder}/", "{name}/", "/mnt/other/machine/", "D:\\scans\\"])
def test_a_file_of_predictions(data, tmp_path, start):
    start = start.format(folder=data[0].parent, name=data[0].parent.name)
    rows = [row | {"path": start + row["path"]} for row in predictions(data)]
    card = evaluate(write_rows(tmp_path / "p.csv", rows), data, tmp_path)
    assert groups(card) == FOLLOWS_TINT and card["cues"] and len(card["mistakes"]) == 20
    assert card["reliance"] == {"surroundings": None, "camera": None} and card["input"] is None


def test_predictions_as_numbers_and_for_some_images(data, tmp_path):
    rows = [row | {"prediction": CLASSES.index(row["prediction"])} for row in predictions(data)[:-4]]
    table = write_rows(tmp_path / "p.csv", [*rows, {"path": "/home/ann/other.png", "prediction": 0}])
    with pytest.raises(InputError, match=r"(?s)'0' is no class.*--classes"):
        evaluate(table, data, tmp_path)
    card = evaluate(table, data, tmp_path, classes=CLASSES)
    assert card["images"] == 36 and groups(card) == FOLLOWS_TINT
    assert "4 of 40 images have no prediction" in str(card["warnings"]) and "such as other.png" in str(card["warnings"])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n0.png,bar\n", "columns path and prediction"),
        ("0.png bar\n1.png ring\n", "no header, and its columns are parted by spaces"),
        ("path,prediction\nx.png,bar\n", "none of the data's images.*'x.png'"),
        ("path,prediction\n0.png,Bar\n", "Did you mean 'bar'"),
        ("path,prediction\n0.png,bar\n0.png,ring\n", "an earlier line"),
    ],
)
def test_predictions_that_cannot_be_used_are_refused(data, tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        evaluate(tmp_path / "p.csv", data, tmp_path)


@pytest.mark.slow
def test_our_model_its_onnx_file_and_its_predictions_score_alike(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    class_folders("photos")
    model = shutil.copytree(ROOT / "tests/stored/model-3", "model")
    assert cli("export", model, "--out", "m.onnx").exit_code == 0
    assert "cannot tell whether images are unlike" in cli("predict", model, "photos", "--out", "sub/p.csv").stderr
    cards = [raydebias.evaluate(each, "photos") for each in (model, "m.onnx", "sub/p.csv")]
    assert cards[0]["confusion"] == cards[1]["confusion"] == cards[2]["confusion"]
    assert cards[0]["reliance"] == cards[1]["reliance"] and cards[0]["images"] == 20


@pytest.mark.slow
def test_reliance_tells_a_model_of_the_scene_from_one_of_the_subject(tmp_path, default_backbone):
    labels = write_rows(tmp_path / "labels.csv", on_scenes(tmp_path, each=2, tested=16))

    def by_scene(images):
        return images[:, [1, 0], :8].mean(dim=(2, 3))

    def by_subject(images):
        """Only a cross has a long straight run of black."""
        ink = (images.amax(dim=1, keepdim=True) < 0.25).float()
        longest = nn.functional.avg_pool2d(ink, (1, 17), stride=1).amax(dim=(1, 2, 3))
        return torch.stack([longest, torch.full_like(longest, 0.97)], dim=1)

    options = {"classes": ["cross", "ring"], "image_size": 84}
    scene = raydebias.evaluate(by_scene, labels, out=tmp_path / "scene", **options)
    assert scene["reliance"]["surroundings"] > 0.9 and "relies on the surroundings" in scene["statement"]["headline"]
    assert scene["statement"]["next"][0]["command"].endswith("--data DATA --ignore surroundings")
    assert "Surroundings swapped" in Path(scene["page"]).read_text(encoding="utf-8")
    subject = raydebias.evaluate(by_subject, labels, out=tmp_path / "subject", **options)
    assert subject["accuracy"] > 0.9 and subject["reliance"]["surroundings"] < 0.2


def test_an_onnx_file_with_symbolic_axes_and_a_label_first_and_numbered_names(data, tmp_path):
    path = onnx_by_tint(tmp_path / "m.onnx", ("n", 3, "h", "w"), names="{0: 'bar', 1: 'ring'}")
    model = onnx.load(path)
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "num_channels"
    model.graph.node.append(helper.make_node("ArgMax", ["y"], ["label"], axis=1, keepdims=0))
    model.graph.output.insert(0, helper.make_tensor_value_info("label", TensorProto.INT64, None))
    onnx.save(model, path)
    assert groups(evaluate(path, data, tmp_path, image_size=32)) == FOLLOWS_TINT


@pytest.mark.parametrize(("heading", "options"), [("index", {}), ("label", {"prediction_column": "Label"})])
def test_predictions_under_other_headings(data, tmp_path, heading, options):
    rows = [
        {"filename": row["path"], heading: CLASSES.index(row["prediction"]), "prob": 0.7} for row in predictions(data)
    ]
    card = evaluate(write_rows(tmp_path / "p.csv", rows), data, tmp_path, classes=CLASSES, **options)
    assert groups(card) == FOLLOWS_TINT and card["mistakes"][0]["confidence"] == 0.7
    swapped = evaluate(tmp_path / "p.csv", data, tmp_path, classes=CLASSES[::-1], **options)
    assert "--classes bar,ring" in swapped["statement"]["next"][0]["text"]


def test_the_headline_says_how_few_images_have_a_prediction(data, tmp_path):
    card = evaluate(write_rows(tmp_path / "p.csv", predictions(data)[-3:]), data, tmp_path)
    assert "on the 3 of 40 images that have a prediction" in card["statement"]["headline"]


@pytest.mark.slow
def test_pictures_that_have_no_surroundings_are_not_measured_for_them(tmp_path, real_data, default_backbone):
    with (real_data / "sites/cracks/all.csv").open() as file:
        rows = [row | {"path": str(real_data / "sites/cracks" / row["path"])} for row in csv.DictReader(file)]
    labels = write_rows(tmp_path / "labels.csv", rows[::16], "path", "label")

    def by_contrast(images):
        contrast = images.flatten(1).std(dim=1)
        return torch.stack([contrast, torch.full_like(contrast, 0.1)], dim=1)

    card = raydebias.evaluate(by_contrast, labels, classes="crack,sound", image_size=64, scale="0..1")
    audited = raydebias.audit(labels, out=tmp_path / "audit")
    for found in (card, audited):
        assert found["reliance"]["surroundings"] is None and found["reliance"]["camera"] is not None
        assert "no subject that stands out" in " ".join(found["statement"]["model"])


def test_an_edit_that_changed_nothing_is_not_counted():
    pixels = torch.zeros(4, 3, 2, 2)
    nuisance = mock.Mock(edited=lambda sample: sample.images + torch.tensor([0, 0, 0, 1]).view(4, 1, 1, 1))
    edits = Edits(Sample(pixels, torch.zeros(4), None, None), {"surroundings": nuisance}, {})
    assert Probed([], edits, {"surroundings": torch.tensor([0, 0, 0, 1])}).shares == {"surroundings": 1}


@pytest.mark.parametrize("folder", ["train/cat", "test/dog"])
def test_another_machines_path_is_not_taken_for_an_image_of_another_split_or_class(tmp_path, folder):
    class_folders(tmp_path / "data/train", ("dog", "cow"), first_seed=50)
    for number in range(4):
        save_noise(tmp_path / f"data/test/cat/new-{number}.png", number)
    class_folders(tmp_path / "data/train", ("cat",), first_seed=100)
    rows = [{"path": f"/srv/{folder}/new-{number}.png", "prediction": "cat"} for number in range(4)]
    with pytest.raises(InputError, match="predicts none"):
        raydebias.evaluate(write_rows(tmp_path / "p.csv", rows), tmp_path / "data")
