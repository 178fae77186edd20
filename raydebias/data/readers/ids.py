"""Which ties are ids, whose images stay in one split. One that may be is used or refused, and never dropped.

A tie is an id where it says so, or where it parts the images into many small sets. To keep a small set together costs
almost nothing where that guess is wrong, and to split a patient costs the whole result.
"""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from raydebias.config.sections import DataSpec, is_none
from raydebias.data.listing import Images, clean
from raydebias.data.readers.split_names import HELD_OUT
from raydebias.data.readers.ties import (
    HIDDEN,
    SMALL,
    Tie,
    has_digit,
    in_folders,
    in_names,
    in_tables,
    is_code,
    possible_ids,
)
from raydebias.data.splitting import inseparable
from raydebias.errors import InputError

MANY = 10
MANY_FOR_A_CLASS = 3  # With fewer, they may be the shortcut itself, such as a colour for each class.
# The share of the training images that a stated id may cost by standing in a held-out split too, and that a guess may.
MOST_LOST = {True: 0.5, False: 0.1}
_PASS_OVER = "If they are no ids, add --set data.group_column=none"


def with_ids(listing: Images, spec: DataSpec, to_train: bool = True, resumed: bool = False) -> Images:
    """Each item gets its id. Doubts stop only a command that is about to cut splits."""
    named = clean(spec.group_column).casefold()
    ties = list(in_tables(listing, named))
    # The audit looks for shortcuts among the other columns.
    of_ids = {tie.name for tie in ties if tie.is_column and tie.stated and not _follows_class(tie, listing)}
    used: list[Tie] = []
    if not is_none(named):
        if not listing.published:
            ties += _best_level(in_folders(listing), listing) + _best_level(in_names(listing), listing)
        used = [_named(ties, named)] if named else _chosen(ties, listing, spec, to_train and not resumed)
    used.sort(key=lambda tie: _count(tie.cells))
    groups = functools.reduce(_joined, used, [""] * len(listing.items))
    kept = [name not in of_ids for name in listing.extra_columns]
    # Data that is scored may have one image of each patient, so there a model's own record says which ids count.
    possible = [] if to_train or is_none(named) else possible_ids(listing, named)
    items = []
    for row, item in enumerate(listing.items):
        ids = tuple(possible[row] if possible else filter(None, (tie.key(row) for tie in used)))
        items.append(item._replace(group=groups[row], ids=ids, extra=tuple(itertools.compress(item.extra, kept))))
    return replace(
        listing,
        items=items,
        extra_columns=tuple(itertools.compress(listing.extra_columns, kept)),
        id_columns=tuple(tie.name for tie in used if tie.is_column),
        notes=listing.notes if named else listing.notes + _describe(used, groups),
    )


def _best_level(levels: Iterator[Tie], listing: Images) -> list[Tie]:
    """The coarsest that looks like ids, since the finer ones lie within it."""
    first = []
    for tie in levels:
        if not _follows_class(tie, listing):
            if _says_so(tie, listing) or (_repeats(tie.cells) and _is_fine(tie.cells, listing)):
                return [tie]
            first.append(tie)
    return first[:1]


def _named(ties: list[Tie], name: str) -> Tie:
    found = next((tie for tie in ties if clean(tie.name).casefold() == name), None)
    if found is None:
        raise InputError(f"data.group_column: this data has no ids in '{name}'. {_PASS_OVER}")
    return found


def _chosen(ties: list[Tie], listing: Images, spec: DataSpec, cuts_splits: bool) -> list[Tie]:
    ties = [tie for tie in ties if not _follows_class(tie, listing)]

    def rank(tie: Tie) -> tuple[int, ...]:
        return tie.of_people, tie.stated, _says_so(tie, listing), _keeps_to_classes(tie, listing), not tie.is_column

    ties.sort(key=lambda tie: (rank(tie), _count(tie.cells)), reverse=True)
    used: list[Tie] = []
    groups = [""] * len(listing.items)
    for tie in ties:
        joined = _joined(groups, tie)
        # Lesions that are numbered anew for each patient would join all patients.
        is_count = _count(joined) < min(_count(tie.cells), MANY) and any(each.of_people for each in used)
        if (is_count and not tie.of_people) or not _may_be_ids(tie, joined, listing, is_first=not _repeats(groups)):
            continue
        doubt = _doubt(tie, joined, listing, spec)
        if doubt and cuts_splits:
            raise InputError(doubt)
        if not doubt:
            used.append(tie)
            groups = joined
    return used


