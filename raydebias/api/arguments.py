"""Turns what Python callers pass into what the commands take, and refuses other types."""

import contextlib
import hashlib
import math
import numbers
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from raydebias.config.document import MAX_DEPTH, Document, Overrides
from raydebias.config.sections import Settings
from raydebias.errors import InputError, RunError
from raydebias.store import cache
from raydebias.store.activity import default_root
from raydebias.store.folder import Folder

PathLike = str | os.PathLike[str]
SECONDS = {"s": 1, "m": 60, "h": 3600}
_UNITS = r"(\d+(?:\.\d+)?)\s*(s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:rs?|ours?)?)\s*"


def check_type(name: str, value: Any, kinds: Any, expected: str) -> None:
    if not isinstance(value, kinds):
        raise InputError(f"{name} is {expected}, not {type(value).__name__}.")


def as_path(name: str, value: Any) -> str | None:
    check_type(name, value, str | os.PathLike | None, "a path")
    return None if value is None else os.fspath(value)


def as_source(data: Any) -> str | None:
    if isinstance(data, str | os.PathLike | None):
        path = as_path("data", data)
        # The commands on a page name the cache's copy of data that was in memory.
        if path and Path(path).parent.parent == cache.cache_root() / "memory":
            cache.mark_used(Path(path).parent)
        return path
    from raydebias.images.readers.memory import stored_source

    return str(stored_source(data))


def as_images(images: Any) -> Any:
    """Without any labels that come with them. A column or an iterator of paths or pictures becomes a list."""
    import numpy as np
    import torch

    from raydebias.images.readers.memory_rows import is_table

    if isinstance(images, tuple) and len(images) in (2, 3) and np.ndim(images[1]) == 1:
        images = images[0]
    if isinstance(images, np.ndarray):
        return images.tolist() if images.dtype.kind in "OUT" else images
    whole = str | bytes | Mapping | torch.Tensor | torch.utils.data.Dataset
    if isinstance(images, whole) or is_table(images) or not np.iterable(images):
        return images
    return list(images)


def as_document(space: Any) -> Document:
    if isinstance(space, Mapping):
        return Document.of(plain(space))
    check_type("space", space, str | os.PathLike, "a file, a shipped space's name or a dict")
    return Document.read(space)


def as_overrides(overrides: Any) -> dict[str, Any] | list[str]:
    expected = "a dict of dotted keys, or a list of KEY=VALUE strings"
    check_type("overrides", overrides, Iterable | None, expected)
    if isinstance(overrides, Mapping):
        return plain(overrides)
    if overrides is None:
        return []
    texts = [overrides] if isinstance(overrides, str) else list(overrides)
    for text in texts:
        check_type("overrides", text, str, expected)
    return texts


def plain(node: Any, depth: int = 0) -> Any:
    """As YAML would give it."""
    if depth > MAX_DEPTH:
        raise InputError(f"A space may nest {MAX_DEPTH} levels deep.")
    if isinstance(node, Mapping):
        return {str(key): plain(value, depth + 1) for key, value in node.items()}
    if isinstance(node, list | tuple | range):
        if _lists_methods(node):
            return {getattr(item, "__name__", str(item)): {"method": plain(item)} for item in node}
        return [plain(item, depth + 1) for item in node]
    if isinstance(node, type):
        return method_name(node)
    if isinstance(node, os.PathLike):
        return os.fspath(node)
    if hasattr(node, "tolist"):  # NumPy's and torch's numbers and arrays.
        return plain(node.tolist(), depth + 1)
    check_type("A value in a space", node, str | int | float | None, "text, a number, a list, a dict or a Method")
    return node


def _lists_methods(items: Sequence[Any]) -> bool:
    """Whether they are classes, perhaps with names among them."""
    has_class = any(isinstance(item, type) for item in items)
    return has_class and all(isinstance(item, str | type) for item in items)


def method_name(method: Any) -> str:
    """A class becomes a plug-in file that unpickles it, which reaches workers as any plug-in does."""
    if isinstance(method, str):
        return method
    import cloudpickle

    from raydebias.methods.base import Method
    from raydebias.methods.registry import BUILT_IN, STATED, class_digest, find_method

    if not (isinstance(method, type) and issubclass(method, Method)):
        shown = method.__name__ if isinstance(method, type) else type(method).__name__
        raise InputError(f"A method is a name, or a subclass of raydebias.Method, not {shown}.")
    short = method.__module__.removeprefix("raydebias.methods.")
    if short in BUILT_IN and find_method(short) is method:
        return short
    with contextlib.ExitStack() as stack:
        module = sys.modules.get(method.__module__)
        if module and not Path(getattr(module, "__file__", None) or "").is_relative_to(sysconfig.get_path("purelib")):
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            pickled = cloudpickle.dumps(method)
        except Exception as error:  # Whatever the class refers to is pickled too.
            raise InputError(f"{method.__name__} cannot be sent to workers: {error}") from error
    if not (isinstance(method.Config, type) and issubclass(method.Config, Settings)):
        raise InputError(f"{method.__name__}.Config must subclass raydebias.Settings.")
    name = f"class_{method.__name__}.py"
    code = f"{STATED}{class_digest(method)}\nimport pickle\n\n{method.__name__} = pickle.loads({pickled!r})\n"
    key = hashlib.sha256(pickled).hexdigest()[:20]
    folder = cache.entry("classes", key, lambda folder: (folder / name).write_text(code, encoding="utf-8"))
    return f"{folder / name}:{method.__name__}"


def as_seconds(limit: Any) -> float:
    """A bare number in text is refused: some would mean minutes by it."""
    check_type("time_limit", limit, str | numbers.Real | timedelta | None, "seconds, or text such as 10m")
    if limit is None:
        return math.inf
    seconds = limit.total_seconds() if isinstance(limit, timedelta) else limit
    if isinstance(limit, str):
        seconds = _seconds_in(limit)
    if isinstance(limit, bool) or not seconds > 0:
        raise InputError(f"--time-limit takes a time above 0 with its unit, such as 90s, 10m or 2h, not '{limit}'.")
    return float(seconds)


def _seconds_in(limit: str) -> float:
    """0 where the text is no time."""
    text = limit.strip().lower()[:100]
    if not re.fullmatch(f"(?:{_UNITS})+", text):
        return 0
    return sum(float(count) * SECONDS[unit[0]] for count, unit in re.findall(_UNITS, text))


def as_dollars(budget: Any) -> float:
    check_type("budget", budget, numbers.Real | None, "a number of dollars")
    if budget is None:
        return math.inf
    if isinstance(budget, bool) or not budget > 0:
        raise InputError(f"--budget takes a number of dollars above 0, not '{budget}'.")
    return float(budget)


def as_list(name: str, value: Any) -> str | None:
    """Names with commas between them, as the command line takes them."""
    check_type(name, value, str | list | tuple | None, "text, or a list of names")
    return value if isinstance(value, str | None) else ",".join(map(str, value))


@contextlib.contextmanager
def storage_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"{error}\nNothing finished is lost: mend that, and the same command resumes.") from error


def override(document: Document, overrides: Overrides | None, options: dict[str, Any]) -> None:
    document.override(as_overrides(overrides))
    document.override(plain({key: value for key, value in options.items() if value is not None}))
    names_methods = any(path[0] == "methods" for path in document.overridden)
    if names_methods and document.shipped and ("search", "erm_alone") not in document.overridden:
        document.override({"search.erm_alone": False})


def out_folder(out: PathLike | None, name: str) -> Folder:
    path = as_path("out", out)
    return Folder.at(path) if path else default_root() / name
