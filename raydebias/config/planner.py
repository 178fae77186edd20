"""Turns a space document into a plan, or into one error that lists all its faults."""

import copy
import functools
import itertools
import math
import re
import typing
from collections.abc import Collection, Iterable
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, TypeAdapter, ValidationError

from raydebias.config.document import Document, KeyPath, assign
from raydebias.config.plan import Plan, StudySpec, portable_name
from raydebias.config.ranges import Tree, corners, describe, flatten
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
from raydebias.errors import InputError, suggest

RANGE_KEYS = ("low", "high", "log", "step")
MAX_STEPS = 1_000_000
SPELLING = "A range is {low: 1e-4, high: 1e-2, log: true}, and a list of options is {choices: [a, b]}."
_FOREIGN_CALL = re.compile(r"\s*(tune\.)?(q?(log)?(uniform|randint)|choice|grid_search)\b", re.IGNORECASE)
_FOREIGN_KEYS = {"min", "max", "values", "value", "distribution", "loguniform", "uniform", "grid_search"}
MAX_STUDIES = 1000
MAX_FAULTS_SHOWN = 40
MATRIX_SECTIONS = ("data", "model", "train", "proxy", "methods")
_USE_MATRIX = "Scores on different data or networks are not comparable: list the values under `matrix`."


@functools.cache
def _adapter(model: type[BaseModel], name: str) -> TypeAdapter[Any]:
    field = model.model_fields[name]
    annotation: Any = Annotated[field.annotation, *field.metadata] if field.metadata else field.annotation
    return TypeAdapter(annotation, config=Settings.model_config)


def kinds_of(model: type[BaseModel], name: str) -> dict[str | None, type[BaseModel]]:
    """The nested Settings classes that a field can hold, by their `kind`."""
    annotation = model.model_fields[name].annotation
    kinds: dict[str | None, type[BaseModel]] = {}
    for member in typing.get_args(annotation) or [annotation]:
        if isinstance(member, type) and issubclass(member, BaseModel):
            kind = member.model_fields["kind"].default if "kind" in member.model_fields else None
            kinds[kind] = member
    return kinds


def _invalid(raw: Any, error: ValidationError) -> str:
    if isinstance(raw, list) or (isinstance(raw, str) and _FOREIGN_CALL.match(raw)):
        return f"{describe(raw)[:60]} is not one value. {SPELLING}"
    reasons = [re.sub(r"^(Value error, |Input should be )", "", item["msg"]) for item in error.errors()]
    reason = ", or ".join(reasons)
    if error.errors()[0]["type"] != "value_error":
        reason = f"expected {reason}"
    if not reason.endswith((".", "?")):
        reason += "."
    return f"{describe(raw)[:60]} is not valid: {reason}"


