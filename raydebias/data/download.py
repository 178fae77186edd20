"""What a generated benchmark is, and its download."""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from raydebias.config.sections import DataSpec
from raydebias.errors import InputError
from raydebias.progress import log


class Drawn(NamedTuple):
    """One split."""

    pixels: np.ndarray
    labels: np.ndarray
    bias: np.ndarray
    units: np.ndarray | None = None  # Where several rows are drawn from one picture.


class Benchmark(NamedTuple):
    draw: Callable[[DataSpec], Iterator[tuple[str, Drawn]]]
    classes: list[str]
    bias_values: list[str]  # The first is the usual one of the first class, and so on.
    files: list[Path]  # From which it is drawn.


def download(dataset: str, root: Path, advice: str) -> None:
    """`advice` tells the user where to put the files if this fails."""
    from torchvision import datasets

    log.info("Downloading %s to %s", dataset, root)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            getattr(datasets, dataset)(root, download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"{dataset} could not be downloaded. {advice}, or set data.root to where they are.") from error
