"""A digest of a plug-in's code, which belongs to what makes trials comparable."""

import ast
import sys
from pathlib import Path

from raydebias.store.cache import digest

# A file that unpickles a class starts with this and the class's own digest, since no two pickles are alike.
STATED = "# digest: "


def file_digest(path: Path) -> str:
    """Of the file and the files beside it that it imports. Comments and layout do not count."""
    with path.open("rb") as file:
        if (first := file.readline(100).decode(errors="replace")).startswith(STATED):
            return first.removeprefix(STATED).strip()
    trees, waiting = {}, [path]
    while waiting:
        if (current := waiting.pop()) not in trees and current.is_file():
            trees[current] = tree = _parsed(current)
            for node in ast.walk(tree):
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import | ast.ImportFrom) else []
                names += [node.module] if isinstance(node, ast.ImportFrom) and node.module else []
                waiting += [current.parent / f"{name.replace('.', '/')}.py" for name in names]
    return digest([*map(ast.unparse, trees.values())])


def module_digest(name: str) -> str:
    """Of an imported module, and of those in its package that define what it uses."""
    module, package = sys.modules[name], name.partition(".")[0]
    used = {getattr(value, "__module__", None) or getattr(value, "__name__", "") for value in vars(module).values()}
    names = sorted({name} | {each for each in used if isinstance(each, str) and each.partition(".")[0] == package})
    files = (getattr(sys.modules.get(each), "__file__", None) or "" for each in names)
    return digest([ast.unparse(_parsed(Path(file))) for file in files if file.endswith(".py")])


def class_digest(method: type) -> str:
    """For a class that may have no file, as in a notebook: of its functions, and of those that they call there."""
    parts: list[object] = [method.Config.model_json_schema(), method.train_defaults]  # type: ignore[attr-defined]
    classes = [each for each in method.__mro__ if each.__module__ == method.__module__]
    waiting, seen = [value for each in classes for value in vars(each).values()], set()
    while waiting:
        value = waiting.pop(0)
        value = getattr(value, "__func__", value)
        if isinstance(value, bool | int | float):
            parts.append(value)
        elif getattr(value, "__module__", None) == method.__module__ and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, type):
                waiting += vars(value).values()
            elif code := getattr(value, "__code__", None):
                parts.append(_instructions(code))
                waiting += [value.__globals__[name] for name in code.co_names if name in value.__globals__]
    return digest(parts)


def _instructions(code: object) -> object:
    if not hasattr(code, "co_code"):
        return sorted(map(repr, code)) if isinstance(code, frozenset) else repr(code)
    return [code.co_code.hex(), code.co_names, [*map(_instructions, code.co_consts)]]  # type: ignore[attr-defined]


def _parsed(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Loading it names the fault.
        return ast.Constant(path.read_bytes())
