"""What the classes' names say of the images, through SigLIP. It never learnt their shortcut, so it is a witness."""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor
from torch.nn import functional as F

from raydebias.examine.encoders import Encoder, Vectors
from raydebias.examine.examination import sample_rows
from raydebias.examine.folds import without_tiny_classes
from raydebias.images.dataset import Origin, stored_inputs
from raydebias.images.decoding.store import PictureStore, content_key
from raydebias.images.readers.buckets import on_disk
from raydebias.images.readers.corrections import read_descriptions
from raydebias.images.table import Images
from raydebias.maths import linear
from raydebias.maths.scorecard import score
from raydebias.models import siglip
from raydebias.models.frozen import FrozenBackbone
from raydebias.models.nuisances.registry import Ignored
from raydebias.models.siglip import Names
from raydebias.store.findings import NamesFit, Phrase

TEMPLATES = ("a photo of {}.", "a picture of a {}.", "{}")
# The names are judged on a sample of this many images of each class, within these bounds.
OF_A_CLASS = 24
SAMPLE_SIZES = (192, 1000)
# They fit where they beat guessing by so many standard errors, and their logits keep this much of their own scale.
SURE = 3
LEAST_SCALE = 0.4
# Where a model ignores something, SigLIP's features could bring it back. They then count only through the names.
MUTED = 0.01
# Divided by the names' share of errors, this is the L2 penalty on a head's distance from them, for features of unit
# norm. No search may lower it: validation images share the shortcut, and so favour the head that moves furthest.
PULL = 1e-4
LEAST_ERRORS = 0.01
SUBJECTS_AT_ONCE = 2048
# Within a family the phrases rule each other out, so the one that fits a picture best is true of it. The last of each
# is for ordinary pictures, which would otherwise get an odd one.
FAMILIES = (
    "a sketch, a cartoon, a painting, a diagram, a 3D rendering, a toy, a sculpture, an X-ray, a microscope image, "
    "a satellite image, a screenshot, a black and white photo, a photo",
    "on rocks, in water, under water, by a lake, on a beach, against the sky, on a race track, in a stadium, "
    "on a sports field, on grass, in a forest, in a field of crops, in snow, in the mountains, in a desert, on a road, "
    "in a city, indoors, on a bed or sofa, in a cage, in a kitchen, on a table, held in a hand, on a white background, "
    "on a black background, on a plain grey background, in close-up",
    "at night, at sunset, in fog, blurred, grainy and dark, overexposed, with a yellow cast, with a blue cast, "
    "in ordinary light",
    "with text on it, with a watermark, with a ruler, with pen marks, in a frame, with nothing written on it",
    "of a baby, of a child, of a man, of a woman, of an old person, with a crowd, with no people",
)
# A phrase sets a class apart where it is true of this much more of that class than of the others, and where their
# cosines differ by this much once the directions of the classes' names are taken out.
LEAST_SHARE = 0.35
LEAST_COSINE = 0.04
MOST_DIRECTIONS = 32
FEWEST_IMAGES = 12
SHOWN = 8


def phrase_vectors(phrases: Sequence[str]) -> Tensor:
    store = PictureStore("phrases", siglip.REPOSITORY)
    keys = {phrase: content_key(phrase.encode(errors="replace")) for phrase in phrases}
    new = [phrase for phrase, key in keys.items() if key not in store]
    if new:
        texts = [phrase.encode(errors="replace").decode() for phrase in new]  # A folder's name need not be UTF-8.
        store.add([keys[phrase] for phrase in new], siglip.text_vectors(texts).numpy())
    return torch.from_numpy(store.get([keys[phrase] for phrase in phrases]))


def class_texts(classes: list[str], descriptions: str | None) -> list[list[str]] | None:
    """None where the classes are only numbered."""
    given = read_descriptions(on_disk(descriptions), classes) if descriptions else {}
    texts = [given.get(name) or [name.replace("_", " ")] for name in classes]
    return texts if any(map(str.isalpha, "".join(itertools.chain(*texts)))) else None


