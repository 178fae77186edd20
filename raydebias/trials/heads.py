"""The best heads of the bank, scored out of fold: as the `heads` method's model, or as a start for fine-tuning."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.methods.heads import Heads
from raydebias.selection.objectives import validate
from raydebias.selection.ridge import RidgeProxies, bank_for
from raydebias.selection.validation import Validation
from raydebias.training.factory import MethodFactory
from raydebias.training.heads import Bank, out_of_fold, outside_folds, train_bank


@dataclass(frozen=True)
class _ScoredBank:
    bank: Bank
    names: list[str]  # Of the proxies.
    allowed: list[int]  # The heads that may be chosen.
    scores: Tensor  # (head, fold): on the images outside each fold, and last on them all.

    def best(self, count: int, fold: int = -1) -> list[int]:
        """The best heads, chosen without a fold's images."""
        scores = self.scores[:, fold].tolist()
        return sorted(self.allowed, key=lambda head: -scores[head])[:count]

    def averaged(self, count: int, fold: int) -> Tensor:
        """One head, which a fold's images neither trained nor helped to choose."""
        return self.bank.coefficients[self.best(count, fold), fold].mean(dim=0)

    def held_out(self, count: int) -> Tensor:
        """Each image's logits, from its fold's averaged head."""
        heads = [self.averaged(count, fold) for fold in range(int(self.bank.folds.max()) + 1)]
        return out_of_fold(self.bank.features, torch.stack(heads), self.bank.folds)


def _scored_bank(
    validation: Validation, config: Heads.Config, objective: Objective, plain: bool = False
) -> _ScoredBank:
    """`validation` is on features, with all folds. With `plain`, only ERM's heads may be chosen."""
    proxies, bias = validation.proxy, validation.factory.train.bias
    assert isinstance(proxies, RidgeProxies)
    groups, names = proxies.predictions, proxies.names
    if objective in GROUP_OBJECTIVES:
        assert bias is not None
        # Numbered afresh, so that a value that only the test split has changes nothing.
        groups, names = torch.cat([groups, bias.unique(return_inverse=True)[1][None]]), [*names, "bias values"]
    bank = train_bank(validation.factory, proxies.folds, ~proxies.suspects, groups, config)
    barred = range(len(groups)) if plain else proxies.outdone
    allowed = [head for head, candidate in enumerate(bank.candidates) if candidate.proxy not in barred]
    subsets = outside_folds(proxies.folds).T
    scores = [[_score(validation, logits, objective, rows) for rows in subsets] for logits in bank.each_held_out()]
    return _ScoredBank(bank, names, allowed, torch.tensor(scores, dtype=torch.float64))


def _score(validation: Validation, logits: Tensor, objective: Objective, rows: Tensor) -> float:
    blind_score = functools.partial(validation.proxy.blind_score, rows=rows)
    return validate(logits[rows], validation.scored.where(rows), validation.hard[rows], objective, blind_score)[0]


def starting_heads(features: MethodFactory, run: Validation, plain: bool) -> list[Tensor]:
    """For each of a run's models, a linear head that did not train on the images that score it. It reads no bias.

    Where folds score the run, those images do not help to choose the head either.
    """
    assert isinstance(run.proxy, RidgeProxies)
    config = bank_for(len(features.train), len(features.dataset.classes))
    count = 1 if plain else config.averaged
    spec = run.spec.model_copy(update={"scored_on": "all_folds"})
    scored = _scored_bank(Validation(features, run.proxy, spec), config, "blind", plain)
    if not run.in_folds:
        bank = train_bank(features, run.folds, ~run.suspects, run.proxy.predictions, config)
        return [bank.coefficients[scored.best(count), 0].mean(dim=0)]
    folds = run.held + [-1] * run.refits
    return [scored.averaged(count, fold) for fold in folds]


def pick_heads(
    validation: Validation, config: Heads.Config, objective: Objective
) -> tuple[nn.Sequential, Tensor, list[dict[str, Any]]]:
    """The averaged head, refitted on all images; its logits out of fold; and a row for each candidate."""
    scored = _scored_bank(validation, config, objective)
    bank, names, chosen = scored.bank, scored.names, scored.best(config.averaged)
    coefficients = bank.refit(*chosen)
    layer = nn.Linear(len(coefficients) - 1, coefficients.shape[1], device=coefficients.device)
    with torch.no_grad():
        layer.weight.copy_(coefficients[:-1].T)
        layer.bias.copy_(coefficients[-1])
    rows = [
        {
            "objective": float(scored.scores[head, -1]),
            "proxy": None if proxy is None else names[proxy],
            "eta": float(eta),
            "penalty": penalty,
            "chosen": head in chosen,
        }
        for head, (proxy, eta, penalty) in enumerate(bank.candidates)
    ]
    return nn.Sequential(layer), scored.held_out(config.averaged), rows
