"""Users' data as it comes: the true table, or a message that names the cause."""

import csv
import io
import json
import os
import shutil
import sys
import unicodedata
from pathlib import Path
from unittest import mock

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageFile

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.decoding import pictures
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from tests.helpers import class_folders, names_by_split, save_noise


def write_csv(path, *rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def put(root, rows, pattern):
    """Save each (number, label, split) at its name, and return the names."""
    names = [pattern.format(n=number, label=label, split=split) for number, label, split in rows]
    for name, (number, *_) in zip(names, rows, strict=True):
        save_noise(root / name, number)
    return names


def folders(pattern, unlabelled=None):
    def write(root, rows):
        put(root, rows, pattern)
        if unlabelled:
            save_noise(root / unlabelled / "0.png", 999)
        return root

    return write


def one_table(file, column, stored, written):
    def write(root, rows):
        put(root, rows, stored)
        table = [(column, "label", "split"), *((written.format(n=n), label, split) for n, label, split in rows)]
        (path := root / file).parent.mkdir(exist_ok=True)
        if path.suffix == ".xlsx":
            book = openpyxl.Workbook()
            for row in table:
                book.active.append(row)
            book.save(path)
        elif path.suffix == ".jsonl":
            path.write_text("".join(json.dumps(dict(zip(table[0], row, strict=True))) + "\n" for row in table[1:]))
        else:
            write_csv(path, *table)
        return root

    return write


def table_for_each_split(file, stored, one_hot=False):
    def write(root, rows):
        put(root, rows, stored)
        classes = sorted({label for _, label, _ in rows})
        for name in ("train", "val", "test"):
            cells = (
                (n, [int(label == c) for c in classes] if one_hot else [label]) for n, label, s in rows if s == name
            )
            header = ("filename", *(classes if one_hot else ["label"]))
            write_csv(root / file.format(split=name), header, *((f"{n}.png", *rest) for n, rest in cells))
        return root

    return write


def parquet(root, rows):
    files = [(root / name).read_bytes() for name in put(root, rows, ".hidden/{n}.png")]
    pq.write_table(
        pa.table({"image": files, "label": [r[1] for r in rows], "split": [r[2] for r in rows]}), root / "a.parquet"
    )
    return root


LAYOUTS = [
    folders("{split}/{label}/{n}.png"),
    folders("archive/{split}/{label}/more/{n}.png"),
    folders("seg_{split}/seg_{split}/{label}/{n}.png", "seg_pred/seg_pred"),
    folders("{split}2017/images/{label}/{n}.png", "unlabeled2017"),
    one_table("labels.csv", "path", "images/{n}.png", "images/{n}.png"),
    one_table("labels.csv", "id", "photos/a{n}.png", "a{n}"),
    one_table("metadata.jsonl", "file_name", "batch{split}/{n}.png", "{n}.png"),
    one_table("annotations/list.csv", "Image ID", "a/b/{n}.png", "C:\\Users\\zoë\\b\\{n}.png"),
    one_table("labels.xlsx", "image", unicodedata.normalize("NFD", "é/é{n}.png"), "é/é{n}.png"),
    table_for_each_split("{split}.csv", "{split}_images/{n}.png"),
    table_for_each_split("{split}/metadata.csv", "{split}/{n}.png"),
    table_for_each_split("{split}/_classes.csv", "{split}/{n}.png", one_hot=True),
    parquet,
]
NAMES = st.sampled_from(["cat", "sheep dog", "émeu", "7", "10", "train", "test_tube", "a,b", "色", "images"])


@settings(max_examples=6)
@given(st.lists(NAMES, min_size=2, max_size=4, unique=True), st.randoms(use_true_random=False))
def test_every_layout_gives_the_same_table(tmp_path_factory, classes, random):
    pairs = [
        (label, split) for label in classes for split in ("train", "val", "test") for _ in range(random.randint(1, 3))
    ]
    rows, tables = [(number, *pair) for number, pair in enumerate(pairs)], []
    for write in LAYOUTS:
        dataset = prepare(DataSpec(source=str(write(tmp_path_factory.mktemp("layout"), rows))))
        tables.append(sorted((item.split, item.key, item.label) for item in dataset.images.items))
    assert sorted((label, split) for split, _, label in tables[0]) == sorted(pairs)
    assert [at for at, table in enumerate(tables) if table != tables[0]] == []


def listed(source, **options):
    return list_data(DataSpec(source=str(source), **options))


def tree(root, *places):
    for number, place in enumerate(places):
        for copy in range(2):
            save_noise(root / place / f"{number}{copy}.png", number)
    return root


@pytest.mark.parametrize(
    ("places", "classes", "note"),
    [
        (["freight_train", "bullet_train"], {"freight_train", "bullet_train"}, None),
        (["test_tube/side", "beaker/side"], {"test_tube", "beaker"}, None),
        (["train/a", "train/b", "test"], {"a", "b"}, "test/ has no labels"),
        (["train/a", "train/b", "test/unknown"], {"a", "b"}, "no label that training has"),
        (["TrainImages/a", "TrainImages/b", "TestImages/test"], {"a", "b"}, "no label that training has"),
        (["trainval/a", "trainval/b", "holdout/a"], {"a", "b"}, None),
        (["a/train", "a/test", "b/train", "b/test"], {"a", "b"}, "a/test/ is test"),
    ],
)
def test_a_splits_name_never_becomes_a_class(tmp_path, places, classes, note):
    listing = listed(tree(tmp_path, *places))
    assert {item.label for item in listing.items} == classes
    assert note in listing.notes[0] if note else not listing.notes


@pytest.mark.parametrize(
    ("places", "layout", "classes"),
    [
        (["train_images", "test_images"], "class_folders", {"train_images", "test_images"}),
        (["train/a", "train/b", "test/a", "masks"], "split_folders", {"a", "b"}),
        (["x/x/train/a", "x/x/train/b", "x/x/valid/a", "test/test"], "class_folders", {"x", "test"}),
        (["all/a", "all/b", "data/all/a", "data/all/b"], "class_folders", {"all", "data"}),
        (["steam_train/a", "freight_train/b"], "class_folders", {"steam_train", "freight_train"}),
        (["data/train/a", "data/train/b", "data/test/a", "samples"], "class_folders", {"data", "samples"}),
    ],
)
def test_two_readings_are_refused_with_the_setting_that_decides(tmp_path, places, layout, classes):
    with pytest.raises(InputError, match=f"data.layout={layout}"):
        listed(tree(tmp_path, *places))
    listing = listed(tmp_path, layout=layout)
    assert {item.label for item in (*listing.items, *listing.left_out)} == classes


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("breeds.csv", "picture,breed\n00.png,x\n10.png,y\n"),
        ("a/notes.tsv", "file\tkind\n00.png\tx\n01.png\ty\n"),
        ("labels.txt", "a/00.png 1\nb/10.png 0\n"),
        ("labels.json", '{\n"00.png": "x",\n"10.png": "y"\n}'),
        ("labels.xls", ""),
        ("data.csv", "id,label\n7,x\n8,y\n"),
        ("a/export.json", '[{"image": "/up/1f-00.png"}, {"image": "/up/2e-10.png"}]'),
        ("some.csv", "path,label\na/00.png,b\n"),
        ("test.csv", "path,label\na/00.png,x\na/01.png,x\nb/10.png,y\n"),
    ],
)
def test_a_label_file_is_never_passed_over(tmp_path, file, text):
    (tree(tmp_path, "a", "b") / file).write_text(text)
    with pytest.raises(InputError, match=rf"(?s){Path(file).name}.*folders a, b, add --set data\.layout=folders"):
        listed(tmp_path)
    assert len(listed(tmp_path, layout="folders").items) == 4


