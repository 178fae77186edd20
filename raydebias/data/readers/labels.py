"""What holds for the labels of every layout: blank ones, splits that have none, ids and look-alikes."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Listing, refuse
from raydebias.errors import InputError


def only_labelled(listing: Listing, spec: DataSpec) -> Listing:
    by_split = defaultdict(set)
    for item in listing.items:
        by_split[item.split or "train"].add(item.label)
    distinct_names(set().union(*by_split.values()) - {""}, "labels")
    trained, notes = by_split.pop("train", {""}) - {""}, []
    # A competition's test split has blank labels, or one that stands for none, such as -1 or `unknown`.
    hidden = [split for split, labels in by_split.items() if trained and not labels & trained]
    for split in hidden:
        lack = (
            "no labels"
            if by_split[split] == {""}
            else f"no label that training has ({', '.join(sorted(by_split[split])[:3])})"
        )
        notes.append(f"The {split} split has {lack}, so it is left out.")
    blank = [item for item in listing.items if not item.label and item.split not in hidden]
    if blank and not spec.skip_unlabelled:
        first = f"line {blank[0].line}" if blank[0].line else blank[0].name
        raise InputError(
            f"{spec.source} has blank labels, {len(blank):,} in all. The first is {first}: no label. "
            "Fill them in, or leave them out with --set data.skip_unlabelled=true"
        )
    notes += [f"{len(blank):,} rows have no label, and are left out."] * bool(blank)
    if not notes:
        return listing
    kept = listing.where([bool(item.label) and item.split not in hidden for item in listing.items])
    return replace(kept, notes=(*listing.notes, *notes))


def refuse_ids(labels: Sequence[str], what: str) -> None:
    if len(labels) >= 10 and (count := len(set(labels))) > 0.9 * len(labels):
        raise InputError(
            f"{what} has {count:,} different labels for {len(labels):,} images, so those look like ids. "
            "Name the column of classes with --set data.label_column=NAME, or give a folder for each class."
        )


def distinct_names(values: Iterable[str], what: str) -> list[str]:
    """The distinct values in a fixed order, numbers by size."""
    names = sorted(set(values), key=lambda name: (0, len(name), name) if name.isdecimal() else (1, 0, name))
    alike = defaultdict(list)
    for name in names:
        visible = (
            c for c in unicodedata.normalize("NFKC", name) if not c.isspace() and unicodedata.category(c) != "Cf"
        )
        # Single letters in both cases are classes of handwriting, not slips.
        alike[name if len(name) == 1 else "".join(visible).casefold().removesuffix(".0")].append(name)
    slips = (" and ".join(map(repr, same)) for same in alike.values() if len(same) > 1)
    refuse(f"These {what} may be the same or not:", slips, "Spell them alike, or name them apart.")
    return names
