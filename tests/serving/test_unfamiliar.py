"""Flagging images that are unlike the training images, and searching again with some of them labelled."""

import csv
import itertools
import json
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

import raydebias
from raydebias import InputError, Output
from raydebias.config.document import Document
from raydebias.config.sections import DataSpec
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from raydebias.images.readers.ids import with_ids as with_ids_of
from raydebias.images.readers.ids import with_ids_like
from raydebias.images.table import Images, Item
from raydebias.maths.scorecard import score
from raydebias.models.familiarity import Familiarity, reference_rows
from raydebias.models.weights import pack
from raydebias.report.scorecard import balanced_interval
from raydebias.serving.export import write_onnx
from tests.helpers import class_folders, cli, read_splits, said, save_noise, shapes, write_rows

QUICK = ["model.input_size=32", "data.copies=exact", "model.ignore=none"]


def cloud(count, seed, width=32):
    return 1 + torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def test_about_one_ordinary_image_in_a_hundred_is_flagged_though_training_has_copies():
    familiarity = Familiarity.fit(cloud(300, 0).repeat(6, 1), torch.arange(300).repeat(6))
    assert 0.001 < familiarity(cloud(3000, 1)).float().mean() < 0.03
    assert familiarity(cloud(200, 2) - 1).float().mean() > 0.9


def test_too_few_images_cannot_tell():
    assert Familiarity.fit(cloud(19, 0), torch.arange(19)) is None
    assert Familiarity.fit(cloud(100, 0), torch.zeros(100)) is None


@pytest.mark.parametrize("width", [384, 512, 2048])
def test_it_adds_under_a_megabyte_and_keeps_rare_classes_and_target_images(width):
    labels = (torch.arange(50_000) < 30).long()
    target = torch.arange(50_000) >= 49_990
    rows = reference_rows(labels, target, width)
    assert labels[rows].sum() == 30 and target[rows].sum() == 10
    assert len(pack(Familiarity.fit(cloud(len(rows), 0, width), rows).state_dict())) < 10**6


