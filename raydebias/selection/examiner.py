"""Measures what a plain head relies on, and fits the nuisances. Only training images and their classes steer it."""

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raydebias.data.dataset import POOLED, Dataset
from raydebias.data.decoding import fact_store
from raydebias.maths import linear
from raydebias.maths.turns import in_turn
from raydebias.models.nuisances.base import Nuisance, Sample
from raydebias.models.nuisances.registry import NUISANCES, Ignored, in_order
from raydebias.models.patch_kinds import PatchKinds
from raydebias.selection.examination import ORIGINAL, SEEN, Examination, changed_share
from raydebias.selection.folds import assign_folds
from raydebias.selection.ignoring import ENOUGH, PROMISING, is_leaned_on, keeps
from raydebias.store.findings import Cost, Reliance, Survey
from raydebias.training.bank import out_of_fold, outside_folds, plain_heads
from raydebias.training.encoding import as_bytes
from raydebias.training.features import encoded
from raydebias.training.lens import Lens

SAMPLE = 96
TESTED = 64  # Test images on which a final run's reliance is measured.
SHOWN = 8
FOLDS = 5
PENALTY = 1e-4
# So heavy that a head takes the easiest cue, and learns nothing from a few conflicts.
HEAVY_PENALTY = 1e-2
# A cost is measured on this many images of each class. Only one that may decide is measured again, on up to the most.
COSTED_OF_A_CLASS = 16
MOST_COSTED = 1000
# Files whose typical side is this many times the model's are read at twice its side, to cut the subject from.
WORTH_ZOOMING = 1.25


