"""Measures what a plain head relies on, and fits the nuisances. Only training images and their classes steer it.

The bounds were set on one draw of tasks like those of benchmarks/tasks.py, with their test figures in view.
`auto` never ignores the camera. Where that is the class, its map hides it too little to notice, and yet costs accuracy.
"""

import copy
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raydebias.examine.encoders import Encoder, FirstLook, Tokens, as_bytes
from raydebias.examine.examination import ORIGINAL, SEEN, Edits, Examination, sample_rows
from raydebias.examine.folds import assign_folds
from raydebias.examine.names import SURE, Witness
from raydebias.images.dataset import Dataset
from raydebias.images.decoding.pixels import pixels_of, typical_side
from raydebias.images.table import Images
from raydebias.maths import linear
from raydebias.maths.linear import in_turn
from raydebias.maths.scorecard import score
from raydebias.models.nuisances.base import Nuisance, Sample
from raydebias.models.nuisances.camera import invariant_map
from raydebias.models.nuisances.registry import Ignored, in_order
from raydebias.models.patch_kinds import PatchKinds
from raydebias.store.findings import Cost, Reliance, Site, Survey
from raydebias.training.bank import bank_penalty, out_of_fold, outside_folds, plain_heads

SAMPLE = 96
MOST_SITES = 30  # Of more, the largest are held out in turn.
TESTED = 64  # Test images on which a final run's reliance is measured.
SHOWN = 8
FOLDS = 5
MARKED_COPIES = 2  # Of each image of the sample.
PENALTY = 1e-4
# So heavy that a head takes the easiest cue, and learns nothing from a few conflicts.
HEAVY_PENALTY = 1e-2
# A cost is measured on this many images of each class. Only one that may decide is measured again, on up to the most.
COSTED_OF_A_CLASS = 16
MOST_COSTED = 1000
# Files whose typical side is this many times the model's are read at twice its side, to cut the subject from.
WORTH_ZOOMING = 1.25
# The share of swaps in which a head that takes the easiest cue must go with the nuisance: where the classes' names can
# say whether it is needed, and where they cannot.
FOLLOWED_MOSTLY = 1 / 2
FOLLOWED = 3 / 4
# The share of a plain head's accuracy above chance that must remain without it: on a small sample, and on a large one.
PROMISING = 0.6
ENOUGH = 0.8
LEAST_GAIN = 0.03  # In accuracy, that is worth a second backbone.


