import json
import shutil
import unicodedata
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image, ImageFile

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.preparing import prepare
from tests.helpers import class_folders, names_by_split, pixels_dataset, save_noise, search, unseen


def load(path, **settings):
    return prepare(DataSpec(source=str(path), **settings))


def split_of(dataset):
    return {name: split for split, names in names_by_split(dataset).items() for name in names}


@pytest.fixture
def rows(tmp_path):
    return [[name, name.partition("/")[0]] for name in class_folders(tmp_path / "images")]


def label_file(tmp_path, header, rows, separator=","):
    (path := tmp_path / "images/labels.csv").write_text("".join(separator.join(row) + "\n" for row in [header, *rows]))
    return path


def test_stratified_splits_are_cut_by_class_with_a_seed(tmp_path):
    class_folders(tmp_path, each=20)
    dataset = load(tmp_path, split_rule="stratified")
    splits = (pixels_dataset(dataset).train, pixels_dataset(dataset).val, unseen(dataset))
    assert [split.labels.bincount().tolist() for split in splits] == [[14, 14], [3, 3], [3, 3]]
    name = names_by_split(dataset)["val"][0]
    assert np.array_equal(splits[1].inputs[0], np.asarray(Image.open(tmp_path / name)).transpose(2, 0, 1))
    assert split_of(load(tmp_path, seed=1, split_rule="stratified")) != split_of(dataset)


def test_skipping_unreadable_images_prepares_nothing_anew(tmp_path):
    class_folders(tmp_path)
    first = load(tmp_path)
    # Counted, since an error from the decoder would pass for an unreadable image.
    with mock.patch.object(ImageFile.ImageFile, "load") as decode:
        again = load(tmp_path, skip_unreadable=True)
    assert again.summary == first.summary
    assert not decode.called


def test_labels_keep_their_meaning_where_a_split_lacks_a_class(tmp_path):
    class_folders(tmp_path / "Train", ("ant", "bee", "émeu"))
    class_folders(tmp_path / "valid", ("bee",), first_seed=100)
    class_folders(tmp_path / "test", (unicodedata.normalize("NFD", "émeu"),), first_seed=200)
    dataset = load(tmp_path)
    assert dataset.summary.classes == ["ant", "bee", "émeu"] and dataset.summary.sizes["train"] == 30
    assert (set(pixels_dataset(dataset).val.labels.tolist()), set(unseen(dataset).labels.tolist())) == ({1}, {2})


def test_a_class_may_be_named_train(tmp_path):
    class_folders(tmp_path, ("bus", "train"))
    assert load(tmp_path).summary.classes == ["bus", "train"]


def test_copies_and_ids_stay_on_one_side(tmp_path, rows):
    for number in range(1, 4):
        shutil.copy(tmp_path / "images/cat/0.png", tmp_path / f"images/cat/{number}.png")
    path = label_file(tmp_path, ["path", "label", "Patient"], [[*row, f"p{at // 2}"] for at, row in enumerate(rows)])
    for seed in range(6):
        dataset = load(path, group_column="patient", seed=seed)
        sides = [split_of(dataset)[name] for name, _ in rows]
        assert sides[::2] == sides[1::2] and len(set(sides[:4])) == 1 and len(set(sides)) == 3
        assert len(dataset.duplicates[0]) == 4


def test_a_picture_that_is_kept_in_training_and_test_is_reported(tmp_path):
    class_folders(tmp_path / "train")
    save_noise(tmp_path / "test/cat/same.png", 0)
    (warning,) = load(tmp_path, overlap="keep").warnings()
    assert "test/cat/same.png = train/cat/0.png" in warning


