"""Models that start from the classes' names, and the shortcut in words."""

import csv
import json
import os
import shutil
from pathlib import Path
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import raydebias
from raydebias import InputError, Output, RunError, load_model
from raydebias.config.sections import ModelSpec, TrainSpec
from raydebias.examine.names import class_texts, fit_logits
from raydebias.images.dataset import Split
from raydebias.images.readers.corrections import read_descriptions
from raydebias.launch import local_cluster
from raydebias.maths.linear import VARIANCE_PENALTY, QuickProducts
from raydebias.methods.context import TrainContext
from raydebias.models import siglip
from raydebias.models.backbones import make_encoder
from raydebias.parallel import DistContext
from raydebias.serving.export import write_onnx
from raydebias.training import loop
from tests import tiny_siglip
from tests.helpers import cli, outcomes, said, write_rows
from tests.nuisances.test_ignoring import SETTINGS, as_tested, predicted, tune, verdict_of

CLASSES = ("cherry", "plum")


def picture(label, dark, rng):
    """The class is a small patch's colour. Far easier to see is how dark the rest is."""
    pixels = rng.normal(70 if dark else 180, 12, (84, 84, 3))
    x, y = rng.integers(26, 34, 2)
    pixels[y : y + 24, x : x + 24] = rng.normal([(170, 125, 80), (80, 125, 170)][label], 12, (24, 24, 3))
    return pixels.clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def fruit(tmp_path_factory):
    """In training every plum is dark. The stand-in knows both fruits, and night from day."""
    folder, rng, rows = tmp_path_factory.mktemp("fruit"), np.random.default_rng(0), []
    for number in range(120):
        label, split = number % 2, "train" if number < 80 else "test"
        dark = label if split == "train" else number // 2 % 2
        Image.fromarray(picture(label, dark, rng)).save(folder / f"{number}.png")
        rows.append({"path": f"{number}.png", "label": CLASSES[label], "split": split, "bias": str(dark)})
    lessons = [[[picture(label, dark, rng) for _ in range(8)] for dark in (0, 1)] for label in (0, 1)]
    lessons = torch.tensor(np.array(lessons)).movedim(-1, -3) / 255
    with mock.patch.dict(tiny_siglip.MEANINGS), mock.patch.dict(os.environ, RAYDEBIAS_CACHE=str(folder / ".cache")):
        tiny_siglip.teach("cherry", *lessons.flatten(1, 2))
        tiny_siglip.teach("plum", *lessons.flip(0).flatten(1, 2))
        tiny_siglip.teach("night", lessons[:, 1].flatten(0, 1), lessons[:, 0].flatten(0, 1))
        tiny_siglip.teach("ordinary", lessons[:, 0].flatten(0, 1), lessons[:, 1].flatten(0, 1))
        yield write_rows(folder / "labels.csv", rows), rows


@pytest.fixture(scope="module")
def searched(fruit, tiny_vit, tmp_path_factory):
    def search(*words, data=fruit[0], out=None, **options):
        out = out or tmp_path_factory.mktemp("out")
        ignore = () if "--ignore" in words else ("--ignore=none",)
        tune(data, out, f"--set=model.backbone={tiny_vit}", *ignore, *words, **{"methods": "[erm]"} | options)
        return out

    return search


@pytest.fixture(scope="module")
def named(searched):
    return searched()


def renamed(fruit, names):
    rows = [row | {"label": names[CLASSES.index(row["label"])]} for row in fruit[1]]
    return write_rows(fruit[0].with_name(f"{'-'.join(names)}.csv"), rows)


def accuracy(out):
    return Output(str(out)).results[0]["test_accuracy"]


@pytest.mark.slow
def test_the_names_tell_the_real_cue_where_no_image_does(named, searched):
    assert accuracy(named) > 0.95
    assert accuracy(searched("--set=model.names=none")) < 0.75
    verdict = verdict_of(named)
    assert verdict["starts_from_names"]
    assert verdict["headline"] == "Gain: use ERM, which starts from the classes' names."
    assert "a plain model that knows no names" in said(verdict["statement"])


@pytest.mark.slow
@pytest.mark.parametrize("names", [("0", "1"), ("Kirsche", "Pflaume"), ("plum", "cherry")])
def test_meaningless_foreign_or_swapped_names_cost_nothing(fruit, searched, names):
    data = renamed(fruit, names)
    asked, plain = searched(data=data), searched("--set=model.names=none", data=data)
    models = [load_model(out / verdict_of(out)["model"]) for out in (asked, plain)]
    assert not verdict_of(asked)["starts_from_names"]
    assert models[0].siglip is None
    torch.testing.assert_close(models[0].head.state_dict(), models[1].head.state_dict())
    assert ("names say too little" in said(verdict_of(asked)["statement"])) == (names != ("0", "1"))


