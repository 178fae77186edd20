"""A trained model's folder: its weights, and a card with all that is needed to use them."""

import contextlib
import math
import os
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from raydebias.errors import InputError, RunError
from raydebias.models.backbones import Copies, make_encoder
from raydebias.models.classifier import Classifier, make_head
from raydebias.models.familiarity import Familiarity
from raydebias.models.frozen import FrozenBackbone, magnitude
from raydebias.models.nuisances.registry import Ignored
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder
from raydebias.store.written import Written


class SavedModel(Classifier):
    """Takes float RGB images in [0, 1] of shape (N, *input_shape), and gives calibrated logits for `classes`."""

    def __init__(self, card: dict[str, Any], ignored: Ignored, pretrained: bool = False) -> None:
        input_shape = tuple(card["preprocessing"]["shape"])
        side = input_shape[-1] // card["zoom"]
        shape = (3, side, side)
        encoders = []
        features = 0
        for _ in range(card["encoders"]):
            encoder, size = make_encoder(
                card["backbone"], shape, pretrained and bool(card["frozen"]), card["input_size"]
            )
            encoders.append(encoder)
            features += size
        if len(encoders) > 1:
            encoder = Copies(encoders)
        classes = len(card["classes"])
        head = make_head(features, card["head_width"] or 0, classes)
        super().__init__(encoder, features, head)
        self.classes: list[str] = card["classes"]
        self.input_shape = input_shape
        self.side = side  # Of the pictures that the encoder sees. A subject may be cut from a larger input.
        self.ignored = ignored
        self.ignores: list[str] = card["ignores"]
        # An encoder that has trained no longer gives the tokens on which the subject's finder was fitted.
        self.first_encoder: nn.Module | None = None
        if card["first_look"]:
            self.first_encoder, _ = make_encoder(card["backbone"], shape, pretrained, card["input_size"])
        self.preprocessing: dict[str, Any] = card["preprocessing"]
        self.familiarity: Familiarity | None = None
        self.location = ""
        self.temperature: float = card["temperature"]

    def frozen_encoders(self) -> list[nn.Module]:
        """Of a model that has any: those with the backbone's own weights."""
        if self.first_encoder is not None:
            return [self.first_encoder]
        return list(self.encoder) if isinstance(self.encoder, Copies) else [self.encoder]

    def seen(self, images: Tensor) -> Tensor:
        """What the encoder is given: the images, or their subjects alone."""
        if not self.ignored.changes_pictures:
            return images
        glances = self.ignored.first_look(self.frozen_encoders()[0], images, self.side)
        return self.ignored.pictures(images, glances, self.side)

    def features(self, inputs: Tensor) -> Tensor:
        return self.ignored.features(self.encoder(self.seen(inputs)))

    def classify(self, seen: Tensor) -> Tensor:
        """The logits of what `seen` gave."""
        return self.head(self.ignored.features(self.encoder(seen))) / self.temperature

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classify(self.seen(inputs))

    def judge(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """From one pass: the logits, and which images are unfamiliar, if the model can tell."""
        features = self.features(inputs)
        logits = self.head(features) / self.temperature
        if self.familiarity is None:
            return logits, None
        return logits, self.familiarity(self.ignored.uncentred(features))


def save_backbone(out: Folder, backbone: FrozenBackbone) -> None:
    """An output folder holds a frozen backbone once, for all its models."""
    name = _shared_name(backbone.facts["weights"]["digest"])
    if not out.has_contents(name):
        out.write(name, pack(backbone.encoder.state_dict()))


def save_model(
    folder: Folder,
    model: Classifier,
    card: dict[str, Any],
    out: Folder,
    ignored: Ignored | None = None,
    familiarity: Familiarity | None = None,
) -> None:
    tensors = Classifier(model.encoder, 0, model.head).state_dict()
    if ignored is not None:
        tensors |= with_prefix("ignored", ignored.state_dict())
    if familiarity is not None:
        tensors |= with_prefix("familiarity", familiarity.state_dict())
    written = Written(out)
    place = f"{folder}/".removeprefix(f"{out}/")
    written.write(place + layout.WEIGHTS, pack(tensors))
    backbone = card["frozen"] or card["first_look"]
    if backbone and not folder.has_contents(layout.BACKBONE):
        _add_backbone(folder, out, _shared_name(backbone["digest"]))
    encoders = len(model.encoder) if isinstance(model.encoder, Copies) else 1
    written.write_json(place + layout.MODEL_CARD, {"format": layout.MODEL_FORMAT, **card, "encoders": encoders})


def _add_backbone(folder: Folder, out: Folder, name: str) -> None:
    """A hard link takes no room, and is a whole file once copied. Buckets and some disks have none."""
    if not out.remote:
        with contextlib.suppress(OSError):
            os.link(f"{out}/{name}", f"{folder}/{layout.BACKBONE}")
            return
    weights = out.read(name)
    if weights is None:
        raise FileNotFoundError(f"The model's backbone is gone: {out}/{name}")
    folder.write(layout.BACKBONE, weights)


def load_model(path: str | os.PathLike[str]) -> SavedModel:
    """A saved model in evaluation mode, from its folder or either file in it."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_model takes a model's folder, not {type(path).__name__}.")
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
        card = migrations.model_card(card)
        tensors = unpack(weights)[0]
        ignored = Ignored.load(card["ignores"], under_prefix("ignored", tensors))
        if card["frozen"] or card["first_look"]:
            model = _with_frozen_backbone(folder, card, ignored, tensors)
        else:
            model = SavedModel(card, ignored)
        model.familiarity = Familiarity.load(under_prefix("familiarity", tensors))
        _check_plug_in(folder, card, model, tensors)
        model.load_state_dict(tensors)
    except RunError:
        raise
    except (SafetensorError, RuntimeError, KeyError) as error:
        raise InputError(f"The model in {folder} is damaged: {str(error).splitlines()[0]}") from None
    model.location = str(folder)
    return model.eval()


def _check_plug_in(folder: Folder, card: dict[str, Any], model: SavedModel, tensors: dict[str, Tensor]) -> None:
    built = {name: tensor.shape for name, tensor in model.state_dict().items()}
    saved = {name: tensor.shape for name, tensor in tensors.items()}
    if built != saved and ":" in card["method"]:
        raise InputError(
            f"The model in {folder} cannot be loaded: {card['method']} changed the layers of self.model, and only "
            "the standard ones can be built again. Keep further layers in modules of their own, and search again."
        )


def output_folder(model: Folder) -> Folder:
    """Where a model's search is, unless the model was moved."""
    return Folder(model.location.rsplit("/", 3)[0])


def _with_frozen_backbone(
    folder: Folder, card: dict[str, Any], ignored: Ignored, tensors: dict[str, Tensor]
) -> SavedModel:
    """Adds the backbone's weights to `tensors`: from the model's folder, its output folder, or else from timm."""
    backbone = card["frozen"] or card["first_look"]
    stored = folder.read(layout.BACKBONE) or output_folder(folder).read(_shared_name(backbone["digest"]))
    model = SavedModel(card, ignored, pretrained=stored is None)
    for encoder in model.frozen_encoders():
        if stored is not None:
            encoder.load_state_dict(unpack(stored)[0])
        elif not math.isclose(magnitude(encoder), backbone["magnitude"], rel_tol=1e-6):
            raise InputError(
                f"timm's {card['backbone']} no longer has the weights that the model in {folder} was trained on. "
                f"Copy {_shared_name(backbone['digest'])} from its output folder there, as {layout.BACKBONE}."
            )
    part = "encoder" if card["frozen"] else "first_encoder"
    tensors |= with_prefix(part, model.get_submodule(part).state_dict())
    return model


def _shared_name(digest: str) -> str:
    return f"{layout.BACKBONES}/{digest}.safetensors"