class Resolver:
    """`defaults` records each default when first used. A resumed study passes its record back in."""

    def __init__(self, defaults: Tree, assigned: Collection[KeyPath] = ()) -> None:
        self.defaults = dict(defaults)
        self.assigned = assigned  # The keys whose values were put over the file's.
        self.faults: list[tuple[KeyPath, str]] = []

    def fault(self, path: KeyPath, message: str) -> None:
        self.faults.append((path, message))

    def mapping(self, raw: Any, path: KeyPath) -> Tree:
        if raw is not None and not isinstance(raw, dict):
            self.fault(path, f"expected `key: value` lines, not {describe(raw)[:60]}.")
        return raw if isinstance(raw, dict) else {}

    def default(self, key: str, value: Any) -> Any:
        if isinstance(value, BaseModel):
            value = value.model_dump()
        return self.defaults.setdefault(key, value)

    def given(self, model: type[BaseModel], raw: Any, path: KeyPath, scope: str, fixed: str = "") -> Tree:
        """The fields that `raw` sets. `fixed` is the reason, if any, why they take no ranges."""
        tree = {}
        for name, value in self.mapping(raw, path).items():
            if name in model.model_fields:
                tree[name] = self._field(model, name, value, (*path, name), scope, fixed)
            else:
                self.fault((*path, name), f"unknown key. {suggest(name, model.model_fields)}")
        return tree

    def group(self, model: type[BaseModel], raw: Any, path: KeyPath, scope: str, fixed: str = "") -> Tree:
        """Every field of `model`. `scope` prefixes its defaults in the record."""
        defaults = {
            name: self.default(f"{scope}.{name}", field.get_default(call_default_factory=True))
            for name, field in model.model_fields.items()
        }
        return defaults | self.given(model, raw, path, scope, fixed)

    def _field(self, model: type[BaseModel], name: str, raw: Any, path: KeyPath, scope: str, fixed: str) -> Any:
        if name == "grey_levels" and isinstance(raw, list):  # The one setting that is a pair.
            return self._value(model, name, " to ".join(map(str, raw)), path)
        if fixed and isinstance(raw, dict | list):
            return self.fault(path, f"takes one plain value. {fixed}")
        if isinstance(raw, dict) and "choices" in raw:
            options = raw["choices"]
            if len(raw) > 1:
                others = ", ".join(key for key in raw if key != "choices")
                return self.fault(path, f"`choices` stands alone; move {others} into the options.")
            if not isinstance(options, list) or not options:
                return self.fault(path, "`choices` needs a list of one or more options.")
            return {
                "choices": [
                    self._field(model, name, option, (*path, "choices", index), scope, fixed)
                    for index, option in enumerate(options)
                ]
            }
        if isinstance(raw, dict) and raw.keys() & _FOREIGN_KEYS and not kinds_of(model, name):
            return self.fault(path, f"{describe(raw)[:60]} is another tool's spelling. {SPELLING}")
        if kinds_of(model, name):
            return self._nested(model, name, raw, path, scope)
        if isinstance(raw, dict):
            return self._range(model, name, raw, path)
        return self._value(model, name, raw, path)

    def _nested(self, model: type[BaseModel], name: str, raw: Any, path: KeyPath, scope: str) -> Any:
        kinds = kinds_of(model, name)
        if isinstance(raw, list) or (isinstance(raw, dict) and "values" in raw):
            return self.fault(path, f"expected one option. {SPELLING}")
        raw = {"kind": raw} if isinstance(raw, str) else self.mapping(raw, path)
        default = self.default(f"{scope}.{name}", model.model_fields[name].get_default())
        kind = raw.get("kind", default.get("kind"))
        if isinstance(kind, dict | list):
            return self.fault(path, "`kind` is one name. To search kinds: {choices: [{kind: a}, {kind: b}]}.")
        if kind not in kinds:
            return self.fault((*path, "kind"), f"unknown kind '{kind}'. {suggest(kind, filter(None, kinds))}")
        if (*path, "kind") in self.assigned:
            # The file's keys for the kind that was replaced go with it.
            foreign: set[str] = set()
            for other in kinds.values():
                foreign |= other.model_fields.keys() - kinds[kind].model_fields.keys()
            raw = {key: node for key, node in raw.items() if key not in foreign or (*path, key) in self.assigned}
        inherited = default if kind == default.get("kind") else {}
        return self.group(kinds[kind], inherited | raw, path, f"{scope}.{name}.{kind}")

    def _value(self, model: type[BaseModel], name: str, raw: Any, path: KeyPath) -> Any:
        try:
            value = _adapter(model, name).validate_python(raw)
        except ValidationError as error:
            return self.fault(path, _invalid(raw, error))
        if isinstance(raw, bool) and not isinstance(value, bool):
            return self.fault(path, f"{describe(raw)} is not valid: expected a number.")
        return value

    def _range(self, model: type[BaseModel], name: str, raw: Tree, path: KeyPath) -> Any:
        before = len(self.faults)
        for key in raw:
            if key not in RANGE_KEYS:
                self.fault((*path, key), f"unknown key. {suggest(key, (*RANGE_KEYS, 'choices'))} {SPELLING}")
        if len(self.faults) > before:
            return None
        if "low" not in raw or "high" not in raw:
            return self.fault(path, f"a range needs both `low` and `high`. {SPELLING}")
        low = self._value(model, name, raw["low"], (*path, "low"))
        high = self._value(model, name, raw["high"], (*path, "high"))
        if len(self.faults) > before:
            return None
        if type(low) not in (int, float) or type(high) is not type(low):
            return self.fault(path, "a range needs two numbers; use {choices: [a, b]} here.")
        try:
            log = TypeAdapter(bool).validate_python(raw.get("log", False))
            step = None if raw.get("step") is None else TypeAdapter(type(low)).validate_python(raw["step"])
        except ValidationError:
            kind = "whole number" if isinstance(low, int) else "number"
            return self.fault(path, f"`log` is true or false, and `step` is a {kind}.")
        if low > high:
            return self.fault(path, f"`low` ({low}) is above `high` ({high}).")
        if max(abs(low), abs(high)) > 1e15:
            return self.fault(path, "a range must lie within ±1e15.")
        if log and low <= 0:
            return self.fault(path, f"a log range must start above 0, not at {low}.")
        if step is not None:
            if log:
                return self.fault(path, "a range takes `log` or `step`, not both.")
            if not 0 < step <= high - low + 1e-12 or (high - low) / step > MAX_STEPS:
                return self.fault(path, f"`step` must cut the range into 1 to {MAX_STEPS:,} parts.")
        return {"low": low, "high": high, "log": log, "step": step}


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
