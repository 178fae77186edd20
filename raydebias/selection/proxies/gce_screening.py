"""Tells wrong labels from conflicts. A conflict can be learnt from other images, and a wrong label cannot."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from raydebias.data.dataset import Split
from raydebias.maths.screening import margins, mislabelled_below, screening_pays
from raydebias.selection.proxies.gce_folds import FoldTrainer

ROUNDS = 2
MOSTLY_KEPT = 0.8  # Then another round would learn the same.
FEWEST_ERRORS = 20  # Among fewer, the judges could show nothing clearly.


def look_mislabelled(trainer: FoldTrainer, predictions: Tensor, other: Split, other_predictions: Tensor) -> Tensor:
    """Which of the proxy's errors look like wrong labels: in the training set, and then in one other split.

    Under `screen_labels: auto` none does, unless the first judges clearly tell wrong labels from conflicts.
    """
    spec = trainer.spec
    labels = trainer.factory.train.labels.cpu()
    classes = len(trainer.factory.dataset.classes)
    errors = predictions != labels
    none = torch.zeros(len(labels) + len(other), dtype=torch.bool)
    must_pay = spec.screen_labels == "auto"
    if must_pay and errors.sum() < FEWEST_ERRORS:
        return none

    shifts = np.random.default_rng(spec.seed).integers(1, classes, len(labels))
    wrong_labels = (labels + torch.from_numpy(shifts)) % classes
    judge_trainer = replace(trainer, spec=spec.model_copy(update={"q": 0}), schedule="cosine")
    # The first judges learn from more wrong labels than conflicts, so others follow that favour only what those kept.
    favoured = errors
    for number in range(ROUNDS):
        judges, logits = judge_trainer.cross_fit(favoured)
        found = margins(logits, labels, predictions)
        relabelled = margins(logits, wrong_labels, predictions)[~errors]
        if must_pay and number == 0 and not screening_pays(found[errors], relabelled):
            return none
        bound = mislabelled_below(found[errors], relabelled)
        favoured = errors & (found >= bound)
        if favoured.sum() > MOSTLY_KEPT * errors.sum():
            break

    other_labels = other.labels.cpu()
    other_logits = torch.stack([judge.logits(other) for judge in judges]).mean(dim=0)
    other_found = margins(other_logits, other_labels, other_predictions)
    return torch.cat([errors & (found < bound), (other_predictions != other_labels) & (other_found < bound)])
