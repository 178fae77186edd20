"""A space as the user wrote it: a YAML file or a shipped name, with `--set` and `--data` applied."""

import copy
import filecmp
import hashlib
import itertools
import json
import os
import re
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scanner import Scanner

from raydebias.config.ranges import Tree, flatten
from raydebias.config.sections import DataSpec, is_none
from raydebias.errors import InputError, suggest

Overrides = Mapping[str, Any] | Iterable[str]
GENERATED = ("colored-digits", "colored-mnist", "corrupted-cifar10")
BENCHMARKS = (*GENERATED, "bar", "waterbirds", "bffhq", "pacs")
PATH_KEYS = (
    "data.source",
    "data.root",
    "data.image_folder",
    "data.corrections",
    "data.split_file",
    "data.patch_kinds",
    "data.target_images",
    "data.descriptions",
)
MAX_BYTES = 100_000
MAX_DEPTH = 24
MAX_VALUES = 20_000

KeyPath = tuple[str | int, ...]


def shipped_spaces() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    # A wheel holds them inside the package, a checkout beside it.
    folder = package / "search_spaces"
    if not folder.is_dir():
        folder = package.parent / "search_spaces"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_space(space: str | os.PathLike[str]) -> Path:
    path = Path(space).expanduser()
    shipped = shipped_spaces()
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


def _names_in(folder: Path) -> list[str]:
    """Without what a file manager adds by itself."""
    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return sorted(name for name in names if "/." not in f"/{name}" and not name.endswith((".db", ".ini")))


def is_address(place: object) -> bool:
    """Whether it names a place in a bucket."""
    return isinstance(place, str) and place.startswith(("s3://", "gs://"))


def absolute(path: str | os.PathLike[str], folder: Path) -> str:
    return os.path.normpath(folder.absolute() / os.path.expanduser(path))  # noqa: PTH111 (never raises)


def assign(tree: Tree, key: str, value: Any) -> KeyPath:
    """Replace what stands at a dotted key, and return its path. A `train.*` key wins over methods' own."""
    parts = _key_parts(tree, key)
    node = tree
    for part in parts[:-1]:
        inner = node.get(part)
        if isinstance(inner, str) and node is not tree:  # The short form of a nested setting.
            node[part] = {"kind": inner}
        elif not isinstance(inner, dict):
            node[part] = {}
        node = node[part]
    node[parts[-1]] = copy.deepcopy(value)
    if parts[0] == "train" and len(parts) > 1:
        _drop_own_train_keys(tree, [parts[1]])
    elif parts[0] == "train" and isinstance(value, dict):
        _drop_own_train_keys(tree, list(value))
    return tuple(parts)


def _key_parts(tree: Tree, key: str) -> list[str]:
    """A matrix key holds dots, and so may a label, as in `gamma_0.7`."""
    section, _, rest = key.partition(".")
    if section == "matrix" and rest:
        return [section, rest]
    if section == "methods":
        labels = [label for label in _methods(tree) if f"{rest}.".startswith(f"{label}.")]
        if labels:
            label = max(labels, key=len)
            inner = [part for part in rest.removeprefix(label).split(".") if part]
            return [section, label, *inner]
    return key.split(".")


def _methods(tree: Tree) -> Tree:
    """Empty where the section is faulty, which planning reports."""
    methods = tree.get("methods")
    return methods if isinstance(methods, dict) else {}


