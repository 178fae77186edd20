"""Turns a space document into a plan, or into one error that lists all its faults."""

import copy
import itertools
import math
from collections.abc import Iterable
from typing import Any, Protocol

from raydebias.config.document import Document, assign
from raydebias.config.plan import Plan, StudySpec, portable_name
from raydebias.config.ranges import Tree, corners, describe, flatten
from raydebias.config.resolver import Resolver
from raydebias.config.sections import (
    SECTIONS,
    DataSpec,
    ModelSpec,
    ProxySpec,
    Resources,
    SearchSpec,
    Settings,
    TrainSpec,
)
from raydebias.config.yamltext import KeyPath
from raydebias.errors import InputError, suggest

MAX_STUDIES = 1000
MAX_FAULTS_SHOWN = 40
MATRIX_SECTIONS = ("data", "model", "train", "proxy", "methods")
_USE_MATRIX = "Scores on different data or networks are not comparable: list the values under `matrix`."


class Catalog(Protocol):
    """What planning needs to know about methods. An unknown name raises InputError."""

    def config(self, method: str) -> type[Settings]: ...

    def train_defaults(self, method: str) -> Tree: ...

    def uses_train_key(self, method: str, key: str) -> bool: ...

    def reads_bias(self, method: str, params: Tree) -> bool: ...

    def faults(self, study: StudySpec) -> Iterable[tuple[str, str]]:
        """Dotted keys whose values cannot work together, each with the reason."""


def make_plan(document: Document, catalog: Catalog, defaults: Tree | None = None) -> Plan:
    """`defaults` is a resumed study's record, which wins over this release's defaults."""
    resolver = Resolver(defaults or {}, _assigned(document))
    space = _resolve(document.tree, catalog, resolver)
    matrix = _resolve_matrix(document.tree, catalog, resolver, len(space["methods"]))
    _raise_faults(document, resolver)
    studies = []
    for values in itertools.product(*matrix.values()):
        cell = dict(zip(matrix, values, strict=True))
        resolved = _resolve(_in_cell(document.tree, cell), catalog, resolver)
        _raise_faults(document, resolver)
        studies += [_study(label, cell, resolved, catalog, resolver) for label in resolved["methods"]]
    for study in studies:
        for key, reason in catalog.faults(study):
            resolver.fault(("matrix", key) if key in matrix else tuple(key.split(".")), reason)
    _raise_faults(document, resolver)
    search = SearchSpec(**space["search"])
    resources = Resources(**space["resources"])
    return Plan(
        document.name, studies, search, resources, space | {"matrix": matrix}, resolver.defaults, document.shipped
    )


def resolve_data(document: Document) -> DataSpec:
    """For the commands that take nothing but a data section."""
    resolver = Resolver({})
    for key in document.tree.keys() - {"data"}:
        resolver.fault((key,), f"`{document.name}` takes only settings under `data`.")
    data = resolver.group(DataSpec, document.tree.get("data"), ("data",), "data", "It cannot be searched.")
    _raise_faults(document, resolver)
    return DataSpec(**data)


def _assigned(document: Document) -> list[KeyPath]:
    """The keys that `--set` or the matrix gives a value."""
    assigned = list(document.overridden)
    matrix = document.tree.get("matrix")
    if isinstance(matrix, dict):
        scratch = copy.deepcopy(document.tree)
        assigned += [assign(scratch, key, None) for key in matrix]
    return assigned


def _in_cell(tree: Tree, cell: Tree) -> Tree:
    tree = copy.deepcopy({key: value for key, value in tree.items() if key != "matrix"})
    for key, value in cell.items():
        assign(tree, key, value)
    return tree


def _resolve(tree: Tree, catalog: Catalog, resolver: Resolver) -> Tree:
    known = [*SECTIONS, "methods", "matrix"]
    for key in tree:
        if key not in known:
            resolver.fault((key,), f"unknown section. {suggest(key, known)}")
    space = {}
    for name, model in SECTIONS.items():
        if name != "train":
            fixed = _USE_MATRIX if name in MATRIX_SECTIONS else "It cannot be searched."
            space[name] = resolver.group(model, tree.get(name), (name,), name, fixed)
    space["train"] = resolver.given(TrainSpec, tree.get("train"), ("train",), "train")
    space["methods"] = {}
    if not tree.get("methods"):
        resolver.fault(("methods",), "name at least one method, as in `methods: {erm: {}}`.")
    for label, raw in resolver.mapping(tree.get("methods"), ("methods",)).items():
        path = ("methods", label)
        entry = dict(resolver.mapping(raw, path))
        method = str(entry.pop("method", label))
        try:
            config = catalog.config(method)
        except InputError as error:
            resolver.fault(path if method == label else (*path, "method"), str(error))
            continue
        if not label.strip() or not label.isprintable() or len(label) > 100:
            resolver.fault(path, "a label is 1 to 100 printable characters.")
        own_train = resolver.given(TrainSpec, entry.pop("train", None), (*path, "train"), "train")
        given = {key: node for key, node in (space["train"] | own_train).items() if catalog.uses_train_key(method, key)}
        train = _train_defaults(method, catalog, resolver) | given
        space["methods"][label] = {
            "method": method,
            **resolver.group(config, entry, path, portable_name(method)),
            "train": train,
        }
    return space