@pytest.mark.slow
@pytest.mark.parametrize("stray", [2, 5])
def test_one_image_in_a_stray_class_does_not_spoil_the_names(fruit, searched, stray):
    rows = [row | {"label": "misc"} if at == stray else row for at, row in enumerate(fruit[1])]
    assert accuracy(searched(data=write_rows(fruit[0].with_name(f"stray-{stray}.csv"), rows))) > 0.95


@pytest.mark.slow
def test_end_without_its_own_terms_trains_from_the_names_as_erm_does(fruit, searched):
    settings = ["model.head_width=8", "train.lr=0.003", "train.weight_decay=0.01"]
    out = searched(*(f"--set={setting}" for setting in settings), methods="{erm: {}, end: {alpha: 0, beta: 0}}")
    erm, end = (load_model(out / row["model"]).head.state_dict() for row in Output(str(out)).results)
    torch.testing.assert_close(erm, end, atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_frozen_and_a_fine_tuned_cell_each_have_their_own_examination(searched):
    out = searched("--set=matrix={train.flip: [false, true]}", "--set=train.epochs=1", "--set=train.min_steps=2")
    assert [row["error"] for row in Output(str(out)).results] == [None, None]


class Stripes(torch.nn.Module):
    """For SigLIP's image half: how much lighter every other band of rows is."""

    def __init__(self, pretrained):
        super().__init__()
        bands = (torch.arange(siglip.SIDE) * 21 // siglip.SIDE) % 2 - 0.5
        self.bands = torch.nn.Parameter(bands - bands.mean())

    def forward(self, images):
        lead = images.mean(dim=(1, 3)) @ self.bands[:, None]
        return F.pad(F.pad(lead, (0, 1), value=1), (0, tiny_siglip.WIDTH - 2))


@pytest.mark.slow
def test_siglips_features_stay_where_they_tell_classes_that_it_has_no_words_for(searched, tmp_path):
    rng, rows = np.random.default_rng(0), []
    for number in range(160):
        bands = (np.arange(84) // 4 + number) % 2
        pixels = rng.normal(128 + 4 * bands[:, None, None], 40, (84, 84, 3))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(tmp_path / f"{number}.png")
        rows.append({"path": f"{number}.png", "label": "AB"[number % 2], "split": "train" if number < 120 else "test"})
    data = write_rows(tmp_path / "labels.csv", rows)
    with mock.patch.object(siglip, "image_half", Stripes):
        out = searched(data=data)
        model = load_model(out / verdict_of(out)["model"])
        assert predicted(model, tmp_path, rows) == as_tested(model)
    assert accuracy(out) > 0.9 and accuracy(searched("--set=model.names=none", data=data)) < 0.75
    assert not verdict_of(out)["starts_from_names"] and not model.names.start.any()
    assert "keep the features of SigLIP" in said(verdict_of(out)["statement"])


@pytest.mark.parametrize("trials", [(), (2,)], ids=["alone", "stacked"])
def test_a_step_gets_the_gradients_of_both_penalties_from_its_own_images_alone(trials):
    features = torch.randn(40, 6, generator=torch.Generator().manual_seed(0))
    labels = torch.arange(40) % 3
    split = Split(features, labels, None).where(torch.arange(40) >= 10)
    run = TrainContext(split, 3, ModelSpec(), TrainSpec(), DistContext(), None, split.labels, step=7, pull=0.1)
    weight, bias = torch.randn(*trials, 3, 6).requires_grad_(), torch.randn(*trials, 3).requires_grad_()
    logits = features[10:] @ weight.mT
    variance = sum(logits[..., labels[10:] == label, :].var(dim=-2, correction=0).sum() for label in range(3)) / 3
    penalty = 0.1 / 2 * (weight.square().sum() + bias.square().sum()) + VARIANCE_PENALTY / 2 * variance
    expected = torch.autograd.grad(penalty, [weight, bias])
    weight.grad, bias.grad = torch.zeros_like(weight), torch.zeros_like(bias)
    loop._hold_near_start([weight, bias], run)
    torch.testing.assert_close((weight.grad, bias.grad), expected)


@pytest.mark.slow
def test_descriptions_stand_in_for_names_and_may_not_change_in_a_search(fruit, searched, tmp_path):
    (file := tmp_path / "words.csv").write_text("label,description\n0,a cherry\n1,a plum\n")
    data = renamed(fruit, ("0", "1"))
    out = searched("--describe", file, data=data)
    assert accuracy(out) > 0.95
    file.write_text("\ufeffDescription;Label\r\na cherry;0\r\na plum;1\r\n")  # As a spreadsheet saves it again.
    searched("--describe", file, data=data, out=out)
    file.write_text("label,description\n0,a plum\n1,a cherry\n")
    searched("--describe", file, data=data, out=out, code=2)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["heads", "logit_adjust", "selecmix", "meta_mixup", "lff"])
def test_every_method_starts_from_the_names_and_saves_what_it_tested(fruit, searched, method):
    out = searched(methods=f"[{method}]")
    model = load_model(out / verdict_of(out)["model"])
    assert accuracy(out) > 0.9
    assert predicted(model, fruit[0].parent, fruit[1]) == as_tested(model)


@pytest.mark.slow
@pytest.mark.parametrize("ignore", ["none", "surroundings,camera"])
def test_the_model_ships_alone_with_onnx_heat_maps_and_the_flag(fruit, searched, tmp_path, ignore):
    onnxruntime = pytest.importorskip("onnxruntime")
    out = searched("--ignore", ignore)
    copy = shutil.copytree(out / verdict_of(out)["model"], tmp_path / "model")
    shutil.rmtree(out)
    with mock.patch.object(siglip, "text_vectors", side_effect=AssertionError):
        model = load_model(copy)
        assert model.siglip is not None
        assert predicted(model, fruit[0].parent, fruit[1]) == as_tested(model)
    write_onnx(model, tmp_path / "model.onnx")
    images = torch.rand(3, *model.input_shape, generator=torch.Generator().manual_seed(0))
    logits, unfamiliar = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images.numpy()})
    np.testing.assert_allclose(logits, model(images).detach(), rtol=0.02, atol=0.05)
    assert unfamiliar.all()
    result = cli("predict", copy, fruit[0].with_name("80.png"), "--heat-maps", tmp_path / "heat")
    (row,) = csv.DictReader(result.stdout.splitlines())
    assert row["prediction"] == "cherry"
    assert Path(row["heat_map"]).is_file()


