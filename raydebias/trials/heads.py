"""A run of the `heads` method: score every head of the bank out of fold, and average the best."""

from typing import Any

import torch
from torch import nn

from raydebias.methods.heads import Heads
from raydebias.selection.validation import CrossValidation, Scores
from raydebias.spec.sections import Objective
from raydebias.training.heads import train_bank


def pick_heads(
    validation: CrossValidation, config: Heads.Config, objective: Objective
) -> tuple[nn.Sequential, Scores, list[dict[str, Any]]]:
    """The averaged head, refitted on all images; its scores; and a row for each candidate."""
    proxies = validation.proxies
    bank = train_bank(validation.session, proxies.folds, ~proxies.suspects, proxies.predictions, config)
    values = [validation.score_logits(bank.held_out(head), objective)[0] for head in range(len(bank.candidates))]
    chosen = sorted(range(len(values)), key=lambda head: -values[head])[: config.averaged]
    coefficients = bank.refit(*chosen)
    layer = nn.Linear(len(coefficients) - 1, coefficients.shape[1], device=coefficients.device)
    with torch.no_grad():
        layer.weight.copy_(coefficients[:-1].T)
        layer.bias.copy_(coefficients[-1])
    rows = [
        {
            "objective": values[head],
            "proxy": None if proxy is None else proxies.names[proxy],
            "eta": float(eta),
            "penalty": penalty,
            "chosen": head in chosen,
        }
        for head, (proxy, eta, penalty) in enumerate(bank.candidates)
    ]
    return nn.Sequential(layer), validation.score_logits(bank.held_out(*chosen), objective), rows
