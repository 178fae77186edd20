import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import raydebias
from raydebias import InputError, Output
from raydebias.config.sections import ModelSpec, TrainSpec
from raydebias.examine.proxies.gce import FoldTrainer
from raydebias.methods.erm import Erm
from raydebias.methods.parts.stages import ShortcutStage
from raydebias.models.backbones import make_encoder
from raydebias.models.choice import fitted_model
from raydebias.models.classifier import freeze_early_blocks
from raydebias.parallel import DistContext
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import rate_factor, train_epoch
from tests.helpers import ROOT, build, cli, digits, proxy_inputs, search, shapes, trained, write_rows


def flat(module):
    return torch.cat([parameter.detach().flatten() for parameter in module.parameters()])


def test_accumulated_batches_make_the_step_of_one_large_batch():
    whole, parts = (
        trained("erm", batch_size=300 // n, accumulate=n, precision="fp64", schedule="constant") for n in (1, 3)
    )
    torch.testing.assert_close(flat(whole.model), flat(parts.model))


def test_the_last_accumulated_step_reaches_the_average():
    plain, averaged = (trained("erm", epochs=1, accumulate=99, average=share) for share in (0, 0.01))
    assert torch.equal(flat(plain.model), flat(averaged.model))


def test_clipping_bounds_the_step():
    method = build("erm", batch_size=300, optimizer="sgd", lr=1, weight_decay=0, clip=1e-3, precision="fp64")
    before = flat(method.model)
    train_epoch(method, 0, 0)
    assert (flat(method.model) - before).norm().item() == pytest.approx(1e-3, rel=1e-3)


def test_the_rate_rises_through_the_warm_up():
    run, factors = build("erm", batch_size=75, warmup=0.5, schedule="constant").run, []
    for step in range(8):
        run.step = step
        factors.append(rate_factor(run))
    assert factors == [0.25, 0.5, 0.75, 1, 1, 1, 1, 1]


def test_the_model_is_the_mean_of_the_last_steps_weights():
    options = {"batch_size": 300, "epochs": 6, "precision": "fp64"}
    plain, steps = build("erm", **options), []
    for epoch in range(6):
        train_epoch(plain, epoch, 0)
        steps.append(flat(plain.model))
    torch.testing.assert_close(flat(trained("erm", average=0.5, **options).model), torch.stack(steps[3:]).mean(dim=0))


def test_the_backbone_has_its_own_rate_and_norms_and_tokens_no_decay():
    method = build("erm", backbone="test_vit", lr=0.5, weight_decay=0.1, backbone_lr_scale=0.25, decay_norms=False)
    names = {parameter: name for name, parameter in method.model.named_parameters()}
    rates = {}
    for group in method.optimizer.groups:
        for parameter in group["params"]:
            rates[names[parameter]] = (group["lr"], group["weight_decay"])
    assert (rates["head.0.weight"], rates["head.0.bias"]) == ((0.5, 0.1), (0.5, 0))
    assert rates["encoder.1.blocks.0.mlp.fc1.weight"] == (0.125, 0.1)
    assert rates["encoder.1.norm.weight"] == rates["encoder.1.pos_embed"] == (0.125, 0)


@pytest.mark.parametrize(
    ("name", "count", "parts"),
    [("resnet18", 2, {"layer3", "layer4"}), ("resnet18", 0, set()), ("test_vit", 1, {"blocks.5", "norm"})],
)
def test_only_the_last_blocks_train(name, count, parts):
    encoder, _ = make_encoder(name, (3, 32, 32))
    freeze_early_blocks(encoder, count)
    training = (key.split(".") for key, parameter in encoder[1].named_parameters() if parameter.requires_grad)
    assert {".".join(key[: 2 if key[0] == "blocks" else 1]) for key in training} == parts


def test_a_tiny_image_meets_no_stride_over_one_pixel_and_gives_the_same_features():
    tiny, usual = (make_encoder("resnet18", (3, side, side))[0].eval() for side in (16, 64))
    usual.load_state_dict(tiny.state_dict())
    for side, stride in ((16, (1, 1)), (64, (2, 2))):
        images = torch.rand(2, 3, side, side)
        assert torch.allclose(tiny(images), usual(images), atol=1e-5)
        assert tiny[1].layer4[0].conv1.stride == stride


def test_frozen_blocks_keep_their_statistics_and_a_first_stage_is_as_gentle_as_its_run(pretrained):
    factory, stages = MethodFactory(digits(40), ModelSpec(backbone=pretrained, pretrained=True), DistContext()), []
    train = TrainSpec(epochs=1, lr=1e-3, backbone_lr_scale=0.01, trained_blocks=1)
    method = factory.build(Erm, Erm.Config(), train, 0, factory.train.labels)
    before = {name: tensor.clone() for name, tensor in method.model.encoder[1].state_dict().items()}
    train_epoch(method, 0, 0)
    after = method.model.encoder[1].state_dict()
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"layer4"}

    class Noting(ShortcutStage):
        def outputs(self):
            stages.append(self.run.train)
            return {}

    method.run.first_stage(Noting, Noting.Config(), epochs=1)
    assert (stages[0].lr * stages[0].backbone_lr_scale, stages[0].trained_blocks) == (pytest.approx(1e-5), 1)


