"""Finds a method by its name: a built-in one, `file.py:Class` or `module:Class`."""

import functools
import importlib
import importlib.util
import pkgutil
import sys
import sysconfig
import traceback
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError

from raydebias.config.sections import Settings, TrainSpec
from raydebias.data.pictures import file_stamp
from raydebias.errors import InputError
from raydebias.methods.base import Method
from raydebias.methods.plug_in_code import file_digest, module_digest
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
