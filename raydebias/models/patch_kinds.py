"""The kinds of patch in training images, from which a subject finder is made, and the file of a user's choice of them.

It holds the kinds themselves, so that the choice means the same after images or labels have changed.
"""

import base64
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from pydantic import Base64Bytes, BaseModel, ConfigDict, ValidationError
from safetensors import SafetensorError
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn import functional as F

from raydebias.errors import InputError
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.subject import SubjectFinder, directions
from raydebias.models.weights import pack, unpack

KINDS = 24
MOST_PATCHES = 30_000
# A kind is subject if it lies on the picture's outer ring less than this times as often as chance would put it there.
RING_RATIO = 0.65
ALIKE = 0.4  # The cosine from which two kinds count as alike.
BESIDE = 0.9  # The share of a rim's patches that lie beside a larger subject.
PENALTY = 1e-3
# A tile shows a patch and its neighbours, since one patch alone is hard to recognise.
TILE_PATCHES = 3
MOST_BYTES = 2**23


@dataclass(frozen=True)
class PatchKinds:
    """Tensors only, on the CPU, so that `vars(kinds)` can be stored and a choice changed without the images."""

    mean: Tensor  # (channel,)
    centres: Tensor  # (kind, channel), from the kind that is least on the ring to the one that is most.
    shares: Tensor  # (kind,): of all patches.
    ring_ratios: Tensor  # (kind,): how often it is on the outer ring, where chance is 1.
    maps: Tensor  # (channel + 1, kind): for each kind, the ridge regression from a token to being of it.
    kept: Tensor  # (kind,): which are the subject. By default, those that keep away from the picture's edge.

    @classmethod
    def fit(cls, tokens: Tensor, seed: int = 0, kinds: int = KINDS) -> "PatchKinds":
        """`tokens` is (image, row, column, channel), of training images."""
        ring = torch.ones(tokens.shape[:3], dtype=torch.bool)
        ring[:, 1:-1, 1:-1] = False
        chosen = torch.randperm(ring.numel(), generator=torch.Generator().manual_seed(seed))[:MOST_PATCHES]
        patches = tokens.detach().cpu().flatten(0, 2)[chosen].float()
        on_ring = ring.flatten()[chosen].float()
        mean = patches.mean(dim=0)
        patches = directions(patches, mean)

        members = F.one_hot(_cluster(patches, kinds, seed)).float()
        ring_ratios = on_ring @ members / members.sum(dim=0) / on_ring.mean()
        order = ring_ratios.argsort(stable=True)
        members = members[:, order]
        centres = members.T @ patches / members.sum(dim=0)[:, None]
        ring_ratios = ring_ratios[order]
        counts = _members(tokens.cpu(), mean, centres).sum(dim=1)
        kept = without_rims(centres, ring_ratios < RING_RATIO, counts)
        return cls(mean, centres, members.mean(dim=0), ring_ratios, _ridge(patches, members), kept)

    def finder(self) -> SubjectFinder:
        signs = torch.where(self.kept, 1.0, -1.0)
        coefficients = self.maps @ signs
        finder = SubjectFinder(len(self.mean))
        finder.load_state_dict({"mean": self.mean, "weight": coefficients[:-1], "bias": coefficients[-1]})
        return finder

    def marks(self, tokens: Tensor, side: int) -> Tensor:
        """As (image, 1, side, side): what keeps away from the edge and is no subject all the same, such as a stamp."""
        on_marks = _members(tokens, self.mean, self.centres)[..., (self.ring_ratios < RING_RATIO) & ~self.kept]
        return F.interpolate(on_marks.any(dim=2).view(-1, 1, *tokens.shape[1:3]).float(), side) > 0

    def tiles(self, images: Tensor, tokens: Tensor, count: int = 8) -> list[Tensor]:
        """For each kind, up to `count` of its most typical patches in `images`, as (tile, 3, side, side).

        Each tile is from another image. It has the patch in its middle, and is black beyond the picture's edge.
        """
        grid = tokens.shape[1]
        distances = torch.cdist(directions(tokens.cpu(), self.mean).flatten(1, 2), self.centres[None])
        own = _members(tokens.cpu(), self.mean, self.centres)
        nearest, places = distances.masked_fill(~own, torch.inf).min(dim=1)
        patch = images.shape[-1] / grid
        side = round(TILE_PATCHES * patch)
        padded = F.pad(images.cpu(), (side // 2, side, side // 2, side))
        tiles = []
        for kind in range(len(self.centres)):
            best = nearest[:, kind].argsort(stable=True)[:count]
            best = best[nearest[best, kind].isfinite()]
            cut = padded.new_empty(len(best), 3, side, side)
            for tile, image in zip(cut, best.tolist(), strict=True):
                row, column = divmod(int(places[image, kind]), grid)
                top = int((row + 0.5) * patch)
                left = int((column + 0.5) * patch)
                tile.copy_(padded[image, :, top : top + side, left : left + side])
            tiles.append(cut)
        return tiles


def without_rims(centres: Tensor, central: Tensor, counts: Tensor) -> Tensor:
    """The ground beside a subject is central too. `counts` has the patches of each image and kind.

    A rim is most like a kind at the edge, and lies in pictures that have more of some other subject.
    """
    unit = F.normalize(centres, dim=1)
    likeness, nearest = (unit @ unit.T).fill_diagonal_(-1).max(dim=1)
    doubtful = central & ~central[nearest] & (likeness > ALIKE)
    sure_patches = counts[:, central & ~doubtful].sum(dim=1, keepdim=True)
    beside_a_subject = (counts * (counts < sure_patches)).sum(dim=0)
    return central & ~(doubtful & (beside_a_subject >= BESIDE * counts.sum(dim=0)))


def _members(tokens: Tensor, mean: Tensor, centres: Tensor) -> Tensor:
    """As (image, place, kind): which kind each patch is of."""
    distances = torch.cdist(directions(tokens, mean).flatten(1, 2), centres[None])
    return F.one_hot(distances.argmin(dim=2), len(centres)).bool()


def _cluster(patches: Tensor, kinds: int, seed: int) -> Tensor:
    """Each patch's cluster. None is empty, so few or identical patches give fewer than `kinds`."""
    from sklearn.cluster import KMeans

    # Identical patches would leave clusters empty. A random projection tells them apart faster than their rows do.
    probe = torch.randn(patches.shape[1], generator=torch.Generator().manual_seed(seed))
    distinct = len((patches * probe).sum(dim=1).unique())
    # With several threads, sums are taken in an order that varies from run to run.
    with threadpool_limits(1, "openmp"):
        clusters = KMeans(min(kinds, distinct), n_init=1, max_iter=30, random_state=seed).fit_predict(patches.numpy())
    return torch.from_numpy(clusters).unique(return_inverse=True)[1]


def _ridge(patches: Tensor, targets: Tensor) -> Tensor:
    """As (channel + 1, target). The last row is the intercept."""
    mean = patches.mean(dim=0)
    centred = patches - mean
    gram = centred.T @ centred / len(patches) + PENALTY * torch.eye(len(mean))
    slopes = torch.linalg.solve(gram, centred.T @ targets / len(patches))
    return torch.cat([slopes, (targets.mean(dim=0) - mean @ slopes)[None]])


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    keep: list[int]
    backbone: str
    weights: str
    kinds: Base64Bytes


def as_record(kinds: PatchKinds, backbone: FrozenBackbone) -> dict[str, Any]:
    """`keep` lists the subject's kinds by the numbers on the audit's page, which start from 1."""
    return {
        "keep": (kinds.kept.nonzero().flatten() + 1).tolist(),
        "backbone": backbone.name,
        "weights": backbone.facts["weights"]["digest"],
        "kinds": base64.b64encode(pack(vars(kinds))).decode(),
    }


def read_kinds(path: str, backbone: FrozenBackbone) -> PatchKinds:
    try:
        stored = _File.model_validate(json.loads(file_bytes(path)))
        kinds = PatchKinds(**unpack(stored.kinds)[0])
    except ValidationError as error:
        first = error.errors()[0]
        raise _not_kinds(path, f"{'.'.join(map(str, first['loc'])) or 'its content'}: {first['msg']}") from None
    except (ValueError, TypeError, RecursionError, SafetensorError) as error:
        raise _not_kinds(path, str(error)) from None
    if stored.weights != backbone.facts["weights"]["digest"]:
        raise InputError(
            f"data.patch_kinds: {path} is for {stored.backbone} at the audit's image size, and this model has other "
            "weights. Run the audit again with this search's model and data settings."
        )
    count = len(kinds.kept)
    if not stored.keep or not set(stored.keep) <= set(range(1, count + 1)):
        raise InputError(f"data.patch_kinds: `keep` in {path} must list one or more of the numbers 1 to {count}.")
    return replace(kinds, kept=torch.tensor([number in stored.keep for number in range(1, count + 1)]))


def file_bytes(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"data.patch_kinds: cannot read {path}: {error.strerror}.") from None
    if len(data) > MOST_BYTES:
        raise _not_kinds(path, f"it is over the limit of {MOST_BYTES // 2**20} MB")
    return data


def _not_kinds(path: str, reason: str) -> InputError:
    return InputError(f"data.patch_kinds: {path} is not as an audit's page saves it ({reason}). Save it there again.")
