import torch

from raydebias.methods.parts.stages import ShortcutStage
from tests.helpers import build


class Renamed(ShortcutStage):
    seed_key = ShortcutStage.seed_key


class Unkeyed(ShortcutStage):
    pass


def test_a_stages_key_seeds_it_whatever_its_name():
    run = build("erm").run

    def logits(stage):
        return run.first_stage(stage, stage.Config(), epochs=1)["logits"]

    assert torch.equal(logits(Renamed), logits(ShortcutStage))
    assert not torch.equal(logits(Unkeyed), logits(ShortcutStage))
