"""The nuisances by name, and the set of them that one model ignores."""

import hashlib
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.models.nuisances.base import Nuisance
from raydebias.models.nuisances.camera import Camera
from raydebias.models.nuisances.surroundings import Surroundings
from raydebias.models.subject import features_and_tokens
from raydebias.models.weights import under_prefix

# They are applied in this order.
NUISANCES: dict[str, type[Nuisance]] = {
    "surroundings": Surroundings,
    "camera": Camera,
}


def in_order(names: Iterable[str]) -> list[str]:
    wanted = set(names)
    return [name for name in NUISANCES if name in wanted]


class Ignored(nn.Module):
    """Fitted nuisances. With none, it changes nothing."""

    # Of the features. Plain grounds and the camera's map leave all images a large part in common, which slows a head.
    mean: Tensor | None
    marks: Tensor | None  # A map of the features, under which a mark on the subject, or its hole, changes little.

    def __init__(
        self, nuisances: Mapping[str, Nuisance] | None = None, mean: Tensor | None = None, marks: Tensor | None = None
    ) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("marks", marks)
        self.nuisances = dict(nuisances or {})
        for name, nuisance in self.nuisances.items():
            self.add_module(name, nuisance)

    @classmethod
    def load(cls, names: Iterable[str], state: Mapping[str, Tensor]) -> "Ignored":
        nuisances = {name: NUISANCES[name].load(under_prefix(name, state)) for name in in_order(names)}
        return cls(nuisances, state.get("mean"), state.get("marks"))

    def in_pictures(self) -> "Ignored":
        """Those that change the pictures."""
        return Ignored({name: each for name, each in self.nuisances.items() if each.changes_pictures})

    @property
    def changes_pictures(self) -> bool:
        return any(each.changes_pictures for each in self.nuisances.values())

    def digest(self) -> str:
        hashed = hashlib.sha256(" ".join(self.nuisances).encode())
        for tensor in self.state_dict().values():
            hashed.update(tensor.cpu().contiguous().numpy().tobytes())
        return hashed.hexdigest()[:20]

    def glances(self, tokens: Tensor) -> dict[str, Tensor]:
        with torch.autocast(tokens.device.type, enabled=False):
            return {name: each.glance(tokens) for name, each in self.nuisances.items() if each.changes_pictures}

    def first_look(self, encoder: nn.Module, images: Tensor, side: int) -> dict[str, Tensor]:
        """`images` have `side` pixels, or a multiple of that."""
        _, tokens = features_and_tokens(encoder, F.avg_pool2d(images, images.shape[-1] // side))
        return self.glances(tokens)

    def pictures(self, images: Tensor, glances: Mapping[str, Tensor], side: int) -> Tensor:
        with torch.autocast(images.device.type, enabled=False):
            for name, glance in glances.items():
                images = self.nuisances[name].pictures(images, glance, side)
        return images

    def features(self, features: Tensor) -> Tensor:
        for nuisance in self.nuisances.values():
            features = nuisance.features(features)
        if self.marks is not None:
            features = features @ self.marks
        return features if self.mean is None else features - self.mean

    def uncentred(self, features: Tensor) -> Tensor:
        """Of what `features` gave. Their mean is much of what makes images familiar."""
        return features if self.mean is None else features + self.mean
