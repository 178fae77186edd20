"""From format 1 to format 2."""

import hashlib
import io
import json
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


def fingerprint(dataset: Any) -> str:
    """A prepared dataset's, as format 1 took it: of the files that held its labels, its bias values and its pixels.

    That format stored no rows, so nothing else shows that the splits, cut again, are those of the study.
    """
    digests = {}
    for path in dataset.folder.glob("*.npy"):
        split, column = path.stem.split("-")
        if column == "keys":
            digests[f"{split}-inputs.npy"] = _pixels_digest(dataset, split)
        elif column in ("labels", "bias", "checked"):
            digests[path.name] = hashlib.sha256(path.read_bytes()).digest()
    whole = hashlib.sha256(json.dumps([dataset.classes, dataset.info["bias_values"]]).encode())
    for name in sorted(digests):
        whole.update(digests[name])
    return whole.hexdigest()[:20]


def _pixels_digest(dataset: Any, split: str) -> bytes:
    count = dataset.info["sizes"][split]
    header = io.BytesIO()
    about = {"descr": "|u1", "fortran_order": False, "shape": (count, *dataset.info["shape"])}
    np.lib.format.write_array_header_1_0(header, about)
    digest = hashlib.sha256(header.getvalue())
    for chunk in dataset.chunks(split, range(count)):
        digest.update(chunk.pixels().data)
    return digest.digest()
