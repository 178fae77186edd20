"""The split that a name stands for, as in seg_train or val2017, and the columns that hold such names."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.table import LEFT_OUT, Images

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# In a column, as Waterbirds and SubpopBench number them.
_NUMBERS = {"0": "train", "1": "val", "2": "test"}
_SHORT = {"tr": "train", "trn": "train", "va": "val", "te": "test", "tst": "test"}
HELD_OUT = ("val", "test")
UNLABELLED = "unlabelled"
_ENDINGS = ("", "set", "data", "dataset", "dir", "images", "imgs")
_WORDS = {
    **{word + ending: SPLIT_NAMES[word] for word, ending in itertools.product(SPLIT_NAMES, _ENDINGS)},
    **{"trainval": "train", "holdout": "test", "heldout": "test"},
    **dict.fromkeys(("eval", "evaluation", "validate"), "val"),
    **dict.fromkeys(("pred", "predict", "prediction", "predictions", "unlabeled", UNLABELLED, "inference"), UNLABELLED),
}
_SPLIT_WORDS = {"split", "splits", "partition", "partitions", "fold", "folds", "kfold"}
_SPLIT_COLUMNS = {"set", "subset", "traintest", "trainvaltest", "trainortest"}
_FLAG_WORDS = {"is", "in", "for", "use", "used", "flag", "set", "split", "image", "img", "sample"}
_FLAGS = {
    **dict.fromkeys(("1", "1.0", "true", "t", "yes", "y", "x"), True),
    **dict.fromkeys(("0", "0.0", "false", "f", "no", "n", ""), False),
}
MOST_VALUES = 12
_PASS_OVER = "If it does not, add --set data.split_column=none"


def words_in(name: str) -> list[str]:
    """In lower case, and without digits."""
    return re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


def split_in(name: str) -> str:
    """By the last word that names one. Empty where none does."""
    return next((_WORDS[word] for word in reversed(words_in(name)) if word in _WORDS), "")


def exact_split(name: str) -> str:
    """Of a name that says nothing else, as `test` and val2017 do, but not test_tube."""
    split = _WORDS.get("".join(words_in(name)), "")
    return "" if split == UNLABELLED else split


def listed_split(name: str) -> str:
    """The one split that a file of this name lists. train_val_list is for training, and train_test_split for none."""
    words = (word.removesuffix("list") for word in words_in(name))
    splits = {_WORDS[word] for word in words if word in _WORDS}
    if splits == {"train", "val"}:
        return "train"
    if len(splits) != 1 or UNLABELLED in splits:
        return ""
    return splits.pop()


@functools.lru_cache(1024)
def split_value(cell: str) -> str:
    """The split that a table's cell gives. Empty where it gives none."""
    text = cell.casefold().removesuffix(".0")
    if words_in(text) == words_in(LEFT_OUT):
        return LEFT_OUT
    return _NUMBERS.get(text) or _SHORT.get(text) or exact_split(cell) or listed_split(cell)


def most_held_out(splits: Iterable[str]) -> str:
    found = set(splits)
    return next((split for split in ("test", "val", "train") if split in found), "")


class Found(NamedTuple):
    splits: list[str]  # Empty for a row that the columns say nothing about.
    columns: list[str]


def names_splits(name: str) -> bool:
    """Whether a column or a file is named for holding several splits."""
    words = words_in(name)
    return not _SPLIT_WORDS.isdisjoint(words) or "".join(words) in _SPLIT_COLUMNS


def flagged_split(name: str) -> str:
    """The split that a column such as `is_valid` marks."""
    words = [word for word in words_in(name) if word not in _FLAG_WORDS]
    return exact_split("".join(words).removeprefix("is"))


def table_splits(
    stated: Mapping[str, list[str]],
    others: Mapping[str, list[str]],
    labels: Sequence[str],
    spec: DataSpec,
    where: object,
) -> Found | None:
    """None where there are none, or the `stated` split column, if any, is read cell by cell."""
    if not spec.find_splits:
        return None
    if stated:
        return _from_flags(stated, where, named=True)
    return None if spec.split_column else found_splits(others, labels, where)