def test_other_files_are_counted_and_change_nothing(tmp_path):
    tree(tmp_path, "a", "b")
    for name, text in {"a/1.nii": "", "b/2.nii": "", "Thumbs.db": "", "prices.csv": "item,price\n00,10\n"}.items():
        (tmp_path / name).write_text(text)
    write_csv(tmp_path / "out.csv", ("path", "prediction", "confidence"), ("00.png", "a", 1), ("01.png", "a", 1))
    listing = listed(tmp_path)
    assert len(listing.items) == 4 and listing.notes[0].endswith("2 .nii, 2 .csv.")


@pytest.mark.parametrize("column", ["label", "species"])
def test_a_table_beside_split_folders_keeps_their_splits(tmp_path, column):
    names = [path.relative_to(tmp_path) for path in tree(tmp_path, "train/a", "train/b", "test/a").rglob("*.png")]
    write_csv(tmp_path / "birds.csv", ("id", "photo", column), *((10, name, name.parent.name) for name in names))
    assert {(item.name, item.split, item.label) for item in listed(tmp_path).items} == {
        (str(n), *n.parts[:2]) for n in names
    }


def test_a_missing_file_never_becomes_its_namesake(tmp_path):
    names = class_folders(tmp_path, each=3)
    (tmp_path / "cat/1.png").unlink()
    path = write_csv(
        tmp_path / "labels.csv", ("path", "label"), *((name, name[:3]) for name in names if name != "dog/1.png")
    )
    assert listed(path).files[1] == tmp_path / "cat/1.png"
    write_csv(path, ("id", "label"), ("0", "cat"), ("2", "dog"))
    with pytest.raises(InputError, match=r"(?s)cat/0\.png or dog/0\.png.*data\.image_folder"):
        listed(path)


