"""A run of the `heads` method: score every head of the bank out of fold, and average the best."""

from typing import Any

import torch
from torch import Tensor, nn

from raydebias.config.sections import GROUP_OBJECTIVES, Objective
from raydebias.methods.heads import Heads
from raydebias.selection.validation import CrossValidation
from raydebias.training.heads import train_bank


def pick_heads(
    validation: CrossValidation, config: Heads.Config, objective: Objective
) -> tuple[nn.Sequential, Tensor, list[dict[str, Any]]]:
    """The averaged head, refitted on all images; its logits out of fold; and a row for each candidate."""
    proxies, bias = validation.proxies, validation.factory.train.bias
    groups, names = proxies.predictions, proxies.names
    if objective in GROUP_OBJECTIVES:
        assert bias is not None
        # Numbered afresh, so that a value that only the test split has changes nothing.
        groups, names = torch.cat([groups, bias.unique(return_inverse=True)[1][None]]), [*names, "bias values"]
    bank = train_bank(validation.factory, proxies.folds, ~proxies.suspects, groups, config)
    values = [validation.score(bank.held_out(head), objective)[0] for head in range(len(bank.candidates))]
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
