"""No table, board or command shows a value that its trial did not use."""

from pathlib import Path

import pytest
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from raydebias.config.document import shipped_spaces
from raydebias.report.page import retrain_command
from raydebias.report.summary import Summary
from tests.helpers import scripted, search

MIXING = {
    "mixing": {"kind": "uniform", "upper": {"low": 0.1, "high": 1}},
    "pairs": {"kind": "contradicting", "q": {"low": 0, "high": 1}},
}


def board_parameters(folder):
    content = EventAccumulator(str(folder)).Reload().PluginTagToContent("hparams")
    return set(metadata.parse_session_start_info_plugin_data(content[metadata.SESSION_START_INFO_TAG]).hparams)


@pytest.mark.parametrize(("zeta", "seen"), [(0, {0}), ({"choices": [0, 1]}, {0, 1})], ids=["fixed", "searched"])
def test_the_mixing_is_shown_only_with_a_meta_step(tmp_path, zeta, seen):
    scores = scripted(lambda job: [0.9 - 0.1 * job.spec.params["zeta"]] * job.spec.train.epochs)
    output = search(tmp_path, scores, methods={"meta_mixup": {"zeta": zeta, **MIXING}}, search={"trials": 8})
    assert {row.get("zeta", 0) for row in output.trials} == seen
    for row in output.trials:
        used = bool(row.get("zeta"))
        assert (row["mixing.upper"] is not None) == (row["pairs.q"] is not None) == used
        shown = board_parameters(Path(output.path) / f"tensorboard/meta_mixup/trial-{row['number']}")
        assert {"gamma", "zeta"} <= shown
        assert {key in shown for key in ("mixing.upper", "pairs.q", "pairs.temperature", "inner_lr")} == {used}
    summary = Summary(output)
    command = retrain_command(summary.entries[0], summary)
    assert "zeta=0" in command and "mixing" not in command and "pairs" not in command
    assert not {"mixing.upper", "pairs.q"} & set(summary.entries[0].winning_parameters)


def test_the_five_parameters_are_the_default_columns_and_pruned_trials_are_marked(tmp_path):
    space = yaml.safe_load(shipped_spaces()["meta_mixup"].read_text(encoding="utf-8"))
    output = search(tmp_path, scripted(), methods=space["methods"], search={"trials": 8, "batch": 1, "final_seeds": 0})
    board = Path(output.path) / "tensorboard"
    content = EventAccumulator(str(board)).Reload().PluginTagToContent("hparams")[metadata.EXPERIMENT_TAG]
    first = {info.name for info in metadata.parse_experiment_plugin_data(content).hparam_infos if info.differs}
    assert first == {"gamma", "zeta", "mixing.mean", "pairs.temperature", "pairs.q"}
    assert first <= board_parameters(board / "meta_selecmix/trial-1")
    assert "mixing.mean" not in board_parameters(board / "reweighting/trial-1")
    titles = {}
    for run in board.glob("*/trial-0"):
        start = EventAccumulator(str(run)).Reload().PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        titles[run.parent.name] = metadata.parse_session_start_info_plugin_data(start).group_name
    assert min(titles, key=titles.get) == "meta_selecmix"  # Only the first page of runs is drawn.
    trials = [row for row in output.trials if row["label"] == "erm"]
    for row in trials:
        marks = EventAccumulator(str(board / f"erm/trial-{row['number']}")).Reload().Scalars("run/pruned")
        assert marks[-1].value == (row["state"] == "pruned")
    assert {row["state"] for row in trials} == {"complete", "pruned"}
