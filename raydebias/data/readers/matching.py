"""Finds the files that a label file means, where its paths are not quite theirs."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from raydebias.data.listing import refuse
from raydebias.data.pictures import image_files, images_among
from raydebias.data.readers.split_names import split_in
from raydebias.progress import Meter

_UPLOAD_PREFIX = re.compile(r"[0-9a-f]{8}-")  # Label Studio puts one before the name of each file that it is given.


def folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class FileMatcher:
    """Paths start from `base`. Failing that, a file of that name or id is sought below `root`."""

    def __init__(self, base: Path, root: Path, with_dicom: bool) -> None:
        self.base = base
        self.root = root
        self.with_dicom = with_dicom
        self.notes: tuple[str, ...] = ()

    @cached_property
    def _index(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        files = image_files(self.root, tolerant=True)
        for path in files:
            index[folded(path.name)].append(path)
        for path in images_among(files, self.with_dicom):
            if path.suffix:
                index[folded(path.stem)].append(path)
        return index

    @cached_property
    def _folders(self) -> list[Path]:
        return [path for path in self.root.iterdir() if path.is_dir()]

    def direct(self, name: str) -> Path:
        return self.base / (Path(name).expanduser() if name.startswith("~/") else name)

    def knows(self, name: str) -> bool:
        return os.path.isfile(self.direct(name)) or self._file_name(name) in self._index  # noqa: PTH113

    def _file_name(self, name: str) -> str:
        last = folded(name.rpartition("/")[2])
        if last in self._index or not _UPLOAD_PREFIX.match(last) or last.partition("-")[2] not in self._index:
            return last
        self.notes = ("The prefix of eight digits that an upload put before each file's name is passed over.",)
        return last.partition("-")[2]

    def match(self, names: Sequence[str], splits: Sequence[str], named: str) -> list[Path]:
        """`named` is the split in the table's name. A file not found keeps its direct path, for decoding to report."""
        files = []
        missing = []
        meter = Meter("Finding images", len(names), quiet_seconds=2)
        for row, name in enumerate(names):
            files.append(self.direct(name))
            if not os.path.isfile(files[row]):  # noqa: PTH113 (never raises)
                missing.append(row)
            meter.add(1)
        if not missing:
            return files
        ambiguous = []
        uses = Counter(map(self._file_name, set(names)))
        # Where most paths are right, a missing cat/1.jpg must not become dog/1.jpg.
        elsewhere = 2 * len(missing) > len(files)
        for row in missing:
            found = self._candidates(names[row], splits[row], named, elsewhere, uses)
            if len(found) == 1:
                files[row] = found[0]
            elif found:
                choices = " or ".join(str(path.relative_to(self.root)) for path in found[:3])
                ambiguous.append(f"{names[row]}: {choices}")
        advice = "Say where the paths start with --set data.image_folder=FOLDER, or write them in full."
        refuse(f"These names fit several files in {self.root}:", ambiguous, advice)
        return files

    def _candidates(self, name: str, stated: str, named: str, elsewhere: bool, uses: Counter[str]) -> list[Path]:
        *folders, last = [part for part in folded(name).split("/") if part != "."] or [""]
        last = self._file_name(last)
        found = self._index.get(last, [])
        intended = folded(os.path.normpath(self.direct(name).parent))
        in_place = [path for path in found if folded(str(path.parent)) == intended]
        if in_place or not elsewhere:
            return in_place
        own = {path: list(map(folded, path.relative_to(self.root).parts[:-1])) for path in found}
        if uses[last] > 1:  # Several rows have this name, so its folder must agree too.
            fitting = [path for path in found if folders[-1:] == own[path][-1:]]
        else:
            fitting = [path for path in found if _end_alike(folders, own[path])]
        if fitting or uses[last] != 1:
            found = fitting
        places = {path: split_in("/".join(own[path])) for path in found}
        # Where the test images have a folder, a test id is never a training image's.
        if not stated and named == "test" and any(split_in(path.name) == "test" for path in self._folders):
            found = [path for path in found if places[path] != "train"]
        split = stated or named
        in_split = [path for path in found if split and places[path] == split]
        return in_split or found


def _end_alike(folders: list[str], others: list[str]) -> bool:
    """One path ends with the other, as with another machine's prefix, or a folder more or less."""
    return all(one == other for one, other in zip(reversed(folders), reversed(others), strict=False))
