import csv
import re
import shlex
import subprocess
from pathlib import Path
from statistics import fmean, stdev

import pyarrow.parquet as pq
import pytest

from raydebias import Output
from raydebias.report.page import retrain_command
from raydebias.report.summary import Entry, Summary
from raydebias.store.output import StudyEntry
from raydebias.store.tables import ResultRow
from tests.helpers import cli, search

ODD = "=<b>50%_$x$ & [ζ]|色\\"
MIXING = {"choices": [{"kind": "uniform"}, {"kind": "beta", "alpha": {"low": 0.2, "high": 4, "log": True}}]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    methods = {"erm": {}, ODD: {"method": "meta_mixup", "mixing": MIXING}, "group_dro": {"train": {"lr": 0.003}}}
    matrix = {"data.bias_ratio": [0.8, 0.9]}
    output = search(
        tmp_path_factory.mktemp("report"),
        methods=methods,
        matrix=matrix,
        search={"trials": 5, "final_seeds": 2, "grace": 1},
    )
    assert cli("report", output.path).exit_code == 0
    return Path(output.path)


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_the_tables_have_their_promised_columns(folder):
    trials = pq.read_table(folder / "trials.parquet").column_names
    assert trials[:7] == ["label", "method", "data.bias_ratio", "number", "state", "objective", "seconds"]
    assert {"train.lr", "mixing.kind", "mixing.alpha"} <= set(trials)
    scores = ["test_accuracy", "test_conflicting_accuracy", "test_worst_group_accuracy"]
    expected = ["label", "method", "data.bias_ratio", "seed", "objective", *scores, "model"]
    assert list(read_csv(folder / "results.csv")[0])[:9] == expected


def test_every_cell_can_be_recomputed_from_the_results(folder):
    results = read_csv(folder / "results.csv")
    texts = [(folder / name).read_text(encoding="utf-8") for name in ("table.md", "report.html")]
    table = read_csv(folder / "table.csv")
    assert len(table) == 6
    for row in table:
        runs = [run for run in results if all(run[key] == row[key] for key in ("label", "data.bias_ratio"))]
        scores = [float(run["test_accuracy"]) for run in runs]
        assert (float(row["test_accuracy_mean"]), float(row["test_accuracy_std"])) == (fmean(scores), stdev(scores))
        assert all(f"{100 * fmean(scores):.1f} ± {100 * stdev(scores):.1f}" in text for text in texts)
        assert (row["seeds"], row["selected_by"]) == ("2", "blind")
    assert all("group_dro†" in text and "erm†" not in text for text in texts)


def test_a_users_label_stays_text(folder):
    page = (folder / "report.html").read_text(encoding="utf-8")
    assert "&lt;b&gt;50%" in page and "<b>50%" not in page
    assert all(address.startswith("data:") for address in re.findall(r'(?:src|href)="([^"]*)', page))
    assert read_csv(folder / "table.csv")[1]["label"] == f"'{ODD}" and Output(folder).results[2]["label"] == ODD
    assert r"\<b\>50%\_\$x\$ \& \[ζ\]\|色\\" in (folder / "table.md").read_text(encoding="utf-8")


def test_the_latex_compiles(pdflatex, folder, tmp_path):
    table = (folder / "table.tex").read_text(encoding="utf-8")
    (tmp_path / "paper.tex").write_text(rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_the_retraining_command_repeats_the_final_run(folder, tmp_path):
    summary = Summary(Output(folder))
    entry = summary.entries[1]
    result = cli(*shlex.split(retrain_command(entry, summary).replace("\\\n", ""))[1:], "--out", tmp_path)
    assert result.exit_code == 0, result.output
    assert all(Output(tmp_path).results[0][key] == entry.finals[0].column(key) for key in ("objective", "test_groups"))


def test_a_model_that_predicts_one_class_is_flagged():
    final = ResultRow(label="x", method="x", seed=1, model="x", test_accuracy=0.1, predicted_classes=1)
    entry = Entry("x", StudyEntry.model_construct(final_seeds=1, budget=1), [], [final])
    assert entry.text("test_accuracy") == "10.0‡"
