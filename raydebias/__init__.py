"""Find image classifiers that ignore shortcuts, without labels for the shortcut."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from raydebias.errors import InputError, RunError

if TYPE_CHECKING:
    from raydebias.api.models import calibrate, evaluate, predict
    from raydebias.api.tuning import audit, train, tune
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
    "calibrate",
    "evaluate",
    "load_model",
    "predict",
    "train",
    "tune",
]

# On a busy machine, a thread that spins while it waits keeps the core from the thread that it waits for.
# OpenMP, which MKL uses too, and OpenBLAS read these once, when torch and NumPy are imported.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")

# Imported on first use, so that `--help` needs no torch and `load_model` no Ray.
_HOMES = {
    **dict.fromkeys(("audit", "train", "tune"), "api.tuning"),
    **dict.fromkeys(("calibrate", "evaluate", "predict"), "api.models"),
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
