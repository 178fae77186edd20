"""A plug-in that is edited, and one that crashes."""

import pickle
from pathlib import Path

import pytest

import raydebias
from raydebias import InputError, RunError
from raydebias.methods.registry import class_digest
from raydebias.parallel import DistContext
from raydebias.trials.run import run_job
from tests.helpers import search

pytestmark = pytest.mark.slow
CODE = """import raydebias
from torch import nn
from torch.nn import functional as F

class Mine(raydebias.Method):
    def updates(self, batch):
        print("about to divide")
        scale = 1 / {}
        yield raydebias.Update(scale * F.cross_entropy(self.model(batch.inputs), batch.labels), self.optimizer)
"""
METHODS = {"erm": {"train": {"lr": 0.003}}, "mine": {"method": "mine.py:Mine"}}
SMALL = {"data.max_images": 100, "proxy.epochs": 1, "train.epochs": 1}


def states(output):
    return [row["state"] for row in output.trials if row["label"] == "mine"]


def test_a_crash_is_located_kept_stopped_and_run_again_once_mended(tmp_path, caplog):
    (tmp_path / "mine.py").write_text(CODE.format(0))
    output = search(tmp_path, methods=METHODS, search={"trials": 5, "grace": 1})
    assert states(output) == ["failed"] * 3 and "mine is stopped" in caplog.text
    assert (
        "mine.py:8, in updates: scale = 1 / 0" in output.trials[-1]["error"]
        and "loop.py" not in output.trials[-1]["error"]
    )
    log = Path(output.path, "logs/mine/trial-0.txt").read_text()
    assert "Traceback" in log and "about to divide" in log
    erm = output.trials[0]
    (tmp_path / "mine.py").write_text(CODE.format(1))
    output = search(tmp_path, methods=METHODS, search={"trials": 5, "grace": 1})
    assert states(output) == ["complete"] * 5 and output.trials[0] == erm and len(output.results) == 2


def test_edited_code_is_not_mixed_with_old_runs(tmp_path):
    (tmp_path / "mine.py").write_text(CODE.format(1))
    search(tmp_path, methods=METHODS, search={"trials": 1})
    (tmp_path / "mine.py").write_text("# Only a comment.\n" + CODE.format(1))
    assert len(search(tmp_path, methods=METHODS, search={"trials": 1, "final_seeds": 2}).results) == 4
    (tmp_path / "mine.py").write_text(CODE.format(2))
    with pytest.raises(InputError, match=r"the code of mine\.py:Mine has been edited"):
        search(tmp_path, methods=METHODS, search={"trials": 1, "final_seeds": 3})


def test_train_runs_edited_code_and_chains_the_cause(tmp_path):
    method, scores = f"{tmp_path}/mine.py:Mine", []
    (tmp_path / "mine.py").write_text(CODE.format(0))
    with pytest.raises(RunError, match=r"mine\.py:8") as caught:
        raydebias.train(method, overrides=SMALL, out=tmp_path / "out")
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and caught.value.__cause__.__traceback__
    for divisor in (1, -1):
        (tmp_path / "mine.py").write_text(CODE.format(divisor))
        scores.append(raydebias.train(method, overrides=SMALL | {"train.epochs": 9}).results[0]["test_accuracy"])
    assert scores[0] != scores[1] and raydebias.train(method, overrides=SMALL, out=tmp_path / "out").results[0]["model"]


def test_the_cause_survives_the_way_from_a_worker(tmp_path):
    (tmp_path / "mine.py").write_text(CODE.format(0))
    with pytest.raises(RunError, match="Every trial failed") as caught:
        search(
            tmp_path,
            lambda job: (pickle.loads(pickle.dumps(r)) for r in run_job(job, DistContext())),
            methods={"mine": METHODS["mine"]},
        )
    assert isinstance(caught.value.__cause__, ZeroDivisionError) and "line 8" in caught.value.__cause__.__notes__[0]


def test_a_notebooks_class_is_known_by_its_code():
    def digest(text):
        exec(text, names := {"__name__": "notebook"})
        return class_digest(names["Mine"])

    assert digest(CODE.format(1)) == digest("\n\n" + CODE.format(1)) != digest(CODE.format(2))


def test_a_model_with_other_layers_is_refused_with_the_cause(tmp_path):
    layers = """
    def __init__(self, config, run):
        super().__init__(config, run)
        self.model.head.append(nn.Linear(10, 10))
"""
    (tmp_path / "mine.py").write_text(CODE.format(1) + layers)
    output = raydebias.train(f"{tmp_path}/mine.py:Mine", overrides=SMALL, out=tmp_path / "out")
    with pytest.raises(InputError, match=r"mine\.py:Mine changed the layers of self\.model"):
        raydebias.load_model(Path(output.path, output.results[0]["model"]))
