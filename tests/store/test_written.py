"""Whatever commands and edits follow each other in one folder, no bytes of a user's or of other work are lost."""

import random
import shutil
from pathlib import Path

import pytest

import raydebias
from raydebias.store.folder import Folder
from raydebias.store.written import Written
from tests.helpers import ROOT, class_folders, cli, search

# A search's own state, which no one edits by hand.
STATE = ("study*.json", "status.json", "optuna.journal", "examples.json", "result.json", ".*", "*.npz", "*.npy")
STATE += ("*tfevents*", "proxy.safetensors", "notes.txt")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_sequence_of_commands_loses_a_users_bytes(tmp_path, seed):
    rng, out, mine = random.Random(seed), tmp_path / "out", set()
    for number, site in enumerate("ab"):
        class_folders(tmp_path / site, first_seed=100 * number)
    trials = iter(range(3, 99, 3))

    def files():
        return sorted(path for path in out.rglob("*") if path.is_file() and ".written" not in path.parts)

    def tune():
        search(tmp_path, data={"source": "a"}, train={"epochs": 1}, search={"trials": next(trials), "batch": 1})

    def other_work(page, command):
        for site in rng.sample("ab", 2):
            command(tmp_path / site)
            mine.add((out / page).read_bytes())
        mine.remove((out / page).read_bytes())  # The same work may replace the last one.

    def edit():
        readable = [path for path in files() if not any(map(path.match, STATE)) and "kept" not in path.name]
        for path in rng.sample(readable, 4):
            if path.name not in ("trials.parquet", "model.safetensors", "results.csv"):
                mine.discard(path.read_bytes())
                path.write_bytes(path.read_bytes() + b" " * rng.randint(1, 99))
                mine.add(path.read_bytes())

    def add():
        model = rng.choice(sorted(out.glob("best-trials/erm/trial-*/model.json"))).parent
        copy = shutil.copytree(model, model.with_name(f"trial-{rng.randint(500, 9999)}{rng.choice(['', '-mine'])}"))
        notes = [folder / "notes.txt" for folder in (model, model.parent, out / "checkpoints/erm/trial-0")]
        for note in notes:
            note.parent.mkdir(parents=True, exist_ok=True)
        kept.extend([*copy.iterdir(), *(note for note in notes if note.write_text("mine"))])

    steps = [
        tune,
        lambda: cli("report", out),
        lambda: other_work("audit.html", lambda data: raydebias.audit(data, overrides={"proxy.epochs": 1}, out=out)),
        lambda: other_work(
            "evaluation.json", lambda data: raydebias.evaluate(ROOT / "tests/stored/model-1", data, out=out)
        ),
    ]
    kept: list[Path] = []
    tune()
    for step in [*rng.sample(steps, 4), tune, *rng.sample(steps, 2)]:
        rng.choice([edit, add])()
        step()
        assert all(path.exists() for path in kept) and mine <= {path.read_bytes() for path in files()}


def test_a_displaced_model_goes_and_the_notes_beside_it_stay(tmp_path):
    sections = {"train": {"epochs": 1}, "search": {"trials": 1, "final_seeds": 0}}
    search(tmp_path, **sections)
    written = Written(Folder.at(tmp_path / "out"))
    model = tmp_path / "out/best-trials/erm/trial-0"
    (model / "notes.txt").write_text("mine")
    written.sweep("best-trials/erm")
    assert [path.name for path in model.iterdir()] == ["notes.txt"]
