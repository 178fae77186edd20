import json

import pytest

import raydebias
from raydebias.api import tuning
from raydebias.config.sections import ModelSpec
from raydebias.errors import InputError
from raydebias.models.choice import DEFAULT_BACKBONE, chosen_model
from raydebias.store import layout
from raydebias.trials.resolve import DataFacts, resolve
from tests.helpers import class_folders, cli, shapes, space_file, without_ray, write_rows


@pytest.mark.parametrize(
    ("given", "side", "pixels", "expected"),
    [
        ({}, 168, False, (DEFAULT_BACKBONE, True, True, None)),
        ({}, 32, False, (DEFAULT_BACKBONE, True, True, 168)),
        ({}, 28, False, ("mlp", False, False, None)),
        ({}, 32, True, ("mlp", False, False, None)),
        ({"backbone": "resnet50"}, 168, False, ("resnet50", True, True, None)),
        ({"backbone": "resnet50"}, 64, True, ("resnet50", True, False, None)),
        ({"backbone": "resnet50", "pretrained": False}, 168, False, ("resnet50", False, False, None)),
        ({"backbone": "vit_tiny_patch16_224"}, 168, False, ("vit_tiny_patch16_224", True, True, 176)),
        ({"backbone": DEFAULT_BACKBONE, "frozen": True}, 32, False, (DEFAULT_BACKBONE, True, True, 42)),
        ({"backbone": "convnet"}, 168, False, ("convnet", False, False, None)),
    ],
)
def test_what_auto_stands_for(given, side, pixels, expected):
    model = chosen_model(ModelSpec(**dict.fromkeys(("backbone", "pretrained", "frozen"), "auto") | given), side, pixels)
    assert (model.backbone, model.pretrained, model.frozen, model.input_size) == expected


@pytest.mark.parametrize(
    ("given", "side", "expected"),
    [
        ({}, 224, (DEFAULT_BACKBONE, True, True)),
        ({}, 28, ("mlp", False, False)),
        ({"frozen": False}, 28, ("mlp", False, False)),
        ({"frozen": True}, 28, (DEFAULT_BACKBONE, True, True)),
        ({"backbone": "mlp"}, 224, ("mlp", False, False)),
        ({"backbone": "resnet18"}, 224, ("resnet18", False, False)),
    ],
)
def test_the_default_suits_the_images_and_a_named_backbone_trains_from_scratch(given, side, expected):
    model = chosen_model(ModelSpec(**given), side)
    assert (model.backbone, model.pretrained, model.frozen) == expected


@pytest.mark.parametrize("key", ["frozen", "pretrained"])
def test_auto_refuses_a_setting_that_it_cannot_obey(tmp_path, key):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, each=10, tested=2))
    done = cli("tune", "--space", "own_images", "--data", data, "--out", tmp_path / "o", "--set", f"model.{key}=false")
    assert done.exit_code == 2
    assert f"model.{key} is false" in done.output
    with pytest.raises(InputError, match=f"model.{key} is false"):
        chosen_model(ModelSpec(**{key: False}), 224)


@pytest.mark.slow
def test_train_takes_the_pretrained_backbone_for_photos(tmp_path, default_backbone):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=0.5, each=12, tested=4))
    output = raydebias.train("erm", data=data, out=tmp_path / "out")
    (run,) = output.results
    card = json.loads((tmp_path / "out" / run["model"] / layout.MODEL_CARD).read_bytes())
    assert card["backbone"] == default_backbone
    assert card["frozen"]
    assert run["test_accuracy"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("space", ["meta_mixup", "selecmix"])
def test_a_papers_space_works_as_typed_on_photos(tmp_path, default_backbone, space):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path, ratio=0.5, each=12, tested=4))
    shorter = {"search.final_seeds": 1, "proxy.cv_folds": 2}
    with without_ray():
        output = raydebias.tune(space, data=data, out=tmp_path / "out", trials=1, overrides=shorter)
    assert {"erm", space} <= set(output.study["studies"])
    assert {study["model"]["backbone"] for study in output.study["studies"].values()} == {default_backbone}
    assert {run["test_accuracy"] for run in output.results} == {1}
    assert {study["scored_on"] for study in output.study["studies"].values()} == {"all_folds"}


def test_only_a_shipped_matrix_of_ratios_gives_way_to_a_users_images(tmp_path):
    class_folders(tmp_path / "pets")
    assert len(tuning.plan_search("meta_mixup", None, None, None, None)[0].studies) == 12
    assert len(tuning.plan_search("meta_mixup", None, tmp_path / "pets", None, None)[0].studies) == 4
    words = ["--data", tmp_path / "pets", "--out", tmp_path / "out"]
    typed = cli("tune", "--space", "meta_mixup", *words, "--set", "matrix.data.bias_ratio=[0.9, 0.95]")
    written = cli("tune", "--space", space_file(tmp_path, matrix={"data.bias_ratio": [0.9, 0.95]}), *words)
    assert all(done.exit_code == 2 and "a matrix cannot vary it" in done.output for done in (typed, written))


def test_small_data_gets_enough_steps_by_default(tmp_path):
    overrides = {"data.max_images": 300, "data.bias_ratio": 0.1, "proxy.epochs": 1, "proxy.screen_labels": False}
    (run,) = raydebias.train("erm", overrides=overrides, out=tmp_path).results
    assert run["test_accuracy"] > 0.6


@pytest.mark.parametrize(("methods", "side", "width"), [("[erm]", 64, 0), ("[erm, end]", 64, 100), ("[erm]", 16, 100)])
def test_an_automatic_head_is_linear_on_a_frozen_backbone_unless_a_method_needs_more(methods, side, width):
    plan, _ = tuning.plan_search("own_images", None, "colored-digits", None, [f"methods={methods}"])
    resolved = resolve(plan, {study.name: DataFacts(side, marked=False) for study in plan.studies}, None)
    assert {choice.model.head_width for choice in resolved.choices.values()} == {width}


def test_a_linear_head_is_refused_for_a_method_that_acts_on_the_hidden_layer():
    assert "a linear head lacks" in cli("train", "--method", "end", "--set", "model.head_width=0").stderr
