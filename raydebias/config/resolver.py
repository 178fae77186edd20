"""Checks raw values against a Settings class and fills in defaults, collecting every fault."""

import functools
import re
import typing
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from raydebias.config.ranges import Tree, describe
from raydebias.config.sections import Settings
from raydebias.config.yamltext import KeyPath
from raydebias.errors import suggest

RANGE_KEYS = ("low", "high", "log", "step")
MAX_STEPS = 1_000_000
SPELLING = "A range is {low: 1e-4, high: 1e-2, log: true}, and a list of options is {choices: [a, b]}."
_FOREIGN_CALL = re.compile(r"\s*(tune\.)?(q?(log)?(uniform|randint)|choice|grid_search)\b", re.IGNORECASE)
_FOREIGN_KEYS = {"min", "max", "values", "value", "distribution", "loguniform", "uniform", "grid_search"}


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
