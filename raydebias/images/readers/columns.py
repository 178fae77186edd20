"""Which column of a table plays which role, and what makes a row or a label unusable."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from raydebias.config.sections import DataSpec, is_none
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import is_image
from raydebias.images.readers.split_names import split_in, split_value
from raydebias.images.table import Images, Item, clean, refuse

ROLES = ("path", "label", "split", "bias", "group")
# In order of preference, since a table with a file's name often has an id too. Spaces and underscores do not count.
_FILE_NAMES = ("path", "filepath", "imagepath", "imgpath", "filename", "imagefilename", "imgfilename", "file")
PATH_NAMES = (*_FILE_NAMES, "image", "img", "imagename", "imgname", "imageid", "imgid", "id")
# Only `label` is taken without being named: these mark a table as a label file.
LABEL_NAMES = ("label", "labels", "class", "classname", "classid", "category", "target", "choice")
_PUBLISHED = (
    {"path": "img_filename", "label": "y", "split": "split", "bias": "place"},
    {"path": "filename", "label": "y", "split": "split", "bias": "a"},
)
MAX_CLASSES = 10_000


def squeezed(name: str) -> str:
    return name.casefold().replace("_", "").replace(" ", "")


def published_names(header: Sequence[str]) -> dict[str, str]:
    """The roles' columns, if these are Waterbirds' or SubpopBench's."""
    names = {name.casefold() for name in header}
    return next((columns for columns in _PUBLISHED if names >= set(columns.values())), {})


def find_columns(header: Sequence[str], spec: DataSpec, where: object, labelled: bool, **usual: str) -> dict[str, int]:
    """Each role's position. `usual` replaces a role's default name. A missing label is left to the caller."""
    names = [clean(name).casefold() for name in header]
    spelled = {squeezed(name): name for name in reversed(names)}
    path_name = next((spelled[name] for name in PATH_NAMES if name in spelled), "path")
    defaults = {"path": path_name, "group": ""} | usual
    roles = ROLES if labelled else ("path",)
    found = {}
    faults = []
    for role in roles:
        given = spec.column(role)
        if role == "split" and is_none(spec.split_column):
            continue
        name = clean(given or defaults.get(role, role)).casefold()
        if name and names.count(name) > 1:
            faults.append(f"two columns are named '{name}'")
        elif name and name in names:
            found[role] = names.index(name)
        elif given or role == "path" or (role == "label" and faults):
            faults.append(missing_column(name, role))
    if faults:
        raise header_fault(where, ", and ".join(faults), header)
    return found


def missing_column(name: str, role: str) -> str:
    return f"no column is named '{name}'; name yours with --set data.{role}_column=NAME"


def header_fault(where: object, fault: str, header: Sequence[str]) -> InputError:
    listed = ", ".join(filter(None, header))[:200]
    words = [word for cell in header for word in cell.split()]
    causes = []
    if any(is_image(Path(word)) for word in words):
        causes.append("it has no header")
    if len(header) == 1 and len(words) > 1 and (causes or squeezed(words[0]) in PATH_NAMES):
        causes.append("its columns are parted by spaces")
    if causes:
        return InputError(
            f"{where} cannot be read: {', and '.join(causes)}. Its first row is: {listed}\n"
            "Save it with commas between the columns, under a header that names them, such as path,label."
        )
    return InputError(
        f"{where}: {fault}. The first row must be the header, with no title above it, and it has: {listed}"
    )


def one_hot_labels(
    header: Sequence[str], columns: dict[int, list[str]], lines: Sequence[int], where: object
) -> tuple[list[str], list[int]]:
    """For a table with no label column: the name of each row's column that holds a 1, and those columns."""
    flags = {}
    for at, cells in columns.items():
        marks_a_split = split_in(header[at]) and squeezed(header[at]).startswith("is")
        if set(cells) <= {"0", "1", "0.0", "1.0"} and not marks_a_split:
            flags[at] = cells
    other = any(squeezed(header[at]) in LABEL_NAMES for at in columns)
    if len(flags) < 2 or other:
        raise header_fault(where, missing_column("label", "label"), header)
    labels = []
    for line, row in zip(lines, zip(*flags.values(), strict=True), strict=True):
        names = [clean(header[at]) for at, cell in zip(flags, row, strict=True) if cell[0] == "1"]
        if len(names) > 1:
            raise InputError(
                f"{where}:{line} has several labels ({', '.join(names[:5])}), and an image can have one class. "
                "To learn one column's 0 and 1, add --set data.label_column=NAME"
            )
        labels.append(names[0] if names else "")
    return labels, list(flags)


def several_labels(label: str) -> str:
    return f"several labels, {label[:60]}; an image can have one class"


def row_fault(label: str, split: str | None) -> str | None:
    """`split` is None where there is no such column."""
    if not label.isprintable() and any(unicodedata.category(character) == "Cc" for character in label):
        return f"the label {label!r} holds a control character"
    if label.startswith("[") and label.endswith("]") and re.search(r"(', '|^\[\d+, \d+[,\]])", label):
        return several_labels(label)
    if label in ("#N/A", "#REF!", "#VALUE!", "#NAME?"):
        return f"the label is the spreadsheet error {label}; fill it in or leave it blank"
    if split is not None and not split_value(split):
        return f"the split is '{split}', not train, val or test"
    return None


