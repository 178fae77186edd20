"""A further proxy, learner, tracker and backbone. Each needs only its code, and one line in its registry."""

import torch
from torch.nn import functional as F

from raydebias.examine.folds import assign_folds
from raydebias.examine.proxies.base import Findings, Proxy, counts
from raydebias.learners.bank import linear_classifier
from raydebias.learners.base import EpochResult, Learner, Obstacle, Trained
from raydebias.models.backbones import SideBySide, convnet, make_encoder
from raydebias.search.listener import Listener
from raydebias.store.findings import FindingsSummary, Probe
from tests import tiny_vit


def centres(points, labels):
    return torch.stack([points[labels == label].mean(dim=0) for label in range(int(labels.max()) + 1)])


def means(inputs):
    """Of each channel, or of a third of the features."""
    return F.adaptive_avg_pool1d(inputs.flatten(1).float(), 3)


class NearestColour(Proxy):
    @classmethod
    def fit(cls, inputs):
        dataset = inputs.dataset
        points, labels = means(dataset.inputs), dataset.labels
        folds = assign_folds(labels, dataset.units, inputs.spec.cv_folds, inputs.spec.seed)
        predictions = torch.empty_like(labels)
        for fold in folds.unique():
            inside = folds == fold
            predictions[inside] = torch.cdist(points[inside], centres(points[~inside], labels[~inside])).argmin(dim=1)
        none = torch.zeros_like(labels, dtype=torch.bool)
        summary = FindingsSummary(
            proxy_says="found",
            reason="sure errors",
            evidence=1,
            balance=0.5,
            probes=[Probe(name="the nearest colour")],
            **counts(predictions != labels, none, dataset.train_size),
        )
        findings = Findings(summary, folds, none, predictions[None], torch.ones(1, len(labels)), predictions)
        return cls(findings, {"centres": centres(points, labels)})

    def predict_test(self, inputs, test):
        return torch.cdist(means(test.inputs), self.weights["centres"]).argmin(dim=1)


class NearestMean(Learner):
    """Gives each image the class whose mean features are nearest."""

    seeded = False

    def obstacle(self, model, proxy):
        return None if model.frozen else Obstacle("a frozen backbone", "model.frozen=true")

    def learn(self, task):
        validation = task.validation
        train = validation.factory.train

        def fitted(rows):
            found = centres(train.inputs[rows], train.labels[rows])
            return linear_classifier(torch.cat([found.T, -found.square().sum(dim=1)[None] / 2]))

        logits = torch.empty(len(train), validation.factory.dataset.classes)
        for fold in validation.held:
            logits[validation.folds == fold] = fitted(validation.folds != fold)(train.inputs[validation.folds == fold])
        held_out = logits[validation.rows]
        objective = validation.score(held_out, task.objective)
        yield EpochResult(task.train.epochs, objective, 0, validation.accuracies(held_out))
        model = fitted(~validation.rows | validation.refits)
        return Trained(model, None, objective, model, lambda: held_out)


class Diary(Listener):
    """A tracker that writes a line for each event."""

    def begin(self, trial, entry):
        self.note(trial, f"begins as {entry.method}")

    def epoch(self, trial, epoch):
        self.note(trial, f"epoch {epoch.number}")

    def end(self, trial, state, result):
        self.note(trial, f"{state}, tested" if "test_accuracy" in result else state)

    def note(self, trial, text):
        with (self.locked.local / "diary.txt").open("a") as file:
            file.write(f"{trial.name}: {text}\n")


def two_backbones(shape, pretrained, input_size):
    """A transformer, and a second look at the same picture by a small convolutional network."""
    first, width = make_encoder(tiny_vit.NAME, shape, pretrained, input_size)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        second = convnet(3, (8, 16), kernel=3)
    return SideBySide([first, second]), width + 16
