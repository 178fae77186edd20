"""Takes mislabelled images out of the hard ones. A conflict can be learnt from other images; a wrong label cannot."""

import numpy as np
import torch
from torch import Tensor

from raydebias.config.sections import ProxySpec
from raydebias.data.dataset import Split
from raydebias.maths.screening import margins, mislabelled_below, screening_pays
from raydebias.selection.gce_folds import cross_fit
from raydebias.training.factory import MethodFactory

ROUNDS = 2
MOSTLY_KEPT = 0.8  # Then another round would learn the same.
FEWEST_HARD = 20  # Among fewer, the judges could show nothing clearly.


def screen(
    factory: MethodFactory,
    spec: ProxySpec,
    precision: str,
    train: Tensor,
    *others: tuple[Split, Tensor],
    only_if_it_pays: bool = False,
) -> list[Tensor]:
    """The proxy's predictions for training and for other splits, changed to agree with each label that looks wrong.

    With `only_if_it_pays`, none is changed unless the first judges clearly tell wrong labels from conflicts.
    """
    labels, classes = factory.train.labels.cpu(), len(factory.dataset.classes)
    hard = favoured = train != labels
    unchanged = [train, *(guesses for _, guesses in others)]
    if only_if_it_pays and hard.sum() < FEWEST_HARD:
        return unchanged
    wrong = (labels + torch.from_numpy(np.random.default_rng(spec.seed).integers(1, classes, len(labels)))) % classes
    # The first judges learn from more wrong labels than conflicts, so others follow that favour only what those kept.
    for number in range(ROUNDS):
        judges, logits = cross_fit(factory, spec.model_copy(update={"q": 0}), precision, favoured, "cosine")
        found = margins(logits, labels, train)
        relabelled = margins(logits, wrong, train)[~hard]
        if only_if_it_pays and number == 0 and not screening_pays(found[hard], relabelled):
            return unchanged
        bound = mislabelled_below(found[hard], relabelled)
        if (favoured := hard & (found >= bound)).sum() > MOSTLY_KEPT * hard.sum():
            break
    screened = [train.where(found >= bound, labels)]
    for split, guesses in others:
        logits = torch.stack([judge.logits(split) for judge in judges]).mean(dim=0)
        screened.append(guesses.where(margins(logits, split.labels.cpu(), guesses) >= bound, split.labels.cpu()))
    return screened
