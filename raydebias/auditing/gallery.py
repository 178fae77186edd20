"""The pictures on the audit's page, as the data that its script shows."""

import json
from functools import cached_property
from typing import Any

import torch

from raydebias.auditing.slices import Slices
from raydebias.data.dataset import SPLIT_TABLE, SPLITS, Dataset
from raydebias.report.private_paths import short_names
from raydebias.report.render import thumbnail

TO_MARK, SUSPECTS = 96, 120
ON_A_SIDE = 12
# For the best proxy's sheets, and again for all the others'. Past it, thumbnails are made smaller.
BUDGET = 800


class Rows:
    """The images of all splits under one numbering."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self.places = [(split, row) for split in SPLITS for row in range(dataset.info["sizes"][split])]
        self.labels = torch.cat([*map(dataset.labels, SPLITS)])
        self.bias = torch.cat([*map(dataset.bias_or_unknown, SPLITS)])

    def describe(self, number: int) -> dict[str, str]:
        (split, row), dataset = self.places[number], self.dataset
        path = dataset.inventory["names"][split][row] if dataset.inventory else f"{split} image {row}"
        return {"path": path, "split": split, "label": dataset.classes[self.labels[number]]}

    @cached_property
    def listed_names(self) -> list[str]:
        """Those of the images that were left out too."""
        if not self.dataset.inventory:
            return []
        return [line[0] for line in json.loads((self.dataset.folder / SPLIT_TABLE).read_bytes())]


def gallery(rows: Rows, slices: Slices, to_mark: list[int]) -> dict[str, Any]:
    dataset, judged = rows.dataset, slices.margins.shape[1]
    labels, plain = rows.labels[:judged], ~slices.suspects[:judged]
    proxies: list[dict[str, Any]] = []
    for rank, (name, guesses, margins) in enumerate(
        zip(slices.proxies, slices.predictions, slices.margins, strict=True)
    ):
        sheets = len(dataset.classes) * (len(slices.proxies) - 1 if rank else 1)
        count, rising = min(max(BUDGET // 2 // sheets, 1), ON_A_SIDE), margins.argsort(stable=True)
        sides = []
        for label in range(len(dataset.classes)):
            members = rising[((labels == label) & plain)[rising]]
            against = members[guesses[members] != label]
            sides.append(
                {
                    "follow": members[guesses[members] == label].flip(0)[:count].tolist(),
                    "contradict": [[row, int(guesses[row])] for row in against[:count].tolist()],
                    "count": len(against),
                }
            )
        proxies.append({"name": name, "classes": sides})
    doubted = slices.suspects.nonzero().flatten()
    suspects = {
        split: [[row, int(slices.second_opinions[row])] for row in doubted.tolist() if rows.places[row][0] == split][
            :SUSPECTS
        ]
        for split in SPLITS
    }
    shown = set(to_mark[:TO_MARK]) | {row for pairs in suspects.values() for row, _ in pairs}
    for side in (side for proxy in proxies for side in proxy["classes"]):
        shown |= {*side["follow"], *(row for row, _ in side["contradict"])}
    short = short_names(rows.listed_names)
    images = _images(rows, sorted(shown))
    for image in images.values():
        image["path"] = short.get(image["path"], image["path"])
    return {
        "classes": dataset.classes,
        "biasValues": dataset.info["bias_values"],
        "applied": [
            [short.get(name, name), change] for name, change in dataset.inventory.get("corrections", {}).items()
        ],
        "toMark": to_mark[:TO_MARK],
        "suspects": suspects,
        "proxies": proxies,
        "images": images,
    }


def _images(rows: Rows, numbers: list[int]) -> dict[int, dict[str, str]]:
    found, side, values = {}, 224 if len(numbers) <= BUDGET else 112, [*rows.dataset.info["bias_values"], ""]
    for split in SPLITS:
        chosen = {rows.places[number][1]: number for number in numbers if rows.places[number][0] == split}
        images = (image for chunk in rows.dataset.chunks(split, [*chosen]) for image in chunk.pixels())
        for number, pixels in zip(chosen.values(), images, strict=True):
            found[number] = rows.describe(number) | {"bias": values[rows.bias[number]], "src": thumbnail(pixels, side)}
    return found
