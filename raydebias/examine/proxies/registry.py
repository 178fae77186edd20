"""The kinds of proxy by name, and their fitting, saving and loading."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from raydebias.examine.examination import Examination
from raydebias.examine.proxies.base import Findings, Proxy, ProxyInputs
from raydebias.examine.proxies.gce import GceProxy
from raydebias.examine.proxies.ridge import RidgeProxy
from raydebias.models.weights import under_prefix, with_prefix
from raydebias.store import layout
from raydebias.store.findings import Cue
from raydebias.store.folder import Folder
from raydebias.store.proxy_file import ProxyFile, read_proxy, write_proxy
from raydebias.training.hardware import describe_device, with_precision

# `auto` is the first that the model can feed.
PROXIES: dict[str, type[Proxy]] = {
    "ridge": RidgeProxy,
    "gce": GceProxy,
}


def ignored_settings(kind: str) -> dict[str, str]:
    """The keys of the proxy section that this kind does not read, each with the kind that does."""
    return {key: other for other, proxy in PROXIES.items() if other != kind for key in proxy.own_settings}


def fit_proxy(inputs: ProxyInputs, cues: Sequence[Cue], examination: Examination | None = None) -> Proxy:
    """A search and an audit both get their findings here, and so agree."""
    proxy = PROXIES[inputs.spec.kind].fit(inputs)
    telling = [cue for cue in cues if cue.tells != "nothing"]
    survey = examination.survey if examination else None
    summary = proxy.findings.summary.model_copy(update={"cues": telling, "survey": survey})
    return replace(proxy, findings=replace(proxy.findings, summary=summary).to(inputs.dist.device))


def save_proxy(folder: Folder, proxy: Proxy, inputs: ProxyInputs) -> None:
    tensors = with_prefix("findings", proxy.findings.tensors()) | with_prefix("weights", proxy.weights)
    arrays = {name: tensor.cpu().contiguous().numpy() for name, tensor in tensors.items()}
    device = inputs.dist.device
    precision = with_precision(inputs.train, device).precision
    write_proxy(folder, ProxyFile(arrays, proxy.findings.summary, describe_device(device), precision))


def load_proxy(folder: Folder, kind: str, device: torch.device) -> Proxy:
    stored = read_proxy(folder)
    if stored is None:
        raise FileNotFoundError(f"{folder}/{layout.PROXY} is missing or damaged")
    tensors = {name: torch.tensor(array) for name, array in stored.arrays.items()}
    findings = Findings(stored.summary, **under_prefix("findings", tensors))
    return PROXIES[kind](findings.to(device), under_prefix("weights", tensors))
