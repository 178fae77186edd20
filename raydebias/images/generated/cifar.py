"""corrupted-cifar10: photographs whose kind of corruption, one of CIFAR-10-C's at level 5, gives their class away.

Pillow, SciPy and matplotlib give the effects that they have. The packaged versions of CIFAR-10-C's
code carry ImageNet's strengths and work one image at a time.
"""

import io
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from matplotlib.colors import hsv_to_rgb, rgb_to_hsv
from numpy.random import Generator
from PIL import Image
from scipy import ndimage
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as T

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.images.decoding.pictures import Framing, decode_into
from raydebias.images.generated.benchmarks import Drawn, download
from raydebias.images.readers.label_file import list_parquet
from raydebias.images.splits import generated_bias, limited_rows, split_rng
from raydebias.progress import Progress, advance

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
VALIDATION_SHARE = 0.1
CHUNK = 500
Corruption = Callable[[Tensor, Generator], Tensor]


def cifar_files(spec: DataSpec) -> list[Path]:
    """Parquet files under cifar10/, or else torchvision's copy, downloaded first where it is missing."""
    parquet = sorted((spec.folder / "cifar10").rglob("[!.]*.parquet"))
    if parquet:
        return parquet
    batches = spec.folder / "cifar-10-batches-py"
    if not (batches / "test_batch").exists():
        download("CIFAR10", spec.folder, f"Put {batches.name}/, or Parquet files under cifar10/, in {spec.folder}")
    return sorted(batches.iterdir())


def _read(spec: DataSpec, split: str) -> tuple[np.ndarray, np.ndarray]:
    files = cifar_files(spec)
    if files[0].suffix != ".parquet":
        from torchvision.datasets import CIFAR10

        found = CIFAR10(spec.folder, train=split == "train")
        return found.data.transpose(0, 3, 1, 2), np.array(found.targets)
    listing = list_parquet([path for path in files if path.name.startswith(split)], spec.folder / "cifar10", spec)
    if not listing.items or {item.label for item in listing.items} - set(CLASSES):
        raise InputError(f"{spec.folder}/cifar10 needs {split}-*.parquet with CIFAR-10's images and class names.")
    images = np.empty((len(listing.items), 3, 32, 32), np.uint8)
    faults = decode_into(images, list(listing.pictures()), Framing(images.shape[-1]))
    if faults:
        raise InputError(f"{len(faults)} images under {spec.folder}/cifar10 are damaged.")
    return images, np.array([CLASSES.index(item.label) for item in listing.items])


def draw_cifar(spec: DataSpec) -> Iterator[tuple[str, Drawn]]:
    train = _read(spec, "train")
    test = _read(spec, "test")
    order = np.random.default_rng(spec.seed).permutation(len(train[1]))
    train_rows, val_rows = np.split(order, [round(len(order) * (1 - VALIDATION_SHARE))])
    parts = {"train": (train, train_rows), "val": (train, val_rows), "test": (test, np.arange(len(test[1])))}
    corruptions = SETS[spec.corruptions]
    for split, ((images, labels), all_rows) in parts.items():
        rows = all_rows[limited_rows(spec, split, len(all_rows))]
        bias = generated_bias(spec, split, labels[rows], 10)
        rng = split_rng(spec, split, 4)
        corrupted = np.empty((len(rows), *images.shape[1:]), np.uint8)
        for value, corruption in enumerate(corruptions.values()):
            chosen = np.flatnonzero(bias == value)
            for start in range(0, len(chosen), CHUNK):
                part = chosen[start : start + CHUNK]
                corrupted[part] = corrupt(images[rows[part]], corruption, rng)
            advance(Progress(f"Corrupting the {split} images", value + 1, 10))
        yield split, Drawn(corrupted, labels[rows], bias)


def _floats(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values).float()


def _field(images: Tensor, rng: Generator, mean: float, spread: float) -> Tensor:
    """One layer of Gaussian noise for each image."""
    return _floats(rng.normal(mean, spread, (len(images), 1, *images.shape[2:])))


