"""A trained model's folder: its weights, and a card with all that is needed to use them."""

import os
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from raydebias.errors import InputError
from raydebias.models.backbones import SideBySide, make_encoder
from raydebias.models.classifier import Classifier, two_layer_head
from raydebias.models.weights import pack, unpack
from raydebias.store import layout
from raydebias.store.folder import Folder


class SavedModel(Classifier):
    """Takes float RGB images in [0, 1] of shape (N, *input_shape), and gives logits for `classes`."""

    def __init__(self, card: dict[str, Any]) -> None:
        shape = tuple(card["preprocessing"]["shape"])
        encoders, sizes = zip(*(make_encoder(card["backbone"], shape) for _ in range(card["encoders"])), strict=True)
        encoder, features = SideBySide(encoders) if len(encoders) > 1 else encoders[0], sum(sizes)
        super().__init__(encoder, features, two_layer_head(features, card["head_width"], len(card["classes"])))
        self.classes: list[str] = card["classes"]
        self.input_shape = shape


def save_model(folder: Folder, encoder: nn.Module, head: nn.Sequential, card: dict[str, Any]) -> None:
    tensors: dict[str, Tensor] = Classifier(encoder, 0, head).state_dict()
    folder.write(layout.WEIGHTS, pack(tensors))
    encoders = len(encoder) if isinstance(encoder, SideBySide) else 1
    folder.write_json(layout.MODEL_CARD, {"format": layout.MODEL_FORMAT, **card, "encoders": encoders})


def load_model(path: str | os.PathLike[str]) -> SavedModel:
    """A saved model in evaluation mode, from its folder or either file in it."""
    location = os.fspath(path).removesuffix(layout.WEIGHTS).removesuffix(layout.MODEL_CARD)
    folder = Folder.at(location or ".")
    card = folder.read_json(layout.MODEL_CARD)
    weights = folder.read(layout.WEIGHTS)
    if card is None or weights is None:
        raise InputError(
            f"{folder} is not a model: it needs {layout.WEIGHTS} and {layout.MODEL_CARD}. "
            f"The `model` column of a search's {layout.RESULTS} names its models."
        )
    layout.check_format(card, layout.MODEL_FORMAT, f"The model in {folder}")
    try:
        model = SavedModel(card)
        model.load_state_dict(unpack(weights)[0])
    except (SafetensorError, RuntimeError, KeyError) as error:
        raise InputError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from None
    return model.eval()
