"""Measures the tables of docs/results.md, and writes them there: make results DATA=DATA_ROOT

Each measurement is kept under runs/, with the product's commit, so the same command goes on where it stopped.
Run nothing beside it, since some parts are timed. Name parts after DATA_ROOT to measure only those.
"""

import csv
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import digits
import photos
import speed
from records import ROOT, Part

from raydebias.store.tables import encode_csv

PARTS: dict[str, Part] = {
    "main_search": digits.main_search,
    "colored_mnist": digits.colored_mnist,
    "photos": photos.shortcuts,
    "sites": photos.sites,
    "speed": speed.speed,
}
PRODUCT = ("raydebias", "search_spaces")
PAGE = ROOT / "docs/results.md"


def git(*words: str) -> str:
    return subprocess.check_output(["git", *words, "--", *PRODUCT], cwd=ROOT, text=True).strip()


def replace_block(name: str, text: str) -> None:
    block = re.compile(rf"<!-- {name} -->\n.*?<!-- end -->", re.DOTALL)
    page, count = block.subn(lambda _: f"<!-- {name} -->\n{text}\n<!-- end -->", PAGE.read_text(encoding="utf-8"))
    if count != 1:
        sys.exit(f"{PAGE} needs one block named {name}.")
    PAGE.write_text(page, encoding="utf-8")


def commits() -> str:
    files = defaultdict(list)
    for name in PARTS:
        with (ROOT / f"benchmarks/{name}.csv").open(newline="", encoding="utf-8") as file:
            files[next(csv.DictReader(file))["commit"]].append(f"`{name}.csv`")
    return " ".join(f"Measured at commit {commit}: {', '.join(names)}." for commit, names in files.items())


def main(data: Path, parts: list[str]) -> None:
    if git("status", "--porcelain"):
        sys.exit("Commit your changes to the product first, so that the figures belong to one commit.")
    commit = git("log", "-1", "--format=%h")
    for name in parts or PARTS:
        work = ROOT / f"runs/results-{commit}" / name
        work.mkdir(parents=True, exist_ok=True)
        rows, tables = PARTS[name](data, work)
        columns = ["commit", *dict.fromkeys(key for row in rows for key in row)]
        table = encode_csv([{"commit": commit} | row for row in rows], columns)
        (ROOT / f"benchmarks/{name}.csv").write_text(table, encoding="utf-8")
        for block, text in tables.items():
            replace_block(block, text)
            print(text, end="\n\n", flush=True)
    replace_block("commit", commits())


if __name__ == "__main__":
    main(Path(sys.argv[1]).expanduser().resolve(), sys.argv[2:])
