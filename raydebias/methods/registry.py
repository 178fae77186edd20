"""Finds a method by its name: a built-in one, `file.py:Class` or `module:Class`."""

import ast
import functools
import importlib
import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from pydantic import ValidationError

from raydebias.config.sections import Settings, TrainSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import file_stamp
from raydebias.methods.base import Method
from raydebias.store.cache import digest

BUILT_IN = {
    "erm": "Erm",
    "meta_mixup": "MetaMixup",
    "selecmix": "SelecMix",
    "logit_adjust": "LogitAdjust",
    "lff": "Lff",
    "lff_selecmix": "LffSelecMix",
    "mixup": "Mixup",
    "jtt": "Jtt",
    "group_dro": "GroupDro",
    "dfa": "Dfa",
    "cvar_dro": "CvarDro",
    "end": "EnD",
    "repair": "Repair",
    "rebias": "ReBias",
    "hex": "Hex",
}
# Keys of a method's entry in a space file, and columns of trials.parquet.
RESERVED_FIELDS = {"method", "train", "label", "number", "state", "objective", "seconds", "error"}
RANGE_WORDS = {"low", "choices", "kind"}
# A file that unpickles a class starts with this and the class's own digest, since no two pickles are alike.
STATED = "# digest: "


def is_plug_in(name: str) -> bool:
    return ":" in name


def find_method(name: str) -> type[Method]:
    """`name` is a key of BUILT_IN, or a plug-in's."""
    if not is_plug_in(name):
        return pkgutil.resolve_name(f"raydebias.methods.{name}:{BUILT_IN[name]}")
    place = name.rpartition(":")[0]
    try:
        stamp = file_stamp(_find_file(Path(place))) if place.endswith(".py") else ()
    except InputError as error:
        raise InputError(f"cannot load {name}: {error}") from None
    return _plug_in(name, stamp)


def code_to_ship(name: str) -> str | None:
    """The file or package of a plug-in, unless it is installed and so expected on every node."""
    if not is_plug_in(name):
        return None
    place = name.rpartition(":")[0]
    if place.endswith(".py"):
        return str(_find_file(Path(place)))
    find_method(name)
    top = sys.modules[place.partition(".")[0]]
    path = Path(next(iter(getattr(top, "__path__", [top.__file__]))))
    return None if path.is_relative_to(sysconfig.get_path("purelib")) else str(path)


def check_distinct_names(code: Iterable[str]) -> None:
    """On another machine a plug-in's file goes by its name alone, so one would stand in for the other."""
    by_name: dict[str, str] = {}
    for path in sorted(code):
        other = by_name.setdefault(Path(path).name, path)
        if other != path:
            raise InputError(f"{other} and {path} have one name, which a cluster cannot tell apart. Rename one.")


def code_digest(name: str) -> str | None:
    """None for a built-in method."""
    if not is_plug_in(name):
        return None
    find_method(name)  # A module's digest needs it imported.
    place = name.rpartition(":")[0]
    return file_digest(_find_file(Path(place))) if place.endswith(".py") else module_digest(place)


@functools.cache
def _plug_in(name: str, stamp: tuple[int, ...]) -> type[Method]:
    """A file that was edited has another stamp, and is loaded again."""
    place, _, attribute = name.rpartition(":")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        found = getattr(module, attribute)
    except Exception as error:  # The user's code runs here, and may raise anything.
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if Path(frame.filename).name == Path(place).name
        ]
        line = f" (line {frames[-1].lineno})" if frames else ""
        raise InputError(f"cannot load {name}: {type(error).__name__}: {error}{line}") from error
    if not (isinstance(found, type) and issubclass(found, Method) and issubclass(found.Config, Settings)):
        raise InputError(f"{name} must subclass raydebias.Method, and its Config raydebias.Settings.")
    taken = sorted((RESERVED_FIELDS | RANGE_WORDS) & found.Config.model_fields.keys())
    if taken:
        raise InputError(f"{name}: a Config field cannot be named {', '.join(taken)}.")
    try:
        found.Config()
        TrainSpec(**found.train_defaults)
    except ValidationError as error:
        fields = ", ".join(str(item["loc"][0]) for item in error.errors())
        raise InputError(f"{name}: no valid default for {fields}.") from None
    return found


def _find_file(path: Path) -> Path:
    # On another node, Ray has put a copy on the import path.
    for found in (path, *(Path(base) / path.name for base in sys.path)):
        if found.is_file():
            return found
    raise InputError(f"{path} does not exist.")


def _import_file(path: Path) -> ModuleType:
    path = _find_file(path)
    spec = importlib.util.spec_from_file_location(f"raydebias_plug_in_{digest(str(path))}", path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module
    # Not through the loader, whose compiled copy would hide an edit made within the second.
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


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
