"""Finds a method by its name."""

import functools
import pkgutil

from raydebias.errors import InputError, suggest
from raydebias.methods.base import Method

BUILT_IN = {
    "erm": "Erm",
    "meta_mixup": "MetaMixup",
    "selecmix": "SelecMix",
}


@functools.cache
def find_method(name: str) -> type[Method]:
    if name not in BUILT_IN:
        raise InputError(f"unknown method '{name}'. {suggest(name, BUILT_IN)}")
    return pkgutil.resolve_name(f"raydebias.methods.{name}:{BUILT_IN[name]}")
