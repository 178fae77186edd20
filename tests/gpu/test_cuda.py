"""CUDA against the CPU. With no GPU that works these fail. Those that need DINOv2-S skip unless it is downloaded."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import raydebias
from raydebias import Output
from raydebias.config.sections import DataSpec, TrainSpec
from raydebias.examine.encoders import Encoder
from raydebias.examine.examiner import Examiner
from raydebias.examine.proxies.ridge import RidgeProxy
from raydebias.images.batches import augment
from raydebias.images.preparing import prepare
from raydebias.maths import linear
from raydebias.methods.registry import BUILT_IN
from raydebias.models.backbones import make_encoder
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.nuisances.camera import through_cameras
from raydebias.models.nuisances.registry import Ignored
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.store.folder import Folder
from raydebias.training import checkpoint
from raydebias.training.hardware import choose_device
from raydebias.training.loop import train_epoch
from raydebias.trials.run import run_job
from tests.helpers import (
    COMMAND,
    build,
    class_folders,
    digits,
    digits_data,
    features_dataset,
    on_scenes,
    outcomes,
    proxy_inputs,
    run,
    save_noise,
    search,
    shapes,
    space_file,
    started,
    trained,
    wait_for,
    write_rows,
)
from tests.methods.test_contract import every_case, weights

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu():
    return DistContext(choose_device("cuda"))


@every_case
def test_a_method_trains_as_on_the_cpu(gpu, name, params):
    options = {"precision": "fp64", "crop": 1, "flip": True, "average": 0.5, "clip": 1}
    on_cpu, on_gpu = (weights(trained(name, params, dist=dist, **options)).cpu() for dist in (None, gpu))
    assert (on_cpu - on_gpu).norm() / on_cpu.norm() < 1e-5


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_resnet_resumes_in_bf16(gpu, name, tmp_path):
    options = {"dist": gpu, "backbone": "test_resnet", "precision": "auto", "average": 0.8, "jitter": 0.2}
    first, second = build(name, **options), build(name, **options)
    train_epoch(first, 0, 0)
    checkpoint.save([first], [], Folder.at(tmp_path))
    checkpoint.restore([second], Folder.at(tmp_path))
    before = weights(second)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        for method in (first, second):
            train_epoch(method, 1, 0)
    assert (weights(first) - weights(second)).norm() < 0.1 * (weights(second) - before).norm()


def test_augmentation_is_the_cpus(gpu):
    train, images = TrainSpec(flip=True, crop=2, resized_crop=0.4, jitter=0.4), digits().train.inputs
    on_cpu, on_gpu = (
        augment(each, train, np.random.default_rng(0), 300, slice(None)) for each in (images, images.to(gpu.device))
    )
    torch.testing.assert_close(on_cpu, on_gpu.cpu(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("name", ["erm", "meta_mixup", "selecmix"])
def test_data_too_large_for_the_card_is_loaded_ahead_and_trains_the_same(gpu, name, monkeypatch):
    on_card = trained(name, dist=gpu, precision="fp64", crop=1)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (0, 0))
    mapped = trained(name, dist=gpu, precision="fp64", crop=1)
    torch.testing.assert_close(weights(on_card), weights(mapped))
    next(mapped.batches())
    assert mapped.run.split.inputs.is_cpu and [*mapped.run.loader.pending.values()][-1].result().is_pinned()


def test_features_proxies_and_the_bank_of_heads_are_the_cpus(gpu):
    found = {}
    for device in ("cpu", "cuda"):
        backbone = FrozenBackbone("test_resnet", (3, 16, 16), 64)
        torch.manual_seed(0)
        backbone.encoder = make_encoder("test_resnet", (3, 16, 16), False, 64)[0].eval().requires_grad_(False)
        found[device] = features_dataset(digits_data(1000), backbone, device=device)
    on_cpu, on_gpu = (found[device].whole for device in found)
    assert (on_cpu.inputs - on_gpu.inputs).norm() / on_cpu.inputs.norm() < 5e-3
    inputs = proxy_inputs(found["cpu"], kind="ridge")
    findings = [RidgeProxy.fit(each).findings for each in (inputs, replace(inputs, dist=gpu))]
    assert (findings[0].predictions == findings[1].predictions.cpu()).float().mean() > 0.99
    assert findings[0].summary.shortcut == findings[1].summary.shortcut
    problem = (
        on_cpu.inputs,
        on_cpu.labels,
        torch.full((2000, 2), 1 / 2000),
        torch.randn(3, 10, 10),
        on_cpu.bias.expand(3, -1),
        torch.tensor([1e-5, 1e-4, 1e-3]),
    )
    heads = [linear.logistic_heads(*(part.to(device) for part in problem)).cpu() for device in found]
    logits = [linear.apply(on_cpu.inputs, each) for each in heads]
    assert (logits[0] - logits[1]).norm() / logits[0].norm() < 1e-2


def test_four_trials_share_the_card_and_a_killed_search_resumes(gpu, tmp_path):
    sections = {"resources": {"gpus": 0.25}, "search": {"trials": 4, "concurrency": "auto", "grace": 1}}
    train, proxy = {"epochs": 30, "min_steps": 100}, {"screen_labels": True, "scored_on": "one_fold"}
    words = [
        "tune",
        "--space",
        space_file(tmp_path, **sections, train=train, proxy=proxy),
        "--out",
        out := tmp_path / "out",
    ]
    with started([*COMMAND, *words]) as process:
        wait_for(lambda: len(list(out.glob("checkpoints/*/*/*.safetensors"))) == 4 or process.poll() is not None)
        assert process.poll() is None, process.stdout.read()
    run(*words)
    assert [row["state"] for row in Output(out).trials] == ["complete"] * 4
    assert Output(out).study["hardware"] == torch.cuda.get_device_name()


def test_the_commands_take_either_device(gpu, tmp_path):
    data = write_rows(tmp_path / "labels.csv", shapes(tmp_path))
    output = raydebias.train("logit_adjust", data=data, out=tmp_path / "out", overrides={"model.backbone": "convnet"})
    model = raydebias.load_model(Path(output.path, output.results[0]["model"]))
    on_cpu, on_gpu = (
        raydebias.predict(model, data, device=name, heat_maps=tmp_path / name) for name in ("cpu", "cuda")
    )
    assert [row["confidence"] for row in on_cpu] == pytest.approx([row["confidence"] for row in on_gpu], abs=0.02)
    assert next(model.parameters()).is_cpu
    scores = [raydebias.evaluate(model, data, device=name)["accuracy"] for name in ("cpu", "cuda:0")]
    assert scores[0] == pytest.approx(scores[1], abs=0.03)
    assert raydebias.audit(data, device="cuda", overrides={"model.backbone": "mlp"})["shortcut"] == "found"


def test_subjects_and_camera_edits_on_the_card_match_the_cpus(tmp_path, default_backbone):
    dataset = prepare(DataSpec(source=str(write_rows(tmp_path / "labels.csv", on_scenes(tmp_path))), copies="exact"))
    backbone = FrozenBackbone(default_backbone, (3, 84, 84), None)
    encoders = [Encoder(backbone, dataset.images.framing, "fp32", Pool(device)) for device in ("cpu", "cuda")]
    examiner = Examiner(dataset.pooled, encoders[0])
    on_cpu, on_gpu = (each.without(Ignored(examiner.edits.nuisances), 1).encode(dataset.pooled) for each in encoders)
    assert torch.cosine_similarity(on_cpu, on_gpu).mean() > 0.99
    images = examiner.edits.sample.images[:4]
    edited = through_cameras(images.cuda(), range(4)).cpu()
    torch.testing.assert_close(edited, through_cameras(images, range(4)), atol=5e-3, rtol=0)


@pytest.mark.parametrize("name", ["erm", "logit_adjust", "meta_mixup", "selecmix"])
def test_trials_in_a_batch_on_the_card_score_as_they_do_alone(tmp_path, name):
    def on_the_card(job):
        return run_job(job, DistContext(torch.device("cuda")))

    sections = {"methods": {name: {}}, "train": {"precision": "fp64", "crop": 1}}
    common = {"trials": 4, "sampler": "random", "grace": 1, "final_seeds": 0}
    alone, together = (
        search(tmp_path / str(size), on_the_card, search=common | {"batch": size}, **sections) for size in (1, 4)
    )
    assert outcomes(together) == outcomes(alone)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, default_backbone):
    folder = tmp_path_factory.mktemp("scenes")
    return write_rows(folder / "labels.csv", on_scenes(folder))


def test_own_images_searches_on_the_card_and_its_model_answers_as_on_the_cpu(gpu, scenes, tmp_path):
    """Ignoring, the bank of heads, batches of linear heads, and the flag for unfamiliar images."""
    settings = {"model.input_size": 84, "data.max_image_size": 84, "data.copies": "exact", "search.final_seeds": 1}
    settings["model.names"] = "none"
    output = raydebias.tune("own_images", data=scenes, out=tmp_path / "out", trials=4, overrides=settings)
    assert output.study["hardware"] == torch.cuda.get_device_name()
    assert not [row for row in [*output.trials, *output.results] if row["error"]]
    (verdict,) = json.loads((tmp_path / "out/verdict.json").read_bytes())
    assert verdict["ignores"] == ["surroundings"]
    save_noise(tmp_path / "noise.png", 0, size=84)
    files = [tmp_path / "noise.png", *(scenes.with_name(f"{number}.png") for number in range(8))]
    on_cpu, on_gpu = (
        raydebias.predict(tmp_path / "out" / verdict["model"], files, device=name) for name in ("cpu", "cuda")
    )
    assert [row["confidence"] for row in on_cpu] == pytest.approx([row["confidence"] for row in on_gpu], abs=0.02)
    assert [row["unfamiliar"] for row in on_cpu] == [row["unfamiliar"] for row in on_gpu]
    assert on_gpu[0]["unfamiliar"] != on_gpu[1]["unfamiliar"]


def test_anothers_model_is_evaluated_as_on_the_cpu(gpu, scenes, tmp_path):
    def by_scene(images):
        return images.mean(dim=(2, 3))[:, [1, 0]]

    on_cpu, on_gpu = (
        raydebias.evaluate(by_scene, scenes, classes=["cross", "ring"], image_size=84, device=name, out=tmp_path / name)
        for name in ("cpu", "cuda")
    )
    assert on_cpu["groups"] == on_gpu["groups"]
    assert on_cpu["reliance"] == pytest.approx(on_gpu["reliance"], abs=0.1)


def test_another_place_is_compared_as_on_the_cpu(gpu, scenes, tmp_path):
    class_folders(tmp_path / "new")
    settings = {"model.input_size": 84, "data.copies": "exact"}
    on_cpu, on_gpu = (
        raydebias.audit(scenes, overrides=settings, compare=tmp_path / "new", device=name, out=tmp_path / name)
        for name in ("cpu", "cuda")
    )
    assert on_gpu["unfamiliar_share"] == pytest.approx(on_cpu["unfamiliar_share"], abs=0.1)
