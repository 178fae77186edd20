import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from raydebias.images.decoding.pictures import Framing, decode_into, image_files, load_picture
from tests.helpers import save_noise

ORANGE = Image.new("RGB", (20, 10), (200, 100, 50))


def encoded(image, kind, **options):
    image.save(data := io.BytesIO(), kind, **options)
    return data.getvalue()


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        (Image.new("L", (9, 9), 77), "png", (77, 77, 77)),
        (Image.new("1", (9, 9), 1), "png", (255, 255, 255)),
        (ORANGE.quantize(4), "png", (200, 100, 50)),
        (ORANGE.convert("RGBA"), "png", (200, 100, 50)),
        (Image.new("RGBA", (9, 9), (9, 9, 9, 0)), "png", (255, 255, 255)),
        (ORANGE.convert("CMYK"), "jpeg", (200, 100, 50)),
        (Image.fromarray(np.full((9, 9), 77 * 257, np.uint16)), "png", (77, 77, 77)),
        (Image.fromarray(np.full((9, 9), 77 * 257, ">u2")), "tiff", (77, 77, 77)),
        (Image.new("F", (9, 9), 0.2), "tiff", (51, 51, 51)),
    ],
)
def test_every_mode_gives_the_right_colour(tmp_path, image, kind, colour):
    (path := tmp_path / "any.jpg").write_bytes(encoded(image, kind))
    assert np.abs(load_picture(path, Framing(8)).astype(int) - np.reshape(colour, (3, 1, 1))).max() <= 2


def test_a_phone_photo_is_turned_upright():
    upright = Image.new("RGB", (64, 96))
    upright.paste("white", (0, 0, 64, 48))
    exif = Image.Exif()
    exif[0x0112] = 6
    pixels = load_picture(encoded(upright.rotate(90, expand=True), "jpeg", exif=exif), Framing(8))
    assert pixels[:, 0].min() > 240 and pixels[:, -1].max() < 15


def test_each_fault_is_named_and_a_huge_image_is_refused_from_its_header(tmp_path):
    whole = encoded(Image.effect_noise((64, 64), 50), "jpeg")
    small = encoded(ORANGE, "png")
    header = b"IHDR" + struct.pack(">II", 60_000, 60_000) + small[24:29]
    huge = small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    pictures = [whole, whole[:-500], b"", tmp_path / "absent.png", huge]
    faults = decode_into(np.zeros((5, 3, 8, 8), np.uint8), pictures, Framing(8))
    assert list(faults) == [1, 2, 3, 4]
    assert all(
        word in fault
        for word, fault in zip(("truncated", "not an image", "No such", "limit"), faults.values(), strict=True)
    )


def test_clutter_is_ignored_and_a_looping_link_ends(tmp_path):
    for name in (
        "a.JPEG",
        "deep/b.png",
        ".DS_Store",
        "._a.jpg",
        "Thumbs.db",
        ".ipynb_checkpoints/c.png",
        "__MACOSX/d.png",
    ):
        save_noise(tmp_path / name, 0)
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert image_files(tmp_path) == [tmp_path / "a.JPEG", tmp_path / "deep/b.png"]
