"""A digest of a plug-in's code, which belongs to what makes trials comparable."""

import ast
import sys
from pathlib import Path
from types import CodeType
from typing import Any

from raydebias.store.cache import digest

# A file that unpickles a class starts with this and the class's own digest, since no two pickles are alike.
STATED = "# digest: "


def file_digest(path: Path) -> str:
    """Of the file and the files beside it that it imports. Comments and layout do not count."""
    with path.open("rb") as file:
        first = file.readline(100).decode(errors="replace")
    if first.startswith(STATED):
        return first.removeprefix(STATED).strip()
    trees: dict[Path, ast.AST] = {}
    waiting = [path]
    while waiting:
        current = waiting.pop()
        if current in trees or not current.is_file():
            continue
        trees[current] = _parsed(current)
        for name in _imported_names(trees[current]):
            waiting.append(current.parent / f"{name.replace('.', '/')}.py")
    return digest([ast.unparse(tree) for tree in trees.values()])


def _imported_names(tree: ast.AST) -> list[str]:
    """Every name in an import statement, since any may be a module."""
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names += [alias.name for alias in node.names]
        if isinstance(node, ast.ImportFrom) and node.module:
            names.append(node.module)
    return names


def module_digest(name: str) -> str:
    """Of an imported module, and of those in its package that define what it uses."""
    package = name.partition(".")[0]
    names = {name}
    for value in vars(sys.modules[name]).values():
        home = getattr(value, "__module__", None) or getattr(value, "__name__", "")
        if isinstance(home, str) and home.partition(".")[0] == package:
            names.add(home)
    sources = []
    for each in sorted(names):
        file = getattr(sys.modules.get(each), "__file__", None)
        if file and file.endswith(".py"):
            sources.append(ast.unparse(_parsed(Path(file))))
    return digest(sources)


def class_digest(method: type) -> str:
    """For a class that may have no file, as in a notebook: of its functions, and of those that they call there."""
    parts: list[object] = [method.Config.model_json_schema(), method.train_defaults]  # type: ignore[attr-defined]
    waiting: list[Any] = []
    for base in method.__mro__:
        if base.__module__ == method.__module__:
            waiting += vars(base).values()
    seen = set()
    while waiting:
        value = waiting.pop(0)
        value = getattr(value, "__func__", value)
        if isinstance(value, bool | int | float):
            parts.append(value)
        elif getattr(value, "__module__", None) == method.__module__ and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, type):
                waiting += vars(value).values()
            elif hasattr(value, "__code__"):
                code = value.__code__
                parts.append(_instructions(code))
                waiting += [value.__globals__[name] for name in code.co_names if name in value.__globals__]
    return digest(parts)


def _instructions(code: object) -> object:
    """Of a function's code, or of one of its constants."""
    if isinstance(code, CodeType):
        return [code.co_code.hex(), code.co_names, [_instructions(constant) for constant in code.co_consts]]
    if isinstance(code, frozenset):
        return sorted(map(repr, code))
    return repr(code)


def _parsed(path: Path) -> ast.AST:
    try:
        return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # Loading it names the fault.
        return ast.Constant(path.read_bytes())