def fit_logits(logits: Tensor, labels: Tensor) -> tuple[float, Tensor]:
    """One scale, at least 0, and an offset for each class, under which these logits fit the labels best."""
    classes = logits.shape[1]
    weights = linear.judging_weights(labels, labels >= 0, classes).double()
    mean = logits.mean(dim=0)
    centred = (logits - mean).double()

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        fitted = torch.tensor(values, requires_grad=True)
        smoothing = 1 / (len(labels) + 2)  # Names that are always right would get an infinite scale.
        losses = F.cross_entropy(fitted[0] * centred + fitted[1:], labels, reduction="none", label_smoothing=smoothing)
        total = weights @ losses
        return total.item(), torch.autograd.grad(total, fitted)[0].numpy()

    with torch.enable_grad():
        scale, *offsets = minimize(
            loss, np.eye(classes + 1)[0], jac=True, bounds=[(0, None), *[(None, None)] * classes]
        ).x
    return float(scale), torch.tensor(offsets).float() - scale * mean


class Reader:
    """SigLIP's image half, on the pictures that another encoder sees: whole ones, or subjects."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.backbone = FrozenBackbone(siglip.NAME, shape, None)

    def beside(self, encoder: Encoder) -> Encoder:
        return Vectors(self.backbone, encoder.framing, encoder.wanted_precision, encoder.pool)

    def of_images(self, images: Images, encoder: Encoder) -> Tensor:
        if not encoder.nuisances.changes_pictures:
            return self.beside(encoder).encode(images)
        parts = [images.of_rows(range(at, at + SUBJECTS_AT_ONCE)) for at in range(0, len(images), SUBJECTS_AT_ONCE)]
        subjects = (encoder.with_pictures().encode(part, "pictures") for part in parts)
        return torch.cat([self.beside(encoder).encode_pixels(pictures) for pictures in subjects])

    def of_pixels(self, pixels: Tensor, encoder: Encoder) -> Tensor:
        if encoder.nuisances.changes_pictures:
            pixels = encoder.with_pictures().encode_pixels(pixels, "pictures")
        return self.beside(encoder).encode_pixels(pixels)

    def named_inputs(self, images: Images, encoder: Encoder, ignored: Ignored, names: Names, fit: NamesFit) -> str:
        """For a Dataset."""

        def build(folder: Path) -> None:
            vectors = self.of_images(images, encoder)
            np.save(folder / "inputs.npy", names(ignored.features(encoder.encode(images)), vectors).numpy())
            np.save(folder / "start.npy", names.start.numpy())

        fitted = [content_key(tensor.contiguous().numpy()).decode() for tensor in names.state_dict().values()]
        pull = PULL * siglip.NORM**2 / max(1 - fit.accuracy, LEAST_ERRORS) if fit.used else 0
        about = (encoder.about("features"), self.beside(encoder).about("features"), ignored.digest(), fitted, pull)
        origin = Origin(frozen=encoder.backbone.facts["weights"], names=self.backbone.facts["weights"], pull=pull)
        return stored_inputs(images, about, origin, build)


class Witness:
    def __init__(self, reader: Reader, train: Images, texts: list[list[str]]) -> None:
        self.reader = reader
        self.rows = sample_rows(train, int(np.clip(OF_A_CLASS * len(texts), *SAMPLE_SIZES)))
        self.sample = train.of_rows(self.rows)
        self.labels = torch.from_numpy(self.sample.labels)
        phrases = [[template.format(text) for text in own for template in TEMPLATES] for own in texts]
        vectors = phrase_vectors(list(itertools.chain(*phrases))).split(list(map(len, phrases)))
        self.classes = F.normalize(torch.stack([own.mean(dim=0) for own in vectors]))

    def judge(self, encoder: Encoder) -> NamesFit:
        logits = self._logits(self.reader.of_images(self.sample, encoder))
        scale, offsets = fit_logits(logits, self.labels)
        right = (scale * logits + offsets).argmax(dim=1) == self.labels
        judged = without_tiny_classes(np.arange(len(self.sample)), self.sample.labels)
        card = score(right[judged], self.labels[judged])
        chance = 1 / len(card.groups)
        error = math.sqrt(sum(chance * (1 - chance) / group.images for group in card.groups)) * chance
        used = scale >= LEAST_SCALE and card.group_mean > chance + SURE * error
        return NamesFit(accuracy=card.group_mean, chance=chance, images=card.images, used=used)

    def names(self, images: Images, encoder: Encoder, ignored: Ignored, used: bool) -> Names:
        """Fitted on all these images. Where the names are not `used`, the start is 0."""
        vectors = F.normalize(self.reader.of_images(images, encoder))
        scale, offsets = 0.0, torch.zeros(len(self.classes))
        if used:
            scale, offsets = fit_logits(self._logits(vectors), torch.from_numpy(images.labels))
        parts = (ignored.features(encoder.encode(images)), vectors)
        means = [part.mean(dim=0) for part in parts]
        own, of_siglip = (siglip.NORM / (part - part.mean(dim=0)).norm(dim=1).mean().clamp(min=1e-6) for part in parts)
        if ignored.nuisances:
            of_siglip *= MUTED
        slopes = scale * siglip.LOGIT_SCALE * self.classes.T
        unused = torch.zeros(len(means[0]), len(offsets))
        start = torch.cat([unused, slopes / of_siglip, (means[1] @ slopes + offsets)[None]])
        return Names(torch.cat(means), torch.cat([own.expand_as(means[0]), of_siglip.expand_as(means[1])]), start)

    def words(self, whole: Encoder) -> dict[str, list[Phrase]]:
        families = [family.split(", ") for family in FAMILIES]
        phrases = list(itertools.chain(*families))
        texts = phrase_vectors([text if text in families[0] else f"a photo {text}" for text in phrases])
        vectors = F.normalize(self.reader.of_images(self.sample, whole))
        best = [
            F.one_hot(fits.argmax(dim=1), fits.shape[1])
            for fits in (vectors @ texts.T).split(list(map(len, families)), 1)
        ]
        for family in best:
            family[:, -1] = 0  # That a picture is ordinary says nothing.
        is_true = torch.cat(best, dim=1).float()
        # With more classes than this, their names would span all that a phrase can say.
        of_names = torch.linalg.svd(self.classes - self.classes.mean(dim=0), full_matrices=False).Vh
        of_names = of_names[: min(len(self.classes) - 1, MOST_DIRECTIONS)]
        texts = texts - texts.mean(dim=0)
        cosines = vectors @ F.normalize(texts - texts @ of_names.T @ of_names).T
        found = {}
        for label in self.labels.unique().tolist():
            own = self.labels == label
            if min(own.sum(), (~own).sum()) < FEWEST_IMAGES:
                continue
            shares, gaps = (values[own].mean(dim=0) - values[~own].mean(dim=0) for values in (is_true, cosines))
            sure = [
                at
                for at in shares.argsort(descending=True).tolist()
                if shares[at] >= LEAST_SHARE and gaps[at] >= LEAST_COSINE
            ]
            if sure:
                found[self.sample.classes[label]] = [
                    self._phrase(phrases[at], own & (is_true[:, at] > 0)) for at in sure
                ]
        return found

    def _phrase(self, text: str, has_it: Tensor) -> Phrase:
        return Phrase(text=text, examples=torch.tensor(self.rows)[has_it][:SHOWN].tolist())

    def _logits(self, vectors: Tensor) -> Tensor:
        return siglip.LOGIT_SCALE * F.normalize(vectors) @ self.classes.T
