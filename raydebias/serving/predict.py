"""A saved model's predictions for images, and heat maps of the parts of a picture that speak for them."""

import contextlib
import itertools
import math
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image, PngImagePlugin
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.images.batches import as_float
from raydebias.images.decoding.pictures import HEAT_MAP_TEXT, decode_into, is_heat_map
from raydebias.images.decoding.pixels import chunks
from raydebias.images.table import Images, Item
from raydebias.models.backbones import Block, blocks_of
from raydebias.models.saved import SavedModel
from raydebias.progress import Meter
from raydebias.serving.runnable import Outputs, Runnable
from raydebias.store.tables import Row

COLUMNS = ("path", "prediction", "confidence", "heat_map", "unfamiliar")
SCORE = "score_"  # Before a class's name, as a column.
HEAT_MAP_SIDE = 336
# A transformer's last blocks have moved the evidence into the class token already.
TRANSFORMER_DEPTH = 0.75
HEAT = torch.tensor([255.0, 40.0, 0.0]).view(3, 1, 1)


def predict(
    model: Runnable, images: Images, heat_folder: Path | None = None, scores: bool = False
) -> tuple[list[Row], list[str]]:
    """A row for each image that can be read, and the others' faults. Nothing is cached."""
    step = model.batch_size
    if heat_folder:
        step = min(step, 8)  # Their gradients need every activation.
    side = model.framing.size
    meter = Meter("Predicting", len(images))
    pictures = images.pictures()
    rows = []
    unreadable = []
    for start in range(0, len(images), step):
        batch = list(itertools.islice(pictures, step))
        pixels = torch.zeros(len(batch), 3, side, side, dtype=torch.uint8)
        faults = decode_into(pixels.numpy(), batch, model.framing)
        if heat_folder:
            assert model.saved is not None
            device = next(model.saved.parameters()).device
            heated = explained(model.saved, as_float(pixels.to(device), torch.float32))
        for at, row in enumerate(_rows(model, model(pixels), images.items[start : start + step], scores)):
            if at in faults:
                unreadable.append(f"{row['path']}: {faults[at]}")
                continue
            if heat_folder:
                row["heat_map"] = str(_save_heat_map(heated[at], heat_folder, start + at, row["path"]))
            rows.append(row)
        meter.add(len(batch))
    return rows, unreadable


def predict_decoded(model: Runnable, images: Images) -> tuple[list[Row], Tensor]:
    """Also the logits."""
    meter = Meter("Predicting", len(images))
    rows: list[Row] = []
    logits = []
    for chunk in chunks(images, model.batch_size):
        outputs = model(torch.from_numpy(chunk.pixels()))
        rows += _rows(model, outputs, images.items[len(rows) : len(rows) + len(chunk.keys)])
        logits.append(outputs.logits)
        meter.add(len(chunk.keys))
    return rows, torch.cat(logits)


def _rows(model: Runnable, outputs: Outputs, items: list[Item], scores: bool = False) -> Iterator[Row]:
    probabilities = outputs.logits.double().softmax(dim=1)
    best = probabilities.max(dim=1)
    for at, item in enumerate(items):
        flag = ""
        if outputs.unfamiliar is not None:
            flag = "yes" if outputs.unfamiliar[at] else "no"
        confidence = round(float(best.values[at]), 6)
        row = {
            "path": item.name,
            "prediction": model.classes[best.indices[at]],
            "confidence": confidence,
            "unfamiliar": flag,
        }
        if scores:
            row |= {
                SCORE + name: float(f"{each:.9g}")
                for name, each in zip(model.classes, probabilities[at].tolist(), strict=True)
            }
        yield row


def unfamiliar_share(rows: Collection[Row]) -> float | None:
    """None where the model cannot tell."""
    flags = [row["unfamiliar"] == "yes" for row in rows if row["unfamiliar"]]
    return sum(flags) / len(flags) if flags else None