def test_unreadable_files_are_all_named_before_training(tmp_path, rows):
    path = label_file(tmp_path, ["path", "label"], [*rows, ["gone.png", "cat"]])
    (tmp_path / "images/dog/3.png").write_bytes((tmp_path / "images/dog/3.png").read_bytes()[:90])
    with pytest.raises(InputError, match=r"(?s)dog/3\.png.*gone\.png.*skip_unreadable=true$"):
        search(tmp_path, data={"source": str(path)})
    assert search(tmp_path, data={"source": str(path), "skip_unreadable": True}).results


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";"),
        lambda text: text.replace(",", "\t"),
        lambda text: text.replace(",", ", "),
        lambda text: text.replace(",", ";").replace("label", "label;weight, kg"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("path,label", "Path,Label "),
        lambda text: "\n,\n" + text.replace("\n", "\n,\n\n"),
        lambda text: text.replace("/", "\\"),
        lambda text: text.replace("\n", ",,\n"),
        lambda text: '"' + text.replace(",", '","').replace("\n", '"\n"')[:-1],
    ],
)
def test_a_spreadsheets_label_file_equals_the_clean_one(tmp_path, rows, change):
    path = label_file(tmp_path, ["path", "label"], rows)
    clean = load(path).summary.fingerprint
    path.write_bytes(change(path.read_text()).encode())
    assert load(path).summary.fingerprint == load(path.parent).summary.fingerprint == clean


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda text: b"My labels\n" + text, "title"),
        (lambda text: b"My labels,\n" + text, "first row must be the header"),
        (lambda text: text.replace(b",dog", b",d\xf6g"), "not UTF-8"),
        (lambda text: text.replace(b"label", b"class"), "data.label_column"),
        (lambda text: text + b"x.png,\n", "line 22: no label"),
        (lambda text: text + b"x,y.png,cat\n", "line 22: more cells"),
        (lambda text: text + b'"x.png,cat\n', "quotes"),
        (lambda text: text + b"x.png,Cat\n", "'Cat' and 'cat'"),
        (lambda text: text.replace(b",dog", b",cat"), "two classes"),
        (lambda text: text.replace(b".png", b".jpg"), "data.image_folder"),
        (lambda text: text + b"x.png,cat\0\n", "control character"),
        (lambda text: b"", "header"),
    ],
)
def test_an_ambiguous_label_file_names_the_cause(tmp_path, rows, change, cause):
    path = label_file(tmp_path, ["path", "label"], rows)
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(InputError, match=cause):
        load(path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_folders_faulty_label_file_is_not_passed_over(tmp_path, rows, encoding):
    (tmp_path / "images/labels.csv").write_text("path,label\ncat/0.png,café\n", encoding=encoding)
    with pytest.raises(InputError, match="not UTF-8"):
        load(tmp_path / "images")


def test_our_own_output_and_an_outer_folder_change_nothing(tmp_path, rows):
    before = load(tmp_path / "images").summary.fingerprint
    assert load(tmp_path).summary.fingerprint == before
    search(tmp_path / "images", data={"source": "."})
    (tmp_path / "images/contradicting.csv").write_text("path,split,label\ncat/0.png,train,cat\n")
    assert load(tmp_path / "images").summary.fingerprint == before


def test_parquet_equals_the_same_folder(tmp_path, rows):
    images = [{"bytes": (tmp_path / "images" / name).read_bytes(), "path": name} for name, _ in rows]
    about = {"info": {"features": {"label": {"names": ["dog", "cat"], "_type": "ClassLabel"}}}}
    table = pa.table({"image": images, "label": [int(label == "cat") for _, label in rows]})
    (tmp_path / "hub/data").mkdir(parents=True)
    path = tmp_path / "hub/data/train-00000-of-00001.parquet"
    pq.write_table(table.replace_schema_metadata({"huggingface": json.dumps(about)}), path)
    assert (
        load(tmp_path / "hub").summary.fingerprint
        == load(path).summary.fingerprint
        == load(tmp_path / "images").summary.fingerprint
    )
    path.write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match="not a readable Parquet"):
        load(path)


