"""A space as the user wrote it: a file or a shipped name, with `--set` and `--data` applied."""

import copy
import filecmp
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from raydebias.config import yamltext
from raydebias.config.ranges import Tree, flatten
from raydebias.config.sections import is_none
from raydebias.config.yamltext import KeyPath
from raydebias.errors import InputError, suggest

Overrides = Mapping[str, Any] | Iterable[str]
GENERATED = ("colored-digits", "colored-mnist", "corrupted-cifar10")
BENCHMARKS = (*GENERATED, "bar", "waterbirds", "bffhq", "pacs")
PATH_KEYS = ("data.source", "data.root", "data.image_folder", "data.corrections", "data.split_file")


def shipped_spaces() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel holds them inside the package, a checkout beside it.
    folder = next(path for base in (package, package.parent) if (path := base / "search_spaces").is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_space(space: str | os.PathLike[str]) -> Path:
    path, shipped = Path(space).expanduser(), shipped_spaces()
    if path.exists() and not path.is_dir():
        return path
    if path.stem in shipped and path.as_posix() in (path.stem, f"search_spaces/{path.stem}.yaml"):
        return shipped[path.stem]
    raise InputError(f"No space file or shipped space is named '{space}'. {suggest(path.stem, shipped)}")


def _is_shipped(path: Path) -> bool:
    shipped = shipped_spaces().get(path.stem)
    return shipped is not None and filecmp.cmp(path, shipped, shallow=False)


def missing_source(source: str) -> str:
    return f"{source} does not exist, and is no benchmark. {suggest(Path(source).name, BENCHMARKS)}"


def absolute(path: str | os.PathLike[str], folder: Path) -> str:
    return os.path.normpath(folder.absolute() / os.path.expanduser(path))  # noqa: PTH111 (never raises)


def assign(tree: Tree, key: str, value: Any) -> KeyPath:
    """Replace what stands at a dotted key, and return its path. A `train.*` key wins over methods' own."""
    section, _, rest = key.partition(".")
    parts = [section, rest] if section == "matrix" and rest else key.split(".")
    methods = tree.get("methods")
    if section == "methods" and isinstance(methods, dict):
        # A label may hold dots, as in `gamma_0.7`.
        for label in sorted(methods, key=len):
            if f"{rest}.".startswith(f"{label}."):
                parts = [section, label, *filter(None, rest[len(label) :].split("."))]
    node = tree
    for part in parts[:-1]:
        if not isinstance(node.get(part), dict):
            node[part] = {"kind": node[part]} if isinstance(node.get(part), str) and node is not tree else {}
        node = node[part]
    node[parts[-1]] = copy.deepcopy(value)
    if section == "train" and isinstance(methods, dict):
        names = parts[1:2] or (list(value) if isinstance(value, dict) else [])
        for entry in methods.values():
            if isinstance(entry, dict) and isinstance(entry.get("train"), dict):
                entry["train"] = {name: item for name, item in entry["train"].items() if name not in names}
    return tuple(parts)


@dataclass
class Document:
    name: str
    tree: Tree
    origin: str = ""
    lines: dict[KeyPath, int] = field(default_factory=dict)
    overridden: list[KeyPath] = field(default_factory=list)
    shipped: Tree | None = None  # Of a shipped space, or the copy of one that a job is sent: its tree as it was read.

    @classmethod
    def read(cls, space: str | os.PathLike[str]) -> "Document":
        path = find_space(space)
        try:
            with path.open("rb") as file:
                text = file.read(yamltext.MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        tree, lines = yamltext.parse(text, str(path))
        if not isinstance(tree, dict):
            raise InputError(f"{path}:1: a space file holds sections such as `methods:` and `search:`.")
        document = cls(path.stem, tree, str(path), lines)
        document._normalise(path.parent)
        if _is_shipped(path):
            document.shipped = copy.deepcopy(document.tree)
        return document

    @classmethod
    def of(cls, tree: Tree) -> "Document":
        """A space that a program built. Relative paths start from the current folder."""
        document = cls("space", tree, "space")
        document._normalise(Path.cwd())
        return document

    def override(self, overrides: Overrides) -> None:
        """Apply a mapping, or `KEY=VALUE` strings. Relative paths start from the current folder."""
        if isinstance(overrides, Mapping):
            pairs = list(overrides.items())
        else:
            pairs = [_parse_override(text) for text in ([overrides] if isinstance(overrides, str) else overrides)]
        for key, value in pairs:
            if not re.fullmatch(rf"[^.]+(\.[^.]+){{0,{yamltext.MAX_DEPTH}}}", key):
                raise InputError(f"--set: '{key[:60]}' is not a dotted key such as train.lr.")
            value = os.fspath(value) if isinstance(value, os.PathLike) else value
            matrix = self.tree.get("matrix")
            if isinstance(matrix, dict):
                # Otherwise the matrix would silently undo the override.
                for inner, item in flatten({key: value}).items():
                    if inner in matrix:
                        self.overridden.append(assign(self.tree, f"matrix.{inner}", [item]))
            self.overridden.append(assign(self.tree, key, value))
            self._normalise(Path.cwd())

    def drop_shipped_axis(self, key: str) -> bool:
        """Take a key out of the matrix unless the user put it there, and say whether that was done."""
        given = {("matrix",), ("matrix", key)}.intersection(self.overridden)
        if given or not self.shipped or key not in self.tree.get("matrix", {}):
            return False
        del self.tree["matrix"][key]
        return True

    def data_alone(self) -> "Document":
        """A space on the same data, with none of the other settings."""
        tree = {"data": self.tree.get("data"), "methods": {"erm": {}}}
        matrix = self.tree.get("matrix")
        if isinstance(matrix, dict):
            tree["matrix"] = {key: values for key, values in matrix.items() if key.startswith("data.")}
        return replace(self, tree=tree)

    def order_matrix(self, keys: Iterable[str]) -> None:
        """Studies are named in the matrix's order, so a resumed search must keep its first one."""
        if matrix := self.tree.get("matrix"):
            self.tree["matrix"] = {key: matrix[key] for key in (*keys, *matrix) if key in matrix}

    def plug_ins(self) -> list[str]:
        """The methods that are named by a file or a module."""
        methods = self.tree.get("methods")
        entries = methods.items() if isinstance(methods, dict) else ()
        names = (str(entry.get("method", label) if isinstance(entry, dict) else label) for label, entry in entries)
        return [name for name in names if ":" in name]

    def locate(self, path: KeyPath) -> tuple[str, int]:
        """Where a key was written, and its line."""
        if any(path[: len(changed)] == changed[: len(path)] for changed in self.overridden if path):
            exact = any(path[: len(changed)] == changed for changed in self.overridden)
            if exact or path not in self.lines:
                return "--set", 0
        line = next((self.lines[path[:end]] for end in range(len(path), 0, -1) if path[:end] in self.lines), 1)
        return (f"{self.origin}:{line}", line) if self.lines else (self.origin or "--set", 0)

    def _normalise(self, folder: Path) -> None:
        """Accept the obvious short forms, and anchor relative paths at `folder`."""
        tree = self.tree
        if isinstance(tree.get("methods"), list) and all(isinstance(item, str) for item in tree["methods"]):
            tree["methods"] = {name: {} for name in tree["methods"]}
        if isinstance(tree.get("matrix"), dict):
            tree["matrix"] = {
                key: [_anchor(key, item, folder) for item in (values if isinstance(values, list) else [values])]
                for key, values in _matrix_keys(tree["matrix"]).items()
            }
        if isinstance(tree.get("data"), dict):
            tree["data"] = {key: _anchor(f"data.{key}", item, folder) for key, item in tree["data"].items()}
        if isinstance(tree.get("methods"), dict):
            for entry in tree["methods"].values():
                if isinstance(entry, dict) and "method" in entry:
                    entry["method"] = _anchor("method", entry["method"], folder)


def _matrix_keys(matrix: Tree) -> Tree:
    return {str(key): value for key, value in flatten(matrix).items()}


def _anchor(key: str, value: Any, folder: Path) -> Any:
    is_path = key in PATH_KEYS and not (key == "data.source" and value in BENCHMARKS)
    if key == "data.split_file" and is_none(value):
        return value
    if is_path and type(value) in (str, int) and value != "":
        return absolute(str(value), folder)
    if key == "method" and isinstance(value, str) and ".py:" in value:
        return absolute(value, folder)
    return value


def _parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--set takes KEY=VALUE, such as train.lr=1e-3, not '{text[:60]}'.")
    key = key.strip()
    if key in PATH_KEYS and not value.lstrip().startswith(("'", '"')):
        return key, value.strip()  # A path may hold ` #` or `: `, which YAML would cut.
    return key, yamltext.parse(value, f"--set {key}")[0]
