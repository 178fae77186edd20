"""Images a second on one GPU, beside a plain PyTorch loop. Nothing is downloaded.

Run it alone: python benchmarks/gpu.py
Both train a ResNet-18 with AdamW, random resized crops and flips, in batches of 256, in bf16 where that is fast.
The MLP's rows count each image once for each trial that trains on it: alone, and in a batch of trials.
"""

import itertools
import os
import time
from collections.abc import Callable
from statistics import median
from unittest import mock

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.transforms import v2

from raydebias.config.sections import ModelSpec, TrainSpec
from raydebias.images.dataset import Dataset, pixel_inputs
from raydebias.images.decoding.pictures import Framing
from raydebias.images.decoding.store import content_key
from raydebias.images.readers.columns import with_classes
from raydebias.images.table import Images, Item
from raydebias.methods.context import DrawingContext
from raydebias.methods.registry import find_method
from raydebias.models.backbones import make_encoder
from raydebias.models.classifier import make_head
from raydebias.parallel import DistContext
from raydebias.pool import Pool
from raydebias.training.factory import MethodFactory
from raydebias.training.hardware import choose_device, describe_device, precision_on
from raydebias.training.loop import train_epoch
from raydebias.training.stack import Stack
from tests.helpers import summary_of

BATCH = 256
IMAGES = 40 * BATCH
ROUNDS = 3
MLP_SIDE = 28
Work = Callable[[], object]


def noise(side: int) -> Dataset:
    pictures = np.random.default_rng(0).integers(0, 256, (IMAGES, side, side, 3), np.uint8)
    items = [Item("", str(row % 10), "train", key=content_key(picture)) for row, picture in enumerate(pictures)]
    images = with_classes(Images(items, lambda: iter(pictures), generated=True, framing=Framing(side)))
    return Dataset.of(images, summary_of(images, [-1] * 10, f"noise {side}"), pixel_inputs(images, Pool()))


def ours(dataset: Dataset, name: str, device: torch.device) -> Work:
    factory = MethodFactory(dataset, ModelSpec(backbone="resnet18"), DistContext(device))
    method = find_method(name)
    train = TrainSpec(batch_size=BATCH, lr=1e-3, flip=True, resized_crop=0.5)
    labels = factory.train.labels
    built = factory.build(method, method.Config(), train, 0, labels.clamp(min=1))
    return lambda: train_epoch(built, 0, 0)


def together(dataset: Dataset, name: str, device: torch.device, trials: int) -> Work:
    factory = MethodFactory(dataset, ModelSpec(backbone="mlp"), DistContext(device))
    method = find_method(name)
    guesses = factory.train.labels.clamp(min=1)
    settings = [TrainSpec(batch_size=BATCH, lr=1e-4 * (1 + trial)) for trial in range(trials)]
    built = factory.build(method, method.Config(), settings[0], 0, guesses)
    if trials > 1:
        Stack(built, [factory.build(method, method.Config(), each, 0, guesses, DrawingContext) for each in settings])
    return lambda: train_epoch(built, 0, 0)


class Augmented(TensorDataset):
    def __getitem__(self, row: int) -> tuple[torch.Tensor, torch.Tensor]:
        image, label = super().__getitem__(row)
        augment = v2.Compose([v2.RandomResizedCrop(image.shape[1:], (0.5, 1)), v2.RandomHorizontalFlip()])
        return augment(image), label


def plain(dataset: Dataset, device: torch.device, loader: bool) -> Work:
    """With a DataLoader on eight cores over decoded images, or with one batch that stays on the GPU."""
    encoder, features = make_encoder("resnet18", dataset.summary.shape)
    network = nn.Sequential(encoder, make_head(features, 100, 10)).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-3, fused=True)
    train = dataset.train
    if loader:
        options = {"num_workers": min(os.cpu_count(), 8), "pin_memory": True, "persistent_workers": True}
        batches = DataLoader(Augmented(train.inputs, train.labels), BATCH, shuffle=True, **options)
    else:
        batch = (train.inputs[:BATCH].to(device), train.labels[:BATCH].to(device))
        batches = [batch] * (IMAGES // BATCH)

    def epoch() -> None:
        for images, labels in batches:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16, precision_on("auto", device) == "bf16"):
                logits = network(images.to(device, non_blocking=True) / 255)
                loss = nn.functional.cross_entropy(logits, labels.to(device, non_blocking=True))
            loss.backward()
            optimizer.step()

    return epoch


def rate(epoch: Work) -> float:
    times = []
    for _ in range(1 + ROUNDS):  # The first loads the kernels.
        start = time.perf_counter()
        epoch()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return IMAGES / median(times[1:])


def main() -> None:
    device = choose_device("cuda")
    print("device,side,measure,images_a_second")
    for side in (32, 224):
        dataset = noise(side)
        work = {
            "plain loop with a DataLoader": plain(dataset, device, loader=True),
            "plain loop with no loading": plain(dataset, device, loader=False),
            "erm": ours(dataset, "erm", device),
            "meta_mixup (three batches a step)": ours(dataset, "meta_mixup", device),
        }
        with mock.patch.object(torch.cuda, "mem_get_info", return_value=(0, 0)):
            work["erm on data too large for the card"] = ours(dataset, "erm", device)
        for name, epoch in work.items():
            print(f"{describe_device(device)},{side},{name},{rate(epoch):.0f}", flush=True)
    dataset = noise(MLP_SIDE)
    for name, trials in itertools.product(("erm", "meta_mixup"), (1, 16)):
        images = trials * rate(together(dataset, name, device, trials))
        print(f"{describe_device(device)},{MLP_SIDE},{name} on the MLP in batches of {trials},{images:.0f}")


if __name__ == "__main__":
    main()
