"""What may tie images together, as a patient does, and which of those ties are ids, whose images stay in one split.

A tie is an id where it says so, or where it parts the images into many small sets. To keep a small set together costs
almost nothing where that guess is wrong, and to split a patient costs the whole result.
"""

import functools
import itertools
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from raydebias.config.sections import DataSpec, is_none
from raydebias.errors import InputError
from raydebias.images.decoding import dicom
from raydebias.images.decoding.framing import remembered
from raydebias.images.decoding.store import PictureStore
from raydebias.images.readers.split_names import HELD_OUT, split_in, words_in
from raydebias.images.splits import inseparable
from raydebias.images.table import Images, clean

_ID = "(id|uid|uuid|no|nr|num|number|code|key|idx|index|name)s?"
_PEOPLE = "patient|subject|subj|participant|person|individual|donor|volunteer|writer|signer"
_ALWAYS = f"{_PEOPLE}|lesion|specimen|slide|video"
_WITH_AN_ID = "pat|animal|user|case|study|series|instance|exam|scan|session|sequence|seq|clip|track|burst|wsi"
_ID_NAME = re.compile(f"(.*?(?P<always>{_ALWAYS})s?({_ID})?|.*?(?P<kind>{_WITH_AN_ID})u?id|groups?({_ID})?|pid|mrn)")
_CODE = re.compile(r"[A-Za-z]{1,2}[-_]?\d{1,6}")  # As P012.
_UNKNOWN = {"-", "-1", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "missing"}
_SEPARATOR = re.compile(r"[_\-. (]+")
MOST_LEVELS = 8
SMALL = 0.2  # The share of the images that a small set may hold.
# Starts a value that no output may show.
HIDDEN = "\t"
_DICOM_IDS = np.dtype([(tag, "U20") for tag in dicom.ID_TAGS])
MANY = 10
MANY_FOR_A_CLASS = 3  # With fewer, they may be the shortcut itself, such as a colour for each class.
# The share of the training images that a stated id may cost by standing in a held-out split too, and that a guess may.
MOST_LOST = {True: 0.5, False: 0.1}
_PASS_OVER = "If they are no ids, add --set data.group_column=none"


class Tie(NamedTuple):
    name: str  # By which data.group_column chooses it.
    about: str
    cells: list[str]  # For each image. Empty where it has none.
    stated: bool  # Its name, or its values, say that these are ids.
    is_column: bool = False

    @property
    def of_people(self) -> bool:
        return _kind(self.name) in _PEOPLE.split("|")

    def key(self, row: int) -> str:
        return _key(self.name, self.cells[row])


def _key(name: str, cell: str) -> str:
    """By which an id is known in other data. A bare number needs a name that says what it counts."""
    return f"{_kind(name)} {cell}" if cell.isdecimal() else cell


def has_digit(value: str) -> bool:
    return any(map(str.isdigit, value))


def is_code(value: str) -> bool:
    return bool(_CODE.fullmatch(value)) or (is_id_name(value) and has_digit(value))


def is_id_name(name: str) -> bool:
    return bool(_ID_NAME.fullmatch("".join(words_in(name))))


@functools.cache
def _kind(name: str) -> str:
    """The same for patient_id and Patient."""
    joined = "".join(words_in(name))
    match = _ID_NAME.fullmatch(joined)
    return (match and (match["always"] or match["kind"])) or joined


def known_id(cell: str) -> str:
    """Empty for an unknown one. pandas writes 12 as 12.0 in a table that has a gap, and not in the next."""
    if cell.casefold() in _UNKNOWN:
        return ""
    whole = cell.removesuffix(".0")
    return whole if whole.isdecimal() else clean(cell)