def _blur(images: Tensor, sigma: float) -> Tensor:
    return _floats(ndimage.gaussian_filter(images.numpy(), (0, 0, sigma, sigma), mode="nearest"))


def _resample(images: Tensor, zoom: float = 1, shift: Tensor | float = 0) -> Tensor:
    """Zoomed about the centre, then moved by `shift` pixels, which broadcasts to (N, H, W, 2)."""
    grid = F.affine_grid(torch.eye(2, 3)[None] / zoom, [1, *images.shape[1:]], align_corners=False)
    grid = (grid + 2 * shift / images.shape[-1]).expand(len(images), -1, -1, -1)
    return F.grid_sample(images, grid, padding_mode="border", align_corners=False)


def _streak(images: Tensor, radius: int, sigma: float, degrees: np.ndarray) -> Tensor:
    """Motion blur: a one-sided Gaussian along each image's own direction."""
    direction = _floats(np.stack([np.cos(np.radians(degrees)), np.sin(np.radians(degrees))], 1)).view(-1, 1, 1, 2)
    weights = (-(torch.arange(radius + 1) ** 2) / (2 * sigma**2)).softmax(dim=0)
    return torch.stack([w * _resample(images, shift=step * direction) for step, w in enumerate(weights)]).sum(dim=0)


def _stretch(layer: Tensor) -> Tensor:
    low = layer.amin((1, 2, 3), keepdim=True)
    high = layer.amax((1, 2, 3), keepdim=True)
    return (layer - low) / (high - low)


def _clouds(images: Tensor, rng: Generator, decay: float) -> Tensor:
    """Fractal noise in [0, 1], each octave weaker by decay²."""
    octaves = [_floats(rng.uniform(-1, 1, (len(images), 1, 2**level + 1, 2**level + 1))) for level in range(1, 6)]
    layers = [F.interpolate(octave, images.shape[2:], mode="bilinear", align_corners=True) for octave in octaves]
    return _stretch(torch.stack([layer / decay ** (2 * level) for level, layer in enumerate(layers)]).sum(dim=0))


def _in_hsv(images: Tensor, channel: int, scale: float, offset: float) -> Tensor:
    hsv = rgb_to_hsv(images.permute(0, 2, 3, 1).numpy())
    hsv[..., channel] = (hsv[..., channel] * scale + offset).clip(0, 1)
    return _floats(hsv_to_rgb(hsv)).permute(0, 3, 1, 2)


def snow(images: Tensor, rng: Generator) -> Tensor:
    flakes = _resample(_field(images, rng, 0.3, 0.3), zoom=1.25)
    flakes = torch.where(flakes > 0.65, flakes, 0).clamp(0, 1)
    flakes = _streak(flakes, 14, 12, rng.uniform(-135, -45, len(images)))
    washed = torch.lerp(images, torch.maximum(images, T.rgb_to_grayscale(images) * 1.5 + 0.5), 0.2)
    return washed + flakes + flakes.flip(2, 3)


def frost(images: Tensor, rng: Generator) -> Tensor:
    """The original overlays photographs of frost. This draws icy needles over a haze."""
    seeds = [(_field(images, rng, 0, 1) > 1.9).float() for _ in range(3)]
    needles = torch.stack([_streak(seed, 4, 3, rng.uniform(0, 360, len(images))) for seed in seeds]).sum(dim=0)
    texture = (0.35 + 0.35 * _clouds(images, rng, 1.2) + 0.9 * needles).clamp(0, 1)
    return 0.75 * images + 0.45 * texture * torch.tensor([0.85, 0.95, 1.0]).view(3, 1, 1)


def fog(images: Tensor, rng: Generator) -> Tensor:
    brightest = images.amax((1, 2, 3), keepdim=True)
    return (images + 1.5 * _clouds(images, rng, 1.75)) * brightest / (brightest + 1.5)


