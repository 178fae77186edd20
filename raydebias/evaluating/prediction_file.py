"""A table of `path,prediction`, which stands in for a model that cannot be run here."""

import itertools
import math
import os
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from raydebias.errors import InputError, suggest
from raydebias.images.readers.columns import PATH_NAMES, distinct_names, header_fault, squeezed
from raydebias.images.readers.corrections import Places
from raydebias.images.readers.split_names import exact_split
from raydebias.images.readers.tables import read_rows
from raydebias.images.table import Images, clean, refuse
from raydebias.serving.predict import SCORE
from raydebias.store.tables import Row, unguarded

# The headings that each column may have, in order of preference. timm writes filename, index and prob.
HEADINGS = {
    "path": PATH_NAMES,
    "prediction": ("prediction", "pred", "predicted", "predictedlabel", "predictedclass", "ypred", "index"),
    "confidence": ("confidence", "prob", "probability", "score"),
    "unfamiliar": ("unfamiliar",),
}


class Predictions(NamedTuple):
    classes: list[str]
    rows: dict[int, Row]  # Like `predict`'s, for each image of the table that has one.
    notes: list[str]
    by_position: bool  # They are numbers, which only the order of `--classes` names.


@dataclass(frozen=True)
class PredictionFile:
    path: Path
    classes: list[str] | None  # As they were given. They also name predictions that are numbers.
    column: str | None = None

    @property
    def identity(self) -> tuple[str, str | None]:
        return self.name, self.column

    @property
    def name(self) -> str:
        return str(self.path)

    def read(self, images: Images) -> Predictions:
        classes = self.classes or distinct_names((item.label for item in images.items), "labels")
        places = Places(images, any_ending=True)
        found: dict[int, Row] = {}
        faults = []
        strangers = []
        lines = self._lines(classes)
        endings = Counter(ending for name in {cells["path"] for _, cells in lines} for ending in _endings(name))
        for line, cells in lines:
            name = cells["path"]
            fitting = self._find(places, name) or _find_moved(images, places, name, endings, classes)
            if not fitting:
                strangers.append(name)
            elif len(fitting) > 1:
                faults.append(f"line {line}: several images have a path that ends in '{name}'; give more of it")
            elif cells["prediction"]:
                prediction = self._class_of(cells["prediction"], classes)
                if prediction is None:
                    near = suggest(cells["prediction"], classes)[:200]
                    faults.append(f"line {line}: '{cells['prediction'][:100]}' is no class. {near}")
                    continue
                for row in fitting[0]:
                    earlier = found.setdefault(row, _row(images.items[row].name, prediction, cells))["prediction"]
                    if earlier != prediction:
                        faults.append(f"line {line}: an earlier line gives {name} the prediction '{earlier}'")
        advice = "If predictions are numbers, or the model has further classes, name them all in order: --classes a,b,c"
        refuse(f"{self.path} has rows that cannot be used:", faults, advice)
        if not found:
            has = f"It has paths such as '{strangers[0][:200]}'" if strangers else "It has no predictions"
            raise InputError(
                f"{self.path} predicts none of the data's images. {has}, and the data '{images.items[0].name}'."
            )
        notes = []
        if strangers:
            notes.append(
                f"Predictions for images that the data lacks or leaves out: {len(strangers):,}, "
                f"such as {Path(strangers[0]).name}."
            )
        by_position = any(cells["prediction"].removesuffix(".0") not in ("", *classes) for _, cells in lines[:100])
        return Predictions(classes, found, notes, by_position)

    def _lines(self, classes: list[str]) -> list[tuple[int, dict[str, str]]]:
        try:
            (_, header), *rows = read_rows(self.path)
        except OSError as error:
            raise InputError(f"Cannot read {self.path}: {error.strerror}.") from None
        scores = {SCORE + name: (SCORE + name,) for name in classes}
        names = [name if name in scores else squeezed(name) for name in map(clean, header)]
        headings = HEADINGS | scores | ({"prediction": (squeezed(self.column),)} if self.column else {})
        columns = {role: next((name for name in own if name in names), None) for role, own in headings.items()}
        if any(names.count(columns[role] or "\0") != 1 for role in ("path", "prediction")):
            fault = "it needs the columns path and prediction, each once; name yours with --prediction-column NAME"
            raise header_fault(self.path, fault, header)
        long = [f"line {line}: more cells than the header has" for line, row in rows if any(row[len(names) :])]
        refuse(f"{self.path} has rows that cannot be used:", long, "Put quotes around a cell with a separator.")
        lines = []
        for line, row in rows:
            cells = {name: clean(unguarded(cell)) for name, cell in zip(names, row, strict=False)}
            lines.append((line, {role: cells.get(name, "") if name else "" for role, name in columns.items()}))
        return lines

    def _find(self, places: Places, name: str) -> list[list[int]]:
        """A path may start from the data's folder, from the table's, or from here."""
        if not name:
            return []
        starts = (self.path.parent, Path())
        whole = [os.path.abspath(start / name) for start in starts]  # noqa: PTH100 (links stay, as in the data)
        return next(filter(None, map(places.find, [name, *whole])), [])

    def _class_of(self, prediction: str, classes: list[str]) -> str | None:
        if prediction in classes:
            return prediction
        number = prediction.removesuffix(".0")
        if number in classes:
            return number
        named_by_numbers = any(name.isdecimal() for name in classes)  # A position could then be taken for a name.
        if self.classes and not named_by_numbers and number in map(str, range(len(classes))):
            return classes[int(number)]
        return None


def _find_moved(
    images: Images, places: Places, name: str, endings: Counter[str], classes: list[str]
) -> list[list[int]]:
    """A path from another machine, by an ending that no other has. The folder before that may not contradict it."""
    for longer, ending in itertools.pairwise(_endings(name)):
        fitting = places.find(ending) if endings[ending] == 1 else []
        if fitting:
            folder = longer.partition("/")[0]
            item = images.items[fitting[0][0]]
            other_class = folder in classes and folder != item.label
            other_split = item.split and exact_split(folder) not in ("", item.split)
            return [] if other_class or other_split else fitting
    return []


def _endings(name: str) -> list[str]:
    """From the longest to the file's name alone."""
    parts = name.replace("\\", "/").split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _row(name: str, prediction: str, cells: dict[str, str]) -> Row:
    unfamiliar = cells["unfamiliar"] if cells["unfamiliar"] in ("yes", "no") else ""
    row = {"path": name, "prediction": prediction, "confidence": _share(cells["confidence"]), "unfamiliar": unfamiliar}
    return row | {"scores": [_share(text) for role, text in cells.items() if role.startswith(SCORE)]}


def _share(text: str) -> float | None:
    """It only ranks the images, so one that is no number from 0 to 1 is passed over."""
    try:
        value = float(text.replace(",", "."))
    except ValueError:
        value = math.nan
    return value if 0 <= value <= 1 else None
