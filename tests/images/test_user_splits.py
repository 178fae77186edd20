"""A user's own splits are used wherever they stand, or the run is refused. They are never cut anew."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from tests.helpers import cli, names_by_split, read_splits, save_noise, write_rows

SPLITS = ["train"] * 12 + ["val"] * 4 + ["test"] * 4
NO_VAL = [split.replace("val", "train") for split in SPLITS]
NO_TEST = [split.replace("test", "train") for split in SPLITS]
UNSPLIT = ["train"] * 20


def dataset(root, pattern="images/im {n}.png", labels=("cat", "dog"), table="labels.csv", **columns):
    """Twenty images, and their label file's rows. A column is a list of its cells."""
    rows = []
    for n, split in enumerate(SPLITS):
        label = labels[n % 2]
        name = pattern.format(n=n, split=split, label=label, folder=("bus", "train")[n % 2])
        save_noise(root / name, n)
        rows.append({"path": name, "label": label} | {column: cells[n] for column, cells in columns.items()})
    if table:
        write_rows(root / table, rows)
    return rows


def splits(source, **settings):
    """In the order of the images' numbers."""
    listing = list_data(DataSpec(source=str(source), **settings))
    items = sorted([*listing.items, *listing.left_out], key=lambda item: number(item.name))
    return [item.split or "train" for item in items]


def number(name):
    return int("".join(filter(str.isdigit, name.rpartition("/")[2].rpartition(" ")[2])))


def of(rows, *wanted):
    return [row for row, split in zip(rows, SPLITS, strict=True) if split in wanted]


def lines(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{text}\n" for text in texts))


@pytest.mark.parametrize("rule", ["hash", "stratified"])
@pytest.mark.parametrize("source", ["labels.csv", "."])
@pytest.mark.parametrize("pattern", ["{split}/{n}.png", "images/{split}/{n}.png", "{label}/{split}/{n}.png"])
def test_folders_under_one_label_file_are_the_splits(tmp_path, pattern, source, rule):
    rows = dataset(tmp_path, pattern)
    names = names_by_split(prepare(DataSpec(source=str(tmp_path / source), split_rule=rule)))
    assert names == {split: [row["path"] for row in of(rows, split)] for split in ("train", "val", "test")}


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        ("{label}/{split}/{n}.png", {"table": None}),
        ("seg_{split}/{folder}/{n}.png", {"labels": (0, 1)}),
        ("train_test/{label}_{split}/more/{n}.png", {}),
        ("{label}/{split}2017/{n}.png", {"labels": ("train", "bus")}),
    ],
)
def test_split_folders_may_lie_anywhere(tmp_path, pattern, options):
    dataset(tmp_path / "test", pattern, **options)
    assert splits(tmp_path / "test") == SPLITS


def test_a_class_named_train_keeps_the_splits_inside_it(tmp_path):
    dataset(tmp_path, "{label}/{split}/{n}.png", ("train", "bus"), table=None)
    with pytest.raises(InputError, match="layout=class_folders"):
        splits(tmp_path)
    assert splits(tmp_path, layout="class_folders") == SPLITS


def test_folders_that_are_no_splits(tmp_path):
    for at, labels in enumerate([("freight_train", "test_tube"), ("train", "test")]):
        dataset(tmp_path / str(at), "{label}/{n}.png", labels)
        assert splits(tmp_path / str(at)) == UNSPLIT
    rows = dataset(tmp_path / "0", "{label}/{n}.png", ("freight_train", "test_tube"))
    write_rows(tmp_path / "0/labels.csv", [row | {"label": n % 2} for n, row in enumerate(rows)])
    assert splits(tmp_path / "0") == UNSPLIT


def test_a_test_folder_needs_no_training_folder_and_ids_find_it(tmp_path):
    rows = dataset(tmp_path, "{split}/a{n}.png")
    (tmp_path / "train").rename(tmp_path / "photos")
    write_rows(tmp_path / "labels.csv", [{"id": f"a{n}", "label": row["label"]} for n, row in enumerate(rows)])
    assert splits(tmp_path / "labels.csv") == SPLITS


def test_a_split_column_overrules_the_folders_and_a_flag_adds_to_them(tmp_path):
    dataset(tmp_path, "{split}/{n}.png", split=SPLITS[::-1])
    assert splits(tmp_path) == SPLITS[::-1]
    dataset(tmp_path, "{split}/{n}.png", is_valid=[n == 0 for n in range(20)])
    assert splits(tmp_path) == ["val", *SPLITS[1:]]