def _drop_own_train_keys(tree: Tree, names: list[str]) -> None:
    for entry in _methods(tree).values():
        if isinstance(entry, dict) and isinstance(entry.get("train"), dict):
            entry["train"] = {name: item for name, item in entry["train"].items() if name not in names}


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
                text = file.read(MAX_BYTES + 1)
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        tree, lines = parse_yaml(text, str(path))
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
        elif isinstance(overrides, str):
            pairs = [_parse_override(overrides)]
        else:
            pairs = [_parse_override(text) for text in overrides]
        for key, value in pairs:
            if not re.fullmatch(rf"[^.]+(\.[^.]+){{0,{MAX_DEPTH}}}", key):
                raise InputError(f"--set: '{key[:60]}' is not a dotted key such as train.lr.")
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            matrix = self.tree.get("matrix")
            if isinstance(matrix, dict):
                # Otherwise the matrix would silently undo the override.
                for inner, item in flatten({key: value}).items():
                    if inner in matrix:
                        self.overridden.append(assign(self.tree, f"matrix.{inner}", [item]))
            self.overridden.append(assign(self.tree, key, value))
            self._normalise(Path.cwd())

    def drop_shipped_axis(self, key: str) -> None:
        """Take a key out of the matrix, unless the user put it there."""
        given = {("matrix",), ("matrix", key)}.intersection(self.overridden)
        if self.shipped and not given and isinstance(self.tree.get("matrix"), dict):
            self.tree["matrix"].pop(key, None)

    def values(self, key: str) -> list[str]:
        """What a key of the data section is set to, in the matrix or else in that section. Nothing is checked."""
        matrix = self.tree.get("matrix")
        data = self.tree.get("data")
        if isinstance(matrix, dict) and f"data.{key}" in matrix:
            return [str(value) for value in matrix[f"data.{key}"] if value]
        return [str(data[key])] if isinstance(data, dict) and data.get(key) else []

    @property
    def sources(self) -> list[str]:
        return self.values("source") or [DataSpec().source]

    @property
    def data_name(self) -> str:
        """For a default folder. Other corrections or target images make other data, which needs one of its own."""
        name = Path(self.sources[0]).stem if len(set(self.sources)) == 1 else "matrix"
        kinds = {
            "corrected": ["corrections", "patch_kinds"],
            "target": ["target_images"],
            "described": ["descriptions"],
        }
        for word, keys in kinds.items():
            files = sorted({file for key in keys for file in self.values(key)})
            if files:
                contents = [Path(file).read_bytes().hex() for file in files if Path(file).is_file()]
                contents += [name for file in files if Path(file).is_dir() for name in _names_in(Path(file))]
                contents += filter(is_address, files)
                name += f"-{word}-{hashlib.sha256(json.dumps([contents]).encode()).hexdigest()[:6]}"
        return name

    def order_matrix(self, keys: Iterable[str]) -> None:
        """Studies are named in the matrix's order, so a resumed search must keep its first one."""
        matrix = self.tree.get("matrix")
        if isinstance(matrix, dict):
            self.tree["matrix"] = {key: matrix[key] for key in (*keys, *matrix) if key in matrix}

    @property
    def methods(self) -> dict[str, str]:
        """By their labels."""
        entries = _methods(self.tree).items()
        return {
            label: str(entry.get("method", label) if isinstance(entry, dict) else label) for label, entry in entries
        }

    def locate(self, path: KeyPath) -> tuple[str, int]:
        """Where a key was written, and its line."""
        is_below_override = any(path[: len(changed)] == changed for changed in self.overridden)
        is_above_override = any(changed[: len(path)] == path for changed in self.overridden)
        if path and (is_below_override or (is_above_override and path not in self.lines)):
            return "--set", 0
        if not self.lines:
            return self.origin or "--set", 0
        while path and path not in self.lines:
            path = path[:-1]
        line = self.lines.get(path, 1)
        return f"{self.origin}:{line}", line

    def _normalise(self, folder: Path) -> None:
        """Accept the obvious short forms, and anchor relative paths at `folder`."""
        tree = self.tree
        if isinstance(tree.get("methods"), list) and all(isinstance(item, str) for item in tree["methods"]):
            tree["methods"] = {name: {} for name in tree["methods"]}
        if isinstance(tree.get("model"), dict) and isinstance(tree["model"].get("ignore"), list):
            tree["model"]["ignore"] = ",".join(map(str, tree["model"]["ignore"]))
        if isinstance(tree.get("matrix"), dict):
            tree["matrix"] = _normal_matrix(tree["matrix"], folder)
        if isinstance(tree.get("data"), dict):
            tree["data"] = {key: _anchor(f"data.{key}", item, folder) for key, item in tree["data"].items()}
        for entry in _methods(tree).values():
            if isinstance(entry, dict) and "method" in entry:
                entry["method"] = _anchor("method", entry["method"], folder)


def _normal_matrix(matrix: Tree, folder: Path) -> Tree:
    """Dotted keys, each with a list."""
    normal = {}
    for key, given in flatten(matrix).items():
        values = given if isinstance(given, list) else [given]
        normal[str(key)] = [_anchor(str(key), value, folder) for value in values]
    return normal


def _anchor(key: str, value: Any, folder: Path) -> Any:
    if key == "data.source" and value in BENCHMARKS:
        return value
    if key == "data.split_file" and is_none(value):
        return value
    if key in PATH_KEYS and is_address(value):
        return value.rstrip("/")
    if key in PATH_KEYS and type(value) in (str, int) and value != "":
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
    return key, parse_yaml(value, f"--set {key}")[0]


