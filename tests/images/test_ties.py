"""Whatever may tie images together is used or refused, never dropped."""

import shutil
import tempfile
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydebias import InputError
from raydebias.config.sections import DataSpec
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from raydebias.images.readers.ids import with_ids
from raydebias.images.table import Images, Item
from tests.helpers import class_folders, cli, names_by_split, save_noise, space_file, write_rows
from tests.images.test_copies import blotches
from tests.images.test_deep_pictures import scan

PLACES = {
    "folder": "{split}/{label}/{id}/{shot}.png",
    "deep folder": "{split}/{label}/{id}/study{shot}/image.png",
    "prefix": "{split}/{label}/{id}_{shot}.png",
    "long prefix": "{split}/{label}/IMG-{id}-left-{shot}.png",
    "column": "{label}/{number}.png",
    "PatientID": "{split}/{label}/{number}.dcm",
    "StudyInstanceUID": "{split}/{label}/{number}.dcm",
}


def write_patients(folder, place, sizes, spelling="P{:03}", column="patient_id", tested=()):
    """Returns the source, and each file's patient. The shots in `tested`, as (patient, shot), are a test split."""
    rows, patients = [], {}
    for patient, size in enumerate(sizes):
        for shot in range(size):
            split = ("test" if (patient, shot) in tested else "train") if tested else "."
            cells = {"label": "ab"[patient % 2], "id": spelling.format(patient), "shot": shot, "number": len(rows)}
            name = Path(PLACES[place].format(split=split, **cells)).as_posix()
            pixels = save_noise(folder / name, len(rows))
            if name.endswith(".dcm"):
                tags = {"PatientID": "ANON", place: f"1.2.{patient}" if "UID" in place else cells["id"]}
                (folder / name).write_bytes(scan(pixels[0].astype(np.uint16), **tags))
            rows.append(
                {"path": name, "label": cells["label"], column: cells["id"]} | ({"split": split} if tested else {})
            )
            patients[name] = patient
    return write_rows(folder / "labels.csv", rows) if place == "column" else folder, patients


def splits_by_patient(dataset, patients):
    found = defaultdict(set)
    for split, names in names_by_split(dataset).items():
        for name in names:
            found[patients[name]].add(split)
    return found


@settings(max_examples=60)
@given(
    place=st.sampled_from(list(PLACES)),
    count=st.integers(4, 30),
    spelling=st.sampled_from(["P{:03}", "{}", "case{}x", "subject{}"]),
    column=st.sampled_from(["patient_id", "Subject", "Proband", "ear tag"]),
    split=st.sampled_from(["none", "by patient", "a few cross", "most cross"]),
    seed=st.integers(0, 99),
)
def test_no_patient_is_in_two_splits_or_the_data_is_refused(place, count, spelling, column, split, seed):
    says_so = {"column": column in ("patient_id", "Subject"), "prefix": spelling == "subject{}", "long prefix": False}
    if not says_so.get(place, True):
        count = max(count, 12)  # A few sets with no such name may be any kind of image.
    sizes = np.random.default_rng(seed).integers(3, 6, count)
    whole = [(patient, shot) for patient in (0, 1) for shot in range(5)]
    tested = {"by patient": whole, "a few cross": [*whole, (2, 0)], "most cross": [(p, 0) for p in range(count)]}
    with tempfile.TemporaryDirectory() as folder:
        source, patients = write_patients(Path(folder), place, sizes, spelling, column, tested.get(split, ()))
        try:
            dataset = prepare(DataSpec(source=str(source)))
        except InputError as error:
            assert "data.group_column=none" in str(error)
            assert count < 10 or "cross" in split
            return
    assert {len(splits) for splits in splits_by_patient(dataset, patients).values()} == {1}
    assert any("stay in one split" in note for note in dataset.images.notes)


@pytest.mark.parametrize("place", ["folder", "prefix", "PatientID"])
def test_the_setting_that_a_refusal_names_keeps_a_few_patients_whole(tmp_path, place):
    source, patients = write_patients(tmp_path, place, [5] * 6, "patient{}")
    with pytest.raises(InputError, match=f"data.group_column={place}"):
        prepare(DataSpec(source=str(source)))
    dataset = prepare(DataSpec(source=str(source), group_column=place))
    assert {len(splits) for splits in splits_by_patient(dataset, patients).values()} == {1}


@pytest.mark.slow
def test_no_output_holds_a_patient_id_from_dicom(tmp_path):
    source, _ = write_patients(tmp_path / "data", "PatientID", [3] * 20, "Secret{}")
    space = space_file(tmp_path, data={"source": str(source)}, search={"trials": 1})
    printed = cli("tune", "--space", space, "--out", tmp_path / "out").output
    assert "DICOM's PatientID" in printed and "Secret" not in printed
    assert not [path for path in (tmp_path / "out").rglob("*") if path.is_file() and b"Secret" in path.read_bytes()]
    groups = [line.split(",")[3] for line in (tmp_path / "out/splits.csv").read_text().splitlines()[1:]]
    assert len(set(groups)) == 20 and all(group.endswith(".dcm") for group in groups)


