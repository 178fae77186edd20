"""torchvision's downloads."""

import contextlib
import io
from pathlib import Path

from raydebias.errors import InputError
from raydebias.progress import log


def download(dataset: str, root: Path, advice: str) -> None:
    """`advice` tells the user where to put the files if this fails."""
    from torchvision import datasets

    log.info("Downloading %s to %s", dataset, root)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            getattr(datasets, dataset)(root, download=True)
    except (RuntimeError, OSError) as error:
        raise InputError(f"{dataset} could not be downloaded. {advice}, or set data.root to where they are.") from error