@pytest.fixture(scope="module")
def places(tmp_path_factory, pretrained):
    """At home, shapes are white. Elsewhere, the direction of stripes gives the class."""
    folder = tmp_path_factory.mktemp("places")
    write_rows(folder / "home/labels.csv", shapes(folder / "home", ratio=0.5, each=100), "path", "label", "split")
    rng = np.random.default_rng(0)
    (folder / "new").mkdir()
    for number in range(80):
        stripes = np.indices((32, 32))[number % 2] // 4 % 2
        pixels = 200 * stripes[..., None] + rng.integers(0, 55, (32, 32, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"new/{number}.png")
    return folder, [*QUICK, f"model.backbone={pretrained}"]


def tune(words, *more):
    result = cli(*words, "--set=methods=[erm, heads]", "--trials=1", "--set=search.final_seeds=1", *more)
    assert result.exit_code == 0, result.output
    out = Path(result.stdout.partition("Results: ")[2].splitlines()[0]).parent
    return out, json.loads((out / "verdict.json").read_bytes())[0]


@pytest.fixture(scope="module")
def model(places):
    folder, settings = places
    out, verdict = tune(
        ["tune", "--space=own_images", f"--data={folder}/home", *(f"--set={each}" for each in settings)]
    )
    assert all(row["test_unfamiliar_share"] < 0.1 for row in Output(out).results)
    return out / verdict["model"]


@pytest.mark.slow
def test_predict_and_onnx_flag_the_same_images(places, model, tmp_path):
    files = [places[0] / f"home/{number}.png" for number in range(200, 240)] + sorted((places[0] / "new").iterdir())[
        :10
    ]
    result = cli("predict", shutil.copytree(model, tmp_path / "alone"), *files)
    flags = [row["unfamiliar"] for row in csv.DictReader(result.stdout.splitlines())]
    assert flags[40:] == ["yes"] * 10 and flags[:40].count("no") >= 37
    assert result.stderr.splitlines()[-1].startswith(f"Unfamiliar: {flags.count('yes')} of 50 images")
    assert cli("export", model, "--out", tmp_path / "m.onnx").exit_code == 0
    session = onnxruntime.InferenceSession(tmp_path / "m.onnx")
    assert [output.name for output in session.get_outputs()] == ["logits", "unfamiliar"]
    images = np.stack([Image.open(file) for file in files]).transpose(0, 3, 1, 2) / np.float32(255)
    assert session.run(None, {"images": images})[1].tolist() == [flag == "yes" for flag in flags]
    without = raydebias.load_model(model)
    references, without.familiarity = without.familiarity.references, None
    write_onnx(without, tmp_path / "without.onnx")
    added = (tmp_path / "m.onnx").stat().st_size - (tmp_path / "without.onnx").stat().st_size
    assert added < references.numel() + 10_000


@pytest.mark.slow
def test_labelling_the_list_teaches_a_search_the_new_place(places, model, tmp_path):
    folder, settings = places
    found = raydebias.audit(folder / "home", overrides=settings, compare=folder / "new", out=tmp_path / "audit")
    assert found["unfamiliar_share"] > 0.9 and "unlike the training images" in found["statement"]["headline"]
    assert str(folder) not in Path(found["page"]).read_text(encoding="utf-8").split("<pre")[0]
    listed = list(csv.DictReader((tmp_path / "audit/to-label.csv").open()))
    assert len(listed) == 80 and {row["label"] for row in listed} == {""}
    words = shlex.split(found["statement"]["next"][-1]["command"])[1:]
    refused = cli(*words)
    assert refused.exit_code == 2 and "has labels for 0 images" in refused.stderr

    def truth(row):
        return ("bar", "ring")[int(Path(row["path"]).stem) % 2]

    write_rows(tmp_path / "audit/to-label.csv", [row | {"label": truth(row)} for row in listed[:20]] + listed[20:])
    out, verdict = tune(words)
    assert Output(out).study["objective"] == "target" and "your 20 target images" in said(verdict["statement"])
    there = verdict["at_target"]
    assert verdict["label"] == "heads" and verdict["headline"].startswith(
        "Use heads. At the new site it gets about 100%"
    )
    assert there["before"] < 0.7 < there["low"] < there["estimate"] == there["high"] == 1
    others = [row["path"] for row in listed[20:]]
    before, after = (raydebias.predict(each, others) for each in (model, out / verdict["model"]))
    assert sum(row["prediction"] == truth(row) for row in before) < 45
    assert all(row["prediction"] == truth(row) for row in after)
    assert tune(words) == (out, verdict)


@pytest.mark.slow
def test_new_images_are_labelled_on_the_page_and_keep_their_ids(places, browser_page, tmp_path):
    folder, settings = places
    home = [row | {"patient": f"p{at // 4}"} for at, row in enumerate(shapes(tmp_path / "home", ratio=0.5, each=40))]
    new = [{"path": f"{folder}/new/{number}.png", "Patient": f"q{number // 2}"} for number in range(80)]
    data = write_rows(tmp_path / "home/labels.csv", home, "path", "label", "split", "patient")
    compare = write_rows(tmp_path / "new.csv", new)

    def label(count, out, *more):
        found = raydebias.audit(data, overrides=[*settings, *more], compare=compare, out=tmp_path / out)
        listed = list(csv.DictReader((tmp_path / out / "to-label.csv").read_text().splitlines()))
        browser_page.goto(Path(found["page"]).as_uri())
        browser_page.click("#to-label .card")
        for row in listed[:count]:
            browser_page.keyboard.press("12"[int(Path(row["path"]).stem) % 2])
        browser_page.keyboard.press("Escape")
        with browser_page.expect_download() as download:
            browser_page.click("#save-labels")
        download.value.save_as(saved := tmp_path / download.value.suggested_filename)
        assert browser_page.inner_text("#labels-command").endswith(f"data.target_images={saved.name}")
        assert browser_page.inner_text("#tally").startswith("Marked: 0.")
        return saved

    saved = label(5, "second", f"data.target_images={label(12, 'first')}")
    rows = list(csv.DictReader(saved.read_text().splitlines()))
    numbers = [int(Path(row["path"]).stem) for row in rows]
    assert len(set(numbers)) == 17 and all(Path(row["path"]).is_file() for row in rows)
    assert [(row["label"], row["patient"]) for row in rows] == [(("bar", "ring")[n % 2], f"q{n // 2}") for n in numbers]


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["column", "folders"])
def test_each_site_is_held_out_in_turn(tiny_vit, tmp_path, layout):
    """Bright is good at two sites and bad at the third. One class is at the first alone."""
    rng, rows = np.random.default_rng(0), []
    shades = {"a": {"good": 200, "bad": 60, "odd": 130}, "b": {"good": 200, "bad": 60}, "c": {"good": 60, "bad": 200}}
    for site, classes in shades.items():
        for (label, shade), number in itertools.product(classes.items(), range(15 if site == "c" else 30)):
            pixels = rng.normal([shade, shade, shade + 40 * (site == "c")], 10, (32, 32, 3))
            (path := tmp_path / f"data/{site}/{label}/{number}.png").parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(path)
            rows.append({"path": str(path), "label": label, "Hospital": site})
    data, setting = tmp_path / "data", "data.layout=site_folders"
    if layout == "column":
        data, setting = write_rows(tmp_path / "labels.csv", rows), "data.site_column=hospital"
        with pytest.raises(InputError, match=r"no column 'farm'.*Hospital"):
            raydebias.audit(data, overrides=["data.site_column=farm"], out=tmp_path / "none")
    reading = [setting, "data.copies=exact", "data.group_column=none"]
    settings = [*reading, "model.input_size=84", f"model.backbone={tiny_vit}", "model.ignore=none"]
    found = raydebias.audit(data, overrides=settings, out=tmp_path / "audit")
    sites = {site["name"]: site for site in found["sites"]}
    assert sites["c"]["held_out"] < 0.2 < sites["c"]["seen"] and sites["b"]["held_out"] > 0.8
    assert [sites[name]["only_here"] for name in "abc"] == [["odd"], [], []]
    assert "one site alone, so a model can tell them by the site: odd (a)" in said(found["statement"])
    answers = [{"path": row["path"], "prediction": row["label"] if row["Hospital"] != "c" else "odd"} for row in rows]
    card = raydebias.evaluate(write_rows(tmp_path / "p.csv", answers), data, overrides=reading, out=tmp_path / "scores")
    assert {site["label"]: site["accuracy"] for site in card["sites"]} == {"a": 1, "b": 1, "c": 0}


