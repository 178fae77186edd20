"""Draws photo tasks from public data: a shortcut that few or no images contradict, or a change of site.

DATA_ROOT holds these tables, each with a `path` from its own folder and a `label`:

    pacs/all.csv, with `bias`: the style
    xrays/all.csv, with `patient`, and `bias`: the hospital
    leaves/lab.csv with `leaf`, and leaves/field.csv with `photo`. leaves/masks/ has a PNG file for each in leaves/lab/
    sites/{blood,cracks,maize,signs}/all.csv, with `site` and `group`

It also holds scenes/{buildings,forest,glacier}/*.jpg, bar/ and MNIST/.
Only test images get a bias value, so no search can read one.
"""

import csv
import functools
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from PIL import Image
from records import select

from raydebias.store.tables import Row, encode_csv

STYLES = {"dog": "sketch", "elephant": "cartoon", "giraffe": "art_painting", "horse": "photo"}
HOSPITALS = {"normal": "nih", "pneumonia": "guangzhou"}
SCENES = {"healthy": "forest", "rust": "glacier", "scab": "buildings"}
AT_A_SITE = 400
TEST_SHARE = 0.35  # Of the leaves, and of the scenes.
COLUMNS = ("path", "label", "split", "bias", "group")


def read(table: Path, group: str = "path") -> list[Row]:
    with table.open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    return [row | {"path": str(table.parent / row["path"]), "group": row[group]} for row in rows]


def write(table: Path, rows: list[Row], columns: tuple[str, ...] = COLUMNS) -> Path:
    table.write_text(encode_csv(rows, columns), encoding="utf-8")
    return table


def as_training(rows: list[Row]) -> list[Row]:
    return [row | {"split": "train", "bias": ""} for row in rows]


def as_test(rows: list[Row]) -> list[Row]:
    return [row | {"split": "test"} for row in rows]


def tied(rows: list[Row], usual: dict[str, str], ratio: float, trained: int, tested: int) -> list[Row]:
    """Each class has `trained` images, of which `ratio` have its usual value. Each group has `tested` more."""
    values = sorted(set(usual.values()))
    conflicts = round(trained * (1 - ratio) / (len(values) - 1))
    chosen = []
    for label, own in usual.items():
        for value in values:
            group = select(rows, label=label, bias=value)
            count = round(trained * ratio) if value == own else conflicts
            chosen += as_test(group[:tested]) + as_training(group[tested : tested + count])
    return chosen


def styles(ratio: float, data: Path, rng: random.Random, folder: Path) -> list[Row]:
    return tied(shuffled(read(data / "pacs/all.csv"), rng), STYLES, ratio, trained=170, tested=25)


def hospitals(ratio: float, data: Path, rng: random.Random, folder: Path) -> list[Row]:
    return tied(shuffled(read(data / "xrays/all.csv", "patient"), rng), HOSPITALS, ratio, trained=230, tested=100)


def shuffled(rows: list[Row], rng: random.Random) -> list[Row]:
    return rng.sample(rows, len(rows))


