"""Takes mislabelled images out of the hard ones. A conflict can be learnt from other images; a wrong label cannot."""

import numpy as np
import torch
from torch import Tensor

from raydebias.maths.screening import margins, mislabelled_below
from raydebias.selection.gce_folds import cross_fit
from raydebias.spec.sections import ProxySpec
from raydebias.training.session import Session


def screen(session: Session, spec: ProxySpec, precision: str, train: Tensor, val: Tensor) -> tuple[Tensor, Tensor]:
    """The proxy's `train` and `val` predictions, changed to agree with each label that looks wrong."""
    labels, val_labels, classes = session.train.labels.cpu(), session.val.labels.cpu(), len(session.dataset.classes)
    hard = train != labels
    judges, logits = cross_fit(session, spec.model_copy(update={"q": 0}), precision, hard, "cosine")
    others = (labels + torch.from_numpy(np.random.default_rng(spec.seed).integers(1, classes, len(labels)))) % classes
    found = margins(logits, labels, train)
    bound = mislabelled_below(found[hard], margins(logits, others, train)[~hard])
    val_logits = torch.stack([judge.logits(session.val.inputs) for judge in judges]).mean(dim=0)
    return train.where(found >= bound, labels), val.where(margins(val_logits, val_labels, val) >= bound, val_labels)
