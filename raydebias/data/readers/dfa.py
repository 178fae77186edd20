"""The folders in which DFA publishes its data, BFFHQ among it."""

import re
from pathlib import Path

from raydebias.config.sections import DataSpec
from raydebias.data.listing import Listing
from raydebias.data.readers.file_names import by_file_name
from raydebias.errors import InputError

_DFA_NAME = r".*_(?P<label>\d+)_(?P<bias>\d+)"


def dfa_ratios(folder: Path) -> dict[float, Path]:
    """The `<p>pct` folders, by the bias ratio of each."""
    ratios = {}
    for path in sorted(folder.glob("*pct/align")):
        match = re.fullmatch(r"(\d+(\.\d+)?)pct", path.parent.name)
        if match:
            ratio = round(1 - float(match[1]) / 100, 6)
            ratios[ratio] = path.parent
    return ratios


def list_dfa(folder: Path, spec: DataSpec) -> Listing:
    ratios = dfa_ratios(folder)
    chosen = ratios.get(round(spec.bias_ratio, 6)) if len(ratios) > 1 else next(iter(ratios.values()))
    if chosen is None:
        raise InputError(f"data.bias_ratio: {folder} has {', '.join(map(str, ratios))}, not {spec.bias_ratio}.")
    # BFFHQ's top-level valid/ has no conflict to select on, so validation is cut from training.
    parts = [(chosen / "align", "train"), (chosen / "conflict", "train"), (chosen / "valid", "val")]
    metrics = ("test_conflicting_accuracy",) if (folder / "valid").is_dir() else ()
    return by_file_name(folder, [*parts, (folder / "test", "test")], _DFA_NAME, "*_<label>_<bias>", *metrics)
