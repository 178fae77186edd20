"""The split that a folder's or a file's name stands for, as in seg_train, TestImages or val2017."""

import functools
import itertools
import re
from collections.abc import Iterable

from raydebias.data.listing import LEFT_OUT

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
