"""Cues that are planted on 95% of one class of three are named."""

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageDraw

from raydebias.config.sections import DataSpec
from raydebias.examine.cues import find_cues
from raydebias.images.preparing import prepare
from raydebias.wording.findings import describe_cue
from tests.helpers import write_rows


def named(folder, cue):
    rng, rows = np.random.default_rng(0), []
    for number in range(300):
        planted = cue if number % 3 == 0 and number % 60 else None
        coarse = rng.integers(60, 256, (4, 4, 3), np.uint8) // (3 if planted == "brightness" else 1)
        image = Image.fromarray(coarse).resize((48, 96 if planted == "size" else 48))
        if planted == "corner":
            ImageDraw.Draw(image).line((39, 40, 46, 45), "yellow", 2)
        tags = Image.Exif()
        tags[ExifTags.Base.Model] = "X100" if planted == "camera" else "Other"
        path = f"{'day' if planted == 'folder' else 'rest'}/{number}.{'png' if planted == 'format' else 'jpg'}"
        (folder / path).parent.mkdir(exist_ok=True)
        image.save(folder / path, exif=tags, quality=95)
        extra = {"site": "north" if planted == "column" else "south", "age": rng.normal(9 * (planted == "number"))}
        rows.append({"path": path, "label": "abc"[number % 3], "id": number} | extra)
    dataset = prepare(DataSpec(source=str(write_rows(folder / "labels.csv", rows)), image_size=48))
    return [describe_cue(cue) for cue in find_cues(dataset.pooled) if cue.tells != "nothing"]


@pytest.mark.parametrize(
    ("cue", "start", "end"),
    [
        ("corner", "The bottom right corner alone", "images."),
        ("camera", "Camera tag", "of a images have 'X100', against 0% of the others."),
        ("format", "File format", "of a images have 'PNG RGB', against 0% of the others."),
        ("folder", "Sub-folder", "of a images have 'day', against 0% of the others."),
        ("column", "The column 'site'", "of a images have 'north', against 0% of the others."),
        ("number", "The column 'age'", "images."),
        ("size", "Size and shape", "."),
        ("brightness", "Brightness", "a images are darker."),
    ],
)
def test_a_planted_cue_is_named(tmp_path, cue, start, end):
    sentences = named(tmp_path, cue)
    assert any(sentence.startswith(start) and sentence.endswith(end) for sentence in sentences), sentences
    assert cue in ("brightness", "size", "corner", "format") or len(sentences) == 1  # Those change pixels too.


def test_corners_that_differ_in_colour_are_not_called_a_mark(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(200):
        ramp = np.linspace(0, 1, 48)[:, None, None] * np.array([(200, 40, 40), (40, 40, 200)][number % 2])
        pixels = (ramp + rng.integers(0, 40, (48, 48, 3))).astype(np.uint8)
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "ab"[number % 2] / f"{number}.png")
    dataset = prepare(DataSpec(source=str(tmp_path), copies="exact"))
    cues = [cue for cue in find_cues(dataset.pooled) if cue.tells != "nothing"]
    assert any("corner" in cue.name for cue in cues) and not any("mark" in describe_cue(cue) for cue in cues)
    labels = [item.label for item in dataset.pooled.items]
    for cue in cues:
        assert [labels[row] == cue.sets_apart for row in cue.examples + cue.contrasts] == [True] * 8 + [False] * 8


def test_nothing_is_named_where_nothing_is_planted(tmp_path):
    assert named(tmp_path, None) == []