def test_a_few_target_images_do_not_make_their_whole_site_familiar():
    features = torch.cat([cloud(300, 0), cloud(30, 1) - 1])
    familiarity = Familiarity.fit(features, torch.arange(330), torch.arange(330) >= 300)
    assert familiarity(cloud(200, 2) - 1).float().mean() > 0.9


@pytest.mark.parametrize("choices", [1, 50])
def test_the_interval_at_the_new_site_holds_though_the_best_of_many_was_chosen(choices):
    rng, recalls, held = np.random.default_rng(0), np.array([0.8, 0.5, 0.65]), []
    for _ in range(200):
        labels = rng.choice(3, 36, p=[0.5, 0.3, 0.2])
        cards = [score(rng.random(36) < recalls[labels], labels) for _ in range(choices)]
        low, high = balanced_interval(max(cards, key=lambda card: card.group_mean), 36, choices)
        held.append(low <= recalls.mean() <= high)
    assert np.mean(held) > 0.93


def test_comparing_needs_images_and_a_pretrained_backbone(tmp_path):
    class_folders(tmp_path / "data")
    (tmp_path / "new").mkdir()
    with pytest.raises(InputError, match="no images in"):
        raydebias.audit(tmp_path / "data", compare=tmp_path / "new")
    save_noise(tmp_path / "new/1.png", 99)
    with pytest.raises(InputError, match="needs a pretrained backbone"):
        raydebias.audit(tmp_path / "data", compare=tmp_path / "new")


