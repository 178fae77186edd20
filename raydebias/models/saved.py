"""A trained model's folder: its weights, and a card with all that is needed to use them."""

import contextlib
import functools
import math
import os
from collections.abc import Collection
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from raydebias.errors import InputError, RunError
from raydebias.models import siglip
from raydebias.models.backbones import Copies, make_encoder
from raydebias.models.classifier import Classifier, make_head
from raydebias.models.familiarity import Familiarity
from raydebias.models.frozen import FrozenBackbone, magnitude
from raydebias.models.nuisances.registry import Ignored
from raydebias.models.siglip import Names
from raydebias.models.weights import pack, under_prefix, unpack, with_prefix
from raydebias.store import layout, migrations
from raydebias.store.folder import Folder
from raydebias.store.written import Written


class SavedModel(Classifier):
    """Takes float RGB images in [0, 1] of shape (N, *input_shape), and gives calibrated logits for `classes`."""

    offsets: Tensor

    def __init__(
        self, card: dict[str, Any], ignored: Ignored, names: Names | None = None, pretrained: Collection[str] = ()
    ) -> None:
        """`pretrained` lists the frozen backbones, by their files' names, whose weights are to be downloaded."""
        input_shape = tuple(card["preprocessing"]["shape"])
        side = input_shape[-1] // card["zoom"]
        build = functools.partial(make_encoder, card["backbone"], (3, side, side), input_size=card["input_size"])
        # A method may train two encoders. Where they are frozen, one serves as both.
        repeats = card["encoders"] if card["frozen"] else 1
        built = [
            build(bool(card["frozen"]) and layout.BACKBONE in pretrained) for _ in range(card["encoders"] // repeats)
        ]
        encoder = Copies(each for each, _ in built) if len(built) > 1 else built[0][0]
        features = card["encoders"] * (len(names.mean) if names else built[0][1])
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
            self.first_encoder, _ = build(layout.BACKBONE in pretrained)
        self.repeats: int = repeats
        self.names = names
        self.siglip = make_encoder(siglip.NAME, input_shape, layout.SIGLIP in pretrained)[0] if names else None
        self.preprocessing: dict[str, Any] = card["preprocessing"]
        self.familiarity: Familiarity | None = None
        self.location = ""
        self.temperature: float = card["temperature"]
        self.register_buffer("offsets", torch.tensor(card["offsets"] or [0.0] * classes), persistent=False)
        self.training_shares: list[float] | None = card["training_shares"]
        # Of its own answers, on the images that validated or calibrated it.
        self.expected_shares: list[float] | None = card["expected_shares"]

    def seen(self, images: Tensor) -> Tensor:
        """What the encoder is given: the images, or their subjects alone."""
        if not self.ignored.changes_pictures:
            return images
        glances = self.ignored.first_look(self.first_encoder or self.encoder, images, self.side)
        return self.ignored.pictures(images, glances, self.side)

    def features(self, inputs: Tensor) -> Tensor:
        return self._encode(self.seen(inputs))[1]

    def _encode(self, seen: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's own features, and all that the head takes."""
        own = self.ignored.features(self.encoder(seen))
        features = own
        if self.names and self.siglip:
            features = self.names(own, self.siglip((seen * 255).round() / 255))  # As a search stores subjects.
        return own, features.repeat(1, self.repeats)

    def classify(self, seen: Tensor) -> Tensor:
        """The logits of what `seen` gave."""
        return self._logits(self._encode(seen)[1])

    def _logits(self, features: Tensor) -> Tensor:
        return self.head(features) / self.temperature + self.offsets

    def forward(self, inputs: Tensor) -> Tensor:
        return self.classify(self.seen(inputs))

    def judge(self, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
        """From one pass: the logits, and which images are unfamiliar, if the model can tell."""
        own, features = self._encode(self.seen(inputs))
        logits = self._logits(features)
        if self.familiarity is None:
            return logits, None
        return logits, self.familiarity(self.ignored.uncentred(own).repeat(1, self.repeats))


def save_backbone(out: Folder, backbone: FrozenBackbone) -> None:
    """An output folder holds a frozen backbone once, for all its models."""
    name = _shared_name(backbone.facts["weights"]["digest"])
    if not out.has_contents(name):
        weights = backbone.encoder.state_dict()
        if backbone.name == siglip.NAME:
            weights = {key: tensor.half() for key, tensor in weights.items()}
        out.write(name, pack(weights))


def save_model(
    folder: Folder,
    model: Classifier,
    card: dict[str, Any],
    out: Folder,
    ignored: Ignored | None = None,
    familiarity: Familiarity | None = None,
    names: Names | None = None,
) -> None:
    tensors = Classifier(model.encoder, 0, model.head).state_dict()
    for prefix, part in (("ignored", ignored), ("familiarity", familiarity), ("names", names)):
        if part is not None:
            tensors |= with_prefix(prefix, part.state_dict())
    written = Written(out)
    place = f"{folder}/".removeprefix(f"{out}/")
    written.write(place + layout.WEIGHTS, pack(tensors))
    for file, (_, facts) in _frozen_parts(card).items():
        if not folder.has_contents(file):
            _link(folder, file, out, _shared_name(facts["digest"]))
    card = card | {"adds_start": getattr(model.head, "start", None) is not None}
    encoders = len(model.encoder) if isinstance(model.encoder, Copies) else 1
    written.write_json(place + layout.MODEL_CARD, {"format": layout.MODEL_FORMAT, **card, "encoders": encoders})


def save_copy(model: SavedModel, copy: Folder, changes: dict[str, Any]) -> None:
    """With these changes to its card, which comes last, so that the copy is whole once it loads."""
    folder = Folder(model.location)
    card = migrations.model_card(folder.read_json(layout.MODEL_CARD))
    _link(copy, layout.WEIGHTS, folder, layout.WEIGHTS)
    for file, (part, _) in _frozen_parts(card).items():
        if folder.has_contents(file):
            _link(copy, file, folder, file)
        else:
            copy.write(file, pack(model.get_submodule(part).state_dict()))
    copy.write_json(layout.MODEL_CARD, card | changes | {"format": layout.MODEL_FORMAT})


def _frozen_parts(card: dict[str, Any]) -> dict[str, tuple[str, dict[str, Any]]]:
    """By the file that holds its weights: each frozen backbone's name in the model, and the facts of those weights."""
    parts = {}
    if card["frozen"] or card["first_look"]:
        parts[layout.BACKBONE] = (
            ("encoder", card["frozen"]) if card["frozen"] else ("first_encoder", card["first_look"])
        )
    if card["names"]:
        parts[layout.SIGLIP] = ("siglip", card["names"])
    return parts


def _link(folder: Folder, file: str, out: Folder, name: str) -> None:
    """A hard link takes no room, and is a whole file once copied. Buckets and some disks have none."""
    if not out.remote and not folder.remote:
        with contextlib.suppress(OSError):
            os.link(f"{out}/{name}", f"{folder}/{file}")
            return
    weights = out.read(name)
    if weights is None:
        raise FileNotFoundError(f"A part of the model is gone: {out}/{name}")
    folder.write(file, weights)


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
        model = _built(folder, card, tensors)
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
    return model.parent.parent.parent


def _built(folder: Folder, card: dict[str, Any], tensors: dict[str, Tensor]) -> SavedModel:
    """Adds frozen backbones' weights to `tensors`: from the model's folder, its output folder, or else from the hub."""
    parts = _frozen_parts(card)
    stored = {}
    for file, (_, facts) in parts.items():
        stored[file] = folder.read(file) or output_folder(folder).read(_shared_name(facts["digest"]))
    ignored = Ignored.load(card["ignores"], under_prefix("ignored", tensors))
    names = Names.load(under_prefix("names", tensors))
    model = SavedModel(card, ignored, names, [file for file, weights in stored.items() if weights is None])
    if names and card["adds_start"]:
        model.head.start = names.start
    for file, (part, facts) in parts.items():
        weights = stored[file]
        encoder = model.get_submodule(part)
        if weights is None and not math.isclose(magnitude(encoder), facts["magnitude"], rel_tol=1e-6):
            raise InputError(
                f"The hub no longer has the weights that the model in {folder} was trained on. "
                f"Copy {_shared_name(facts['digest'])} from its output folder there, as {file}."
            )
        tensors |= with_prefix(part, unpack(weights)[0] if weights else encoder.state_dict())
    return model


def _shared_name(digest: str) -> str:
    return f"{layout.BACKBONES}/{digest}.safetensors"
