"""Which column of a table plays which role, and what makes a row unusable."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from raydebias.config.sections import DataSpec, is_none
from raydebias.data.listing import clean
from raydebias.data.pictures import is_image
from raydebias.data.readers.split_names import split_in, split_value
from raydebias.errors import InputError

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