def _says_so(tie: Tie, listing: Images) -> bool:
    """By its name, or by codes such as P012. A few codes in every class are grades or cameras."""
    values = set(tie.cells) - {""}
    are_codes = len(values) > 2 and all(map(is_code, values))
    return tie.stated or (are_codes and (len(values) >= MANY or _keeps_to_classes(tie, listing)))


def _may_be_ids(tie: Tie, joined: list[str], listing: Images, is_first: bool) -> bool:
    """`joined` are its sets together with those of the surer ties."""
    if _says_so(tie, listing):
        return True
    values = set(tie.cells) - {""}
    if is_first and tie.name == "folder" and not tie.is_column and len(values) > 2 and all(map(has_digit, values)):
        return True
    if not _repeats(tie.cells) or not _is_fine(tie.cells, listing) or not _is_fine(joined, listing):
        return False
    covers = 2 * sum(size for size in _sizes(tie.cells) if size > 1) >= len(joined)
    parted = _shared(tie.cells, listing, of_held_out=True)
    if _keeps_to_classes(tie, listing):
        # Words in paths that the user's splits part are kinds, such as breeds.
        may_be_parted = parted < MOST_LOST[False] or tie.is_column or all(map(has_digit, values))
        return not parted or (covers and may_be_parted)
    # A site or a measurement repeats too: in fewer sets, seldom, or across the user's own splits.
    return is_first and covers and parted < MOST_LOST[False] and len(values) >= MANY * (1 + tie.is_column)


def _doubt(tie: Tie, joined: list[str], listing: Images, spec: DataSpec) -> str:
    """Why the user must decide. Empty where the tie can simply be used."""
    example = next(filter(None, tie.cells), HIDDEN)
    about = tie.about if example.startswith(HIDDEN) else f"{tie.about}, such as '{example[:60]}',"
    lead = f"Images that share {about} may belong together, as those of one patient do"
    use = f"add --set 'data.group_column={tie.name}'"
    lost = _shared(tie.cells, listing, of_held_out=False)
    if spec.overlap == "leave_out" and lost > MOST_LOST[tie.stated]:
        return (
            f"{lead}. Your own splits part them: {lost:.0%} of the training images share one with a held-out image. "
            f"{_PASS_OVER}. If they are, split the images anew, or {use} to leave those training images out. "
            "To train on them though it flatters the scores: "
            "--set data.overlap=keep"
        )
    if _repeats(joined) and _count(joined) < MANY and not any(item.split == "test" for item in listing.items):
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


def _is_fine(cells: list[str], listing: Images) -> bool:
    """Whether these are many small sets."""
    sizes = _sizes(cells)
    classes = len({item.label for item in listing.items})
    # So every image has a value, and each value one class.
    each_in_one = len(sizes) == len({(cell, item.label) for cell, item in zip(cells, listing.items, strict=True)})
    fewest = max(MANY, classes + 1 if each_in_one else MANY_FOR_A_CLASS * classes)
    return len(sizes) >= fewest and max(sizes) <= SMALL * len(cells)


def _follows_class(tie: Tie, listing: Images) -> bool:
    """Whether it is the class or the bias value under another name, as where people are to be recognised."""
    filled = {(cell, item.label, item.bias) for cell, item in zip(tie.cells, listing.items, strict=True) if cell}
    return len(filled) == len({(label, bias) for _, label, bias in filled})


def _keeps_to_classes(tie: Tie, listing: Images) -> bool:
    """Whether two images of one set are nearer to always sharing their class than to doing so by chance."""
    labels = [item.label for item in listing.items]
    sizes = Counter(filter(None, tie.cells))
    parts = Counter(zip(tie.cells, labels, strict=True))
    alike = sum(size * (size - 1) / (sizes[cell] - 1) for (cell, _), size in parts.items() if sizes[cell] > 1)
    chance = sum((size / len(labels)) ** 2 for size in Counter(labels).values())
    tied = sum(size for size in sizes.values() if size > 1)
    return tied >= MANY and alike >= tied * (1 + chance) / 2


def _shared(cells: list[str], listing: Images, of_held_out: bool) -> float:
    """The share of the training images, or of the held-out ones, whose id the others have too."""
    sides: dict[bool, list[str]] = {False: [], True: []}
    for cell, item in zip(cells, listing.items, strict=True):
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