def found_splits(columns: Mapping[str, list[str]], labels: Sequence[str], where: object) -> Found | None:
    by_column = [_from_words(name, cells, labels, where) for name, cells in columns.items()]
    readings = [found for found in by_column if found]
    flags = _from_flags(columns, where, named=False)
    if not readings:
        return flags
    first = readings[0]
    for other in filter(None, [*readings[1:], flags]):
        pairs = set(zip(first.splits, other.splits, strict=True))
        if any(second and one != second for one, second in pairs):
            raise InputError(
                f"In {where}, the columns '{first.columns[0]}' and '{other.columns[0]}' give different splits. "
                "Name the one to use with --set data.split_column=NAME, or neither with data.split_column=none"
            )
    return first


def describe_columns(found: Found | None, spec: DataSpec) -> tuple[str, ...]:
    if found is None or spec.split_column:
        return ()
    return (f"The splits are read from the column {' and '.join(map(repr, found.columns))}.",)


def refuse_unread_columns(images: Images, where: object) -> None:
    """Before splits are cut: a column may be named for splits, and hold values that say nothing of which is which."""
    for at, name in enumerate(images.extra_columns):
        if not names_splits(name):
            continue
        values = {item.extra[at] for item in images.items}
        if 1 < len(values) <= MOST_VALUES:
            raise _unclear(name, values, where)


def _from_words(name: str, cells: list[str], labels: Sequence[str], where: object) -> Found | None:
    counts = Counter(cells)
    if not 1 < len(counts) <= MOST_VALUES or _renames_class(cells, labels):
        return None
    # Numbers are splits where they look like CelebA's, and not like folds of one size.
    numbered = names_splits(name) and counts.keys() == {"0", "1", "2"} and 2 * counts["0"] > len(cells)
    meant = {cell: split_value(cell) if numbered or words_in(cell) else "" for cell in counts}
    kinds = set(meant.values()) - {""}
    held_out = kinds & set(HELD_OUT)
    if all(meant.values()):
        if held_out and len(kinds) > 1:
            return Found([meant[cell] for cell in cells], [name])
        return None
    only_tests = all(exact_split(cell) == "test" for cell in counts if cell)
    if (held_out and "train" in kinds) or (kinds and names_splits(name)) or only_tests:
        raise _unclear(name, {cell for cell in counts if not meant[cell]}, where)
    return None


def _renames_class(cells: list[str], labels: Sequence[str]) -> bool:
    """As a column with freight_train and test_tube does."""
    plain = all(map(exact_split, set(cells)))
    return not plain and len(set(cells)) == len(set(labels)) == len(set(zip(cells, labels, strict=True)))


def _from_flags(columns: Mapping[str, list[str]], where: object, named: bool) -> Found | None:
    flags: dict[str, list[bool]] = {}
    names = []
    for name, cells in columns.items():
        split = flagged_split(name)
        if not split or not all(cell.casefold() in _FLAGS for cell in set(cells)):
            continue
        marks = [_FLAGS[cell.casefold()] for cell in cells]
        if not named and len(set(marks)) < 2:
            continue
        # `is_valid` may also say that an image is sound.
        if split in flags or (not named and split != "train" and 2 * sum(marks) > len(marks)):
            raise InputError(
                f"The column '{name}' of {where} may mark the {split} split, with {sum(marks):,} of {len(marks):,} "
                f"rows. If it does, add --set data.split_column={name}. {_PASS_OVER}"
            )
        flags[split] = marks
        names.append(name)
    if not flags:
        return None
    # Rows that are not for training must not train, and the test split alone never does.
    unmarked = "test" if "train" in flags else ""
    if flags.keys() >= {"train", "test"}:
        unmarked = LEFT_OUT if "val" in flags else "val"
    splits = [unmarked] * len(next(iter(flags.values())))
    for split in ("train", *HELD_OUT):
        for row, mark in enumerate(flags.get(split, ())):
            if mark:
                splits[row] = split
    return Found(splits, names)


def _unclear(name: str, values: set[str], where: object) -> InputError:
    shown = ", ".join(repr(value[:40]) for value in sorted(values)[:5])
    remedy = "write train, val, test or left out in every row"
    if all(map(exact_split, values)):
        remedy = f"add --set data.split_column={name}"
    return InputError(
        f"The column '{name}' of {where} seems to hold splits, but has {shown}, so test images might train. "
        f"If it holds splits, {remedy}. {_PASS_OVER}"
    )
