"""A fitted proxy's file: its arrays, the summary of its findings, and the hardware that fitted it."""

import json
from dataclasses import dataclass

import numpy as np
import safetensors.numpy

from raydebias.store import layout, migrations
from raydebias.store.findings import FindingsSummary
from raydebias.store.folder import Folder
from raydebias.store.records import RECORD, unpack_arrays


@dataclass(frozen=True)
class ProxyFile:
    arrays: dict[str, np.ndarray]  # The findings' under `findings.`, and the proxy's own under `weights.`.
    summary: FindingsSummary
    device: str
    precision: str


def write_proxy(folder: Folder, proxy: ProxyFile) -> None:
    record = {
        "format": layout.STUDY_FORMAT,
        "summary": proxy.summary.as_dict(),
        "device": proxy.device,
        "precision": proxy.precision,
    }
    encoded = np.frombuffer(json.dumps(record).encode(), np.uint8)
    folder.write(layout.PROXY, safetensors.numpy.save(proxy.arrays | {RECORD: encoded}))


def read_proxy(folder: Folder) -> ProxyFile | None:
    """None where it is missing or damaged. Its seed gives it again."""
    unpacked = unpack_arrays(folder.read(layout.PROXY))
    if unpacked is None:
        return None
    arrays, stored = unpacked
    record = migrations.proxy(stored, arrays, folder)
    if record is None:
        return None
    return ProxyFile(arrays, FindingsSummary(**record["summary"]), record["device"], record["precision"])
