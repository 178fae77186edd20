"""CPU time of steps and epochs on Colored MNIST, on one thread, beside their baselines.

Run it alone: python benchmarks/training.py DATA_ROOT
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import torch
import usual
from torch import nn

from raydebias.config.sections import DataSpec, ModelSpec, ResolvedModel, ResolvedProxy, TrainSpec
from raydebias.examine.proxies.base import ProxyInputs
from raydebias.examine.proxies.gce import GceProxy
from raydebias.images.dataset import Dataset
from raydebias.methods.base import Method
from raydebias.methods.context import DTYPES
from raydebias.methods.registry import find_method
from raydebias.parallel import DistContext
from raydebias.selection.validation import Validation
from raydebias.store.folder import Folder
from raydebias.training import checkpoint
from raydebias.training.factory import MethodFactory
from raydebias.training.loop import train_epoch

ROUNDS = 7
Work = Callable[[], object]


def usual_epoch(dataset: Dataset, folder: Path) -> Work:
    usual.write_images(dataset.train, folder / "train")
    usual.write_images(dataset.val, folder / "val")
    train = usual.loader(folder / "train")
    val = usual.loader(folder / "val")
    network = usual.network()
    optimizer = torch.optim.AdamW(network.parameters(), 3e-3)

    def epoch() -> None:
        for images, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(images), labels).backward()
            optimizer.step()
        torch.save([network.state_dict(), optimizer.state_dict()], folder / "checkpoint.pt")
        usual.predict(network, val)

    return epoch


def bare_products(method: Method) -> Work:
    """An epoch's matrix products, forward and backward, each in the precision that the method gives it."""
    pairs = []
    parts = ((method.model.encoder, DTYPES[method.run.train.precision]), (method.model.head, torch.float32))
    for part, dtype in parts:
        for layer in part.modules():
            if not isinstance(layer, nn.Linear):
                continue
            weight = layer.weight.detach().to(dtype)
            gradient = torch.rand(usual.BATCH, layer.out_features, dtype=dtype)
            inputs = torch.rand(usual.BATCH, layer.in_features, dtype=dtype)
            is_first = not pairs
            pairs += [(inputs, weight.T), (gradient.T, inputs)]
            if not is_first:  # The images need no gradient.
                pairs.append((gradient, weight))

    def epoch() -> None:
        for left, right in pairs * method.run.steps_per_pass:
            left @ right

    return epoch


def main(root: str, folder: Path) -> None:
    torch.set_num_threads(1)
    dataset, _ = usual.datasets(DataSpec(source="colored-mnist", root=root))
    factory = MethodFactory(dataset, ModelSpec(backbone="mlp"), DistContext())
    spec = ResolvedProxy(kind="gce", scored_on="val", epochs=1)
    proxy = GceProxy.fit(ProxyInputs(dataset, ResolvedModel(backbone="mlp"), spec, TrainSpec(), DistContext()))
    guesses = proxy.findings.guesses(dataset.labels)[: len(dataset.train)]

    def build(name: str) -> Method:
        method = find_method(name)
        train = TrainSpec(**method.train_defaults)
        return factory.build(method, method.Config(), train, 0, guesses)

    erm = build("erm")
    meta_mixup = build("meta_mixup")
    selecmix = build("selecmix")

    holdout = Validation(MethodFactory(dataset, ModelSpec(backbone="mlp"), DistContext(), pooled=True), proxy, spec)

    def whole_epoch() -> None:
        train_epoch(erm, 0, 0)
        holdout.score(holdout.held_out([erm]), "blind")
        checkpoint.save([erm], [], Folder.at(folder))

    work: dict[str, Work] = {
        "usual recipe's epoch": usual_epoch(dataset, folder),
        "erm epoch": whole_epoch,
        "bare products": bare_products(erm),
        "erm step": lambda: train_epoch(erm, 0, 0),
        "meta_mixup step": lambda: train_epoch(meta_mixup, 0, 0),
        "selecmix step": lambda: train_epoch(selecmix, 0, 0),
    }
    seconds: dict[str, list[float]] = {name: [] for name in work}
    for name in list(work) * ROUNDS:  # In turn, so that a slow spell of the machine touches all alike.
        start = time.process_time()
        work[name]()
        seconds[name].append(time.process_time() - start)
    print("measure,precision,cpu_milliseconds")
    for name, times in seconds.items():
        steps = 1 if "epoch" in name else erm.run.steps_per_pass
        precision = "fp32" if "usual" in name else erm.run.train.precision
        print(f"{name},{precision},{median(times) / steps * 1e3:.2f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