@pytest.mark.slow
def test_a_search_resumes_on_a_machine_with_no_cache(named, searched, tmp_path):
    out = shutil.copytree(named, tmp_path / "out")
    with mock.patch.dict(os.environ, RAYDEBIAS_CACHE=str(tmp_path / "cache")):
        searched("--trials=2", out=out)
    assert outcomes(Output(str(out)))[0] == outcomes(Output(str(named)))[0]
    assert accuracy(out) > 0.95


@pytest.mark.slow
def test_the_audit_and_the_report_open_with_the_shortcut_in_words(fruit, named, tiny_vit, tmp_path):
    settings = SETTINGS | {"model.backbone": tiny_vit, "model.ignore": "none"}
    found = raydebias.audit(fruit[0], overrides=settings, out=tmp_path / "audit")
    assert found["words"] == {"cherry": [], "plum": ["at night"]}
    assert "plum: at night" in found["statement"]["headline"]
    for page in (Path(found["page"]), named / "report.html"):
        assert "plum: at night" in page.read_text().partition("What to do next")[0]
    fair = write_rows(fruit[0].with_name("fair.csv"), fruit[1][80:], "path", "label")
    found = raydebias.audit(
        fair, overrides=settings | {"data.test_share": 0.05, "data.split_file": "none"}, out=tmp_path / "fair"
    )
    assert json.loads((tmp_path / "fair/audit.json").read_text())["words"] == {"cherry": [], "plum": []}


def test_one_scale_and_the_offsets_are_recovered():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(6000, 3, generator=generator)
    labels = torch.multinomial((0.5 * logits).softmax(dim=1), 1, generator=generator)[:, 0]
    shifts = torch.tensor([4.0, 0, -4])
    scale, offsets = fit_logits(logits + shifts, labels)
    assert scale == pytest.approx(0.5, abs=0.03)
    torch.testing.assert_close(offsets - offsets.mean(), -0.5 * shifts, atol=0.15, rtol=0)
    assert fit_logits(-logits, labels)[0] == 0