def test_target_images_train_and_their_twins_leave_the_test_split(tmp_path):
    rows = [row | {"group": number // 4} for number, row in enumerate(shapes(tmp_path, each=20, tested=20))]
    labels = write_rows(tmp_path / "labels.csv", rows, "path", "label", "split", "group")
    target = write_rows(tmp_path / "target.csv", rows[40:50:2] + rows[51:60:2], "path", "label")
    spec = DataSpec(source=str(labels), copies="exact")
    before = prepare(spec)
    after = prepare(spec.model_copy(update={"target_images": str(target)}))
    assert (
        after.images.of_split("train").target.sum() == 10
        and after.images.of_split("val").names == before.images.of_split("val").names
    )
    assert after.images.of_split("test").names == [row["path"] for row in rows[60:]]


@pytest.fixture
def with_ids(tmp_path):
    rows = [row | {"patient_id": number // 4} for number, row in enumerate(shapes(tmp_path, each=20, tested=20))]
    labels = write_rows(tmp_path / "labels.csv", rows, "path", "label", "split", "patient_id")
    names = class_folders(tmp_path / "new", ("bar", "ring"), each=6)
    listed = [{"path": f"new/{name}", "label": name.split("/")[0], "patient_id": 10} for name in names]
    target = write_rows(tmp_path / "target.csv", listed)
    return DataSpec(source=str(labels), copies="exact", target_images=str(target))


def test_a_test_patient_among_the_target_images_leaves_the_test_split(with_ids):
    assert prepare(with_ids).images.of_split("test").names == [f"{number}.png" for number in range(44, 80)]


@pytest.mark.parametrize(
    ("pattern", "column"),
    [("P{0:03}_{1}.png", ""), ("case{0}/{1}.png", ""), ("x{0}y{1}z.png", "Patient ID")],
    ids=["names", "folders", "a like-named column"],
)
def test_new_patients_among_the_target_images_stay_together_and_count_as_seen(tmp_path, pattern, column):
    def table(name, patients, shots, header):
        rows = []
        for patient, shot in itertools.product(patients, shots):
            path = f"{name}/{pattern.format(patient, shot)}"
            save_noise(tmp_path / path, 10 * patient + shot)
            rows.append({"path": path, "label": "ab"[patient % 2]} | ({header: f"no-{patient}"} if column else {}))
        return str(write_rows(tmp_path / f"{name}.csv", rows))

    source, target = table("home", range(30), range(3), "patient"), table("new", range(100, 104), range(4), column)
    data = prepare(DataSpec(source=source, target_images=target, copies="exact"))
    there = data.images.where(data.images.target)
    assert len(set(there.units)) == 4
    later = list_data(DataSpec(source=table("later", range(102, 106), [5], "patient")), to_train=False)
    seen = {key for item in there.items for key in item.ids}
    assert [bool(seen & set(item.possible_ids)) for item in later.items] == [True, True, False, False]


def listed(names, **columns):
    cells = zip(*columns.values(), strict=True) if columns else [()] * len(names)
    items = [Item(name, "ab"[at % 2], extra=own) for at, (name, own) in enumerate(zip(names, cells, strict=True))]
    return replace(Images.of_files(items, list(map(Path, names))), extra_columns=tuple(columns))


def numbers(count, start=0, each=1):
    return [str(start + number // each) for number in range(count)]


@pytest.mark.parametrize(
    ("columns", "groups"),
    [({"lesion_id": numbers(24, 5000), "patient_id": numbers(24, 500, 4)}, 6), ({"lesion_id": numbers(24, 1)}, 24)],
)
def test_target_images_are_grouped_by_their_coarsest_id_and_apart_from_other_kinds(columns, groups):
    names = [f"/x{number}y.png" for number in range(180)]
    home = with_ids_of(listed(names, lesion_id=numbers(180, 1000), patient_id=numbers(180, 1, 3)), DataSpec())
    found = {item.group for item in with_ids_like(listed(names[:24], **columns), home).items}
    assert len(found) == groups and not found & {item.group for item in home.items}


@pytest.mark.parametrize(("start", "groups"), [("2024030{0}", 0), ("20{0}", 0), ("30{1}", 8)])
def test_a_date_or_a_classs_number_in_a_target_images_name_is_no_id(start, groups):
    home = with_ids_of(
        listed([f"/{100 + number // 2 // 3 * 2 + number % 2}_{number}.png" for number in range(180)]), DataSpec()
    )
    new = listed([f"/{start.format(number % 2, number // 3)}_{number}.png" for number in range(24)])
    assert all(item.group for item in home.items)
    assert len({item.group for item in with_ids_like(new, home).items} - {""}) == groups


def test_target_images_need_two_classes_and_are_asked_for_ids(with_ids, tmp_path):
    rows = list(csv.DictReader((tmp_path / "target.csv").read_text().splitlines()))
    assert "target images have none" not in " ".join(prepare(with_ids).images.notes)
    write_rows(tmp_path / "target.csv", rows, "path", "label")
    assert "target images have none" in " ".join(prepare(with_ids).images.notes)
    write_rows(tmp_path / "target.csv", [row | {"label": "bar"} for row in rows])
    with pytest.raises(InputError, match=r"all the labels in .* are 'bar'"):
        prepare(with_ids)


def test_a_folder_with_more_target_images_gets_a_search_of_its_own(tmp_path):
    def name():
        return Document("space", {"data": {"target_images": str(tmp_path)}}).data_name

    save_noise(tmp_path / "cat/1.png", 1)
    first = name()
    (tmp_path / "cat/Thumbs.db").touch()
    save_noise(tmp_path / "cat/.ipynb_checkpoints/1.png", 1)
    assert name() == first
    save_noise(tmp_path / "cat/2.png", 2)
    assert name() != first


def test_target_images_can_be_corrected(with_ids, tmp_path):
    (tmp_path / "fix.csv").write_text("path,exclude,bias\nnew/bar/0.png,yes,\nnew/bar/1.png,,dark\n")
    dataset = prepare(with_ids.model_copy(update={"corrections": str(tmp_path / "fix.csv")}))
    assert dataset.images.of_split("train").target.sum() == dataset.images.of_split("train").checked.sum() == 11


def test_a_moved_target_image_is_never_taken_for_another_of_its_name(with_ids, tmp_path):
    (tmp_path / "target.csv").write_text("path,label\n" + "".join(f"/gone/{number}.png,bar\n" for number in range(12)))
    with pytest.raises(InputError, match=r"there is no file /gone/0\.png"):
        prepare(with_ids)


def test_only_different_images_that_can_be_read_count_as_target_images(with_ids, tmp_path):
    for number in range(3):
        (tmp_path / f"new/bar/{number}.png").write_text("no picture")
    with pytest.raises(InputError, match="has labels for 9 images that can be used"):
        prepare(with_ids)


@pytest.mark.parametrize("as_folders", [False, True])
def test_a_search_from_scratch_selects_on_target_images_too(tmp_path, as_folders):
    class_folders(tmp_path / "data", each=20)
    names = class_folders(tmp_path / "new", each=6, first_seed=100)
    listed = write_rows(tmp_path / "new.csv", [{"path": f"new/{name}", "label": name[:3]} for name in names])
    target = f"--set=data.target_images={tmp_path / 'new' if as_folders else listed}"
    words = [
        "tune",
        "--space=own_images",
        f"--data={tmp_path / 'data'}",
        "--set=train.min_steps=1",
        "--set=proxy.epochs=1",
    ]
    out, _ = tune(words, target)
    assert [row["split"] for path, row in read_splits(out).items() if "/new/" in path] == ["train"] * 12
    assert Output(out).study["studies"]["erm"]["scored_on"] == "all_folds"
    assert "data.target_images=FILE" in cli(*words, "--set=search.objective=target").stderr
    listed.write_text(listed.read_text().replace(",dog", ",Dog"))
    assert "Did you mean 'dog'" in cli(*words, f"--set=data.target_images={listed}").stderr
