"""Pictures of over 8 bits, DICOM, files of several pages, and damaged EXIF tags."""

import io
import struct
import sys
import zlib
from unittest import mock

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import raydebias
from raydebias import InputError
from raydebias.api import tuning
from raydebias.config.sections import DataSpec
from raydebias.images.decoding import dicom
from raydebias.images.decoding.formats import FLOATS, INTEGERS, common_range, deep_png
from raydebias.images.decoding.framing import choose_framing
from raydebias.images.decoding.pictures import (
    Framing,
    decode_into,
    image_files,
    images_among,
    load_picture,
    read_header,
)
from raydebias.images.preparing import prepare
from raydebias.images.readers.choose import list_data
from raydebias.images.readers.memory_rows import as_png
from raydebias.images.table import Images, Item
from tests.helpers import names_by_split, pixels_dataset, write_rows

SIDE = 16
RAMP = np.linspace(0, 1, SIDE * SIDE).reshape(SIDE, SIDE)
GREYS = np.rint(255 * RAMP)
TWELVE = np.rint(4095 * RAMP).astype(np.uint16)
COLOURS = np.stack([TWELVE, TWELVE.T, 4095 - TWELVE], axis=2)


def encoded(values, kind="tiff", **options):
    Image.fromarray(values).save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


def tiff(values, photometric=1, order="<", planar=False, deflated=False):
    """Of the kinds that Pillow does not write."""
    planes = [*np.moveaxis(values, 2, 0)] if planar else [values]
    strips = [plane.astype(values.dtype.newbyteorder(order)).tobytes() for plane in planes]
    strips = list(map(zlib.compress, strips)) if deflated else strips
    lists = [8 + sum(map(len, strips[:at])) for at in range(len(strips))], [len(strip) for strip in strips]
    body = b"".join(strips)
    places = [8 + len(body), 20 + len(body)] if planar else [lists[0][0], lists[1][0]]
    body += struct.pack(f"{order}6I", *lists[0], *lists[1]) if planar else b""
    short = {256: SIDE, 257: SIDE, 258: 8 * values.itemsize, 262: photometric, 277: values[0, 0].size}
    short |= {259: 8 if deflated else 1, 284: 1 + planar, 339: " uif".index(values.dtype.kind)}
    tags = {tag: struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in short.items()}
    for tag, place in zip((273, 279), places, strict=True):
        tags[tag] = struct.pack(f"{order}HHII", tag, 4, len(strips), place)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + b"".join(tags[tag] for tag in sorted(tags)) + bytes(4)


def scan(values, colours="MONOCHROME2", bits=12, compression=None, **tags):
    file = pydicom.Dataset()
    file.SOPClassUID = pydicom.uid.SecondaryCaptureImageStorage
    file.set_pixel_data(values, colours, bits)
    file.update(tags)
    if compression:
        file.compress(compression)
    file.save_as(data := io.BytesIO(), enforce_file_format=True)
    return data.getvalue()


def pages(*frames, **options):
    first, *rest = (Image.fromarray(frame.astype(np.uint8)) for frame in frames)
    first.save(data := io.BytesIO(), options.pop("kind", "tiff"), save_all=True, append_images=rest, **options)
    return data.getvalue()


def framed(train, test=(), **settings):
    items = [Item(str(row), "", "train" if row < len(train) else "test") for row in range(len(train) + len(test))]
    return choose_framing(Images(items, lambda: iter([*train, *test]), []), DataSpec(**settings), None)


def read(*files, **settings):
    framing = framed(files, **settings)
    return [load_picture(file, framing).astype(int) for file in files]