class TestPublishedLayouts:
    """Small trees of noise in each layout. The real data is not at hand."""

    @pytest.mark.parametrize("header", ["img_id,img_filename,y,split,place,place_filename", "id,filename,y,split,a,x"])
    def test_waterbirds_and_subpopbench(self, tmp_path, header):
        groups = [(0, 0)] * 9 + [(0, 1)] * 1 + [(1, 0)] * 2 + [(1, 1)] * 4
        cells = [(0, *group) for group in groups] + [(split, *group) for split in (1, 2) for group in set(groups)]
        folder = tmp_path / "waterbird_complete95_forest2water2"
        for row in range(len(cells)):
            save_noise(folder / f"001.Bird/{row}.jpg", row)
        lines = [
            f"{row},001.Bird/{row}.jpg,{y},{split},{place},/o/x.jpg" for row, (split, y, place) in enumerate(cells)
        ]
        (folder / "metadata.csv").write_text("\n".join([header, *lines]))
        output = search(tmp_path, data={"source": "waterbirds", "root": str(tmp_path)}, methods={"group_dro": {}})
        (info,), (result,) = output.study["datasets"].values(), output.results
        assert info["sizes"] == {"train": 16, "val": 4, "test": 4} and info["metrics"][0] == "test_weighted_accuracy"
        expected = sum(groups.count((y, place)) * right for y, place, _, right in result["test_groups"]) / 16
        assert result["test_weighted_accuracy"] == pytest.approx(expected)

    @staticmethod
    def dfa_tree(folder, parts):
        for at, (part, bias_shift, count) in enumerate(parts):
            for number in range(count):
                label = number % 2
                name = f"{part.format(label)}/{number}_{label}_{(label + bias_shift) % 2}.png"
                save_noise(folder / name, 100 * at + number)

    def test_dfa(self, tmp_path):
        parts = [("align/{}", 0, 10), ("conflict/{}", 1, 2), ("valid", 0, 4)]
        self.dfa_tree(tmp_path, [(f"{p}pct/{a}", b, c * p) for p in (1, 2) for a, b, c in parts] + [("test/{}", 1, 6)])
        dataset = pixels_dataset(load(tmp_path, bias_ratio=0.98))
        assert dataset.summary.sizes == {"train": 24, "val": 8, "test": 6}
        assert dataset.true_conflicts(dataset.train.labels, dataset.train.bias).sum() == 4
        with pytest.raises(InputError, match=r"0\.99, 0\.98"):
            load(tmp_path, bias_ratio=0.95)

    def test_bffhq_cuts_validation_from_training(self, tmp_path):
        parts = [("0.5pct/align/{}", 0, 36), ("0.5pct/conflict/{}", 1, 4), ("valid", 0, 10), ("test", 1, 8)]
        self.dfa_tree(tmp_path / "bffhq", parts)
        info = load("bffhq", root=str(tmp_path), split_rule="stratified").summary.as_dict()
        assert (info["sizes"], info["metrics"]) == ({"train": 34, "val": 6, "test": 8}, ["test_conflicting_accuracy"])

    def test_lff_calls_its_test_set_valid(self, tmp_path):
        rng = np.random.default_rng(0)
        for part, count in (("train", 40), ("valid", 6)):
            (tmp_path / part).mkdir()
            np.save(tmp_path / part / "images.npy", images := rng.integers(0, 256, (count, 8, 8, 3), np.uint8))
            np.save(tmp_path / part / "attrs.npy", np.stack([np.arange(count) % 2, np.arange(count) % 3], axis=1))
        test = unseen(load(tmp_path))
        assert np.array_equal(test.inputs.permute(0, 2, 3, 1), images) and test.bias.tolist() == [0, 1, 2, 0, 1, 2]

    def test_absent_data_says_where_to_put_it(self, tmp_path):
        with pytest.raises(InputError, match=f"{tmp_path}/bar"):
            load("bar", root=str(tmp_path))