@pytest.mark.slow
@pytest.mark.parametrize("scored_on", ["val", "one_fold", "auto"])
def test_fine_tuning_starts_as_the_best_frozen_head(tmp_path, pretrained, scored_on):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path))
    still = {"epochs": 1, "lr": 1e-12, "precision": "fp32", "trained_blocks": 0}
    methods = {
        start: {"method": "erm", "train": still | {"head_start": start}} for start in ("random", "plain", "best")
    }
    sections = {
        "data": {"source": str(data), "max_images": None},
        "model": {"backbone": pretrained, "pretrained": True},
    }
    output = search(tmp_path, **sections, proxy={"scored_on": scored_on}, methods=methods)
    random, plain, best = (row["test_group_mean_accuracy"] for row in output.results)
    assert output.study["studies"]["best"]["proxy_kind"] == "ridge" and random < 0.65 and min(plain, best) > 0.9


@pytest.mark.slow
def test_a_format_2_study_of_a_pretrained_network_keeps_its_gce_proxy(tmp_path, pretrained):
    stored = shutil.copytree(ROOT / "tests/stored/pretrained-2", tmp_path / "study")
    words = ["tune", "--space", stored / "space.yaml", "--out", stored / "out"]
    assert "train.warmup: was 0.0, now 0.5" in cli(*words, "--set", "train.warmup=0.5").stderr
    assert cli(*words).exit_code == 0
    assert Output(stored / "out").study["studies"]["erm"]["findings"]["odds"] is not None


def test_a_deep_proxys_batch_suits_the_data_and_never_passes_the_classifiers():
    def batch(images, largest, **spec):
        return FoldTrainer.of(proxy_inputs(digits(images), "resnet18", {"batch_size": largest}, **spec)).spec.batch_size

    assert [batch(2000, 256), batch(2000, 32), batch(2000, 32, batch_size=64)] == [100, 32, 64]


@pytest.mark.slow
def test_a_network_of_one_size_gets_it_or_says_so():
    mixer = ModelSpec(backbone="resmlp_12_224", pretrained=True)
    assert fitted_model(mixer, 64).input_size == 224
    assert fitted_model(ModelSpec(backbone="test_vit", pretrained=True), 64).input_size is None
    with pytest.raises(InputError, match=r"cannot take 96×96\. Its own size is 224"):
        fitted_model(mixer.model_copy(update={"input_size": 96}), 64)


def test_a_model_predicts_on_the_crop_that_it_trained_on(tmp_path):
    data = write_rows(tmp_path / "labels.csv", rows := shapes(tmp_path, each=30, tested=20))
    model = {"backbone": "test_resnet"}
    output = search(
        tmp_path,
        data={"source": str(data), "resize": "crop", "image_size": 40},
        model=model,
        search={"trials": 1},
        train={"precision": "fp32", "epochs": 1},
    )
    folder = Path(output.path, output.results[0]["model"])
    assert json.loads((folder / "model.json").read_bytes())["preprocessing"]["crop"] == [0.95, "bilinear"]
    tested = [tmp_path / row["path"] for row in rows if row["split"] == "test"]
    confidence = [row["confidence"] for row in raydebias.predict(folder, tested)]
    assert confidence == pytest.approx(np.load(folder / "tested.npz")["confidence"].tolist(), abs=1e-4)