def spatter(images: Tensor, rng: Generator) -> Tensor:
    mud = _blur((_blur(_field(images, rng, 0.65, 0.1), 0.5) > 0.68).float(), 0.6)
    return torch.lerp(images, torch.tensor([63, 42, 20]).view(3, 1, 1) / 255, torch.where(mud >= 0.8, mud, 0))


def elastic(images: Tensor, rng: Generator) -> Tensor:
    size = images.shape[2:]
    ripples = 3.2 * _blur(_floats(rng.uniform(-1, 1, (len(images), 2, *size))), 0.96)
    corners = _floats(rng.uniform(-0.96, 0.96, (len(images), 2, 2, 2)))
    warp = F.interpolate(corners, size, mode="bilinear", align_corners=True)
    return _resample(images, shift=(ripples + warp).permute(0, 2, 3, 1))


def glass(images: Tensor, rng: Generator) -> Tensor:
    pixels = _blur(images, 0.4).numpy()
    each = np.arange(len(images))
    for _ in range(2):
        for row in range(images.shape[2] - 1, 1, -1):
            for column in range(images.shape[3] - 1, 1, -1):
                up, left = rng.integers(0, 2, (2, len(images)))
                here = (each, slice(None), row, column)
                there = (each, slice(None), row - up, column - left)
                pixels[here], pixels[there] = pixels[there], pixels[here]
    return _blur(_floats(pixels), 0.4)


def impulse(images: Tensor, rng: Generator) -> Tensor:
    draws = _floats(rng.random(images.shape))
    return torch.where(draws < 0.07, (draws < 0.035).float(), images)


def jpeg(images: Tensor, rng: Generator) -> Tensor:
    decoded = []
    for pixels in (images * 255).round().byte().permute(0, 2, 3, 1).numpy():
        data = io.BytesIO()
        Image.fromarray(pixels).save(data, "jpeg", quality=40)
        decoded.append(np.asarray(Image.open(data)))
    return _floats(np.stack(decoded)).permute(0, 3, 1, 2) / 255


def pixelate(images: Tensor, rng: Generator) -> Tensor:
    small = F.interpolate(images, int(0.65 * images.shape[-1]), mode="area")
    return F.interpolate(small, images.shape[2:], mode="nearest-exact")


# In each set, the corruption of class 0 comes first.
SETS: dict[int, dict[str, Corruption]] = {
    1: {
        "snow": snow,
        "frost": frost,
        "fog": fog,
        "brightness": lambda images, rng: _in_hsv(images, 2, 1, 0.3),
        "contrast": lambda images, rng: torch.lerp(images.mean((2, 3), keepdim=True), images, 0.15),
        "spatter": spatter,
        "elastic": elastic,
        "jpeg": jpeg,
        "pixelate": pixelate,
        "saturate": lambda images, rng: _in_hsv(images, 1, 2.5, 0.2),
    },
    2: {
        "gaussian noise": lambda images, rng: images + _floats(rng.normal(0, 0.1, images.shape)),
        "shot noise": lambda images, rng: _floats(rng.poisson(images.numpy() * 50) / 50),
        "impulse noise": impulse,
        "speckle noise": lambda images, rng: images * _floats(rng.normal(1, 0.2, images.shape)),
        "gaussian blur": lambda images, rng: _blur(images, 1),
        # A disc of radius 1.5 covers three by three pixels.
        "defocus blur": lambda images, rng: _floats(ndimage.uniform_filter(images.numpy(), (1, 1, 3, 3))),
        "glass blur": glass,
        "motion blur": lambda images, rng: _streak(images, 9, 2.5, rng.uniform(-45, 45, len(images))),
        "zoom blur": lambda images, rng: torch.stack([_resample(images, 1 + n / 100) for n in range(26)]).mean(dim=0),
        "clean": lambda images, rng: images,
    },
}


def corrupt(images: np.ndarray, corruption: Corruption, rng: Generator) -> np.ndarray:
    """uint8 images (N, 3, H, W), corrupted."""
    return (corruption(_floats(images) / 255, rng).clamp(0, 1) * 255).round().to(torch.uint8).numpy()