def test_several_labels_and_blank_labels(tmp_path):
    names = class_folders(tmp_path, each=30)
    path = write_csv(
        tmp_path / "labels.csv", ("path", "a", "b"), *((name, 1, (at == 3 and 1) or 0) for at, name in enumerate(names))
    )
    with pytest.raises(InputError, match=r"labels\.csv:5 has several labels \(a, b\)"):
        listed(path)
    write_csv(path, ("sep=", ""), ("path", "label"), *((name, name[:3] * (at % 2)) for at, name in enumerate(names)))
    with pytest.raises(InputError, match=r"^.*30 in all.*skip_unlabelled=true$"):
        listed(path)
    listing = listed(path, skip_unlabelled=True)
    assert len(listing.items) == len(list(listing.pictures())) == 30


@pytest.mark.parametrize("other", ["tabby\u00a0cat", "tabby  cat", "Tabby cat", "tabby\u200b cat", "ｔabby cat"])
def test_look_alike_values_are_refused(tmp_path, other):
    rows = [(name, name[:3], other if at == 3 else "tabby cat") for at, name in enumerate(class_folders(tmp_path))]
    with pytest.raises(InputError, match="bias values may be the same"):
        prepare(DataSpec(source=str(write_csv(tmp_path / "labels.csv", ("path", "label", "bias"), *rows))))


def test_values_are_printed_with_their_counts(tmp_path):
    rows = [(name, name[:3], "out" + "." * (at == 3)) for at, name in enumerate(class_folders(tmp_path))]
    dataset = prepare(DataSpec(source=str(write_csv(tmp_path / "labels.csv", ("path", "label", "bias"), *rows))))
    assert dataset.describe_values() == ["Classes: cat (10), dog (10)", "Bias values: out (19), out. (1)"]


@pytest.mark.parametrize("rows", [40, 5000])
def test_ids_and_missing_paths_are_refused_before_decoding(tmp_path, rows):
    save_noise(tmp_path / "0.png", 0)
    with mock.patch.object(ImageFile.ImageFile, "load") as decode:
        for cells, cause in (
            (lambda n: ("0.png", n), "look like ids"),
            (lambda n: (f"x/{n}.jpg", n % 2), "column 'path'"),
        ):
            path = write_csv(tmp_path / "labels.csv", ("path", "label"), *map(cells, range(rows)))
            with pytest.raises(InputError, match=cause):
                prepare(DataSpec(source=str(path)))
    assert not decode.called


def test_a_long_list_of_faults_is_cut_with_the_rest_in_a_file(tmp_path):
    save_noise(tmp_path / "0.png", 0)
    with pytest.raises(InputError) as refusal:
        listed(write_csv(tmp_path / "labels.csv", ("path", "label", "split"), *[("0.png", "a", "other")] * 50))
    lines = str(refusal.value).splitlines()
    assert len(lines) == 22 and len(Path(lines[-1].partition("All are in ")[2]).read_text().splitlines()) == 50


@pytest.mark.parametrize("suffix", [".jp2", ".tga", ".HEIC"])
def test_other_formats_are_read(tmp_path, suffix):
    Image.new("RGB", (64, 64), (200, 40, 40)).save(tmp_path / f"a{suffix}")
    (path,) = pictures.image_files(tmp_path)
    assert np.allclose(pictures.load_picture(path, pictures.Framing(8))[:, 0, 0], (200, 40, 40), atol=4)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    Image.new("RGB", (64, 64)).save(photo := io.BytesIO(), "heif")
    (tmp_path / "a.heic").write_bytes(photo.getvalue())
    monkeypatch.delitem(Image.OPEN, "HEIF")
    monkeypatch.setattr(Image, "ID", [name for name in Image.ID if name != "HEIF"])
    faults = pictures.decode_into(np.empty((1, 3, 8, 8), np.uint8), [tmp_path / "a.heic"], pictures.Framing(8))
    assert "raydebias[heic]" in faults[0]
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(InputError, match=r"raydebias\[xlsx\]"):
        listed(shutil.copy(tmp_path / "a.heic", tmp_path / "labels.xlsx"))


