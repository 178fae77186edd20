"""Columns of ids, such as patients, whose images must stay in one split."""

import re
from collections import Counter
from dataclasses import replace

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Listing, clean
from raydebias.data.readers.split_names import words_in
from raydebias.data.splitting import inseparable

_PEOPLE = "patient|pat|subject|subj|participant|person|individual|identity|donor|animal|user|writer|signer"
_OCCASIONS = (
    "lesion|case|study|studyinstance|series|seriesinstance|exam|scan|slide|wsi|specimen|sample|"
    "video|clip|sequence|seq|track|burst|session|visit|plant|scene"
)
_ID = "id|ids|uid|uuid|no|nr|num|number|code|key|idx|index|name"
# Other occasions may be a kind or a count, as `plant_name`, `scene_id` and `visit_no` often are.
_SURE_OCCASIONS = "(lesion|specimen|slide|wsi|video|clip|burst|track|instance)(ids?|uu?id)|(slide|wsi|video|clip)name"
# Their ids name a kind of image, which the audit should weigh as a shortcut.
_KINDS = re.compile(
    "class|label|categor|target|species|breed|type|attr|bias|domain|env|source|site|hospital|cent(er|re)|"
    "camera|device|scanner|background|place|colou?r|style|fold|split"
)
_UNKNOWN = {"-", "-1", "?", "na", "n/a", "#n/a", "nan", "none", "null", "unknown", "missing"}
PERSON, OCCASION, LIKELY_PERSON, LIKELY_OCCASION, POSSIBLE = range(5)
FEWEST_IDS = 3
# A column such as `group` may instead hold a value for each pair of class and background.
FEWEST_POSSIBLE_IDS = 10
SMALL_GROUP = 30


def with_ids(listing: Listing, spec: DataSpec) -> Listing:
    """Each item gets its id. The columns of ids leave the others, among which the audit looks for shortcuts."""
    ranks = {}
    cells = {}
    for at, name in enumerate(listing.extra_columns):
        rank = _rank(name)
        if rank is not None:
            ranks[at] = rank
            cells[at] = [known_id(item.extra[at]) for item in listing.items]
    found = [at for at in ranks if _holds_ids(cells[at], ranks[at], listing)]
    if spec.column("group"):
        listing = replace(listing, items=[item._replace(group=known_id(item.group)) for item in listing.items])
    elif not spec.group_column:
        repeating = [at for at in found if _repeats(cells[at])]
        if any(ranks[at] == PERSON and all(cells[at]) for at in found if at not in repeating):
            # Each person has one image, so a visit that many images share is only a count.
            counts = [at for at in repeating if ranks[at] == LIKELY_OCCASION and _is_large(cells[at])]
            repeating = [at for at in repeating if at not in counts]
        repeating.sort(key=lambda at: (ranks[at], len(set(cells[at]))))
        listing = _grouped(listing, {listing.extra_columns[at]: cells[at] for at in repeating})
    named = clean(spec.column("group")).casefold()
    found += [at for at, name in enumerate(listing.extra_columns) if clean(name).casefold() == named]
    return _without_columns(listing, found) if found else listing


def is_id_name(name: str) -> bool:
    return _rank(name) is not None


def _rank(name: str) -> int | None:
    """How surely a column's name stands for ids. None where it does not."""
    words = words_in(name)
    joined = "".join(words)
    if re.fullmatch(f"{_PEOPLE}|.*animal(name|code)", joined) and joined not in ("patient", "participant"):
        return LIKELY_PERSON
    if re.fullmatch(f".*({_PEOPLE})({_ID})|patient|participant|pid|mrn", joined):
        return PERSON
    if re.fullmatch(f".*({_SURE_OCCASIONS})", joined):
        return OCCASION
    if re.fullmatch(f"{_OCCASIONS}|.*({_OCCASIONS})({_ID})", joined):
        return LIKELY_OCCASION
    if re.fullmatch(f"groups?({_ID})?", joined):
        return POSSIBLE
    if words[-1:] in (["id"], ["uid"], ["uuid"]) and not _KINDS.search(joined):
        return POSSIBLE
    return None


def known_id(cell: str) -> str:
    """Empty for an unknown one. pandas writes 12 as 12.0 in a table that has a gap, and not in the next."""
    if cell.casefold() in _UNKNOWN:
        return ""
    whole = cell.removesuffix(".0")
    return whole if whole.isdecimal() else clean(cell)


def _repeats(cells: list[str]) -> bool:
    filled = [cell for cell in cells if cell]
    return len(set(filled)) < len(filled)


def _holds_ids(cells: list[str], rank: int, listing: Listing) -> bool:
    filled = [(cell, item) for cell, item in zip(cells, listing.items, strict=True) if cell]
    count = len({cell for cell, _ in filled})
    classes = len({item.label for _, item in filled})
    in_one_class = count == len({(cell, item.label) for cell, item in filled})
    if in_one_class and count == classes:
        return False  # The class under another name, as where people are to be recognised.
    if rank in (PERSON, OCCASION):
        return count >= FEWEST_IDS
    if count < FEWEST_POSSIBLE_IDS:
        return False
    pairs = len({(item.label, item.bias) for _, item in filled})
    if pairs == len({(cell, item.label, item.bias) for cell, item in filled}):
        return False  # It follows from the class and the bias, as a crop does from its disease.
    held_out = {cell for cell, item in filled if item.split in ("val", "test")}
    training = [cell for cell, item in filled if item.split not in ("val", "test")]
    if 2 * sum(cell in held_out for cell in training) > len(training):
        return False  # The user's own splits pay it no heed.
    if rank != POSSIBLE or not in_one_class:
        return True
    return count > pairs and (count > classes * max(classes, 4) or len(filled) <= SMALL_GROUP * count)


def _grouped(listing: Listing, columns: dict[str, list[str]]) -> Listing:
    """`columns` come with the surest first."""
    if not columns:
        return listing
    first, *others = columns
    used = [first]
    groups = columns[first]
    for name in others:
        named_ids = [f"{name} {cell}" if cell else "" for cell in columns[name]]
        joined = _joined(groups, named_ids)
        # Lesions or visits that are numbered anew for each patient would join all patients.
        if joined != groups and (_largest(joined) <= _largest(groups) or not _is_large(joined)):
            used.append(name)
            groups = joined
    items = [item._replace(group=group) for item, group in zip(listing.items, groups, strict=True)]
    return replace(listing, items=items, id_columns=tuple(used))


def _joined(groups: list[str], others: list[str]) -> list[str]:
    """One id for the rows that either column links. An id of `groups` is preferred."""
    units = inseparable(groups, others)
    names: dict[int, str] = {}
    for column in (groups, others):
        for name, unit in sorted(zip(column, units.tolist(), strict=True)):
            if name:
                names.setdefault(unit, name)
    return [names.get(unit, "") for unit in units.tolist()]


def _largest(groups: list[str]) -> int:
    return max(Counter(filter(None, groups)).values())


def _is_large(groups: list[str]) -> bool:
    return _largest(groups) > len(groups) / 10


def _without_columns(listing: Listing, dropped: list[int]) -> Listing:
    kept = [at for at in range(len(listing.extra_columns)) if at not in dropped]

    def of_kept(cells: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(cells[at] for at in kept)

    items = [item._replace(extra=of_kept(item.extra)) for item in listing.items]
    return replace(listing, items=items, extra_columns=of_kept(listing.extra_columns))
