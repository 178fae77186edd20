"""Find image classifiers that ignore shortcuts, without labels for the shortcut."""

import importlib
from typing import TYPE_CHECKING, Any

from raydebias.errors import InputError, RunError

if TYPE_CHECKING:
    from raydebias.api import audit, evaluate, predict, train, tune
    from raydebias.config.sections import Settings
    from raydebias.methods.base import Method, Update
    from raydebias.models.saved import load_model
    from raydebias.store.output import Output

__all__ = [
    "InputError",
    "Method",
    "Output",
    "RunError",
    "Settings",
    "Update",
    "audit",
    "evaluate",
    "load_model",
    "predict",
    "train",
    "tune",
]

# Imported on first use, so that `--help` needs no torch and `load_model` no Ray.
_HOMES = {
    **dict.fromkeys(("audit", "evaluate", "predict", "train", "tune"), "api"),
    "load_model": "models.saved",
    "Output": "store.output",
    "Method": "methods.base",
    "Update": "methods.base",
    "Settings": "config.sections",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'raydebias' has no attribute '{name}'")
    return getattr(importlib.import_module(f"raydebias.{_HOMES[name]}"), name)