@pytest.mark.parametrize(
    ("labels", "several"),
    [
        (["No Finding", "Effusion", "Effusion|Mass"], "Effusion|Mass"),
        (["Effusion|Mass", "Mass | Nodule"], "Effusion|Mass"),
        (["Effusion", "Mass", "Effusion, Mass"], "Effusion, Mass"),
        (["Effusion", "Mass", "Mass;Effusion"], "Mass;Effusion"),
        (["haze", "road", "water", "haze road", "road water", "haze road water"], "haze road"),
        (["sea", "lion", "sea lion"], None),
        (["animal|cat", "animal|dog", "plant|fern"], None),
        (["crane", "crane, bird", "|"], None),
    ],
)
def test_joined_labels_are_several_labels(tmp_path, labels, several):
    path = write_csv(tmp_path / "labels.csv", ("path", "label"), *zip(class_folders(tmp_path), labels, strict=False))
    if several:
        with pytest.raises(InputError) as refusal:
            listed(path)
        line = labels.index(several) + 2
        assert f"line {line}: several labels, {several}; an image can have one class" in str(refusal.value)
    assert [item.label for item in list_data(DataSpec(source=str(path)), resumed=bool(several)).items] == labels


@pytest.mark.parametrize("source", ["labels.csv", "."])
def test_dicom_files_are_found_by_their_ids(tmp_path, source):
    ids = [f"1.2.840.{number}" for number in range(4)]
    (tmp_path / "train").mkdir()
    for name in ids:
        (tmp_path / f"train/{name}.dcm").write_bytes(bytes(128) + b"DICM")
    write_csv(tmp_path / "labels.csv", ("id", "label"), *zip(ids, "abab", strict=True))
    assert listed(tmp_path / source).files == [tmp_path / f"train/{name}.dcm" for name in ids]
    with pytest.raises(InputError, match=r"(?s)Too few images can be read.*DICOM") as refusal:
        prepare(DataSpec(source=str(tmp_path / source)))
    assert "image_folder" not in str(refusal.value) and "1.2.840.3.dcm" in str(refusal.value)


@pytest.mark.parametrize("source", ["labels.csv", ".", "labels.parquet"])
def test_too_many_rows_are_refused_before_any_is_parsed(tmp_path, source):
    save_noise(tmp_path / "0.png", 0)
    (tmp_path / "labels.csv").write_bytes(b"path,label\n" + b"0.png,a\n" * 1_500_001)
    if source == "labels.parquet":
        pq.write_table(pa.table({"path": pa.repeat("0.png", 1_500_001)}), tmp_path / source)
    with (
        mock.patch.object(csv, "reader", side_effect=AssertionError),
        pytest.raises(InputError, match="1,500,001 rows or images, and the limit is 1,500,000"),
    ):
        listed(tmp_path / source)


def test_too_many_classes_and_too_large_a_table_are_refused(tmp_path):
    save_noise(tmp_path / "0.png", 0)
    path = write_csv(tmp_path / "labels.csv", ("path", "label"), *(("0.png", n // 2) for n in range(20_002)))
    with pytest.raises(InputError, match="10,001 classes, and the limit is 10,000"):
        listed(path)
    os.truncate(path, 250_000_001)
    with pytest.raises(InputError, match="larger than 250 MB"):
        listed(path)


def test_file_names_in_latin_1_work_in_the_tables_that_we_write(tmp_path):
    odd = os.fsdecode(b"fa\xe7ade")
    names = class_folders(tmp_path / "data", (odd, "tower"))
    first = prepare(DataSpec(source=str(tmp_path / "data")))
    (table := tmp_path / "splits.csv").write_bytes(first.splits_csv())
    assert b"fa\xe7ade/0.png,fa\xe7ade," in table.read_bytes()
    for keys in ({"corrections": str(table)}, {"split_file": str(table), "seed": 1}):
        assert names_by_split(prepare(DataSpec(source=str(tmp_path / "data"), **keys))) == names_by_split(first)
    assert [item.name for item in listed(table, image_folder=str(tmp_path / "data")).items] == names
    (tmp_path / "data" / odd).rename(tmp_path / "data/façade")
    with pytest.raises(InputError, match="not UTF-8"):
        listed(table, image_folder=str(tmp_path / "data"))
