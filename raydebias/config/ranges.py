"""Resolved settings trees: plain values, `{low, high, log, step}` ranges and `{choices}`, nested."""

import math
from collections.abc import Iterator
from typing import Any, Protocol

Tree = dict[str, Any]


class Chooser(Protocol):
    """Picks values. A name carries the branches above it, so it always means one distribution."""

    def number(self, name: str, bounds: Tree) -> float: ...

    def option(self, name: str, labels: list[str]) -> str: ...


def is_range(node: Any) -> bool:
    return isinstance(node, dict) and "low" in node


def is_choice(node: Any) -> bool:
    return isinstance(node, dict) and "choices" in node


def is_group(node: Any) -> bool:
    """Whether it holds further settings."""
    return isinstance(node, dict) and not is_range(node) and not is_choice(node)


def join(prefix: str, key: str) -> str:
    return f"{prefix}.{key}" if prefix else key


def flatten(tree: Tree, prefix: str = "") -> Tree:
    """Dotted keys to leaves, where a range or a choice is a leaf."""
    flat: Tree = {}
    for key, node in tree.items():
        if is_group(node):
            flat |= flatten(node, join(prefix, key))
        else:
            flat[join(prefix, key)] = node
    return flat


def _option_label(option: Any) -> str:
    if isinstance(option, dict):
        return str(option.get("kind", "range"))
    return str(option)


def option_labels(options: list[Any]) -> list[str]:
    labels = [_option_label(option) for option in options]
    if len(set(labels)) == len(labels):
        return labels
    return [f"{label}#{index}" for index, label in enumerate(labels)]


def draw(node: Any, chooser: Chooser, name: str = "") -> Any:
    """One config from a tree. A nested range is drawn only when its branch is chosen."""
    if is_range(node):
        return chooser.number(name, node)
    if is_choice(node):
        labels = option_labels(node["choices"])
        label = chooser.option(name, labels)
        return draw(node["choices"][labels.index(label)], chooser, f"{name}[{label}]")
    if isinstance(node, dict):
        return {key: draw(child, chooser, join(name, key)) for key, child in node.items()}
    return node


def corners(node: Any) -> Iterator[Any]:
    """A few configs that between them take every branch and both ends of every range."""
    if is_range(node):
        yield from (node["low"], node["high"])
    elif is_choice(node):
        for option in node["choices"]:
            yield from corners(option)
    elif isinstance(node, dict):
        each = {key: list(corners(child)) for key, child in node.items()}
        for index in range(max(map(len, each.values()), default=1)):
            yield {key: values[min(index, len(values) - 1)] for key, values in each.items()}
    else:
        yield node


def searched_keys(tree: Tree) -> list[str]:
    """The dotted keys whose value can differ between trials."""
    values: dict[str, set[str]] = {}
    for config in corners(tree):
        for key, value in flatten(config).items():
            values.setdefault(key, set()).add(repr(value))
    declared = flatten(tree)
    return [key for key, seen in values.items() if isinstance(declared.get(key), dict) or len(seen) > 1]


def nearest_point(node: Any, wanted: Any, name: str = "") -> Tree | None:
    """The chooser's answers that give `wanted`, leaving out those that lie outside the ranges.

    None where the node cannot take that value at all.
    """
    if is_range(node):
        if not isinstance(wanted, int | float) or not node["low"] <= wanted <= node["high"]:
            return None
        steps = (wanted - node["low"]) / node["step"] if node["step"] else 0
        return {name: wanted} if abs(steps - round(steps)) < 1e-9 else None
    if is_choice(node):
        for label, option in zip(option_labels(node["choices"]), node["choices"], strict=True):
            inner = nearest_point(option, wanted, f"{name}[{label}]")
            if inner is not None:
                return {name: label} | inner
        return None
    if isinstance(node, dict):
        if not isinstance(wanted, dict) or node.get("kind") != wanted.get("kind"):
            return None
        point: Tree = {}
        for key, child in node.items():
            point |= nearest_point(child, wanted.get(key), join(name, key)) or {}
        return point
    return {} if node == wanted else None


def middle_point(tree: Tree) -> Tree:
    """The chooser's answers for the middle of each range that lies under no choice."""
    point = {}
    for key, node in flatten(tree).items():
        if is_range(node):
            low = node["low"]
            middle = math.sqrt(low * node["high"]) if node["log"] else (low + node["high"]) / 2
            step = node["step"] or (1 if isinstance(low, int) else None)
            point[key] = low + step * round((middle - low) / step) if step else middle
    return point


def describe(node: Any) -> str:
    """A node on one line, as it would be typed."""
    if is_range(node):
        node = {key: value for key, value in node.items() if key in ("low", "high") or value}
    if isinstance(node, dict):
        return "{" + ", ".join(f"{key}: {describe(child)}" for key, child in node.items()) + "}"
    if isinstance(node, list):
        return "[" + ", ".join(map(describe, node)) + "]"
    if node is None:
        return "null"
    if isinstance(node, bool):
        return str(node).lower()
    return str(node)