def parse_yaml(text: bytes | str, origin: str) -> tuple[Any, dict[KeyPath, int]]:
    """The document's value and the line of each key path in it. `origin` names it in errors."""
    if len(text) > MAX_BYTES:
        raise InputError(f"{origin}: larger than the limit of {MAX_BYTES:,} bytes.")
    try:
        with warnings.catch_warnings(action="ignore"):
            _check_limits(text, origin)
            lines: dict[KeyPath, int] = {}
            _find_lines(_yaml().compose(text), (), lines)
            return _plain(_yaml().load(text), origin), lines
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = str(error.problem).split(" with value")[0]
        if "'\\t'" in problem:
            problem = "found a tab; YAML is indented with spaces"
        raise InputError(f"{origin}:{mark.line + 1}: {problem}.") from None
    except InputError:
        raise
    except YAMLError as error:
        raise InputError(f"{origin}: not UTF-8 text ({str(error).splitlines()[0]}).") from None
    except (ValueError, TypeError, LookupError, AttributeError, AssertionError) as error:
        # The library lets these escape for impossible dates and wrongly tagged values.
        raise InputError(f"{origin}: a value cannot be read ({error}).") from None


class _Scanner(Scanner):
    """YAML allows a tab wherever it does not indent, and the library nowhere."""

    def scan_to_next_token(self) -> Any:
        super().scan_to_next_token()
        while self.reader.peek() == "\t":
            length = next(at for at in itertools.count() if self.reader.peek(at) not in " \t")
            if self.allow_simple_key and not self.flow_level and self.reader.peek(length) not in "#\r\n\0":
                break
            self.reader.forward(length)
            super().scan_to_next_token()


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.Scanner = _Scanner
    return yaml


@dataclass
class _OpenNode:
    anchor: str
    values_before: int
    deepest: int  # The deepest level inside it.


def _check_limits(text: bytes | str, origin: str) -> None:
    """Measure the document as its aliases would expand it, before anything recurses into it."""
    anchors: dict[str, tuple[int, int]] = {}
    open_nodes: list[_OpenNode] = []
    values = 0
    for event in _yaml().parse(text):
        where = f"{origin}:{event.start_mark.line + 1}"
        depth = len(open_nodes)
        if isinstance(event, events.AliasEvent):
            if any(node.anchor == event.anchor for node in open_nodes):
                raise InputError(f"{where}: the alias *{event.anchor} contains itself.")
            size, height = anchors.get(event.anchor, (1, 0))
            values += size
            depth += height
        elif isinstance(event, events.CollectionStartEvent):
            depth += 1
            open_nodes.append(_OpenNode(event.anchor, values, depth))
            values += 1
        elif isinstance(event, events.CollectionEndEvent):
            closed = open_nodes.pop()
            depth = closed.deepest
            anchors[closed.anchor] = (values - closed.values_before, depth - len(open_nodes))
        elif isinstance(event, events.ScalarEvent):
            values += 1
            if not event.style and "\xa0" in event.value:
                raise InputError(f"{where}: found a no-break space, as web pages have. Type a plain one.")
        if open_nodes:
            open_nodes[-1].deepest = max(open_nodes[-1].deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{where}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if values > MAX_VALUES:
            raise InputError(f"{where}: more than the limit of {MAX_VALUES:,} values, with aliases expanded.")


def _find_lines(node: nodes.Node | None, path: KeyPath, lines: dict[KeyPath, int]) -> None:
    children: list[tuple[str | int, nodes.Node, nodes.Node]] = []
    if isinstance(node, nodes.MappingNode):
        children = [(str(key.value), key, value) for key, value in node.value]
    elif isinstance(node, nodes.SequenceNode):
        children = [(index, item, item) for index, item in enumerate(node.value)]
    for name, marked, value in children:
        lines[(*path, name)] = marked.start_mark.line + 1
        _find_lines(value, (*path, name), lines)


def _plain(value: Any, origin: str) -> Any:
    """A copy in which aliases share nothing, and keys and dates are text."""
    if isinstance(value, dict):
        plain = {str(key): _plain(item, origin) for key, item in value.items()}
        if len(plain) < len(value):
            raise InputError(f"{origin}: a key stands twice, once in quotes, among {', '.join(plain)}.")
        return plain
    if isinstance(value, list | tuple):
        return [_plain(item, origin) for item in value]
    return value if value is None or isinstance(value, bool | int | float) else str(value)
