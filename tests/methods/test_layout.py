"""The memory layout in which convolutional networks train."""

import pytest
import torch
from torch import nn

from raydebias.models.backbones import convnet, make_encoder
from tests.helpers import build

ENCODERS = {
    "texture": lambda: convnet(3, (8, 16, 32), kernel=1),
    "convnet": lambda: make_encoder("convnet", (3, 32, 32))[0],
    "repvgg": lambda: make_encoder("repvgg_a0", (3, 32, 32))[0],
    "resnet": lambda: make_encoder("test_resnet", (3, 32, 32))[0],
}


@pytest.mark.parametrize(("name", "last"), [("texture", False), ("repvgg", False), ("convnet", True), ("resnet", True)])
def test_channels_come_last_only_where_that_is_safe(name, last):
    encoder = ENCODERS[name]()
    build("erm").run.wrap(encoder, 1)
    first = next(module for module in encoder.modules() if isinstance(module, nn.Conv2d))
    assert first(torch.rand(2, 3, 32, 32)).is_contiguous(memory_format=torch.channels_last) == last