def cells(train, val, test):
    return [{"train": train, "val": val, "test": test}[split] for split in SPLITS]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"set": SPLITS}, SPLITS),
        ({"subset": cells("training", "validation", "testing")}, SPLITS),
        ({"partition": cells(0, 1, 2)}, SPLITS),
        ({"Usage": cells("Training", "PublicTest", "PublicTest")}, cells("train", "test", "test")),
        ({"data set": cells("TR", "dev", "holdout"), "again": SPLITS}, SPLITS),
        ({"is_valid": cells(False, True, False)}, NO_TEST),
        ({"is_test": cells(0, 0, 1)}, NO_VAL),
        ({"is_training_image": cells(1, 1, 0)}, NO_VAL),
        ({"isTrain": cells("yes", "no", "no"), "isTest": cells("no", "no", "yes")}, SPLITS),
        ({"set": cells("train", "left out", "test")}, cells("train", "left out", "test")),
        ({"vehicle": cells("train", "bus", "car"), "test_result": cells(0, 0, 1), "is_valid": [1] * 20}, UNSPLIT),
        ({"usage": cells("casual", "sports", "formal"), "stage": cells(0, 1, 2)}, UNSPLIT),
    ],
)
@pytest.mark.parametrize("parquet", [False, True])
def test_a_column_of_another_name_gives_the_splits(tmp_path, columns, expected, parquet):
    rows = dataset(tmp_path, **columns)
    path = tmp_path / "labels.csv"
    if parquet:
        path.unlink()
        pq.write_table(pa.Table.from_pylist(rows), path := tmp_path / "labels.parquet")
    assert splits(path) == expected
    assert splits(path, split_column="none") == UNSPLIT


@pytest.mark.parametrize(
    "columns",
    [
        {"fold": [n % 5 for n in range(20)]},
        {"partition": [n % 3 for n in range(20)]},
        {"set": cells("A", "A", "B")},
        {"subset": cells("", "", "test")},
        {"where": cells("train", "spare", "test")},
        {"is_valid": cells(True, False, True)},
        {"split1": SPLITS, "split2": SPLITS[::-1]},
        {"set": SPLITS, "split": UNSPLIT},
    ],
)
def test_an_unclear_column_is_refused_with_the_setting(tmp_path, columns):
    dataset(tmp_path, **columns)
    with pytest.raises(InputError, match=rf"'{next(iter(columns))}'.*data\.split_column=none"):
        splits(tmp_path)
    assert splits(tmp_path, split_column="none") == UNSPLIT


def test_a_named_flag_is_read_by_its_name(tmp_path):
    dataset(tmp_path, is_train=cells(1, 1, 0), is_valid=cells(1, 0, 0))
    assert splits(tmp_path, split_column="is_train") == NO_VAL
    assert splits(tmp_path, split_column="is_valid") == cells("val", "train", "train")


def table(name, key, column, values):
    def write(root, rows):
        keys = [row.get(key, row["path"]) for row in rows]
        write_rows(root / name, [{key: cell, column: value} for cell, value in zip(keys, values, strict=True)])

    return write


def lists(pattern, line, **names):
    def write(root, rows):
        for name, wanted in names.items():
            texts = [line.format(**row, n=number(row["path"])) for row in of(rows, *wanted.split())]
            lines(root / pattern.format(name), texts)

    return write


def as_json(root, rows):
    record = {split: [row["path"] for row in of(rows, split)] for split in set(SPLITS)}
    (root / "splits.json").write_text(json.dumps(record))


def numbered_lines(root, rows):
    lines(root / "list_eval_partition.txt", [f"im {n}.png {cell}" for n, cell in enumerate(cells(0, 1, 2))])


SECOND_FILES = [
    (table("splits.csv", "path", "split", SPLITS), SPLITS),
    (table("assignment.csv", "file", "set", SPLITS), SPLITS),
    (table("flags.csv", "image", "is_test", cells(0, 0, 1)), NO_VAL),
    (lists("{}.txt", "{path}", train="train", val="val", test="test"), SPLITS),
    (lists("{}_list.txt", "im {n}.png", train_val="train val", test="test"), NO_VAL),
    (lists("ImageSets/Main/{}.txt", "im {n}", trainval="train val", val="val", test="test"), SPLITS),
    (lists("meta/{}.txt", "/home/zoe/{path} 1", test="test"), NO_VAL),
    (lists("{}.csv", "{path}", test="test"), NO_VAL),
    (lists("{}.txt", "{path}", train="train", test="test"), cells("train", "left out", "test")),
    (lists("blossom_catalog_{}.txt", "{path}", test="test"), NO_VAL),
    (table("hair_loss_splits.csv", "path", "split", SPLITS), SPLITS),
    (as_json, SPLITS),
    (numbered_lines, SPLITS),
]