def _save_heat_map(pixels: torch.Tensor, folder: Path, position: int, name: str) -> Path:
    """Numbered, since images in different folders may share a name."""
    safe_name = re.sub(r"[^A-Za-z0-9_-]+", "_", Path(name).stem)[:80]
    stem = f"{position}-{safe_name}"
    path = folder / f"{stem}.png"
    numbers = itertools.count(2)
    while path.is_symlink() or (path.exists() and not is_heat_map(path)):  # A picture of the user's own.
        path = folder / f"{stem}-{next(numbers)}.png"
    folder.mkdir(parents=True, exist_ok=True)
    side = max(HEAT_MAP_SIDE, pixels.shape[-1])
    mark = PngImagePlugin.PngInfo()
    mark.add_text(*HEAT_MAP_TEXT)  # So that it is never listed as one of the user's images.
    Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize((side, side)).save(path, pnginfo=mark)
    return path


@torch.no_grad()
def explained(model: SavedModel, images: Tensor) -> Tensor:
    """uint8 pictures of what the model sees of float `images`, under their heat maps."""
    seen = model.seen(images)
    return overlaid(seen.cpu() * 255, heat_maps(model, seen))


@torch.enable_grad()
def heat_maps(model: SavedModel, images: Tensor) -> Tensor:
    """Of what the model sees, from 0 to 1, as (image, height, width): HiResCAM (Draelos and Carin, 2020)."""
    images = images.detach().clone().requires_grad_()
    blocks = [block for block in map(_explained_block, (model.encoder, model.siglip)) if block]
    outputs = {}

    def keep(module: Any, inputs: Any, output: Any) -> None:
        outputs[module] = output

    with contextlib.ExitStack() as hooks:
        for block in blocks:
            hooks.enter_context(block.module.register_forward_hook(keep))
        logits = model.classify(images)
    lead = (logits.max(dim=1).values - logits.mean(dim=1)).sum()
    found = [_block_heat(block, outputs.get(block.module), lead) for block in blocks]
    maps = [each for each in found if each is not None]
    if not maps:
        maps = [(images * torch.autograd.grad(lead, images)[0]).sum(dim=1, keepdim=True)]
    # Where the names guide the model, both backbones speak, each on a grid of its own.
    side = maps[0].shape[-1]
    parts = [F.interpolate(each, side, mode="bilinear") * (each.shape[-1] / side) ** 2 for each in maps]
    heat = torch.stack(parts).sum(dim=0).detach().relu()
    if heat.shape[-1] > 8:
        heat = F.avg_pool2d(heat, 3, 1, 1)
    heat = F.interpolate(heat, images.shape[-2:], mode="bilinear")[:, 0]
    return heat / heat.amax(dim=(1, 2), keepdim=True).clamp(min=1e-20)


def _explained_block(encoder: nn.Module | None) -> Block | None:
    blocks = blocks_of(encoder) if encoder else []
    if not blocks:
        return None
    depth = TRANSFORMER_DEPTH if blocks[0].prefix_tokens else 1
    return blocks[round(depth * (len(blocks) - 1))]


def _block_heat(block: Block, output: Any, lead: Tensor) -> Tensor | None:
    """None where the block's output is no square of places."""
    places = block.places(output)
    if places is None:
        return None
    side = math.isqrt(places.shape[1])
    if side**2 != places.shape[1]:
        return None
    gradient = block.places(torch.autograd.grad(lead, output, retain_graph=True)[0])
    assert gradient is not None
    return (places * gradient).sum(dim=2).view(-1, 1, side, side)


def overlaid(pixels: Tensor, heat: Tensor) -> Tensor:
    """`pixels` run to 255. They come back as uint8, dimmed where they do not count and red where they do."""
    heat = heat.cpu()[:, None]
    return torch.lerp(pixels * (0.45 + 0.55 * heat), HEAT, 0.55 * heat).round().to(torch.uint8)