def in_tables(images: Images, named: str = "") -> Iterator[Tie]:
    """The columns, of which the user may have `named` one, and DICOM's tags."""
    for at, name in enumerate(images.extra_columns):
        cells = [known_id(item.extra[at]) for item in images.items]
        stated = is_id_name(name) or clean(name).casefold() == named
        yield Tie(name, f"a value of '{name}'", cells, stated, is_column=True)
    files = images.picture_files()
    rows = [row for row, file in enumerate(files) if dicom.is_dicom_file(file)]
    if not rows:
        return
    found = remembered(PictureStore("dicomids"), _DICOM_IDS, [files[row] for row in rows], dicom.id_digests, map)
    for at, tag in enumerate(dicom.ID_TAGS):
        by_row = {
            row: HIDDEN + digests[at] for row, digests in zip(rows, found, strict=True) if digests and digests[at]
        }
        if len(set(by_row.values())) != 1 or len(rows) == 1:  # An anonymiser may give all files one value.
            yield Tie(tag, f"DICOM's {tag}", [by_row.get(row, "") for row in range(len(files))], stated=True)


def in_folders(images: Images) -> Iterator[Tie]:
    """For each depth, from the top. A folder that is named for the image's class or split does not count."""
    places = [(file.parent, item.label) for file, item in zip(images.picture_files(), images.items, strict=False)]
    folders = {place: Path(os.path.normpath(place[0])).parts for place in set(places)}
    shared = len(os.path.commonprefix(list(folders.values())))  # noqa: RUF071 (of tuples, so whole folders)
    levels = {}
    for (folder, label), parts in folders.items():
        names = map(clean, parts[shared:])
        levels[folder, label] = [name for name in names if name != label and not split_in(name)]
    for level in range(max(map(len, levels.values()), default=0)):
        yield _of_paths("folder", ["".join(levels[place][level : level + 1]) for place in places])


def in_names(images: Images) -> Iterator[Tie]:
    """From short starts to long ones, as P012 and P012_left are of P012_left_3.png. Last comes a code elsewhere."""
    files = images.picture_files()
    labels = [item.label for item in images.items]
    starts = list(map(_starts, files))
    for level in range(min(max(map(len, starts), default=0), MOST_LEVELS)):
        yield _of_paths("prefix", _first_small([own[level:] for own in starts], labels))
    if any(starts):
        yield _of_paths("prefix", [next(filter(is_code, _SEPARATOR.split(file.stem)), "") for file in files])


def _first_small(starts: list[list[str]], labels: list[str]) -> list[str]:
    """Each name's shortest start that is no family of names, as IMG is. One data set may have several families."""
    sizes = Counter(start for own in starts for start in own)
    in_class = Counter(labels)

    def is_small(start: str, label: str) -> bool:
        return is_code(start) or sizes[start] <= min(SMALL * len(labels), in_class[label] / 2)

    small = [[start for start in own if is_small(start, label)] for own, label in zip(starts, labels, strict=True)]
    usual = median([sizes[start] for start in {own[0] for own in small if own}] or [0])
    large = max(10 * usual, SMALL * len(labels) / 4)
    return [next((start for start in own if sizes[start] <= large), own[-1]) if own else "" for own in small]


def _starts(file: Path) -> list[str]:
    stem = clean(file.stem)
    return [stem[: match.start()] for match in _SEPARATOR.finditer(stem) if match.end() < len(stem)]


def _of_paths(name: str, cells: list[str]) -> Tie:
    values = set(cells) - {""}
    about = "a folder's name" if name == "folder" else "a part of their file's name"
    return Tie(name, about, cells, stated=len(values) > 1 and all(map(is_id_name, values)))


def possible_ids(images: Images, named: str = "") -> list[set[str]]:
    """For each image, every key that could be an id of it. Whether one is, the data that first had it has shown."""
    keys: list[set[str]] = [set() for _ in images.items]
    for tie in in_tables(images, clean(named).casefold()):
        for row, own in enumerate(keys):
            own.add(tie.key(row))
    for own, item, file in zip(keys, images.items, images.picture_files(), strict=False):
        own.update(_path_keys(file, item.label))
    return [own - {""} for own in keys]