@pytest.mark.parametrize(("write", "expected"), SECOND_FILES)
@pytest.mark.parametrize("source", ["labels.csv", ".", "class folders"])
def test_a_second_file_gives_the_splits(tmp_path, write, expected, source):
    if source == "class folders":
        source = "."
        rows = dataset(tmp_path, "images/{label}/im {n}.png", table=None)
    else:
        rows = dataset(tmp_path)
    write(tmp_path, rows)
    assert splits(tmp_path / source) == expected
    assert not any("not read" in note or "ignored" in note for note in list_data(DataSpec(source=str(tmp_path))).notes)
    assert splits(tmp_path / source, split_file="none") == UNSPLIT


@pytest.mark.parametrize(
    "write",
    [table("folds.csv", "patient_id", "set", SPLITS), lists("{}_patients.txt", "{patient_id}", val="val", test="test")],
)
def test_a_second_file_may_place_patients(tmp_path, write):
    write(tmp_path, dataset(tmp_path, "{n}.png", patient_id=[n // 2 for n in range(20)]))
    assert splits(tmp_path / "labels.csv") == SPLITS


def test_an_id_is_the_same_with_a_decimal_point(tmp_path):
    dataset(tmp_path, patient_id=[n // 2 if n % 2 else float(n // 2) for n in range(20)])
    lines(tmp_path / "test_patients.txt", ["8", "9.0"])
    assert splits(tmp_path) == NO_VAL
    assert [item.group for item in list_data(DataSpec(source=str(tmp_path))).items] == [str(n // 2) for n in range(20)]


def test_a_title_above_a_table_of_splits_is_named(tmp_path):
    rows = dataset(tmp_path)
    lines(tmp_path / "splits.csv", ["My splits,", "path,split", *(f"{row['path']},test" for row in rows)])
    with pytest.raises(InputError, match="no title above it"):
        splits(tmp_path / "labels.csv")


def test_a_list_of_patients_need_not_say_what_it_lists(tmp_path):
    dataset(tmp_path, patient_id=[f"P{n // 2}" for n in range(20)])
    lines(tmp_path / "test.txt", ["P8", "P9"])
    assert splits(tmp_path) == NO_VAL
    (tmp_path / "test.txt").unlink()
    lines(tmp_path / "test.csv", ["file,patient_id", "new1.png,P8", "new2.png,P9"])
    assert splits(tmp_path / "labels.csv") == UNSPLIT


def test_a_list_may_name_the_folders_of_videos(tmp_path):
    for n in range(20):
        save_noise(tmp_path / ("cat", "dog")[n // 2 % 2] / f"clip{n // 2}/{n}.png", n)
    lines(tmp_path / "testlist.txt", ["cat/clip8.avi", "dog/clip9.avi"])
    assert splits(tmp_path) == NO_VAL


def test_data_that_is_only_scored_gets_no_other_images(tmp_path):
    rows = dataset(tmp_path, table=None, fold=[n % 5 for n in range(20)])
    write_rows(tmp_path / "new.csv", of(rows, "train"))
    write_rows(tmp_path / "test.csv", of(rows, "test"))
    listing = list_data(DataSpec(source=str(tmp_path / "new.csv")), to_train=False)
    assert [(item.name, item.split) for item in listing.items] == [(row["path"], "") for row in of(rows, "train")]


@pytest.mark.parametrize("first", ["train.csv", "labels.csv"])
def test_label_files_beside_the_given_one_are_its_held_out_splits(tmp_path, first):
    rows = dataset(tmp_path, table=None)
    for name, split in ((first, "train"), ("valid.csv", "val"), ("test.csv", "test")):
        write_rows(tmp_path / name, of(rows, split))
    assert splits(tmp_path / first) == SPLITS
    assert len(list_data(DataSpec(source=str(tmp_path / "valid.csv")), to_train=False).items) == 4
    write_rows(tmp_path / first, rows)
    assert splits(tmp_path / first) == SPLITS


@pytest.mark.parametrize(
    "write",
    [
        table("folds.csv", "path", "fold", [n % 5 for n in range(20)]),
        lists("train_test_split.txt", "{n} 1", x="train"),
        lists("{}.txt", "{path}", train="train"),
        lists("{}.txt", "{path}", test_1="val", test_2="test"),
        lists("{}.mat", "", splits="test"),
        lists("{}.yaml", "- {path}", splits="test"),
    ],
)
def test_an_unclear_second_file_is_refused_with_the_setting(tmp_path, write):
    write(tmp_path, dataset(tmp_path))
    with pytest.raises(InputError, match=r"data\.split_file=FILE.*data\.split_file=none"):
        splits(tmp_path / "labels.csv")
    assert splits(tmp_path / "labels.csv", split_file="none") == UNSPLIT


def test_files_about_other_things_change_nothing(tmp_path):
    dataset(tmp_path, "train/{n}.png", table="train.csv")
    save_noise(tmp_path / "test/1.png", 99)
    lines(tmp_path / "test.csv", ["id", "1"])
    lines(tmp_path / "val_curve.csv", ["epoch,accuracy", "1,0.5", "2,0.6"])
    lines(tmp_path / "prices.csv", ["vehicle,price", "train,3", "bus,2"])
    lines(tmp_path / "test_notes.txt", ["Taken in May."])
    assert splits(tmp_path / "train.csv") == UNSPLIT


def test_a_named_file_overrules_all_else(tmp_path):
    rows = dataset(tmp_path / "data", split=SPLITS[::-1])
    table("mine.csv", "path", "part", cells(0, 1, 2))(tmp_path, rows)
    assert splits(tmp_path / "data", split_file=str(tmp_path / "mine.csv"), split_column="part") == SPLITS
    lists("lists/{}.txt", "{path}", train="train", val="val", test="test")(tmp_path, rows)
    assert splits(tmp_path / "data", split_file=str(tmp_path / "lists")) == SPLITS
    lines(tmp_path / "test.txt", ["other.png"])
    for name, cause in (("test.txt", "names none of the images"), ("absent.csv", "Cannot read")):
        with pytest.raises(InputError, match=cause):
            splits(tmp_path / "data", split_file=str(tmp_path / name))


def test_a_table_that_repeats_the_class_folders_still_gives_splits_and_ids(tmp_path):
    rows = dataset(tmp_path, "{label}/{n}.png", table=None, set=SPLITS, lesion_id=[n // 2 for n in range(20)])
    rows = [row | {"dx": row["label"]} for row in rows]
    write_rows(tmp_path / "metadata.csv", rows, "path", "dx", "set")
    assert splits(tmp_path) == SPLITS
    write_rows(tmp_path / "metadata.csv", rows, "path", "dx", "lesion_id")
    assert [item.group for item in list_data(DataSpec(source=str(tmp_path))).items] == [str(n // 2) for n in range(20)]


def test_our_own_table_of_splits_gives_them_again(tmp_path):
    dataset(tmp_path / "data", "{label}/-{n}.png", table=None)
    shutil.copy(tmp_path / "data/cat/-0.png", tmp_path / "data/cat/-2.png")
    first = prepare(DataSpec(source=str(tmp_path / "data")))
    (tmp_path / "splits.csv").write_bytes(first.splits_csv())
    again = prepare(DataSpec(source=str(tmp_path / "data"), seed=5, split_file=str(tmp_path / "splits.csv")))
    assert names_by_split(again) == names_by_split(first)


def test_the_search_for_splits_can_be_turned_off(tmp_path):
    rows = dataset(tmp_path, "images/{split}/{n}.png", set=SPLITS, fold=cells(3, 4, 5))
    lists("{}.txt", "{path}", test="test")(tmp_path, rows)
    assert splits(tmp_path, find_splits=False) == UNSPLIT


def test_the_test_split_has_no_say_in_the_model(tmp_path):
    weights = []
    for name, side, count in (("one", 8, 4), ("other", 40, 30)):
        rows = [row | {"split": "train"} for row in dataset(tmp_path / name)]
        for n in range(count):
            save_noise(tmp_path / name / f"{n}.png", 100 * side + n, side)
            rows.insert(0, {"path": f"{n}.png", "label": ("cat", "dog")[n % 3 == 0], "split": "test"})
        write_rows(tmp_path / name / "labels.csv", rows)
        out = tmp_path / f"{name}-out"
        settings = ["--set", "train.epochs=1", "--set", "data.split_file=none"]
        result = cli("train", "--method", "erm", "--data", tmp_path / name, "--out", out, *settings)
        assert result.exit_code == 0, result.output
        assert sum(row["split"] == "test" for row in read_splits(out).values()) == count
        weights.append((out / "models/erm/seed-0/model.safetensors").read_bytes())
    assert weights[0] == weights[1]


@pytest.mark.parametrize("other", ["draw-2.csv", "split_2.csv"])
def test_another_way_to_split_the_same_images_changes_nothing(tmp_path, other):
    rows = dataset(tmp_path, split=NO_VAL)
    write_rows(tmp_path / other, [row | {"split": split} for row, split in zip(rows, NO_VAL[::-1], strict=True)])
    assert splits(tmp_path / "labels.csv") == NO_VAL


@pytest.mark.parametrize("home", ["annotations", "labels/v2"])
@pytest.mark.parametrize("pattern", ["{}.txt", "splits/{}.txt", "images/{}.txt"])
def test_lists_are_found_in_the_folder_that_labels_and_images_share(tmp_path, home, pattern):
    rows = dataset(tmp_path, table=None)
    (tmp_path / home).mkdir(parents=True)
    path = write_rows(tmp_path / home / "labels.csv", [row | {"path": tmp_path / row["path"]} for row in rows])
    lists(pattern, "{path}", test="test")(tmp_path, rows)
    assert splits(path) == NO_VAL


def test_a_table_named_for_a_held_out_split_gets_its_lists_in_training(tmp_path):
    rows = dataset(tmp_path, table="dev.csv")
    lists("{}.txt", "{path}", test="test")(tmp_path, rows)
    assert splits(tmp_path / "dev.csv") == NO_VAL
    scored = list_data(DataSpec(source=str(tmp_path / "dev.csv")), to_train=False)
    assert not any(item.split for item in scored.items)
    (tmp_path / "test.txt").unlink()
    lists("{}.txt", "{path}", dev="train val test")(tmp_path, rows)
    assert splits(tmp_path / "dev.csv") == UNSPLIT


@pytest.mark.parametrize("name", ["test_scores.txt", "testPredictions.txt", "val_losses.txt", "test_log_2.txt"])
def test_a_programs_output_is_no_list(tmp_path, name):
    lines(tmp_path / name, [row["path"] for row in of(dataset(tmp_path), "test")])
    assert splits(tmp_path / "labels.csv") == UNSPLIT


def test_a_test_table_that_shares_a_row_with_training_stays_whole(tmp_path):
    rows = dataset(tmp_path, table=None)
    write_rows(tmp_path / "train.csv", rows[:17])
    write_rows(tmp_path / "test.csv", rows[16:])
    names = names_by_split(prepare(DataSpec(source=str(tmp_path / "train.csv"))))
    assert names["test"] == [row["path"] for row in rows[16:]]
    assert {*names["train"], *names["val"]} == {row["path"] for row in rows[:16]}


@pytest.mark.parametrize("to_train", [True, False])
def test_two_split_files_that_disagree_are_refused_for_scoring_too(tmp_path, to_train):
    rows = dataset(tmp_path, table=None)
    write_rows(tmp_path / "labels.csv", rows, "path", "label")
    for name, count in (("splits.csv", 4), ("other_splits.csv", 6)):
        given = [row | {"split": "test" if number < count else "train"} for number, row in enumerate(rows)]
        write_rows(tmp_path / name, given, "path", "split")
    with pytest.raises(InputError, match=r"give different test splits.*data\.split_file"):
        list_data(DataSpec(source=str(tmp_path / "labels.csv")), to_train=to_train)


@pytest.mark.parametrize("column", ["split", "set"])
def test_two_kinds_of_test_split_are_kept_apart_and_named(tmp_path, column):
    dataset(tmp_path, **{column: cells("train", "id_test", "test")})
    path = tmp_path / "labels.csv"
    assert splits(path) == cells("train", "left out", "test")
    assert "without id_test" in " ".join(list_data(DataSpec(source=str(path))).notes)
    assert splits(path, held_out="id_test") == cells("train", "test", "left out")
    with pytest.raises(InputError, match=r"data\.held_out.*idtest"):
        splits(path, held_out="idtest")
    assert splits(path, held_out="all") == cells("train", "test", "test")
    dataset(tmp_path, **{column: cells("train", "id_test", "ood_test")})
    with pytest.raises(InputError, match=r"id_test, ood_test.*data\.held_out=id_test"):
        splits(path)