class Examiner:
    def __init__(self, dataset: Dataset, lens: Lens, kinds: PatchKinds | None = None) -> None:
        """`lens` sees whole pictures. `kinds` are a user's, in place of those that the sample would give."""
        self.dataset = dataset
        self.lens = lens
        self.labels = dataset.labels(POOLED)
        self.classes = len(dataset.classes)
        self.rows = sample_rows(dataset, SAMPLE)
        self.no_subject: str | None = lens.backbone.facts["no_subject"]
        tokens = None
        if not self.no_subject:
            tokens = replace(lens, extras=("tokens",)).of_rows(dataset, self.rows, "tokens")
            kinds = kinds or PatchKinds.fit(tokens)
        self.sample = Sample(self._images(self.rows) / 255, self.labels[self.rows], tokens, kinds)
        self.nuisances: dict[str, Nuisance] = {}
        for name, nuisance in NUISANCES.items():
            if not (nuisance.changes_pictures and self.no_subject):
                self.nuisances[name] = nuisance.fit(self.sample)
        absences = {name: nuisance.absence(self.sample) for name, nuisance in self.nuisances.items()}
        self.absent = {name: why for name, why in absences.items() if why}
        self.whole = encoded(dataset, replace(lens, watched=Ignored(self.nuisances).in_pictures()))
        self.folds = assign_folds(self.labels, dataset.units(POOLED), FOLDS, seed=0)
        self.survey = self._survey()

    def _survey(self) -> Survey:
        chance = 1 / len(self.labels.unique())
        measured = {}
        shortcuts = []
        for name in self._edited:
            reliance = self._reliance(name)
            if reliance.is_notable:
                count = min(max(SAMPLE, COSTED_OF_A_CLASS * self.classes), MOST_COSTED)
                reliance.cost = self._cost(name, count, zoom=1)  # So that no file is decoded again.
            if is_leaned_on(reliance) and keeps(reliance, PROMISING, chance):
                # A search that then ignores it finds these features cached.
                reliance.cost = self._cost(name, MOST_COSTED, _zoom(self.dataset))
                if keeps(reliance, ENOUGH, chance):
                    shortcuts.append(name)
            measured[name] = reliance
        return Survey(
            images=len(self.rows),
            reliance=measured,
            no_subject=self.no_subject,
            absent=self.absent,
            shortcuts=shortcuts,
        )

    def _reliance(self, name: str) -> Reliance:
        """Each image and its edited copy go to a head that did not train on that image."""
        originals = self.whole.inputs(POOLED)[self.rows]
        edited = self.lens.of_pictures(self._edited[name])
        folds = self.folds[self.rows]
        before = out_of_fold(originals, self._plain_heads, folds)
        after = out_of_fold(edited, self._plain_heads, folds)
        touched = were_edited(self._edited[name], as_bytes(self.sample.images))
        changed = changed_share(before[touched], after[touched])
        reliance = Reliance(changed=changed, unedited=1 - float(touched.double().mean()))
        donors = self.nuisances[name].donors(self.sample)
        if donors is not None:
            heads = _heads(self.whole.inputs(POOLED), self.labels, self.folds, self.classes, HEAVY_PENALTY)
            own = out_of_fold(originals, heads, folds).argmax(dim=1)
            swapped = out_of_fold(edited, heads, folds).argmax(dim=1)
            telling = own != own[donors]  # Only then can a swap show which of the two the head goes with.
            reliance.followed = int((swapped == own[donors])[telling].sum()) / max(int(telling.sum()), 1)
        return reliance

    def _cost(self, name: str, count: int, zoom: int) -> Cost:
        """On up to `count` training images."""
        nuisance = copy.deepcopy(self.nuisances[name])
        lens = self._lens_without(Ignored({name: nuisance}), zoom)
        rows = sample_rows(self.dataset, count)
        if nuisance.pairs:  # Roughly, from the sample's pairs alone.
            nuisance.fit_features(lens.of_rows(self.dataset, self.rows), lens.of_pictures(self._edited[name]))
        without_it = self._accuracy(nuisance.features(lens.of_rows(self.dataset, rows)), rows)
        with_it = self._accuracy(self.whole.inputs(POOLED)[rows], rows)
        return Cost(with_it=with_it, without_it=without_it, images=len(rows))

    def _accuracy(self, features: Tensor, rows: list[int]) -> float:
        """Of a plain head on these rows alone: class-balanced, and out of fold."""
        labels = self.labels[rows]
        folds = self.folds[rows]
        logits = out_of_fold(features, _heads(features, labels, folds, self.classes, PENALTY), folds)
        weights = linear.judging_weights(labels, labels >= 0, self.classes).double()
        return float(weights @ (logits.argmax(dim=1) == labels).double())

    @functools.cached_property
    def shown(self) -> dict[str, Tensor]:
        """A few of the sample's images, from each class in turn."""
        rows = in_turn(self.sample.labels.tolist())[:SHOWN]
        shown = {ORIGINAL: as_bytes(self.sample.images[rows])}
        shown |= {name: pictures[rows] for name, pictures in self._edited.items()}
        changing = Ignored(self.nuisances).in_pictures()
        if self.sample.tokens is not None:
            glances = changing.glances(self.sample.tokens[rows])
            shown[SEEN] = as_bytes(changing.pictures(self.sample.images[rows], glances, self.dataset.image_size))
        return shown

    def examination(self, names: Sequence[str], frozen: bool) -> Examination:
        """For a model that ignores these. Only a `frozen` one has features that a nuisance could be taken out of."""
        ignored = Ignored({name: self.nuisances[name] for name in in_order(names)})
        lens = self._lens_without(ignored, _zoom(self.dataset))
        if frozen and names:
            self._fit_features(ignored, lens)
        plain = linear.apply(self.whole.inputs("test"), self._plain_heads[-1]).argmax(dim=1)
        pictures = self._edited_test_images(plain)
        if frozen:
            inputs = {name: ignored.features(lens.of_pictures(each)) for name, each in pictures.items()}
        elif ignored.changes_pictures:
            seeing = replace(lens, extras=("pictures",))
            inputs = {name: seeing.of_pictures(each, "pictures") for name, each in pictures.items()}
        else:
            inputs = pictures
        return Examination(self.survey, ignored, lens.zoom, inputs, self.shown, plain)

    def _edited_test_images(self, plain: Tensor) -> dict[str, Tensor]:
        """They only measure a final run, which has trained on all the others. Every edit has changed each of them."""
        rows = sample_rows(self.dataset, TESTED, "test")
        images = self._images(rows, "test")
        labels = plain[rows]  # A swap shows something only between images that a plain head tells apart.
        if len(labels.unique()) < 2:
            return {}
        tokens = None if self.no_subject else replace(self.lens, extras=("tokens",)).of_pictures(images, "tokens")
        sample = Sample(images / 255, labels, tokens, self.sample.kinds)
        edited = {name: as_bytes(self.nuisances[name].edited(sample)) for name in self._edited}
        edited = {name: each for name, each in edited.items() if were_edited(each, images).any()}
        kept = torch.ones(len(rows), dtype=torch.bool)
        for each in edited.values():
            kept &= were_edited(each, images)
        return {name: each[kept] for name, each in ({ORIGINAL: images} | edited).items()} if kept.any() else {}

    @functools.cached_property
    def _edited(self) -> dict[str, Tensor]:
        present = {name: nuisance for name, nuisance in self.nuisances.items() if name not in self.absent}
        return {name: as_bytes(nuisance.edited(self.sample)) for name, nuisance in present.items()}

    @functools.cached_property
    def _plain_heads(self) -> Tensor:
        return _heads(self.whole.inputs(POOLED), self.labels, self.folds, self.classes, PENALTY)

    def _lens_without(self, ignored: Ignored, zoom: int) -> Lens:
        if not ignored.changes_pictures:
            return self.lens
        return replace(self.lens, ignored=ignored.in_pictures(), zoom=zoom)

    def _fit_features(self, ignored: Ignored, lens: Lens) -> None:
        for nuisance in ignored.nuisances.values():
            if nuisance.pairs:
                nuisance.fit_features(*self._pairs(nuisance, lens))
        ignored.mean = ignored.features(lens.of_rows(self.dataset, self.rows)).mean(dim=0)

    def _pairs(self, nuisance: Nuisance, lens: Lens) -> tuple[Tensor, Tensor]:
        """The features of training images, and of an edited copy of each."""
        rows = sample_rows(self.dataset, nuisance.pairs)
        features = lens.of_rows(self.dataset, rows)
        images = self._images(rows)
        repeated = torch.arange(nuisance.pairs) % len(rows)  # Of small data, each image is edited several times.
        edited = []
        for start in range(0, len(repeated), SAMPLE):
            part = repeated[start : start + SAMPLE]
            sample = Sample(images[part] / 255, self.labels[rows][part], None, None, seed=start)
            edited.append(as_bytes(nuisance.edited(sample)))
        # Each copy keeps its original's subject, so that the pair differs in this nuisance alone.
        glances = {name: each[repeated] for name, each in lens.glances(self.dataset, rows).items()}
        return features[repeated], lens.of_pictures(torch.cat(edited), glances=glances)

    def _images(self, rows: list[int], split: str = "train") -> Tensor:
        return torch.from_numpy(np.stack(list(self.dataset.pixels(split, rows).values())))


def were_edited(edited: Tensor, images: Tensor) -> Tensor:
    """An edit that changed nothing says nothing."""
    return (edited != images).flatten(1).any(dim=1)


def sample_rows(dataset: Dataset, count: int, split: str = "train") -> list[int]:
    """Rising rows of a split, from each class alike. By their keys, so that new images replace few."""
    keys = dataset.keys(split)
    labels = dataset.labels(split).tolist()
    by_key = sorted(range(len(keys)), key=keys.__getitem__)
    chosen = in_turn([labels[row] for row in by_key])[:count]
    return sorted(by_key[at] for at in chosen)


def _heads(features: Tensor, labels: Tensor, folds: Tensor, classes: int, penalty: float) -> Tensor:
    """One without each fold, and a last one with them all."""
    return plain_heads(features, labels, linear.class_weights(labels, outside_folds(folds), classes), classes, penalty)


def _zoom(dataset: Dataset) -> int:
    if not dataset.inventory:
        return 1
    facts = fact_store(dataset.framing).get(dataset.keys("train"))
    typical_side = np.median(np.sqrt(facts["width"].astype(float) * facts["height"]))
    return 2 if typical_side >= WORTH_ZOOMING * dataset.image_size else 1
