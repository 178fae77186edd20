"""YAML as plain values, with the line of every key, inside stated limits."""

import itertools
import warnings
from dataclasses import dataclass
from typing import Any

from ruamel.yaml import YAML, events, nodes
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scanner import Scanner

from raydebias.errors import InputError

MAX_BYTES = 100_000
MAX_DEPTH = 24
MAX_VALUES = 20_000

KeyPath = tuple[str | int, ...]


def parse(text: bytes | str, origin: str) -> tuple[Any, dict[KeyPath, int]]:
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
