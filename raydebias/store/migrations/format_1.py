"""From format 1 to format 2."""

import hashlib
import io
import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from raydebias.store.migrations.editing import pin


def study(record: dict[str, Any]) -> None:
    pin(record, "data", "split_rule", "stratified")
    pin(record, "data", "planted_ratio", None)
    pin(record, "data", "max_image_size", 224)
    pin(record, "data", "skip_unlabelled", False)
    pin(record, "data", "layout", "auto")
    pin(record, "data", "corrections", None)
    pin(record, "model", "input_size", None)
    pin(record, "proxy", "kind", "gce")
    pin(record, "proxy", "cv_folds", 5)
    for entry in record["studies"].values():
        entry["code"] = None  # A plug-in's digest was not kept.
    record["objective"] = record["space"]["search"]["objective"]
    record["spreads_bias"] = False


def model_card(record: dict[str, Any]) -> None:
    record["input_size"] = None
    record["frozen"] = None
    record["temperature"] = 1


def fingerprint(summary: Any, columns: dict[str, np.ndarray], pixels: dict[str, Iterable[np.ndarray]]) -> str:
    """As format 1 took it: of the files that held the labels, the bias values and the pixels.

    That format stored no rows, so nothing else shows that the splits, cut again, are those of the study.
    """
    digests = {}
    for name, column in columns.items():
        if name.endswith(("labels", "bias", "checked")):
            file = io.BytesIO()
            np.save(file, column)
            digests[name] = hashlib.sha256(file.getvalue())
    for split, parts in pixels.items():
        file = io.BytesIO()
        about = {"descr": "|u1", "fortran_order": False, "shape": (summary.sizes[split], *summary.shape)}
        np.lib.format.write_array_header_1_0(file, about)
        digests[f"{split}-inputs"] = hashlib.sha256(file.getvalue())
        for part in parts:
            digests[f"{split}-inputs"].update(part.data)
    whole = hashlib.sha256(json.dumps([summary.classes, summary.bias_values]).encode())
    for name in sorted(digests):
        whole.update(digests[name].digest())
    return whole.hexdigest()[:20]