def _path_keys(file: Path, label: str) -> list[str]:
    folders = [part for part in map(clean, file.parent.parts[-MOST_LEVELS:]) if part != label]
    prefixes = (*_starts(file), *filter(is_code, _SEPARATOR.split(file.stem)))
    return [*(_key("folder", part) for part in folders), *(_key("prefix", part) for part in prefixes)]


def with_ids_like(new: Images, images: Images) -> Images:
    """A few more images get ids from where the data has its own: like-named columns, DICOM's tags, or paths.

    In a path, an id is a part that is written like one of the data's, but for its numbers.
    """
    groups = {key: item.group for item in images.items for key in item.ids}
    kinds = set(map(_kind, images.id_columns))
    has_tags = any(key.startswith(HIDDEN) for key in groups)
    ties = [tie for tie in in_tables(new) if (_kind(tie.name) in kinds if tie.is_column else has_tags)]
    ties.sort(key=lambda tie: _count(tie.cells))
    in_paths = [_path_keys(file, item.label) for item, file in zip(new.items, new.files, strict=True)]
    everywhere = set.intersection(*map(set, in_paths))  # As the folder that holds them all.
    shapes = set(map(_shape, groups))
    alike = [next((key for key in keys if _shape(key) in shapes and key not in everywhere), "") for keys in in_paths]
    by_path = Tie("path", "", alike, stated=False)
    if not _follows_class(by_path, new):
        ties.append(by_path)
    names = functools.reduce(_joined, ties, [""] * len(new))
    ids = [
        {tie.key(row) for tie in ties if tie.cells[row]} | (groups.keys() & keys) for row, keys in enumerate(in_paths)
    ]
    known = [next((groups[key] for key in sorted(own) if key in groups), "") for own in ids]
    # A new id of one kind may be written like one of the data's of another kind.
    renamed = {name: f"{name} at the new site" for name in set(groups.values())}
    renamed |= {name: group for name, group in zip(names, known, strict=True) if name and group}
    items = []
    for item, name, group, own in zip(new.items, names, known, ids, strict=True):
        items.append(item._replace(group=group or renamed.get(name, name), ids=tuple(sorted(own))))
    return replace(new, items=items)


def _shape(key: str) -> str:
    """A bare number keeps its length, which tells it from a date."""
    return re.sub(r"\d" if key.rpartition(" ")[2].isdecimal() else r"\d+", "0", key)


def with_ids(images: Images, spec: DataSpec, to_train: bool = True, resumed: bool = False) -> Images:
    """Each item gets its id. Doubts stop only a command that is about to cut splits."""
    named = clean(spec.group_column).casefold()
    ties = list(in_tables(images, named))
    # The audit looks for shortcuts among the other columns.
    of_ids = {tie.name for tie in ties if tie.is_column and tie.stated and not _follows_class(tie, images)}
    used: list[Tie] = []
    if not is_none(named):
        if not images.published:
            ties += _best_level(in_folders(images), images) + _best_level(in_names(images), images)
        used = [_named(ties, named)] if named else _chosen(ties, images, spec, to_train and not resumed)
    used.sort(key=lambda tie: _count(tie.cells))
    groups = functools.reduce(_joined, used, [""] * len(images.items))
    kept = [name not in of_ids for name in images.extra_columns]
    # Data that is scored may have one image of each patient, so there a model's own record says which ids count.
    possible = [set()] * len(groups) if to_train or is_none(named) else possible_ids(images, named)
    items = []
    for row, item in enumerate(images.items):
        ids = tuple(filter(None, (tie.key(row) for tie in used)))
        extra = tuple(itertools.compress(item.extra, kept))
        items.append(item._replace(group=groups[row], ids=ids, possible_ids=tuple(possible[row]), extra=extra))
    return replace(
        images,
        items=items,
        extra_columns=tuple(itertools.compress(images.extra_columns, kept)),
        id_columns=tuple(tie.name for tie in used if tie.is_column),
        notes=images.notes if named else images.notes + _describe(used, groups),
    )


