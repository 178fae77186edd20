"""The usual recipe, which the benchmarks compare with: a DataLoader over PNG files, in fp32."""

from pathlib import Path

import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

from raydebias.config.sections import DataSpec
from raydebias.images.dataset import Dataset, Split, pixel_inputs
from raydebias.images.preparing import prepare
from raydebias.models.backbones import make_encoder
from raydebias.models.classifier import make_head
from raydebias.pool import Pool

BATCH = 256


def write_images(split: Split, folder: Path) -> None:
    for row, label in enumerate(split.labels.tolist()):
        parent = folder / f"{label:02}"
        parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(split.inputs[row].permute(1, 2, 0).numpy()).save(parent / f"{row}.png")


def loader(folder: Path) -> DataLoader:
    """A batch's targets are the numbers that name its images' folders."""
    numbers = sorted(int(path.name) for path in folder.iterdir())
    return DataLoader(ImageFolder(folder, ToTensor(), numbers.__getitem__), BATCH, shuffle=True)


def network() -> nn.Module:
    encoder, size = make_encoder("mlp", (3, 28, 28))
    return nn.Sequential(encoder, make_head(size, 100, 10))


@torch.no_grad()
def predict(model: nn.Module, batches: DataLoader) -> tuple[torch.Tensor, torch.Tensor]:
    """Predictions and targets."""
    predictions = []
    targets = []
    for images, target in batches:
        predictions.append(model(images).argmax(dim=1))
        targets.append(target)
    return torch.cat(predictions), torch.cat(targets)


def datasets(spec: DataSpec) -> tuple[Dataset, Dataset]:
    """The pixels that a search trains on, and those that test it."""
    data = prepare(spec)
    pooled, test = (Dataset.of(rows, data.summary, pixel_inputs(rows, Pool())) for rows in (data.pooled, data.test))
    return pooled, test
