"""LfF's relative difficulty: how much harder an image is for the biased network than for the debiased one."""

import math

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch
from raydebias.maths.weighting import class_maxima, relative_difficulty
from raydebias.methods.context import TrainContext

# Between two scans of all rows lie so many steps that a scan costs each of them this many batches.
SCANNED_BATCHES = 16


class DifficultyConfig(Settings):
    gce_q: float = Field(0.7, ge=0, le=1, description="How strongly the biased network favours easy images")
    momentum: float = Field(0.7, ge=0, lt=1, description="Of the moving average of each image's losses")


class Difficulty(nn.Module):
    averages: Tensor  # Each image's loss under the biased and the debiased network; 0 until it is seen.

    def __init__(self, momentum: float, run: TrainContext) -> None:
        super().__init__()
        self.momentum = momentum
        self.run = run
        self.register_buffer("averages", run.place(torch.zeros(2, run.size)))
        self.largest = run.place(torch.zeros(2, run.classes))

    @torch.no_grad()
    def weights(self, batch: Batch, biased_logits: Tensor, logits: Tensor) -> Tensor:
        run = self.run
        biased_losses = F.cross_entropy(biased_logits, batch.labels, reduction="none")
        debiased_losses = F.cross_entropy(logits, batch.labels, reduction="none")
        losses = torch.stack([biased_losses, debiased_losses])
        before = self.averages[:, batch.rows]
        now = torch.where(before > 0, torch.lerp(losses, before, self.momentum), losses)
        self.averages[:, batch.rows] = now
        step_in_pass = run.step % run.steps_per_pass
        steps_between_scans = math.ceil(run.steps_per_pass / SCANNED_BATCHES)
        if step_in_pass % steps_between_scans == 0:
            self.largest = class_maxima(self.averages, run.labels, torch.zeros_like(self.largest))
        else:
            self.largest = class_maxima(now, batch.labels, self.largest)
        return relative_difficulty(now, batch.labels, self.largest)