def _best_level(levels: Iterator[Tie], images: Images) -> list[Tie]:
    """The coarsest that looks like ids, since the finer ones lie within it."""
    first = []
    for tie in levels:
        if not _follows_class(tie, images):
            if _says_so(tie, images) or (_repeats(tie.cells) and _is_fine(tie.cells, images)):
                return [tie]
            first.append(tie)
    return first[:1]


def _named(ties: list[Tie], name: str) -> Tie:
    found = next((tie for tie in ties if clean(tie.name).casefold() == name), None)
    if found is None:
        raise InputError(f"data.group_column: this data has no ids in '{name}'. {_PASS_OVER}")
    return found


def _chosen(ties: list[Tie], images: Images, spec: DataSpec, cuts_splits: bool) -> list[Tie]:
    ties = [tie for tie in ties if not _follows_class(tie, images)]

    def rank(tie: Tie) -> tuple[int, ...]:
        return tie.of_people, tie.stated, _says_so(tie, images), _keeps_to_classes(tie, images), not tie.is_column

    ties.sort(key=lambda tie: (rank(tie), _count(tie.cells)), reverse=True)
    used: list[Tie] = []
    groups = [""] * len(images.items)
    for tie in ties:
        joined = _joined(groups, tie)
        # Lesions that are numbered anew for each patient would join all patients.
        is_count = _count(joined) < min(_count(tie.cells), MANY) and any(each.of_people for each in used)
        if (is_count and not tie.of_people) or not _may_be_ids(tie, joined, images, is_first=not _repeats(groups)):
            continue
        doubt = _doubt(tie, joined, images, spec)
        if doubt and cuts_splits:
            raise InputError(doubt)
        if not doubt:
            used.append(tie)
            groups = joined
    return used


def _says_so(tie: Tie, images: Images) -> bool:
    """By its name, or by codes such as P012. A few codes in every class are grades or cameras."""
    values = set(tie.cells) - {""}
    are_codes = len(values) > 2 and all(map(is_code, values))
    return tie.stated or (are_codes and (len(values) >= MANY or _keeps_to_classes(tie, images)))


def _may_be_ids(tie: Tie, joined: list[str], images: Images, is_first: bool) -> bool:
    """`joined` are its sets together with those of the surer ties."""
    if _says_so(tie, images):
        return True
    values = set(tie.cells) - {""}
    if is_first and tie.name == "folder" and not tie.is_column and len(values) > 2 and all(map(has_digit, values)):
        return True
    if not _repeats(tie.cells) or not _is_fine(tie.cells, images) or not _is_fine(joined, images):
        return False
    covers = 2 * sum(size for size in _sizes(tie.cells) if size > 1) >= len(joined)
    parted = _shared(tie.cells, images, of_held_out=True)
    if _keeps_to_classes(tie, images):
        # Words in paths that the user's splits part are kinds, such as breeds.
        may_be_parted = parted < MOST_LOST[False] or tie.is_column or all(map(has_digit, values))
        return not parted or (covers and may_be_parted)
    # A site or a measurement repeats too: in fewer sets, seldom, or across the user's own splits.
    return is_first and covers and parted < MOST_LOST[False] and len(values) >= MANY * (1 + tie.is_column)


