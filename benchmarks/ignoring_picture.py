"""Draws the picture of what a model sees: python benchmarks/ignoring_picture.py DATA_ROOT

DATA_ROOT holds leaves/lab/<class>/*.jpg, from PlantVillage, and their masks in leaves/masks/.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFilter

from raydebias.config.sections import DataSpec
from raydebias.examine.encoders import Encoder
from raydebias.examine.examination import ORIGINAL, SEEN
from raydebias.examine.examiner import Examiner
from raydebias.images.preparing import prepare
from raydebias.models.choice import DEFAULT_BACKBONE
from raydebias.models.frozen import FrozenBackbone
from raydebias.pool import Pool

SIDE = 168
EACH = 45
GROUNDS = {"healthy": (150, 105, 60), "rust": (70, 120, 190), "scab": (175, 175, 180)}
ROWS = {ORIGINAL: "Training\nimages", "surroundings": "Surroundings\nswapped", SEEN: "What the\nmodel sees"}


def drawn_ground(label: str, rng: np.random.Generator) -> Image.Image:
    """Planks, waves or pebbles."""
    ground = Image.new("RGB", (SIDE, SIDE), GROUNDS[label])
    draw = ImageDraw.Draw(ground)
    for _ in range(90):
        x, y = rng.integers(-20, SIDE, 2).tolist()
        shade = tuple((np.array(GROUNDS[label]) * rng.uniform(0.6, 1.3)).astype(int).tolist())
        if label == "healthy":
            draw.rectangle((x, y - 60, x + 12, y + 60), shade, "black")
        elif label == "rust":
            draw.arc((x - 25, y, x + 25, y + 18), 0, 180, shade, 5)
        else:
            draw.ellipse((x, y, x + 26, y + 20), shade, "dimgrey")
    return ground.filter(ImageFilter.GaussianBlur(0.6))


def write_task(leaves: Path, folder: Path) -> None:
    rng = np.random.default_rng(0)
    for label in GROUNDS:
        (folder / label).mkdir()
        # The masks are rough. The largest have no holes.
        masks = sorted((leaves / "masks" / label).glob("*.png"), key=lambda path: -np.mean(Image.open(path)))
        for path in masks[:EACH]:
            leaf = Image.open(leaves / "lab" / label / f"{path.stem}.jpg").convert("RGB")
            leaf.putalpha(Image.open(path).convert("L").resize(leaf.size))
            side = int(rng.integers(95, 125))
            leaf = leaf.resize((side, side)).rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR)
            image = drawn_ground(label, rng)
            image.paste(leaf, tuple(rng.integers(0, SIDE - side, 2).tolist()), leaf)
            image.save(folder / label / f"{path.stem}.png")


def main(root: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_task(root / "leaves", Path(folder))
        dataset = prepare(DataSpec(source=folder, copies="exact", test_share=0.05))
        backbone = FrozenBackbone(DEFAULT_BACKBONE, (3, SIDE, SIDE), None)
        examiner = Examiner(dataset.pooled, Encoder(backbone, dataset.images.framing, "auto", Pool()))
        shown = examiner.examination([], frozen=True).shown
    figure = Figure(figsize=(9.4, 3.35), layout="constrained")
    for axes, (name, title) in zip(figure.subplots(len(ROWS)), ROWS.items(), strict=True):
        axes.imshow(np.concatenate(shown[name].permute(0, 2, 3, 1).numpy(), axis=1))
        axes.set_ylabel(title, rotation=0, horizontalalignment="right", verticalalignment="center")
        axes.set(xticks=[], yticks=[], frame_on=False)
    figure.savefig(
        Path(__file__).parents[1] / "docs/ignoring.jpg", dpi=120, bbox_inches="tight", pil_kwargs={"quality": 88}
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