@pytest.mark.parametrize(
    "file",
    [
        encoded(TWELVE, "png"),
        encoded(TWELVE, compression="tiff_lzw"),
        encoded(TWELVE // 4, "png"),
        encoded(TWELVE * 16, "png"),
        encoded(TWELVE // 4 + 30_720, "png"),
        encoded(GREYS.astype(np.int32)),
        encoded(TWELVE.astype(np.int32) * 4096),
        tiff(TWELVE.astype(np.uint32) * 2**20),
        tiff(TWELVE.astype(np.int16) - 1024),
        encoded(RAMP.astype(np.float32)),
        encoded(GREYS.astype(np.float32)),
        encoded((2 * RAMP - 1).astype(np.float32)),
        tiff(65535 - TWELVE * 16, photometric=0),
        tiff(65535 - TWELVE, photometric=0),
        tiff(4095 - TWELVE, photometric=0, order=">"),
        tiff((1 - RAMP).astype(np.float32), photometric=0),
        scan(TWELVE),
        scan(TWELVE, compression=pydicom.uid.RLELossless),
        scan(TWELVE.astype(np.int16) - 1024, bits=16),
        scan(4095 - TWELVE, "MONOCHROME1"),
        scan(4095 - TWELVE, "MONOCHROME1", bits=16),
        scan(4095 - TWELVE, RescaleSlope=-1, RescaleIntercept=4095),
        scan(4095 - TWELVE, "MONOCHROME1", RescaleSlope=2, RescaleIntercept=0),
        scan((255 - GREYS).astype(np.uint8), "MONOCHROME1", bits=8),
    ],
    ids=range(24),
)
def test_a_ramp_goes_from_black_to_white_however_it_is_stored(file):
    assert np.abs(read(file)[0] - GREYS).max() <= 1


@pytest.mark.parametrize(
    "file",
    [
        deep_png(COLOURS),
        deep_png(np.dstack([COLOURS, np.full_like(TWELVE, 65535)])),
        tiff(COLOURS, photometric=2),
        tiff(COLOURS, photometric=2, order=">"),
        tiff(COLOURS, photometric=2, planar=True),
        scan(COLOURS, "RGB"),
    ],
    ids=range(6),
)
def test_twelve_bits_of_colour_are_all_read(file):
    assert np.abs(read(file)[0] - COLOURS.transpose(2, 0, 1) * (255 / 4095)).max() <= 0.51


@pytest.mark.parametrize("gap", [np.nan, np.inf, -3.4e38, -9999])
def test_a_gap_in_floats_changes_no_other_pixel(gap):
    whole = (300 + 900 * RAMP).astype(np.float32)
    gapped = whole.copy()
    gapped[8, 8] = gap
    (first,), (second,) = read(encoded(whole)), read(encoded(gapped))
    assert (first != second).sum() == 3 and np.ptp(first) > 200 and (np.diff(first[0].ravel()) >= 0).all()


def test_one_picture_is_as_bright_in_every_kind_of_file():
    dim = TWELVE // 4
    files = [
        encoded(dim, "png"),
        encoded(np.rint(GREYS / 4).astype(np.uint8), "png"),
        encoded((RAMP / 4).astype(np.float32)),
        tiff(4095 - dim, photometric=0),
        tiff(65535 - dim, photometric=0),
    ]
    for pixels in read(*files, encoded(TWELVE, "png"))[:-1]:
        assert np.abs(pixels - GREYS / 4).max() <= 1


def test_scanners_agree_once_rescaled_and_turned_the_right_way():
    units = TWELVE.astype(np.int16) // 2 * 2 - 1024
    padded = np.where(units == -1024, -3024, units).astype(np.int16)
    halved = scan(TWELVE // 2, Modality="CT", RescaleSlope=2, RescaleIntercept=-1024)
    assert np.array_equal(*read(halved, scan(padded, bits=16, Modality="CT")))
    rays = [scan(TWELVE // 4, bits=10, Modality="CR"), scan(16383 - TWELVE * 4, "MONOCHROME1", 14, Modality="DX")]
    assert all(np.abs(pixels - GREYS).max() <= 1 for pixels in read(*rays))


@pytest.mark.parametrize("stuck", [65535, 40000])
def test_a_stuck_pixel_does_not_change_how_a_negative_is_read(stuck):
    values = 4095 - TWELVE
    faulty = values.copy()
    faulty[0, 0] = stuck
    *_, pixels = read(*(scan(each, "MONOCHROME1", bits=16) for each in [values] * 20 + [faulty]))
    assert np.abs(pixels - GREYS).max() <= 1


def test_each_kind_of_scan_has_its_own_range():
    head = np.rint(80 * RAMP).astype(np.int16)
    files = [
        scan(head, bits=16, Modality="CT", WindowCenter=[40, 400], WindowWidth=[80, 2000]),
        scan(1000 - TWELVE // 5, "MONOCHROME1", Modality="CT", WindowCenter=590.5, WindowWidth=819),
        scan(TWELVE // 4, Modality="MR"),
        scan(TWELVE * 16, bits=16, Modality="MR"),
        scan(TWELVE * 3, bits=16, Modality="PT"),
    ]
    assert [np.abs(pixels - GREYS).max() <= 2 for pixels in read(*files)] == [True] * 5
    in_air = np.where(RAMP < 0.6, -1000, head).astype(np.int16)
    for levels in ([0, 80], "0 to 80"):
        (pixels,) = read(scan(in_air, bits=16, Modality="CT", WindowCenter=0, WindowWidth=4000), grey_levels=levels)
        assert np.abs(pixels - GREYS * (RAMP >= 0.6)).max() <= 2


def test_a_range_is_typed_as_a_pair():
    plan, _ = tuning.plan_search("own_images", None, "colored-digits", None, ["data.grey_levels=[-160, 240.5]"])
    assert plan.studies[0].data.grey_levels == "-160 to 240.5"
    for wrong in ("[80, 0]", "[1]", "wide"):
        with pytest.raises(InputError, match=r"black and white, as in \[0, 80\]"):
            tuning.plan_search("own_images", None, "colored-digits", None, [f"data.grey_levels={wrong}"])


@pytest.mark.parametrize("values", [GREYS.astype(np.uint8), TWELVE], ids=["8 bits", "16 bits"])
def test_a_tiff_on_its_side_is_upright_from_its_file_too(tmp_path, values):
    data = encoded(np.rot90(values[:8]), tiffinfo={274: 6})
    (tmp_path / "turned.tif").write_bytes(data)
    upright, *turned = read(encoded(values[:8]), data, tmp_path / "turned.tif")
    assert all(np.array_equal(pixels, upright) for pixels in turned)


def test_what_would_lose_its_low_bits_is_refused_with_the_cause():
    file = pydicom.dcmread(io.BytesIO(scan(TWELVE, compression=pydicom.uid.RLELossless)))
    file.file_meta.TransferSyntaxUID = pydicom.uid.JPEGExtended12Bit
    file.save_as(as_jpeg := io.BytesIO())
    files = [tiff(COLOURS, photometric=2, planar=True, deflated=True), as_jpeg.getvalue()]
    faults = decode_into(np.zeros((2, 3, 8, 8), np.uint8), files, Framing(8, levels=()))
    assert "a plane for each colour; save it uncompressed" in faults[0] and "12 bits needs a decoder" in faults[1]


def test_neither_the_test_split_nor_a_few_new_images_move_the_range():
    usual = [encoded(TWELVE - TWELVE // (20 + row), "png") for row in range(40)]
    odd = [encoded(TWELVE * 16, "png"), encoded(TWELVE + 500, "png"), encoded(GREYS.astype(np.uint8), "png")]
    framing = framed(usual)
    assert framing.levels == ((INTEGERS, (0, 4095)),)
    assert framed(usual + odd) == framed(usual, odd * 30) == framing
    assert np.abs(load_picture(odd[0], framing) - GREYS).max() <= 1  # On another scale, so not a white square.


def test_images_that_are_cut_as_held_out_have_no_say_in_the_range(tmp_path):
    rng = np.random.default_rng(0)
    rows = [{"path": f"{row}.png", "label": "ab"[row % 2], "id": f"patient {row}"} for row in range(60)]
    for row in rows:
        Image.fromarray(rng.integers(0, 1024, (8, 8), np.uint16)).save(tmp_path / row["path"])
    spec = DataSpec(source=str(write_rows(tmp_path / "labels.csv", rows)), group_column="id")
    names = names_by_split(prepare(spec))
    for name in names["val"] + names["test"]:
        Image.fromarray(rng.integers(0, 4096, (8, 8), np.uint16)).save(tmp_path / name)
    assert choose_framing(list_data(spec), spec, None).levels == ((INTEGERS, (0, 4095)),)
    dataset = prepare(spec)
    assert names_by_split(dataset) == names
    assert (
        dataset.images.framing.levels == ((INTEGERS, (0, 1023)),) and pixels_dataset(dataset).train.inputs.max() == 255
    )


def test_only_deep_pictures_and_later_pages_change_the_key():
    plain, deep = encoded(GREYS.astype(np.uint8), "png"), encoded(TWELVE, "png")
    assert framed([plain]).key == framed([plain], page=1).key == framed([deep], grey_levels="full").key == (SIDE,)
    assert len({framed(*files).key for files in (([plain],), ([deep],), ([plain], [deep]))}) == 3
    assert framed([plain], page=2).key != (SIDE,)


def test_full_reads_over_the_types_range():
    file = encoded(TWELVE, "png")
    assert read(file, grey_levels="full")[0].max() == 16
    assert load_picture(file, Framing(SIDE)).max() == 16
    assert np.abs(read(scan(TWELVE // 2), grey_levels="full")[0] - GREYS / 2).max() <= 1


@given(st.sampled_from([INTEGERS, FLOATS]), st.lists(st.floats(-(2.0**90), 2.0**90, width=32), min_size=2, max_size=2))
def test_a_range_holds_the_values_and_is_never_empty(kind, ends):
    low, high = common_range(kind, [(min(ends), max(ends))])
    assert low <= min(ends) and max(ends) <= high and low < high


@pytest.mark.slow
def test_a_model_repeats_its_range_and_page_on_one_image(tmp_path):
    """The classes differ in brightness alone, on the second page alone."""
    rng = np.random.default_rng(0)
    for row in range(60):
        first, second = rng.integers(0, 500, (2, 8, 8)).astype(np.uint16)
        (folder := tmp_path / "data" / ("dim", "lit")[row % 2]).mkdir(parents=True, exist_ok=True)
        later = [Image.fromarray(second * (1 + 7 * (row % 2)))]
        Image.fromarray(first).save(folder / f"{row}.tif", save_all=True, append_images=later)
    with pytest.raises(InputError, match=r"(?s)^60 files have several pages.*data\.page"):
        prepare(DataSpec(source=str(tmp_path / "data"), skip_unreadable=True))
    dataset = prepare(DataSpec(source=str(tmp_path / "data"), page=2))
    assert "0 to 4,095" in dataset.images.notes[0]
    settings = {"data.page": 2, "train.epochs": 30, "proxy.epochs": 1}
    raydebias.train("erm", data=tmp_path / "data", out=tmp_path / "out", overrides=settings)
    model = raydebias.load_model(tmp_path / "out/models/erm/seed-0")
    assert Framing.from_record(model.preprocessing) == dataset.images.framing
    assert raydebias.predict(model, tmp_path / "data/dim/0.tif")[0]["prediction"] == "dim"
    assert raydebias.predict(model, np.asarray(later[0]))[0]["prediction"] == "lit"
    assert raydebias.predict(model, tmp_path / "data/lit/1.tif", overrides={"data.page": 1})[0]["prediction"] == "dim"
    assert raydebias.evaluate(model, tmp_path / "data", out=tmp_path / "scores")["accuracy"] == 1


@pytest.mark.parametrize(
    "file", [pages(0 * GREYS, GREYS, 0 * GREYS), scan(np.stack([0 * TWELVE, TWELVE, 0 * TWELVE]))], ids=["tif", "dcm"]
)
def test_a_page_must_be_chosen(file):
    with pytest.raises(InputError, match=r"(?s)^1 file has several pages.*0: 3 pages.*data\.page"):
        framed([file])
    for pixels in read(file, encoded(GREYS.astype(np.uint8)), page=2):
        assert np.abs(pixels - GREYS).max() <= 1
    for page, fault in ((None, "choose one with --set data.page"), (4, "3 pages, and data.page is 4")):
        assert fault in decode_into(np.zeros((1, 3, 8, 8), np.uint8), [file], Framing(8, page=page))[0]


@pytest.mark.parametrize(
    "file",
    [
        pages(GREYS, GREYS[::2, ::2], GREYS[::4, ::3]),
        pages(GREYS, 0 * GREYS, tiffinfo={254: 1}),
        pages(GREYS, 0 * GREYS, kind="gif"),
        pages(GREYS, 0 * GREYS, kind="webp", lossless=True),
        pages(GREYS, 0 * GREYS, kind="mpo", quality=100),
    ],
    ids=["pyramid", "preview", "gif", "webp", "mpo"],
)
def test_previews_and_later_frames_are_not_pages(file):
    assert np.abs(read(file)[0] - GREYS).max() <= 2


def test_dicom_that_cannot_be_read_says_why(tmp_path):
    whole = scan(TWELVE, Manufacturer="Acme")
    assert read_header(whole) == (SIDE, SIDE, "DCM MONOCHROME2", "Acme")
    (tmp_path / "empty.dcm").touch()
    files = [whole[:-100], whole[:140], whole[:132] + np.random.default_rng(0).bytes(300), tmp_path / "empty.dcm"]
    pixels = np.zeros((4, 3, 8, 8), np.uint8)
    assert ["damaged" in fault for fault in decode_into(pixels, files, Framing(8)).values()] == [True] * 4
    dicom._pydicom.cache_clear()
    with mock.patch.dict(sys.modules, pydicom=None):
        assert "pip install 'raydebias[dicom]'" in decode_into(pixels, [whole], Framing(8))[0]


def write_all(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(encoded(TWELVE, "png") if name.endswith(".png") else scan(TWELVE))


def names_in(folder, **settings):
    return [item.name for item in list_data(DataSpec(source=str(folder), **settings)).items]


def test_dicom_needs_no_extension_and_a_stored_study_goes_on_without_it(tmp_path):
    names = ["a/1.2.840.77", "a/1.png", "b/1.dcm", "b/2.png", "b/IM0001"]
    write_all(tmp_path, *names, "a/DICOMDIR")
    (tmp_path / "a/README").write_text("Scans. " * 50)
    assert names_in(tmp_path) == names
    assert names_in(tmp_path, dicom=False) == ["a/1.png", "b/2.png"]


def test_a_scan_and_its_conversion_are_one_image(tmp_path):
    write_all(tmp_path / "beside", "a/1.dcm", "a/1.png", "b/1.2.3", "b/1.2.3.png", "b/4.dcm")
    assert names_in(tmp_path / "beside") == ["a/1.png", "b/1.2.3.png", "b/4.dcm"]
    write_all(tmp_path / "masked", "train/z.dcm", "masks/train/z.png")
    assert len(images_among(image_files(tmp_path / "masked"), with_dicom=True)) == 2


def files_of_ids(folder, *ids, **settings):
    table = write_rows(folder / "labels.csv", [{"id": name, "label": "a"} for name in ids])
    return [file.relative_to(folder).as_posix() for file in list_data(DataSpec(source=str(table), **settings)).files]


def test_an_id_finds_one_file_among_scans_and_conversions(tmp_path):
    write_all(tmp_path, "train/x.dcm", "png/train/x.png", "train/y.dcm", "train/IM1", "scans/z.dcm", "png/z.png")
    assert files_of_ids(tmp_path, "x", "y", "IM1") == ["png/train/x.png", "train/y.dcm", "train/IM1"]
    assert files_of_ids(tmp_path, "/mnt/train/x.dcm") == ["train/x.dcm"]
    assert files_of_ids(tmp_path, "z", dicom=False) == ["png/z.png"]
    with pytest.raises(InputError, match=r"fit several files(?s:.*)data\.image_folder"):
        files_of_ids(tmp_path, "z")


def exif(*entries):
    body = b"".join(struct.pack("<HHI4s", *entry) for entry in sorted(entries))
    return b"Exif\0\0II*\0\x08\0\0\0" + struct.pack("<H", len(entries)) + body + bytes(4)


@pytest.mark.parametrize(
    "tags",
    [
        exif((274, 3, 1, b"\6"), (282, 2, 3, b"72")),
        exif((274, 3, 1, b"\6"), (296, 2, 3, b"in")),
        exif((274, 3, 1, b"\6"), (271, 3, 2, b"\1\0\2")),
        exif((274, 3, 1, b"\6"), (34665, 2, 3, b"no")),
        exif((274, 2, 2, b"6")),
        exif((274, 1, 1, b"\6")),
    ],
    ids=range(6),
)
def test_a_turned_photo_with_a_mistyped_tag_is_upright(tags):
    file = encoded(np.rot90(GREYS).astype(np.uint8), "jpeg", exif=tags, quality=100)
    assert np.abs(load_picture(file, Framing(SIDE)) - GREYS).max() <= 2
    assert read_header(file)[2] == "JPEG L"
    from_file, opened = (load_picture(each, Framing(SIDE)) for each in (file, as_png(Image.open(io.BytesIO(file)), 0)))
    assert np.array_equal(from_file, opened)
