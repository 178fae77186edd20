"""No table, board or command shows a value that its trial did not use."""

from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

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