def only_labelled(images: Images, spec: DataSpec) -> Images:
    by_split = defaultdict(set)
    for item in images.items:
        by_split[item.split or "train"].add(item.label)
    distinct_names(set().union(*by_split.values()) - {""}, "labels")
    trained = by_split.pop("train", set()) - {""}
    notes = []
    # A competition's test split has blank labels, or one that stands for none, such as -1 or `unknown`.
    hidden = [split for split, labels in by_split.items() if trained and not labels & trained]
    for split in hidden:
        if by_split[split] == {""}:
            lack = "no labels"
        else:
            lack = f"no label that training has ({', '.join(sorted(by_split[split])[:3])})"
        notes.append(f"The {split} split has {lack}, so it is left out.")
    blank = [item for item in images.items if not item.label and item.split not in hidden]
    if blank and not spec.skip_unlabelled:
        first = _place(blank[0])
        raise InputError(
            f"{spec.source} has blank labels, {len(blank):,} in all. The first is {first}: no label. "
            "Fill them in, or leave them out with --set data.skip_unlabelled=true"
        )
    if blank:
        notes.append(f"{len(blank):,} rows have no label, and are left out.")
    if not notes:
        return images
    return images.keeping([bool(item.label) and item.split not in hidden for item in images.items]).with_notes(*notes)


def _place(item: Item) -> str:
    return f"line {item.line}" if item.line else item.name


def refuse_many_classes(labels: Sequence[str], what: str) -> None:
    count = len(set(labels) - {""})
    if len(labels) >= 10 and count > 0.9 * len(labels):
        raise InputError(
            f"{what} has {count:,} different labels for {len(labels):,} images, so those look like ids. "
            "Name the column of classes with --set data.label_column=NAME, or give a folder for each class."
        )
    if count > MAX_CLASSES:
        raise InputError(
            f"{what} has {count:,} classes, and the limit is {MAX_CLASSES:,}. Merge the rare ones or leave them out, "
            "or name another column with --set data.label_column=NAME."
        )


def refuse_joined_labels(images: Images, where: object) -> None:
    labels = {item.label for item in images.items}
    joined = _joined_by_bars(labels) | _made_of_classes(labels, r"[,;+&/]")
    spaced = _made_of_classes(labels, " ")
    if len(spaced) >= max(3, len(labels) / 4):  # A few are names, as `sea lion` is beside `sea` and `lion`.
        joined |= spaced
    items = (item for item in images.items if item.label in joined)
    faults = (f"{_place(item)}: {several_labels(item.label)}" for item in items)
    advice = "Give each image one label, or leave these out. If such a label is one class, name it another way."
    refuse(f"{where} has rows that cannot be used:", faults, advice)


def _made_of_classes(labels: set[str], separator: str) -> set[str]:
    """A class's own name may hold the separator, so each part must be a class too."""
    joined = set()
    for label in labels:
        names = {part.strip() for part in re.split(separator, label)} - {""}
        if len(names) > 1 and names <= labels:
            joined.add(label)
    return joined


def _joined_by_bars(labels: set[str]) -> set[str]:
    """None where the bars part the levels of a hierarchy: all labels have as many, and no name is on two levels."""
    depths = set()
    levels = defaultdict(set)  # By name.
    for label in labels - {""}:
        names = label.split("|")
        depths.add(len(names))
        for level, name in enumerate(names):
            levels[name.strip()].add(level)
    if len(depths) == 1 and all(len(found) == 1 for found in levels.values()):
        return set()
    return {label for label in labels if "|" in label.strip("|")}


def with_sites(images: Images, spec: DataSpec) -> Images:
    if not spec.site_column:
        return images
    wanted = clean(spec.site_column).casefold()
    names = [clean(name).casefold() for name in images.extra_columns]
    if wanted in names:
        sites = [clean(item.extra[names.index(wanted)]) for item in images.items]
    elif wanted == clean(spec.bias_column or "bias").casefold() and any(item.bias for item in images.items):
        sites = [item.bias for item in images.items]
    else:
        has = f"Its other columns are: {', '.join(images.extra_columns)[:200]}." if names else ""
        raise InputError(
            f"data.site_column: {spec.source} has no column '{spec.site_column}'. {has} "
            "For folders such as <site>/<class>/, use --set data.layout=site_folders instead."
        )
    distinct_names(filter(None, sites), "sites")
    return images.with_column("site", sites)


def with_classes(images: Images, classes: list[str] | None = None) -> Images:
    """With the classes, unless they are given, and the bias values that the images have."""
    classes = classes or distinct_names((item.label for item in images.items), "labels")
    values = distinct_names((item.bias for item in images.items if item.bias), "bias values")
    return replace(images, classes=classes, bias_values=values)


def distinct_names(values: Iterable[str], what: str) -> list[str]:
    """The distinct values in a fixed order, numbers by size."""
    names = sorted(set(values), key=_numbers_first)
    alike = defaultdict(list)
    for name in names:
        alike[_look(name)].append(name)
    slips = (" and ".join(map(repr, same)) for same in alike.values() if len(same) > 1)
    refuse(f"These {what} may be the same or not:", slips, "Spell them alike, or name them apart.")
    return names


def _numbers_first(name: str) -> tuple[int, int, str]:
    return (0, len(name), name) if name.isdecimal() else (1, 0, name)


def _look(name: str) -> str:
    """What is left of a name without its case, spacing and Unicode form."""
    if len(name) == 1:  # Single letters in both cases are classes of handwriting, not slips.
        return name
    characters = unicodedata.normalize("NFKC", name)
    visible = "".join(each for each in characters if not each.isspace() and unicodedata.category(each) != "Cf")
    return visible.casefold().removesuffix(".0")
