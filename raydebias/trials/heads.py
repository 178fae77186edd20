"""The best heads of the bank, scored out of fold: as the `heads` method's model, or as a start for fine-tuning."""

from typing import Any

import torch
from torch import Tensor, nn

from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.methods.heads import Heads
from raydebias.selection.ridge import RidgeProxies, bank_for
from raydebias.selection.validation import Validation
from raydebias.training.factory import MethodFactory
from raydebias.training.heads import Bank, train_bank


def _scored_bank(
    validation: Validation, config: Heads.Config, objective: Objective
) -> tuple[Bank, list[float], list[str]]:
    """The bank, each head's score, and the names of the proxies. `validation` is on features, with all folds."""
    proxies, bias = validation.proxy, validation.factory.train.bias
    assert isinstance(proxies, RidgeProxies)
    groups, names = proxies.predictions, proxies.names
    if objective in GROUP_OBJECTIVES:
        assert bias is not None
        # Numbered afresh, so that a value that only the test split has changes nothing.
        groups, names = torch.cat([groups, bias.unique(return_inverse=True)[1][None]]), [*names, "bias values"]
    bank = train_bank(validation.factory, proxies.folds, ~proxies.suspects, groups, config)
    return bank, [validation.score(logits, objective)[0] for logits in bank.each_held_out()], names


def starting_heads(features: MethodFactory, run: Validation, plain: bool) -> list[Tensor]:
    """For each of a run's models, a linear head that did not train on the images that score it. It reads no bias.

    Those images do take part in choosing among the heads, as they do for the `heads` method.
    """
    assert isinstance(run.proxy, RidgeProxies)
    config = bank_for(len(features.train), len(features.dataset.classes))
    spec = run.spec.model_copy(update={"scored_on": "all_folds"})
    bank, values, _ = _scored_bank(Validation(features, run.proxy, spec), config, "blind")
    allowed = (head for head, candidate in enumerate(bank.candidates) if not plain or candidate.proxy is None)
    chosen = sorted(allowed, key=lambda head: -values[head])[: 1 if plain else config.averaged]
    if not run.in_folds:
        bank = train_bank(features, run.folds, ~run.suspects, run.proxy.predictions, config)
    return [*bank.coefficients[chosen].mean(dim=0)[run.held + [-1] * run.refits]]


def pick_heads(
    validation: Validation, config: Heads.Config, objective: Objective
) -> tuple[nn.Sequential, Tensor, list[dict[str, Any]]]:
    """The averaged head, refitted on all images; its logits out of fold; and a row for each candidate."""
    bank, values, names = _scored_bank(validation, config, objective)
    chosen = sorted(range(len(values)), key=lambda head: -values[head])[: config.averaged]
    coefficients = bank.refit(*chosen)
    layer = nn.Linear(len(coefficients) - 1, coefficients.shape[1], device=coefficients.device)
    with torch.no_grad():
        layer.weight.copy_(coefficients[:-1].T)
        layer.bias.copy_(coefficients[-1])
    rows = [
        {
            "objective": values[head],
            "proxy": None if proxy is None else names[proxy],
            "eta": float(eta),
            "penalty": penalty,
            "chosen": head in chosen,
        }
        for head, (proxy, eta, penalty) in enumerate(bank.candidates)
    ]
    return nn.Sequential(layer), bank.held_out(*chosen), rows
