"""What the parts of results.py share: measurements that are made once, timed commands, and tables."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from raydebias.store.tables import Row

ROOT = Path(__file__).parents[1]
Measured = tuple[list[Row], dict[str, str]]  # A CSV file's rows, and the text of each block in the results page.
Part = Callable[[Path, Path], Measured]


def once(record: Path, measure: Callable[..., Any], *arguments: Any) -> Any:
    path = record.with_name(f"{record.name}.json")
    if not path.exists():
        started = time.monotonic()
        path.write_text(json.dumps(measure(*arguments)))
        print(f"{record.name}: {time.monotonic() - started:.0f} s", file=sys.stderr, flush=True)
    return json.loads(path.read_bytes())


def seconds(*words: object, cache: Path) -> float:
    """Runs Python with these arguments."""
    environment = os.environ | {"RAYDEBIAS_CACHE": str(cache)}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return round(time.perf_counter() - started, 1)


def select(rows: Iterable[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def percent(rows: Iterable[Row], key: str) -> str:
    """The mean, or nothing where no row has a value."""
    values = [row[key] for row in rows if row.get(key) is not None]
    return f"{100 * fmean(values):.1f}" if values else ""


def markdown(header: Sequence[object], lines: Iterable[Sequence[object]]) -> str:
    rows = ["| " + " | ".join(map(str, line)) + " |" for line in (header, *lines)]
    return "\n".join([rows[0], "|---" * len(header) + "|", *rows[1:]])
