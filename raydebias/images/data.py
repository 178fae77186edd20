"""A data section's images in their splits, and what there is to say of them."""

import hashlib
import io
import json
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from raydebias.images.decoding.store import KEY_TYPE
from raydebias.images.readers.ids import HIDDEN
from raydebias.images.table import LEFT_OUT, SPLITS, Images, Item
from raydebias.store.output import DatasetSummary
from raydebias.store.tables import csv_bytes

SHOWN_VALUES = 30
SPLIT_COLUMNS = ("path", "label", "split", "group")


@dataclass(frozen=True)
class Data:
    images: Images  # All that can be read, as they were listed.
    summary: DatasetSummary
    given: Sequence[str] = ()  # The split that the user's data gives each image.
    duplicates: Sequence[list[Item]] = ()

    @cached_property
    def pooled(self) -> Images:
        """The training images and then the validation images. They are all that a search is given."""
        return self.images.of_split("train") + self.images.of_split("val")

    @cached_property
    def test(self) -> Images:
        """They only measure. Nothing that steers a search may read them."""
        return self.images.of_split("test")

    def describe(self) -> str:
        sizes = self.summary.sizes
        side = self.images.framing.size
        return (
            f"{sizes['train']:,} training, {sizes['val']:,} validation and {sizes['test']:,} test images "
            f"of {len(self.images.classes)} classes, at {side}×{side}."
        )

    def describe_values(self) -> list[str]:
        """A user's classes and bias values with their counts, so that a slip or a misread layout shows."""
        if self.images.generated:
            return []
        used = self.pooled + self.test
        lines = [_describe_counts("Classes", used.classes, used.labels)]
        if used.bias_values:
            lines.append(_describe_counts("Bias values", used.bias_values, used.bias))
        return lines

    def warnings(self) -> list[str]:
        images = self.images
        trained = images.labels[images.splits == "train"]
        with_one_id = sharing(images.items, [item.group for item in images.items])
        straddling = [f"that of {items[0].name}" for items in _differing(with_one_id, "split")]
        kinds = {
            "Unreadable images are left out": images.unreadable,
            "The same picture stands in two of your splits, which flatters the scores": self._copies("split"),
            "The same picture has two labels": self._copies("label"),
            "An id stands in two of your splits, which flatters the scores": straddling,
            "A class has no training images": np.delete(images.classes, trained).tolist(),
        }
        found = [f"{text} ({len(cases):,} in all): {cases[0]}" for text, cases in kinds.items() if cases]
        return [*images.notes, *found]

    def _copies(self, column: str) -> list[str]:
        return [" = ".join(item.name for item in items[:3]) for items in _differing(self.duplicates, column)]

    def splits_csv(self) -> bytes:
        """A set that is kept together is named by its first id, or else by its first image."""
        groups: dict[int, str] = {}
        for item in filter(_shown_id, self.images.items):
            groups.setdefault(item.unit, item.group)
        lines = []
        for item in self.images.items:
            lines.append((item.name, item.label, item.split, groups.setdefault(item.unit, item.name)))
        lines += [(item.name, item.label, LEFT_OUT, _shown_id(item) or item.name) for item in self.images.left_out]
        return csv_bytes((dict(zip(SPLIT_COLUMNS, line, strict=True)) for line in lines), SPLIT_COLUMNS)


def _shown_id(item: Item) -> str:
    return "" if item.group.startswith(HIDDEN) else item.group


def sharing(items: list[Item], keys: Sequence[Hashable]) -> list[list[Item]]:
    """The sets of images that have one key, which is not empty."""
    sets = defaultdict(list)
    for item, key in zip(items, keys, strict=True):
        sets[key].append(item)
    return [found for key, found in sets.items() if key and len(found) > 1]


def _differing(sets: Iterable[list[Item]], column: str) -> list[list[Item]]:
    """Of each set the images in use, where those differ in a column."""
    in_use = ([item for item in items if item.split != LEFT_OUT] for items in sets)
    return [items for items in in_use if len({getattr(item, column) for item in items}) > 1]


def _describe_counts(title: str, names: list[str], values: np.ndarray) -> str:
    counts = np.bincount(values[values >= 0], minlength=len(names)).tolist()
    shown = list(zip(names, counts, strict=True))
    if len(names) > SHOWN_VALUES:
        title += f", the rarest of {len(names):,}"
        shown = sorted(shown, key=lambda pair: pair[1])[:SHOWN_VALUES]
    listed = ", ".join(f"{name} ({count:,})" for name, count in shown)
    return f"{title}: {listed}"


def summary_of(images: Images, usual_bias: list[int], fingerprint: str) -> DatasetSummary:
    side = images.framing.size
    return DatasetSummary(
        fingerprint=fingerprint,
        classes=images.classes,
        bias_values=images.bias_values,
        usual_bias=usual_bias,
        sizes={split: int((images.splits == split).sum()) for split in SPLITS},
        shape=[3, side, side],
        metrics=list(images.metrics),
        target_images=int(images.target.sum()),
        **images.framing.record,
    )


def fingerprint_of(classes: list[str], values: list[str], columns: Mapping[str, np.ndarray], framing: str = "") -> str:
    """By which a stored study knows its data, so this must never change. Columns are named as in `train-labels`."""
    whole = hashlib.sha256(json.dumps([classes, values]).encode())
    for name in sorted(columns):
        file = io.BytesIO()
        np.save(file, columns[name])
        whole.update(hashlib.sha256(file.getbuffer()).digest())
    whole.update(framing.encode())
    return whole.hexdigest()[:20]


def stated_columns(images: Images) -> dict[str, np.ndarray]:
    """Those of a user's data that make its fingerprint. One that says nothing is left out."""
    columns: dict[str, np.ndarray] = {}
    for split in SPLITS:
        part = images.of_split(split)
        own = {"keys": np.array(part.keys, KEY_TYPE), "labels": part.labels, "units": part.units}
        own |= {name: getattr(part, name) for name in ("checked", "target") if getattr(part, name).any()}
        if (part.bias >= 0).any():
            own["bias"] = part.bias
        columns |= {f"{split}-{name}": column for name, column in own.items()}
    return columns