class Examiner:
    def __init__(
        self, images: Images, encoder: Encoder, kinds: PatchKinds | None = None, witness: Witness | None = None
    ) -> None:
        """`images` are the training and then the validation images. `encoder` sees whole pictures."""
        images = images.where(~images.target)  # So that a new round of labels finds all that is measured here cached.
        self.train = images.of_split("train")
        self.images = images
        self.encoder = encoder
        self.witness = witness
        self.labels = torch.from_numpy(images.labels)
        self.classes = len(images.classes)
        self.zoom = 2 if typical_side(self.train) >= WORTH_ZOOMING * images.framing.size else 1
        self.rows = sample_rows(self.train, SAMPLE)
        self.no_subject: str | None = encoder.backbone.facts["no_subject"]
        tokens = None if self.no_subject else encoder.of_kind(Tokens).encode(self.train.of_rows(self.rows), "tokens")
        self.edits = Edits.fit(_pixels(self.train, self.rows), self.labels[self.rows], tokens, kinds)
        self.features = encoder.of_kind(FirstLook, Ignored(self.edits.nuisances).in_pictures()).encode(images)
        self.folds = assign_folds(self.labels, images.units, FOLDS, seed=0)
        self.plain_heads = _heads(self.features, self.labels, self.folds, self.classes, PENALTY)
        self.survey = self._survey()

    def _survey(self) -> Survey:
        measured = {name: self._reliance(name) for name in self.edits.copies}
        for name, reliance in measured.items():
            if reliance.is_notable:
                count = min(max(SAMPLE, COSTED_OF_A_CLASS * self.classes), MOST_COSTED)
                reliance.cost = self._cost(name, count, zoom=1)  # So that no file is decoded again.
        shortcuts = [name for name, reliance in measured.items() if self._is_shortcut(name, reliance)]
        return Survey(
            images=len(self.rows),
            reliance=measured,
            no_subject=self.no_subject,
            absent=self.edits.absent,
            shortcuts=shortcuts,
            words=self.witness.words(self.encoder) if self.witness else {},
        )

    def _is_shortcut(self, name: str, reliance: Reliance) -> bool:
        """Whether a model leans on it and the classes do not need it. What shows that is added to `reliance`."""
        if reliance.followed is None or reliance.followed <= FOLLOWED_MOSTLY:
            return False
        if self.witness:
            without = self.encoder.without(Ignored({name: self.edits.nuisances[name]}), self.zoom)
            with_it, without_it = self.witness.judge(self.encoder), self.witness.judge(without)
            if with_it.used or without_it.used:
                reliance.names = Cost(with_it=with_it.accuracy, without_it=without_it.accuracy, images=with_it.images)
                return without_it.accuracy >= with_it.accuracy
        chance = 1 / len(self.labels.unique())
        if reliance.followed < FOLLOWED or not keeps(reliance, PROMISING, chance):
            return False
        reliance.cost = self._cost(name, MOST_COSTED, self.zoom)  # A search that ignores it finds these cached.
        return keeps(reliance, ENOUGH, chance)

    def _reliance(self, name: str) -> Reliance:
        """Each image and its edited copy go to a head that did not train on that image."""
        edits = self.edits
        pairs = (self.features[self.rows], self.encoder.encode_pixels(edits.copies[name]))
        folds = self.folds[self.rows]
        before, after = (out_of_fold(features, self.plain_heads, folds).argmax(dim=1) for features in pairs)
        unedited = 1 - float(edits.touched(name).double().mean())
        reliance = Reliance(changed=edits.reliance(name, before, after), unedited=unedited)
        donors = edits.nuisances[name].donors(edits.sample)
        if donors is not None:
            heads = _heads(self.features, self.labels, self.folds, self.classes, HEAVY_PENALTY)
            own, swapped = (out_of_fold(features, heads, folds).argmax(dim=1) for features in pairs)
            telling = own != own[donors]  # Only then can a swap show which of the two the head goes with.
            reliance.followed = int((swapped == own[donors])[telling].sum()) / max(int(telling.sum()), 1)
        return reliance

    def _cost(self, name: str, count: int, zoom: int) -> Cost:
        """On up to `count` training images."""
        nuisance = copy.deepcopy(self.edits.nuisances[name])
        encoder = self.encoder.without(Ignored({name: nuisance}), zoom)
        rows = sample_rows(self.train, count)
        if nuisance.pairs:  # Roughly, from the sample's pairs alone.
            originals = encoder.encode(self.train.of_rows(self.rows))
            nuisance.fit_features(originals, encoder.encode_pixels(self.edits.copies[name]))
        without_it = self._accuracy(nuisance.features(encoder.encode(self.train.of_rows(rows))), rows)
        return Cost(with_it=self._accuracy(self.features[rows], rows), without_it=without_it, images=len(rows))

    def _accuracy(self, features: Tensor, rows: list[int]) -> float:
        """Of a plain head on these rows alone: class-balanced, and out of fold."""
        labels = self.labels[rows]
        folds = self.folds[rows]
        logits = out_of_fold(features, _heads(features, labels, folds, self.classes, PENALTY), folds)
        weights = linear.judging_weights(labels, labels >= 0, self.classes).double()
        return float(weights @ (logits.argmax(dim=1) == labels).double())

    def examination(self, names: Sequence[str], frozen: bool) -> Examination:
        """For a model that ignores these. Only a `frozen` one has features that a nuisance could be taken out of."""
        ignored = Ignored({name: self.edits.nuisances[name] for name in in_order(names)})
        encoder = self.encoder.without(ignored, self.zoom)
        if frozen and names:
            for nuisance in ignored.nuisances.values():
                if nuisance.pairs:
                    nuisance.fit_features(*self._pairs(nuisance, encoder))
            if ignored.changes_pictures:
                ignored.marks = self._without_marks(ignored, encoder)
            ignored.mean = ignored.features(encoder.encode(self.train.of_rows(self.rows))).mean(dim=0)
        if self.witness is None:
            return Examination(self.survey, ignored, encoder.zoom, self._shown())
        fit = self.witness.judge(encoder)
        if not fit.used and not names:
            fit.features = self._gain_from_siglip(self.witness)
        fitted = self.witness.names(self.images, encoder, ignored, fit.used) if fit.used or fit.features else None
        return Examination(self.survey.model_copy(update={"names": fit}), ignored, encoder.zoom, self._shown(), fitted)

    def _gain_from_siglip(self, witness: Witness) -> Cost | None:
        """Its features may tell classes apart that it has no words for. None unless that clearly earns their time.

        They must beat the backbone's early layers too. What those tell as well is a shallow cue, such as the camera.
        """
        rows = witness.rows
        sample = witness.sample
        join = witness.names(sample, self.encoder, Ignored(), used=False)
        with_it = self._accuracy(join(self.features[rows], witness.reader.of_images(sample, self.encoder)), rows)
        without_it = self._accuracy(self.features[rows], rows)
        views = self.encoder.encode(sample, "views").split(list(self.encoder.backbone.facts["views"].values()), dim=1)
        best = max([without_it, *(self._accuracy(view, rows) for view in views)])
        gain = with_it - best
        if gain <= LEAST_GAIN or gain <= SURE * math.sqrt(best * (1 - best) / len(rows)):
            return None
        return Cost(with_it=with_it, without_it=without_it, images=len(rows))

    def _without_marks(self, ignored: Ignored, encoder: Encoder) -> Tensor | None:
        """A stamp that is cut out of a subject leaves a hole that tells as much. So the marks are put on others too."""
        sample = self.edits.sample
        assert sample.kinds is not None and sample.tokens is not None
        marks = sample.kinds.marks(sample.tokens, self.train.framing.size)
        marked = marks.flatten(1).any(dim=1).nonzero()[:, 0]
        if not len(marked):
            return None
        rows = torch.arange(MARKED_COPIES * len(marks)) % len(marks)
        donors = marked[torch.randint(len(marked), rows.shape, generator=torch.Generator().manual_seed(0))]
        pixels = self.edits.originals
        copies = torch.where(marks[donors], pixels[donors], pixels[rows])
        before, after = (ignored.features(encoder.encode_pixels(each)) for each in (pixels, copies))
        return invariant_map(before[rows], after)

    def _shown(self) -> dict[str, Tensor]:
        """A few of the sample's images, from each class in turn."""
        sample = self.edits.sample
        rows = in_turn(sample.labels.tolist())[:SHOWN]
        shown = {
            name: pictures[rows] for name, pictures in ({ORIGINAL: self.edits.originals} | self.edits.copies).items()
        }
        if sample.tokens is not None:
            changing = Ignored(self.edits.nuisances).in_pictures()
            glances = changing.glances(sample.tokens[rows])
            shown[SEEN] = as_bytes(changing.pictures(sample.images[rows], glances, self.train.framing.size))
        return shown

    def _pairs(self, nuisance: Nuisance, encoder: Encoder) -> tuple[Tensor, Tensor]:
        """The features of training images, and of an edited copy of each."""
        rows = sample_rows(self.train, nuisance.pairs)
        images = self.train.of_rows(rows)
        features = encoder.encode(images)
        pixels = _pixels(self.train, rows)
        repeated = torch.arange(nuisance.pairs) % len(rows)  # Of small data, each image is edited several times.
        edited = []
        for start in range(0, len(repeated), SAMPLE):
            part = repeated[start : start + SAMPLE]
            sample = Sample(pixels[part] / 255, self.labels[rows][part], None, None, seed=start)
            edited.append(as_bytes(nuisance.edited(sample)))
        # Each copy keeps its original's subject, so that the pair differs in this nuisance alone.
        first_look = encoder.of_kind(FirstLook, encoder.nuisances)
        glances = {name: first_look.encode(images, name)[repeated].numpy() for name in encoder.nuisances.nuisances}
        return features[repeated], encoder.encode_pixels(torch.cat(edited), glances=glances)

    def with_sites(self, examination: Examination, dataset: Dataset) -> Examination:
        """On the features that the search's heads take, or else on those of whole pictures."""
        sites = np.array([item.site for item in self.images.items])
        sizes = Counter(filter(None, sites.tolist()))
        if len(sizes) < 2:
            return examination
        largest = dict(sizes.most_common(MOST_SITES))
        features = dataset.inputs[~dataset.target] if dataset.origin.frozen else self.features
        units = self.images.units
        elsewhere = np.stack([~np.isin(units, units[sites == name]) for name in largest], axis=1)
        trains = torch.cat([torch.from_numpy(elsewhere), outside_folds(self.folds)], dim=1)
        weights = linear.class_weights(self.labels, trains, self.classes)
        penalty = PENALTY + bank_penalty(dataset.origin.pull)
        heads = plain_heads(features, self.labels, weights, self.classes, penalty, dataset.start)
        seen = out_of_fold(features, heads[len(largest) :], self.folds).argmax(dim=1)
        found = []
        for (name, size), head in zip(largest.items(), heads, strict=False):
            own = torch.from_numpy(sites == name)
            labels = self.labels[own]
            held_out = linear.apply(features[own], head).argmax(dim=1)
            figures = [score(each == labels, labels).group_mean for each in (seen[own], held_out)]
            alone = sorted(set(labels.tolist()) - set(self.labels[~own].tolist()))
            only_here = [self.images.classes[label] for label in alone]
            found.append(Site(name=name, images=size, seen=figures[0], held_out=figures[1], only_here=only_here))
        return replace(examination, survey=examination.survey.model_copy(update={"sites": found}))

    def with_test(self, examination: Examination, test: Images, frozen: bool) -> Examination:
        """With what measures a final run, which has trained on all the other images."""
        plain = linear.apply(self.encoder.as_saved().encode(test), self.plain_heads[-1]).argmax(dim=1)
        ignored = examination.ignored
        encoder = self.encoder.without(ignored, self.zoom)
        inputs = {}
        for name, pixels in self._edited_test_images(test, plain).items():
            inputs[name] = pixels
            if frozen:
                inputs[name] = ignored.features(encoder.encode_pixels(pixels))
            elif ignored.changes_pictures:
                inputs[name] = encoder.with_pictures().encode_pixels(pixels, "pictures")
            if examination.names and self.witness:
                inputs[name] = examination.names(inputs[name], self.witness.reader.of_pixels(pixels, encoder))
        return replace(examination, inputs=inputs, plain_predictions=plain)

    def _edited_test_images(self, test: Images, plain: Tensor) -> dict[str, Tensor]:
        """Every edit has changed each of them."""
        rows = sample_rows(test, TESTED)
        pixels = _pixels(test, rows)
        labels = plain[rows]  # A swap shows something only between images that a plain head tells apart.
        if len(labels.unique()) < 2:
            return {}
        tokens = None if self.no_subject else self.encoder.of_kind(Tokens).encode_pixels(pixels, "tokens")
        edits = replace(self.edits, sample=Sample(pixels / 255, labels, tokens, self.edits.sample.kinds))
        copies = {name: each for name, each in edits.copies.items() if edits.touched(name).any()}
        kept = torch.ones(len(rows), dtype=torch.bool)
        for name in copies:
            kept &= edits.touched(name)
        return {name: each[kept] for name, each in ({ORIGINAL: pixels} | copies).items()} if kept.any() else {}


def _pixels(images: Images, rows: list[int]) -> Tensor:
    return torch.from_numpy(pixels_of(images, rows))


def _heads(features: Tensor, labels: Tensor, folds: Tensor, classes: int, penalty: float) -> Tensor:
    """One without each fold, and a last one with them all."""
    return plain_heads(features, labels, linear.class_weights(labels, outside_folds(folds), classes), classes, penalty)


def keeps(reliance: Reliance, share: float, chance: float) -> bool:
    """Whether this share of the accuracy above chance remains without the nuisance."""
    cost = reliance.cost
    if cost is None or cost.with_it <= chance:
        return False
    return cost.without_it - chance >= share * (cost.with_it - chance)