def _doubt(tie: Tie, joined: list[str], images: Images, spec: DataSpec) -> str:
    """Why the user must decide. Empty where the tie can simply be used."""
    example = next(filter(None, tie.cells), HIDDEN)
    about = tie.about if example.startswith(HIDDEN) else f"{tie.about}, such as '{example[:60]}',"
    lead = f"Images that share {about} may belong together, as those of one patient do"
    use = f"add --set 'data.group_column={tie.name}'"
    lost = _shared(tie.cells, images, of_held_out=False)
    if spec.overlap == "leave_out" and lost > MOST_LOST[tie.stated]:
        return (
            f"{lead}. Your own splits part them: {lost:.0%} of the training images share one with a held-out image. "
            f"{_PASS_OVER}. If they are, split the images anew, or {use} to leave those training images out. "
            "To train on them though it flatters the scores: "
            "--set data.overlap=keep"
        )
    if _repeats(joined) and _count(joined) < MANY and not any(item.split == "test" for item in images.items):
        return (
            f"{lead}. That makes only {_count(joined)} sets, so a test split would hold one or two. "
            f"To keep each in one split all the same, {use}. {_PASS_OVER}"
        )
    return ""


def _sizes(cells: list[str]) -> list[int]:
    return list(Counter(filter(None, cells)).values())


def _count(cells: list[str]) -> int:
    """Of the sets. An image with no id is one."""
    return len(_sizes(cells)) + cells.count("")


def _repeats(cells: list[str]) -> bool:
    return _count(cells) < len(cells)


def _is_fine(cells: list[str], images: Images) -> bool:
    """Whether these are many small sets."""
    sizes = _sizes(cells)
    classes = len({item.label for item in images.items})
    # So every image has a value, and each value one class.
    each_in_one = len(sizes) == len({(cell, item.label) for cell, item in zip(cells, images.items, strict=True)})
    fewest = max(MANY, classes + 1 if each_in_one else MANY_FOR_A_CLASS * classes)
    return len(sizes) >= fewest and max(sizes) <= SMALL * len(cells)


def _follows_class(tie: Tie, images: Images) -> bool:
    """Whether it is the class or the bias value under another name, as where people are to be recognised."""
    filled = {(cell, item.label, item.bias) for cell, item in zip(tie.cells, images.items, strict=True) if cell}
    return len(filled) == len({(label, bias) for _, label, bias in filled})


def _keeps_to_classes(tie: Tie, images: Images) -> bool:
    """Whether two images of one set are nearer to always sharing their class than to doing so by chance."""
    labels = [item.label for item in images.items]
    sizes = Counter(filter(None, tie.cells))
    parts = Counter(zip(tie.cells, labels, strict=True))
    alike = sum(size * (size - 1) / (sizes[cell] - 1) for (cell, _), size in parts.items() if sizes[cell] > 1)
    chance = sum((size / len(labels)) ** 2 for size in Counter(labels).values())
    tied = sum(size for size in sizes.values() if size > 1)
    return tied >= MANY and alike >= tied * (1 + chance) / 2


def _shared(cells: list[str], images: Images, of_held_out: bool) -> float:
    """The share of the training images, or of the held-out ones, whose id the others have too."""
    sides: dict[bool, list[str]] = {False: [], True: []}
    for cell, item in zip(cells, images.items, strict=True):
        sides[item.split in HELD_OUT].append(cell)
    others = set(sides[not of_held_out]) - {""}
    return sum(cell in others for cell in sides[of_held_out]) / max(len(sides[of_held_out]), 1)


def _joined(groups: list[str], tie: Tie) -> list[str]:
    """One id for the rows that either links. An id of `groups` is preferred."""
    if not any(groups):
        return tie.cells
    others = [cell and f"{cell} of {tie.name}" for cell in tie.cells]
    units = inseparable(groups, others).tolist()
    names: dict[int, str] = {}
    for column in (groups, others):
        for name, unit in sorted(zip(column, units, strict=True)):
            if name:
                names.setdefault(unit, name)
    return [names.get(unit, "") for unit in units]


def _describe(used: list[Tie], groups: list[str]) -> tuple[str, ...]:
    if not _repeats(groups):
        return ()
    shared = " or ".join(tie.about for tie in used if _repeats(tie.cells))
    return (
        f"Images that share {shared} stay in one split and fold ({len(_sizes(groups)):,} ids). "
        "To split them freely: --set data.group_column=none",
    )