def test_sites_above_classes_are_refused_with_both_readings(tmp_path):
    for number, site in enumerate(("phone", "webcam", "catalogue")):
        class_folders(tmp_path / site, ("bike", "chair", "lamp", "mug")[number // 2 :], 3, 100 * number)
    with pytest.raises(InputError, match=r"data\.layout=site_folders.*data\.layout=class_folders"):
        list_data(DataSpec(source=str(tmp_path)))
    items = list_data(DataSpec(source=str(tmp_path), layout="site_folders")).items
    assert len(items) == 33 and all(item.name.startswith(f"{item.bias}/{item.label}/") for item in items)
    for options in ({"layout": "class_folders"}, {}):  # A stored study goes on as it began.
        listing = list_data(DataSpec(source=str(tmp_path), **options), resumed=not options)
        assert {item.label for item in listing.items} == {"phone", "webcam", "catalogue"}


@pytest.mark.parametrize("rule", ["hash", "stratified"])
def test_target_images_move_no_other_image(tmp_path, rule):
    for number in range(90):
        (folder := tmp_path / ("data" if number < 60 else "new") / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        blotches(number, side=48).save(folder / f"{number}.png")

    def splits(**more):
        lines = (
            prepare(DataSpec(source=str(tmp_path / "data"), split_rule=rule, **more)).splits_csv().decode().split("\n")
        )
        return {cells[0]: cells[2] for cells in (line.split(",") for line in lines[1:61])}

    before = splits()
    twin = next(name for name, split in before.items() if split == "test")
    shutil.copy(tmp_path / "data" / twin, tmp_path / "new" / twin)
    assert splits(target_images=str(tmp_path / "new")) == before | {twin: "left out"}


def test_an_uploads_prefix_is_passed_over_with_a_note(tmp_path):
    names = [f"part_{number}.png" for number in range(4)]
    for number, name in enumerate(names):
        save_noise(tmp_path / "photos" / name, number)
    rows = [{"image": f"/data/upload/3/0a1b2c3{at}-{name}", "label": "ab"[at % 2]} for at, name in enumerate(names)]
    listing = list_data(DataSpec(source=str(write_rows(tmp_path / "project.csv", rows))))
    assert [file.name for file in listing.files] == names and "prefix" in listing.notes[0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("cat/0.png,cat\ndog/0.png,dog\n", "it has no header. "),
        ("cat/0.png   cat\ndog/0.png   dog\n", "it has no header, and its columns are parted by spaces. "),
        ("path label\ncat/0.png cat\n", "read: its columns are parted by spaces. "),
    ],
)
def test_a_table_with_no_header_or_with_spaces_is_refused_with_the_cause(tmp_path, text, cause):
    class_folders(tmp_path, each=1)
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(InputError, match=cause) as caught:
        list_data(DataSpec(source=str(tmp_path / "labels.csv")))
    assert "--set" not in str(caught.value)


def groups_of(rows, columns=()):
    """Of files that need not exist, from rows of a path, a label, a split and further cells."""
    items = [Item(path, label, split, extra=tuple(map(str, cells))) for path, label, split, *cells in rows]
    listing = replace(Images.of_files(items, [Path(item.name) for item in items]), extra_columns=columns)
    return [item.group for item in with_ids(listing, DataSpec()).items]


def chest_ray(patient, shot):
    name = (f"IM-{patient:04}-{shot}", f"person{patient}_virus_{shot}", f"NORMAL2-IM-{patient:04}-{shot}")[patient % 3]
    return f"{name}.jpeg", ("normal", "pneumonia")[patient % 3 == 1]


@pytest.mark.parametrize(
    ("count", "named"),
    [
        (90, chest_ray),
        (15, lambda patient, shot: (f"P{patient:03}_{shot}.png", "ab"[shot % 2])),
        (15, lambda patient, shot: (f"{4 * patient + shot}_P{patient:03}.png", "ab"[patient % 2])),
        (20, lambda patient, shot: (f"{patient % 10}/{'abcdefghijklmnopqrst'[patient]}/{shot}.png", str(patient % 10))),
        (24, lambda patient, shot: (f"SOB_{'BM'[patient % 2]}_A-14-{patient}AB-40-{shot}.png", "BM"[patient % 2])),
    ],
    ids=["several families", "in both classes", "a code last", "names", "deep in the name"],
)
def test_patients_are_found_as_public_data_sets_name_them(count, named):
    rng = np.random.default_rng(0)
    rows = [(*named(patient, shot), "", rng.integers(60)) for patient in range(count) for shot in range(4)]
    groups = np.array(groups_of(rows, ("exposure",))).reshape(count, 4)
    assert (groups == groups[:, :1]).all() and len(set(groups[:, 0]) - {""}) == count


@pytest.mark.parametrize(
    "named",
    [
        lambda label, n: f"{label}_{n}" if n % 40 else f"ILSVRC2012_val_{label[-1]}{n}",
        lambda label, n: f"{'abcdef'[n % 6]}breed{chr(97 + int(label[-1]))}_{n}",
    ],
    ids=["Imagenette", "breeds"],
)
def test_a_class_or_a_kind_in_the_name_is_no_id(named):
    labels = [f"n0144076{digit}" for digit in range(10)]
    rows = [(f"{named(label, n)}.jpg", label, "train" if n < 60 else "test") for label in labels for n in range(90)]
    assert not any(groups_of(rows))


def test_slides_that_are_numbered_anew_do_not_displace_the_patients():
    rows = [(f"{n}.png", "ab"[n % 7 % 2], "", n % 20, n // 20) for n in range(240)]
    assert groups_of(rows, ("slide", "patient_id")) == [str(n // 20) for n in range(240)]