def _train_defaults(method: str, catalog: Catalog, resolver: Resolver) -> Tree:
    defaults = TrainSpec(**catalog.train_defaults(method)).model_dump()
    return {name: resolver.default(f"{portable_name(method)}.train.{name}", value) for name, value in defaults.items()}


def _resolve_matrix(tree: Tree, catalog: Catalog, resolver: Resolver, methods: int) -> dict[str, list[Any]]:
    raw = resolver.mapping(tree.get("matrix"), ("matrix",))
    cells = math.prod(max(len(values), 1) for values in raw.values())
    if cells * max(methods, 1) > MAX_STUDIES or len(raw) > 20:
        limit = f"the limit is {MAX_STUDIES:,} studies and 20 keys"
        resolver.fault(("matrix",), f"{cells:,} cells for {methods} methods are too many: {limit}.")
        return {}
    known = set(resolver.faults)
    matrix: dict[str, list[Any]] = {}
    for key, values in raw.items():
        section, _, rest = key.partition(".")
        if section not in MATRIX_SECTIONS or not rest:
            resolver.fault(("matrix", key), f"not a key that a matrix can vary. {_suggest_matrix_key(key)}")
            continue
        if not values:
            resolver.fault(("matrix", key), "needs a list of one or more values.")
        matrix[key] = []
        for index, value in enumerate(values):
            path = ("matrix", key, index)
            if isinstance(value, dict | list):
                resolver.fault(path, "a matrix lists plain values, as in [0.98, 0.99].")
                continue
            # Each value is checked alone, so that a fault is reported once and at its own line.
            trial = Resolver(resolver.defaults, resolver.assigned)
            resolved = flatten(_resolve(_in_cell(tree, {key: value}), catalog, trial))
            messages = [message for where, message in trial.faults if (where, message) not in known]
            for message in messages:
                key_is_wrong = "unknown" in message
                resolver.fault(("matrix", key) if key_is_wrong else path, message)
            value = resolved.get(key, value)
            if value in matrix[key] and not trial.faults:
                resolver.fault(path, f"{describe(value)} stands twice.")
            matrix[key].append(value)
    return matrix


def _suggest_matrix_key(key: str) -> str:
    keys = []
    for section in MATRIX_SECTIONS:
        if section in SECTIONS:
            keys += [f"{section}.{field}" for field in SECTIONS[section].model_fields]
    whole = next((name for name in keys if name.endswith(f".{key}")), key)
    return suggest(whole, keys)


def _study(label: str, cell: Tree, space: Tree, catalog: Catalog, resolver: Resolver) -> StudySpec:
    tree = dict(space["methods"][label])
    method = tree.pop("method")
    defaults = resolver.group(catalog.config(method), {}, (), portable_name(method))
    defaults["train"] = _train_defaults(method, catalog, resolver)
    params = {key: node for key, node in tree.items() if key != "train"}
    reads_bias = any(catalog.reads_bias(method, corner) for corner in corners(params))
    data = DataSpec(**space["data"])
    model = ModelSpec(**space["model"])
    proxy = ProxySpec(**space["proxy"])
    return StudySpec(label, method, cell, data, model, proxy, tree, defaults, reads_bias)


def _dotted(path: KeyPath) -> str:
    parts = [f"[{part}]" if isinstance(part, int) else f".{part}" for part in path]
    return "".join(parts).removeprefix(".")


def _raise_faults(document: Document, resolver: Resolver) -> None:
    located = []
    for path, message in dict.fromkeys(resolver.faults):
        where, line = document.locate(path)
        located.append((line, f"{where}: {_dotted(path)}: {message}"))
    located.sort(key=lambda fault: fault[0])
    lines = [text for _, text in located]
    if len(lines) > MAX_FAULTS_SHOWN:
        lines[MAX_FAULTS_SHOWN:] = [f"... and {len(lines) - MAX_FAULTS_SHOWN} more."]
    if lines:
        raise InputError("\n".join(lines))
