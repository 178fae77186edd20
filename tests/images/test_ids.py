"""Ids stay in one split, and what a held-out split has does not train."""

import shutil
from collections import defaultdict

import pytest
import torch

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.examine.cues import find_cues
from raydebias.examine.folds import assign_folds
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from raydebias.images.readers.ids import with_ids
from raydebias.images.table import Images, Item
from tests.helpers import class_folders, cli, names_by_split, read_splits, save_noise, search, space_file, write_rows

COUNT = 120


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number in range(COUNT):
        save_noise(folder / f"{number}.png", number)
    return folder


@pytest.fixture
def table(tmp_path, images):
    """Writes a label file in which each run of six images has one label. A column is a function of the row."""

    def write(columns, **settings):
        columns = {"path": lambda n: f"{n}.png", "label": lambda n: "ab"[n // 6 % 2]} | columns
        rows = [{name: cell(number) for name, cell in columns.items()} for number in range(COUNT)]
        path = write_rows(tmp_path / "labels.csv", rows)
        return DataSpec(source=str(path), image_folder=str(images), **settings)

    return write


def split_of(dataset):
    return {name: split for split, names in names_by_split(dataset).items() for name in names}


def places_of_threes(names, places):
    found = defaultdict(set)
    for name, place in zip(names, places, strict=True):
        found[int(name.removesuffix(".png")) // 3].add(place)
    return {len(each) for each in found.values()}


@pytest.mark.parametrize("rule", ["hash", "stratified"])
@pytest.mark.parametrize("name", ["group", "patient_id", "lesion_id", "Patient ID", "subjectId", "video", "Proband"])
def test_an_id_stays_in_one_split_and_fold(table, name, rule):
    dataset = prepare(table({name: lambda n: n // 3}, split_rule=rule))
    splits = split_of(dataset)
    assert len(splits) == COUNT and places_of_threes(splits, splits.values()) == {1}
    folds = assign_folds(torch.from_numpy(dataset.pooled.labels), dataset.pooled.units, 5, 0).tolist()
    assert places_of_threes(list(splits)[: len(folds)], folds) == {1}
    (note,) = dataset.warnings()
    assert f"'{name}'" in note and "40 ids" in note and "data.group_column=none" in note


def test_ids_can_be_turned_off(table, tmp_path):
    dataset = prepare(table({"patient_id": lambda n: n // 3}, group_column="none"))
    assert dataset.summary.fingerprint == prepare(table({})).summary.fingerprint and not dataset.warnings()
    class_folders(tmp_path / "pets")
    assert len(list_data(DataSpec(source=str(tmp_path / "pets"), group_column="none")).items) == 20


@pytest.mark.parametrize(
    "columns",
    [
        {"group": lambda n: f"{n // 6 % 2}-{n % 6}", "bias": lambda n: n % 6},
        {"hospital_id": lambda n: n % 13},
        {"subject_id": lambda n: n // 6, "label": lambda n: f"person {n // 6}"},
        {"age": lambda n: n % 29, "split": lambda n: "train" if n % 4 else "test"},
        {"seconds": lambda n: n % 100},
        {"plant_name": lambda n: n % 4},
        {"scene_id": lambda n: n % 3},
        {"animal_name": lambda n: n % 3},
        {"plant_name": lambda n: n % 12, "label": lambda n: f"disease {n % 24}"},
        {"plant": lambda n: n % 12, "label": lambda n: f"disease {n % 24}"},
        {"scene_name": lambda n: n % 11, "split": lambda n: "train" if n < 96 else "test"},
    ],
)
def test_a_kind_of_image_is_no_id(table, columns):
    listing = list_data(table(columns))
    assert not any(item.group for item in listing.items) and not listing.id_columns
    assert listing.extra_columns == (next(iter(columns)),)


@pytest.mark.parametrize(
    ("columns", "ids"),
    [
        ({"lesion_id": lambda n: n // 3, "patient_id": lambda n: n // 6}, 20),
        ({"lesion_id": lambda n: n % 3, "patient_id": lambda n: n // 6}, 20),
        ({"lesion_id": lambda n: n // 3, "patient_id": lambda n: n // 6 if n < 60 else ""}, 30),
        ({"patient_id": lambda n: n // 6 if n < 60 else ("unknown", -1)[n % 2]}, 10),
    ],
)
def test_several_and_unknown_ids(table, columns, ids):
    groups = [item.group for item in list_data(table(columns)).items]
    assert len(set(groups) - {""}) == ids and groups[:7] == [groups[0]] * 6 + [groups[6]] and groups[0] != groups[6]


@pytest.mark.parametrize(
    ("name", "count", "spanning"),
    [("subject", 26, True), ("group", 26, True), ("group", 10, True), ("subject", 26, False)],
)
def test_a_few_ids_with_many_images_in_many_classes(name, count, spanning):
    ids = [str(n // 40) for n in range(40 * count)]
    items = [Item(f"{n}.png", str((n if spanning else n // 40) % 10), extra=(cell,)) for n, cell in enumerate(ids)]
    listing = with_ids(Images(items, lambda: iter(()), [], extra_columns=(name,)), DataSpec())
    assert [item.group for item in listing.items] == ids


@pytest.mark.parametrize("visit", [lambda n: n % 3, lambda n: max(n % 24, 12)])
def test_visits_of_patients_with_one_image_each_join_none(table, visit):
    listing = list_data(table({"visit_no": visit, "patient_id": lambda n: n}))
    assert len({item.group for item in listing.items}) == COUNT and listing.extra_columns == ("visit_no",)


@pytest.mark.parametrize(
    "columns",
    [
        {"subject": lambda n: n // 6 % 8},
        {"group": lambda n: n // 3 % 4},
        {"video_id": lambda n: n % 4},
        {"Proband": lambda n: f"P{n // 6 % 6}"},
        {"subject": lambda n: n // 4, "split": lambda n: "train" if n % 4 else "test"},
        {"pose_id": lambda n: n // 4, "split": lambda n: "train" if n % 4 else "test"},
    ],
)
def test_a_few_ids_and_those_that_the_splits_ignore_are_left_to_the_user(table, columns):
    name = next(iter(columns))
    with pytest.raises(InputError, match=rf"(?=.*data\.group_column={name})(?=.*data\.group_column=none)"):
        list_data(table(columns))
    named, passed_over = (list_data(table(columns, group_column=setting)).items for setting in (name, "none"))
    assert [item.group for item in named] == [str(columns[name](n)) for n in range(COUNT)]
    assert not any(item.group for item in passed_over)


@pytest.mark.parametrize("setting", [None, "none", "patient_id"])
def test_the_audit_weighs_a_site_but_no_id(table, setting):
    columns = {"patient_id": lambda n: n // 6 + 100 * (n // 6 % 2), "site": lambda n: n // 6 % 2 * 2 + n % 2}
    dataset = prepare(table(columns, group_column=setting))
    cues = find_cues(dataset.pooled)
    assert [cue.name for cue in cues if cue.tells != "nothing"] == ["the column 'site'"]


def test_an_id_in_two_splits_stays_in_the_held_out_one(table):
    held_out = {0: "test", 1: "val", 3: "val", 6: "test", 9: "val"}
    dataset = prepare(table({"patient_id": lambda n: n // 3, "split": lambda n: held_out.get(n, "train")}))
    names = names_by_split(dataset)
    assert names["test"] == ["0.png", "6.png"] and names["val"] == ["3.png", "9.png"]
    assert names["train"] == [f"{number}.png" for number in range(12, COUNT)]
    _, training, validation = dataset.warnings()
    assert training.startswith("7 training images are left out") and "2.png and 0.png" in training
    assert validation.startswith("1 validation image is left out")


def test_splits_that_share_every_id_are_refused(table):
    columns = {
        "patient_id": lambda n: n // 3,
        "split": lambda n: ("train", "train", "val", "train", "train", "test")[n % 6],
    }
    with pytest.raises(InputError, match=r"100% of the training images.*group_column=none.*overlap=keep"):
        prepare(table(columns))
    with pytest.raises(InputError, match=r"80 training images.*group_column=none.*overlap=keep"):
        prepare(table(columns, group_column="patient_id"))
    assert "An id stands in two of your splits" in prepare(table(columns, overlap="keep")).warnings()[1]


def test_a_validation_split_that_copies_the_test_split_is_cut_anew(tmp_path):
    class_folders(tmp_path / "train")
    class_folders(tmp_path / "test", each=3, first_seed=100)
    shutil.copytree(tmp_path / "test", tmp_path / "val")
    names = names_by_split(prepare(DataSpec(source=str(tmp_path))))
    assert len(names["test"]) == 6 and {name.partition("/")[0] for name in names["val"]} == {"train"}


@pytest.mark.parametrize("command", ["train", "tune"])
def test_the_table_of_splits_says_where_every_image_went(tmp_path, command):
    data = tmp_path / "data"
    names = [f"train/{name}" for name in class_folders(data / "train", each=15)]
    names += [f"test/{name}" for name in class_folders(data / "test", each=3, first_seed=100)]
    shutil.copy(data / "test/cat/0.png", data / "train/cat/0.png")
    shutil.copy(data / "train/dog/1.png", data / "train/dog/2.png")
    (data / "train/cat/1.png").write_text("damaged")
    edits = [{"path": "train/cat/2.png", "exclude": "yes"}, {"path": "train/cat/3.png", "label": "dog"}]
    corrections = write_rows(tmp_path / "edits.csv", edits, "path", "label", "exclude")
    settings = {"skip_unreadable": True, "corrections": str(corrections)}
    words = [word for key, value in settings.items() for word in ("--set", f"data.{key}={value}")]
    words += ["--set", "train.epochs=1", "--set", "search.final_seeds=1"]
    words += ["--method", "erm"] if command == "train" else ["--space", space_file(tmp_path), "--trials", 1]
    result = cli(command, "--data", data, "--out", tmp_path / "out", *words)
    assert result.exit_code == 0 and "1 training image is left out" in result.output, result.output
    assert (tmp_path / "out/splits.csv").read_text().startswith("path,label,split,group\n")
    rows = read_splits(tmp_path / "out")
    left_out = dict.fromkeys(("train/cat/0.png", "train/cat/1.png", "train/cat/2.png"), "left out")
    used = split_of(prepare(DataSpec(source=str(data), **settings)))
    assert sorted(rows) == sorted(names) and {name: row["split"] for name, row in rows.items()} == used | left_out
    assert rows["train/cat/3.png"]["label"] == "dog"
    assert rows["train/cat/0.png"]["group"] == rows["test/cat/0.png"]["group"]
    assert rows["train/dog/1.png"]["group"] == rows["train/dog/2.png"]["group"]
    assert len({row["group"] for row in rows.values()}) == len(names) - 2


def test_a_study_with_ids_resumes_on_its_splits(table, tmp_path):
    data = table({"patient_id": lambda n: n // 3}).model_dump(exclude_unset=True)
    search(tmp_path, data=data, search={"trials": 1})
    before = read_splits(tmp_path / "out")
    assert len(search(tmp_path, data=data, search={"trials": 2}).trials) == 2
    table({"patient_id": lambda n: n // 6})
    with pytest.raises(InputError, match="differs from what the search began on"):
        search(tmp_path, data=data, search={"trials": 3})
    assert read_splits(tmp_path / "out") == before and before["4.png"]["group"] == "1"
