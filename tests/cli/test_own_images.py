"""From a folder with no bias labels to a deployed model."""

import csv
import io
import json
import re

import numpy as np
import pytest
import torch
from PIL import Image

from raydebias import Output, load_model
from tests.helpers import class_folders, cli, digits, digits_data, unseen, write_split

pytestmark = pytest.mark.slow


def tune(images, out, *more):
    result = cli(
        "tune",
        "--space",
        "own_images",
        "--data",
        images,
        "--out",
        out,
        "--trials",
        2,
        "--set",
        "search.final_seeds=1",
        *more,
    )
    assert result.exit_code == 0, result.output
    erm = next(row["model"] for row in Output(out).results if row["label"] == "erm")
    return result, re.search(r"  Model: (.*)", result.stdout)[1], out / erm


def accuracy(model, split):
    return (load_model(model)(split.inputs / 255).argmax(dim=1) == split.labels).float().mean().item()


def onnx_logits(model, images, path):
    import onnxruntime

    assert cli("export", model, "--out", path).exit_code == 0
    factory = onnxruntime.InferenceSession(path)
    classes = json.loads(factory.get_modelmeta().custom_metadata_map["classes"])
    return factory.run(["logits"], {"images": images.numpy()})[0], classes


def test_coloured_digits_as_png_files(tmp_path):
    dataset = digits(5000, 0.98)
    write_split(dataset.train, tmp_path / "images")
    write_split(unseen(digits_data(300)), tmp_path / "new")
    assert "A shortcut was found" in cli("audit", "--data", tmp_path / "images", "--out", tmp_path / "a").stdout
    result, model, erm = tune(tmp_path / "images", tmp_path / "out")
    assert "16×16. Model: mlp" in result.stderr and "seem to contradict" in result.stdout
    assert accuracy(model, unseen(digits_data(5000, 0.98))) > accuracy(erm, unseen(digits_data(5000, 0.98))) + 0.15
    rows = list(csv.DictReader(io.StringIO(cli("predict", model, tmp_path / "new").stdout)))
    images = torch.from_numpy(np.stack([Image.open(row["path"]) for row in rows])).permute(0, 3, 1, 2) / 255
    logits, classes = onnx_logits(model, images, tmp_path / "model.onnx")
    assert [classes[label] for label in logits.argmax(axis=1)] == [row["prediction"] for row in rows]


@pytest.mark.parametrize("noise", [0, 110], ids=["easy", "difficult"])
def test_with_no_shortcut_the_verdict_is_erm(tmp_path, noise):
    train = digits(3000, 0.1).train
    grain = torch.randn(train.inputs.shape, generator=torch.Generator().manual_seed(0))
    write_split(
        type(train)((train.inputs + noise * grain).clamp(0, 255).byte(), train.labels, None), tmp_path / "images"
    )
    result, model, erm = tune(tmp_path / "images", tmp_path / "out")
    assert "No gain: use ERM" in result.stdout and model == str(erm)
    assert "proxy.guard=false" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_photos_get_a_frozen_backbone_that_ships_whole(tmp_path, default_backbone):
    class_folders(tmp_path / "images")
    settings = ("--set", "data.image_size=64", "--set", "train.min_steps=5")
    result, model, _ = tune(tmp_path / "images", tmp_path / "out", *settings)
    assert f"{default_backbone}, frozen" in result.stderr and "Cannot tell" in result.stdout
    images = torch.rand(3, 3, 64, 64)
    assert np.allclose(
        onnx_logits(model, images, tmp_path / "m.onnx")[0], load_model(model)(images).detach(), atol=1e-3
    )
    refused = cli("tune", "--space", "own_images", "--data", tmp_path / "images", *settings, "--set", "train.flip=true")
    assert refused.exit_code == 2 and "train.flip" in refused.stderr
