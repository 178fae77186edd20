"""The split that a folder's or a file's name stands for, as in seg_train, TestImages or val2017."""

import re

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
# In a column, as Waterbirds and SubpopBench number them.
SPLIT_VALUES = SPLIT_NAMES | {"0": "train", "1": "val", "2": "test"}
UNLABELLED = "unlabelled"
_WORDS = {
    **{
        f"{word}{end}": split
        for word, split in SPLIT_NAMES.items()
        for end in ("", "set", "data", "dataset", "dir", "images", "imgs")
    },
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