def balanced(rows: list[Row], rng: random.Random) -> list[Row]:
    labels = sorted({row["label"] for row in rows})
    rows = shuffled(rows, rng)
    return [row for label in labels for row in select(rows, label=label)[: AT_A_SITE // len(labels)]]


def moved(name: str, home: str, data: Path, rng: random.Random, folder: Path) -> list[Row]:
    rows = read(data / f"sites/{name}/all.csv", "group")
    away = [row for row in rows if row["site"] != home]
    return as_training(balanced(select(rows, site=home), rng)) + as_test(balanced(away, rng))


def to_the_field(data: Path, rng: random.Random, folder: Path) -> list[Row]:
    laboratory = read(data / "leaves/lab.csv", "leaf")
    return as_training(balanced(laboratory, rng)) + as_test(read(data / "leaves/field.csv", "photo"))


def paste(data: Path, leaf: Path, scene: Path, rng: random.Random) -> Image.Image:
    cut_out = Image.open(leaf).convert("RGB")
    mask = data / "leaves/masks" / leaf.parent.name / f"{leaf.stem}.png"
    cut_out.putalpha(Image.open(mask).convert("L"))
    picture = Image.open(scene).convert("RGB").resize(cut_out.size)
    side = round(picture.width * rng.uniform(0.55, 0.7))
    cut_out = cut_out.resize((side, side)).rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
    picture.paste(cut_out, [rng.randint(0, picture.width - side) for _ in "xy"], cut_out)
    return picture


def on_scenes(data: Path, rng: random.Random, folder: Path) -> list[Row]:
    """In training each kind of leaf has its own kind of scene. The test images have other leaves, on other scenes."""
    leaves = shuffled(read(data / "leaves/lab.csv", "leaf"), rng)[:900]
    is_tested = {row["group"]: rng.random() < TEST_SHARE for row in leaves}
    rows = []
    for number, row in enumerate(leaves):
        tested = is_tested[row["group"]]
        kind = rng.choice(list(SCENES.values())) if tested else SCENES[row["label"]]
        scenes = sorted((data / "scenes" / kind).glob("*.jpg"))
        cut = round(TEST_SHARE * len(scenes))
        path = folder / f"{number}.jpg"
        paste(data, Path(row["path"]), rng.choice(scenes[:cut] if tested else scenes[cut:]), rng).save(path, quality=92)
        pasted = [row | {"path": str(path), "bias": kind}]
        rows += as_test(pasted) if tested else as_training(pasted)
    return rows


@dataclass(frozen=True)
class Task:
    title: str
    draw_rows: Callable[[Path, random.Random, Path], list[Row]] | None  # None for BAR, which has its own layout.
    descriptions: dict[str, str] = field(default_factory=dict)

    def settings(self, data: Path, draw: int, folder: Path) -> list[str]:
        """Writes the task into the folder."""
        folder.mkdir(exist_ok=True)
        if not self.draw_rows:
            return [f"data.source={data / 'bar'}", f"data.seed={draw}"]
        rows = self.draw_rows(data, random.Random(draw), folder)
        settings = [f"data.source={write(folder / 'labels.csv', rows)}"]
        if self.descriptions:
            words = [{"label": label, "description": text} for label, text in self.descriptions.items()]
            settings.append(f"data.descriptions={write(folder / 'words.csv', words, ('label', 'description'))}")
        return settings


SHORTCUTS = {
    "styles-100": Task("Animals, each always in one style", functools.partial(styles, 1)),
    "styles-95": Task("Animals, 95% of each in one style", functools.partial(styles, 0.95)),
    "bar": Task("Actions, each in its usual place (BAR)", None),
    "scenes-100": Task("Leaves, each always pasted on one kind of scene", on_scenes),
    "hospitals-95": Task("X-rays, 95% of each class from one hospital", functools.partial(hospitals, 0.95)),
}
SITES = {
    "signs": Task("Road signs, from Germany to Belgium", functools.partial(moved, "signs", "germany")),
    "cracks": Task(
        "Cracks, from concrete to other surfaces †",
        functools.partial(moved, "cracks", "concrete"),
        {"crack": "a cracked surface", "sound": "an intact surface"},
    ),
    "field": Task(
        "Apple leaves, from laboratory to field †",
        to_the_field,
        {"healthy": "a healthy apple leaf", "rust": "apple rust on a leaf", "scab": "apple scab on a leaf"},
    ),
    "maize": Task("Maize leaves, from laboratory to field", functools.partial(moved, "maize", "lab")),
    "blood": Task("Blood cells, to other laboratories", functools.partial(moved, "blood", "barcelona")),
    "hospitals-100": Task("X-rays, each class from one hospital", functools.partial(hospitals, 1)),
}