def test_a_class_keeps_its_name_unless_it_is_described(tmp_path):
    (file := tmp_path / "words.csv").write_text('label,description\nb, a bee \nb,"a bee, flying"\nc,\n')
    assert class_texts(["big_ant", "b", "c"], str(file)) == [["big ant"], ["a bee", "a bee, flying"], ["c"]]
    assert class_texts(["0", "1"], None) is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("cat,a cat\n", "needs the columns label and description"),
        ("label,description\ncatt,a cat\n", "line 2: 'catt' is no class.*'cat'"),
        ("label,description\ncat,small, furry\n", "line 2: more cells than the header"),
        ("label,description\n" + "cat,a cat\n" * 11, "line 12: 'cat' has more than 10"),
        ("label,description\n", "describes no class"),
        (None, "Cannot read"),
    ],
)
def test_bad_descriptions_are_refused(tmp_path, text, message):
    if text:
        (tmp_path / "words.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        read_descriptions(tmp_path / "words.csv", ["cat", "dog"])


def test_a_download_states_its_size_first_and_a_failed_one_names_the_way_round(caplog):
    def download(*_):
        assert "813 MB" in caplog.text
        raise OSError("No route")

    hub = {
        "try_to_load_from_cache": mock.Mock(return_value=None),
        "get_hf_file_metadata": mock.Mock(return_value=mock.Mock(size=812_672_320)),
        "hf_hub_download": download,
    }
    caplog.set_level("INFO", "raydebias")
    with mock.patch.multiple(huggingface_hub, **hub), pytest.raises(RunError, match=r"No route\n.*model\.names=none"):
        tiny_siglip.REAL["image_half"](True)


def test_quick_products_give_the_usual_ones():
    layer, inputs = torch.nn.Linear(40, 24), torch.randn(3, 7, 80)[..., ::2]
    with torch.no_grad():
        usual = layer(inputs)
        with QuickProducts():
            torch.testing.assert_close(layer(inputs), usual)
            assert layer.double()(inputs.double()).dtype == torch.float64


@pytest.mark.slow
def test_the_real_weights_know_dogs_from_giraffes_and_sketches_from_photos(real_data):
    if not all(huggingface_hub.try_to_load_from_cache(siglip.REPOSITORY, name) for name in siglip.FILES):
        pytest.skip("SigLIP has not been downloaded")
    kinds = [(style, animal) for style in ("photo", "sketch") for animal in ("dog", "giraffe")]
    files = [max((real_data / "pacs/images" / style / animal).iterdir()) for style, animal in kinds]
    pixels = np.stack([Image.open(file).convert("RGB").resize((168, 168)) for file in files])
    with mock.patch.multiple(siglip, **tiny_siglip.REAL), torch.no_grad():
        vectors = make_encoder(siglip.NAME, (3, 168, 168), True)[0].eval()(torch.tensor(pixels).movedim(-1, 1) / 255)
        texts = siglip.text_vectors(["a photo of dog.", "a photo of giraffe.", "a photo", "a sketch"])
    animals, styles = (F.normalize(vectors) @ texts.T).chunk(2, dim=1)
    assert animals.argmax(dim=1).tolist() == [0, 1, 0, 1]
    assert styles.argmax(dim=1).tolist() == [0, 0, 1, 1]


def test_a_description_with_pasted_spaces_reads_as_a_typed_one(tmp_path):
    (tmp_path / "words.csv").write_text("label,description\ncat,a\xa0small  cat\n", encoding="utf-8")
    assert read_descriptions(tmp_path / "words.csv", ["cat", "dog"]) == {"cat": ["a small cat"]}


@pytest.mark.slow
def test_a_round_of_target_images_trains_two_heads_without_ray_and_resumes_as_finished(fruit, tiny_vit, tmp_path):
    labelled = write_rows(fruit[0].with_name("new-site.csv"), fruit[1][80:100], "path", "label")
    settings = SETTINGS | {"model.backbone": tiny_vit, "model.ignore": "none", "data.target_images": labelled}
    for _ in range(2):
        with mock.patch.object(local_cluster, "started", side_effect=AssertionError):
            output = raydebias.tune("own_images", data=fruit[0], overrides=settings, out=tmp_path)
        assert [row["label"] for row in output.trials if row["state"] != "candidate"] == ["erm", "heads"]
        assert verdict_of(tmp_path)["label"] == "heads" and verdict_of(tmp_path)["at_target"]["estimate"] > 0.9
