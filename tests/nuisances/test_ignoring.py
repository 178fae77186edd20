"""Whole searches whose models ignore the surroundings or the camera."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

import raydebias
from raydebias import InputError, Output, load_model
from raydebias.config.sections import DataSpec
from raydebias.examine.encoders import Encoder, as_bytes
from raydebias.examine.examination import ORIGINAL, Examination
from raydebias.examine.examiner import Examiner
from raydebias.images.preparing import prepare
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.nuisances.base import Nuisance
from raydebias.models.nuisances.registry import NUISANCES, Ignored
from raydebias.models.patch_kinds import RING_RATIO
from raydebias.pool import Pool
from raydebias.serving.export import write_onnx
from raydebias.store.findings import Cost, NamesFit, Reliance
from raydebias.store.folder import Folder
from tests.helpers import cli, on_scenes, outcomes, said, save_noise, search, write_rows

pytestmark = pytest.mark.slow
SETTINGS = {"model.input_size": 84, "data.max_image_size": 84, "data.copies": "exact", "train.precision": "fp32"}


def tune(data, out, *words, methods="[erm, heads]", code=0):
    settings = SETTINGS | {"methods": methods, "search.final_seeds": 1, "search.trials": 1}
    words += tuple(f"--set={key}={value}" for key, value in settings.items())
    if out:
        words += ("--out", out)
    result = cli("tune", "--space", "own_images", "--data", data, *words)
    assert result.exit_code == code, result.output
    return result


def verdict_of(out):
    (verdict,) = json.loads(Path(out, "verdict.json").read_bytes())
    return verdict


def predicted(model, folder, rows):
    paths = [folder / row["path"] for row in rows if row["split"] == "test"]
    return [model.classes.index(row["prediction"]) for row in raydebias.predict(model, paths)]


def as_tested(model):
    return np.load(Path(model.location, "tested.npz"))["predictions"].tolist()


@pytest.fixture(scope="module")
def scenes(tmp_path_factory, default_backbone):
    folder = tmp_path_factory.mktemp("scenes")
    rows = on_scenes(folder)
    return folder, rows, write_rows(folder / "labels.csv", rows)


@pytest.fixture(scope="module")
def searched(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("out")
    tune(scenes[2], out)
    return out, verdict_of(out)


def test_by_default_a_scene_that_no_image_contradicts_is_ignored(searched):
    out, verdict = searched
    (row,) = [row for row in Output(out).results if row["model"] == verdict["model"]]
    assert (verdict["ignores"], verdict["shortcut"]) == (["surroundings"], "found")
    assert ", which ignores the surroundings." in verdict["headline"]
    assert "for a plain model that ignores nothing" in said(verdict["statement"]) and "That is +" in said(
        verdict["statement"]
    )
    assert row["test_group_mean_accuracy"] > 0.85
    assert row["reliance_on_surroundings"] == verdict["reliance"]["surroundings"] < 0.25
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "Surroundings swapped" in page and "What the model sees" in page


def test_no_head_is_trained_against_what_is_left_where_that_is_no_shortcut(searched):
    chosen = [row["candidate.proxy"] for row in Output(searched[0]).trials if row.get("candidate.chosen")]
    assert chosen == [None] * 3


def test_a_final_runs_reliance_is_measured_on_images_that_it_did_not_train_on(searched, scenes):
    out, verdict = searched
    examination = Examination.load(Folder.at(out), Output(out).study["studies"]["erm"]["examination"])
    tested = [scenes[0] / row["path"] for row in scenes[1] if row["split"] == "test"]
    images = torch.from_numpy(np.stack([Image.open(path) for path in tested])).permute(0, 3, 1, 2) / 255
    features = load_model(out / verdict["model"]).features(images)
    assert (torch.cdist(examination.inputs[ORIGINAL], features).amin(dim=1) < 0.05 * features.norm(dim=1).mean()).all()


def test_the_audit_measures_the_same_reliance(searched, scenes, tmp_path):
    audited = raydebias.audit(scenes[2], overrides=SETTINGS, out=tmp_path)
    assert audited["shortcut"] == "found"
    assert audited["reliance"]["surroundings"] > 0.9 > audited["reliance"]["camera"]
    assert searched[1]["statement"]["data"] == [audited["statement"]["headline"], *audited["statement"]["data"]]


def test_the_saved_model_finds_the_subject_by_itself(searched, scenes, tmp_path):
    out, verdict = searched
    model = load_model(shutil.copytree(out / verdict["model"], tmp_path / "model"))
    assert model.ignores == ["surroundings"]
    assert predicted(model, *scenes[:2]) == as_tested(model)
    (row,) = raydebias.predict(model, scenes[0] / "0.png", heat_maps=tmp_path / "heat")
    red, green, _ = Image.open(row["heat_map"]).getpixel((0, 0))
    assert green < 1.2 * red  # The green scene is gone.


def test_test_images_change_neither_the_finder_nor_the_choice(searched, scenes, tmp_path):
    out, verdict = searched
    folder, rows, _ = scenes
    scrambled = [row for row in rows if row["split"] == "train"]
    for number in range(4):
        save_noise(folder / f"noise-{number}.png", number, 84)
        scrambled.append({"path": f"noise-{number}.png", "label": ("ring", "cross")[number % 2], "split": "test"})
    tune(write_rows(folder / "scrambled.csv", scrambled, "path", "label", "split"), tmp_path)
    other = verdict_of(tmp_path)
    assert (other["ignores"], other["model"]) == (verdict["ignores"], verdict["model"])
    assert outcomes(Output(tmp_path)) == outcomes(Output(out))
    models = load_model(out / verdict["model"]), load_model(tmp_path / other["model"])
    assert models[0].ignored.digest() == models[1].ignored.digest()


def test_a_search_resumes_with_the_finder_that_it_stored(searched, scenes, tmp_path):
    out = shutil.copytree(searched[0], tmp_path / "out")
    with mock.patch.object(Examiner, "__init__", side_effect=AssertionError):
        tune(scenes[2], out, methods="[erm, heads, logit_adjust]")
    model = load_model(out / Output(out).results[-1]["model"])
    assert predicted(model, *scenes[:2]) == as_tested(model)
    assert "model.ignore: was auto, now none" in tune(scenes[2], out, "--ignore", "none", code=2).stderr


def test_a_damaged_examination_is_made_again(searched, scenes, tmp_path):
    out = shutil.copytree(searched[0], tmp_path / "out")
    (file,) = (out / "examinations").iterdir()
    whole = file.read_bytes()
    file.write_bytes(whole[:100])
    assert "The models ignore the surroundings" in tune(scenes[2], out, "--dry-run").stdout
    tune(scenes[2], out)
    assert verdict_of(out) | {"statement": None} == searched[1] | {"statement": None}  # Its commands name the folder.
    assert len(file.read_bytes()) == len(whole)


def test_where_the_classes_need_the_scene_it_is_kept_and_the_way_to_ignore_it_is_priced(scenes, tmp_path):
    costs = [Cost(with_it=0.99, without_it=0.55, images=63)] * 2
    with mock.patch.object(Examiner, "_cost", side_effect=costs):
        tune(scenes[2], tmp_path, methods="[erm]")
    verdict = verdict_of(tmp_path)
    assert verdict["ignores"] == []
    assert verdict["reliance"]["surroundings"] > 0.5
    assert "--ignore surroundings. On your training images that takes accuracy from about 99% to 55%" in said(
        verdict["statement"]
    )
    assert "cannot separate it from the real cue" in said(verdict["statement"])
    assert "of a plain model's answers follow the surroundings" in verdict["statement"]["data"][0]
    assert any(step["command"].endswith("--ignore surroundings") for step in verdict["statement"]["next"])


@pytest.mark.parametrize(
    ("followed", "head", "names", "expected"),
    [
        (0.8, 0.92, None, True),
        (0.7, 0.99, None, False),
        (None, 0.99, None, False),
        (1, 0.8, None, False),
        (0.6, 0.6, (0.7, 0.7), True),
        (0.4, 0.99, (0.7, 0.9), False),
        (1, 0.99, (1, 0.9), False),
        (0.8, 0.92, (0.55, 0.5), True),  # Names that know nothing have no say.
    ],
)
def test_a_nuisance_is_ignored_where_a_model_leans_on_it_and_the_classes_do_not_need_it(
    followed, head, names, expected
):
    cost = Cost(with_it=1, without_it=head, images=500)
    fits = [NamesFit(accuracy=each, chance=0.5, images=192, used=each > 0.6) for each in names or ()]
    examiner = mock.MagicMock(
        labels=torch.arange(2), witness=mock.Mock(**{"judge.side_effect": fits}) if fits else None
    )
    examiner._cost.return_value = cost
    examiner.edits.nuisances = {"surroundings": torch.nn.Identity()}
    assert (
        Examiner._is_shortcut(examiner, "surroundings", Reliance(changed=1, followed=followed, cost=cost)) == expected
    )


def test_a_larger_file_gives_the_subject_more_pixels_in_predict_and_in_onnx(tmp_path, tiny_vit):
    onnxruntime = pytest.importorskip("onnxruntime")
    rows = on_scenes(tmp_path, side=168, each=15, tested=4)
    data = write_rows(tmp_path / "labels.csv", rows)
    words = ("--ignore", "camera, Surroundings", f"--set=model.backbone={tiny_vit}")
    printed = tune(data, None, *words, methods="[heads]").stdout
    out = Path(printed.partition("Report: ")[2].splitlines()[0]).parent
    assert out.name.endswith("labels-ignore-camera-surroundings")
    assert verdict_of(out)["ignores"] == ["surroundings", "camera"]
    model = load_model(out / verdict_of(out)["model"])
    assert model.input_shape == (3, 168, 168)
    assert predicted(model, tmp_path, rows) == as_tested(model)
    write_onnx(model, tmp_path / "model.onnx")
    images = np.stack([np.asarray(Image.open(tmp_path / row["path"])) for row in rows[-8:]]).transpose(0, 3, 1, 2)
    logits, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images / np.float32(255)})
    assert logits.argmax(axis=1).tolist() == as_tested(model)
    assert raydebias.evaluate(model, data, out=tmp_path / "scores")["images"] == 8


def test_a_network_that_trains_whole_gets_the_subjects_and_edited_pictures(scenes, default_backbone, tmp_path):
    folder, rows, data = scenes
    sections = {
        "data": {"source": str(data), "copies": "exact"},
        "model": {"backbone": default_backbone, "pretrained": True, "ignore": ["surroundings", "camera"]},
        "train": {"epochs": 1, "lr": 1e-4, "trained_blocks": 1, "head_start": "plain", "precision": "fp32"},
        "proxy": {"scored_on": "val"},
    }
    with mock.patch.object(NUISANCES["camera"], "augment", side_effect=NUISANCES["camera"].augment) as augment:
        (row,) = search(tmp_path, **sections).results
    model = load_model(tmp_path / "out" / row["model"])
    assert augment.called
    assert row["test_group_mean_accuracy"] > 0.8
    assert predicted(model, folder, rows) == as_tested(model)


def test_the_camera_is_augmentation_for_a_network_from_scratch(tmp_path):
    plain, edited = (search(tmp_path / name, model={"ignore": name}).results[0] for name in ("none", "camera"))
    models = load_model(tmp_path / "none/out" / plain["model"]), load_model(tmp_path / "camera/out" / edited["model"])
    assert [model.ignores for model in models] == [[], ["camera"]]
    assert not torch.equal(models[0].head[0].weight, models[1].head[0].weight)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"backbone": "mlp", "ignore": "surroundings"}, "only a pretrained backbone can find the subject"),
        ({"ignore": "suroundings"}, "cannot ignore 'suroundings'.*surroundings"),
        ({"ignore": "auto,camera"}, "auto stands alone"),
        ({"backbone": "resnet18.a1_in1k", "pretrained": True, "ignore": "surroundings"}, "Raise model.input_size"),
    ],
)
def test_what_cannot_be_ignored_is_refused(tmp_path, pretrained, model, message):
    with pytest.raises(InputError, match=message):
        search(tmp_path, model=model)


class Redness(Nuisance):
    @classmethod
    def load(cls, state):
        return cls()

    def edited(self, sample):
        return sample.images * torch.tensor([0.0, 1, 1]).view(3, 1, 1)

    def features(self, features):
        return features * (torch.arange(features.shape[1]) > 0)


def test_a_third_nuisance_is_one_class_and_one_line(scenes, tmp_path):
    with mock.patch.dict(NUISANCES, redness=Redness):
        tune(scenes[2], tmp_path, "--ignore", "redness", methods="[erm]")
        verdict = verdict_of(tmp_path)
        model = load_model(tmp_path / verdict["model"])
    assert list(verdict["reliance"]) == ["surroundings", "camera", "redness"]
    assert model.features(torch.rand(2, 3, 84, 84))[:, 0].tolist() == [0, 0]


@pytest.fixture(scope="module")
def audited(scenes, tmp_path_factory):
    out = tmp_path_factory.mktemp("audit")
    raydebias.audit(scenes[2], overrides=SETTINGS, out=out)
    return out, json.loads((out / "patch-kinds.json").read_bytes())


class TestCorrectingTheFinder:
    def test_a_click_on_the_page_reaches_the_model(self, audited, scenes, searched, browser_page, tmp_path):
        out, usual = audited
        page = browser_page
        page.goto((out / "audit.html").as_uri())
        page.locator(".kind").first.click()
        page.locator(".kind").last.click()
        with page.expect_download() as download:
            page.click("#save-kinds")
        download.value.save_as(tmp_path / "kinds.json")
        page.reload()
        assert "data.patch_kinds=patch-kinds.json" in page.inner_text("#kinds-commands")
        page.locator(".kind").nth(1).click()
        assert "unsaved" in page.inner_text("#kinds-state")
        page.locator(".kind").nth(1).click()
        with page.expect_download() as download:
            page.click("#save-kinds")
        assert download.value.path().read_bytes() == (tmp_path / "kinds.json").read_bytes()
        named = re.findall(r"data.patch_kinds=(\S+)", page.inner_text("#kinds-commands"))
        assert named == [download.value.suggested_filename] * 2 == ["patch-kinds-2.json"] * 2
        saved = json.loads((tmp_path / "kinds.json").read_bytes())
        assert saved["keep"] == [*usual["keep"][1:], 24]
        words = ("--ignore", "surroundings", "--set", f"data.patch_kinds={tmp_path / 'kinds.json'}")
        tune(scenes[2], tmp_path / "out", *words, methods="[heads]")
        corrected = load_model(tmp_path / "out" / verdict_of(tmp_path / "out")["model"])
        assert corrected.ignored.digest() != load_model(searched[0] / searched[1]["model"]).ignored.digest()
        (tmp_path / "kinds.json").write_text(json.dumps(usual))
        assert "is not what the search" in tune(scenes[2], tmp_path / "out", *words, methods="[heads]", code=2).stderr

    @pytest.mark.parametrize(
        ("change", "message"),
        [
            ({"keep": []}, "one or more of the numbers 1 to 24"),
            ({"keep": [25]}, "one or more of the numbers 1 to 24"),
            ({"keep": "all"}, "keep: Input should be a valid list"),
            ({"kinds": "AAAA"}, "is not as an audit's page saves it"),
            ({"weights": "0"}, "this model has other weights"),
        ],
    )
    def test_a_faulty_file_is_refused(self, audited, scenes, tmp_path, change, message):
        (tmp_path / "kinds.json").write_text(json.dumps(audited[1] | change))
        refused = tune(scenes[2], tmp_path / "out", "--set", f"data.patch_kinds={tmp_path / 'kinds.json'}", code=2)
        assert message in refused.stderr


def test_what_is_cut_out_of_a_subjects_middle_is_shrunk_in_the_features(tmp_path, tiny_vit):
    data = prepare(DataSpec(source=str(write_rows(tmp_path / "labels.csv", on_scenes(tmp_path))), copies="exact"))
    whole = Encoder(FrozenBackbone(tiny_vit, (3, 84, 84), None), data.images.framing, "fp32", Pool())
    sample = Examiner(data.pooled, whole).edits.sample
    central = sample.kinds.ring_ratios < RING_RATIO
    assert (
        Examiner(data.pooled, whole, replace(sample.kinds, kept=central))
        .examination(["surroundings"], True)
        .ignored.marks
        is None
    )
    kinds = replace(sample.kinds, kept=central.index_fill(0, torch.tensor([0, 1]), False))
    stored = Examiner(data.pooled, whole, kinds).examination(["surroundings"], frozen=True).ignored
    ignored = Ignored.load(["surroundings"], stored.state_dict())
    marked = torch.where(kinds.marks(sample.tokens, 84).roll(1, 0), sample.images.roll(1, 0), sample.images)
    before, after = (whole.without(ignored, 1).encode_pixels(as_bytes(each)) for each in (sample.images, marked))
    moved, still_moved = ((change(after) - change(before)).norm() for change in (lambda same: same, ignored.features))
    assert still_moved < 0.8 * moved
