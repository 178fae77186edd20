"""SelecMix's pairing and mixing, for the methods that train on its mixtures."""

import itertools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import numpy as np
import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.images.batches import Batch, DrawnBatch
from raydebias.maths.losses import generalized_contrastive
from raydebias.maths.pairing import contradicting_partners, pool_for, pools_at_once
from raydebias.methods.base import Update
from raydebias.methods.context import Tensors, TrainContext
from raydebias.methods.parts.mixing import Mixing, Uniform
from raydebias.methods.parts.stages import EMBEDDING_SIZE, ContrastiveEncoder, embed
from raydebias.models.backbones import backbone_fault


def _check_backbone(name: str | None) -> str | None:
    if name is None:
        return None
    fault = backbone_fault(name, pretrained=False)
    if fault:
        raise ValueError(fault)
    return name


Backbone = Annotated[str | None, AfterValidator(_check_backbone)]


class First(Settings):
    """The auxiliary model trains first, and is then frozen."""

    kind: Literal["first"] = "first"
    epochs: int = Field(1, ge=1, le=10_000)
    lr: float = Field(1e-3, gt=0)
    backbone: Backbone = Field(None, description="By default the classifier's")


class Joint(Settings):
    """The auxiliary model steps with the classifier, as in the paper."""

    kind: Literal["joint"] = "joint"
    lr: float = Field(1e-3, gt=0)
    optimizer: Literal["adamw", "sgd"] = "adamw"
    backbone: Backbone = Field(None, description="By default the classifier's")


class BiasLabels(Settings):
    """No auxiliary model: true bias labels say which images are alike (the paper's section 3.1)."""

    kind: Literal["bias_labels"] = "bias_labels"


class ProxyAsAuxiliary(Settings):
    """No auxiliary model: images are alike where the proxy gives them one class."""

    kind: Literal["proxy"] = "proxy"


class SelectiveMixingConfig(Settings):
    temperature: float = Field(0.2, ge=0.001, description="τ of the contrastive loss")
    q: float = Field(0.7, ge=0, le=1, description="How strongly GSC favours easy pairs; 0 is plain SC")
    pool: Annotated[int, Field(ge=2, le=65536)] | Literal["auto"] = Field(
        "auto", description="Images among which a partner is sought; auto suits the share of conflicts"
    )
    negatives: float = Field(0.5, ge=0, le=1, description="Share of pools that pair negatives, not positives")
    mixing: Mixing = Field(Uniform(upper=0.5), description="λ, the weight of the image against its partner")
    auxiliary: First | Joint | BiasLabels | ProxyAsAuxiliary = Field(First(), description="What judges similarity")


class SelectiveMixer(nn.Module):
    def __init__(self, config: SelectiveMixingConfig, run: TrainContext) -> None:
        super().__init__()
        self.config = config
        self.run = run
        if config.pool == "auto":
            conflicts = run.proxy_predictions != run.labels
            self.pool = pool_for(conflicts, run.classes)
        else:
            self.pool = config.pool
        auxiliary = config.auxiliary
        if isinstance(auxiliary, First):
            stage = ContrastiveEncoder.Config(temperature=config.temperature, q=config.q, backbone=auxiliary.backbone)
            outputs = run.first_stage(ContrastiveEncoder, stage, epochs=auxiliary.epochs, lr=auxiliary.lr)
            self.embeddings = outputs["embeddings"]
        elif isinstance(auxiliary, Joint):
            self.encoder = run.classifier(EMBEDDING_SIZE, auxiliary.backbone)
            self.optimizer = run.optimizer(self.encoder, lr=auxiliary.lr, kind=auxiliary.optimizer)
        elif isinstance(auxiliary, ProxyAsAuxiliary):
            self.embeddings = F.one_hot(run.proxy_predictions).to(run.dtype)
        else:
            self.embeddings = F.one_hot(run.bias).to(run.dtype)

    def draw(self) -> Tensors:
        """A shuffled pass, in which each run of `pool` images is paired within itself."""
        rng = self.run.own_rng()
        drawn = self._draw_unpaired(rng)
        partners = []
        for size, alike in itertools.groupby(self._pools(drawn["rows"]), len):
            for pools in torch.stack(list(alike)).split(pools_at_once(size)):
                partners.append(self._partners(pools, rng).flatten())
        return drawn | {"partner_rows": torch.cat(partners)}

    def batches(self) -> Iterator[DrawnBatch]:
        if isinstance(self.config.auxiliary, Joint):
            return self._paired_in_time()
        return self.run.drawn_batches(self.draw())

    def _paired_in_time(self) -> Iterator[DrawnBatch]:
        """An auxiliary model that still trains pairs each pool just before it is needed."""
        rng = self.run.own_rng()
        drawn = self._draw_unpaired(rng)
        pools = iter(self._pools(drawn["rows"]))
        waiting = drawn["rows"][:0]
        for batch in self.run.drawn_batches(drawn):
            while len(waiting) < len(batch.rows):
                waiting = torch.cat([waiting, self._partners(next(pools)[None], rng)[0]])
            batch.drawn["partner_rows"], waiting = waiting.tensor_split([len(batch.rows)])
            yield batch

    def _draw_unpaired(self, rng: np.random.Generator) -> Tensors:
        run = self.run
        rows = run.permutation(rng)
        return {"rows": rows, "weight": run.tensor(self.config.mixing.draw(rng, run.size))}

    def _pools(self, rows: Tensor) -> tuple[Tensor, ...]:
        return rows.tensor_split(max(1, round(self.run.size / self.pool)))

    def auxiliary_updates(self, batch: Batch) -> Iterator[Update]:
        if isinstance(self.config.auxiliary, Joint):
            embeddings = embed(self.encoder, batch.inputs)
            loss = generalized_contrastive(embeddings, batch.labels, self.config.temperature, self.config.q)
            yield Update(loss, self.optimizer, name="auxiliary_loss")

    def mixed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each image mixed with its partner, and the partner's label."""
        assert isinstance(batch, DrawnBatch)
        run = self.run
        rows = batch.drawn["partner_rows"]
        return run.mixed(batch.inputs, run.inputs(rows), batch.drawn["weight"]), run.labels[rows]

    def diagnostics(self) -> dict[str, Any]:
        return {"embed": self.encoder} if isinstance(self.config.auxiliary, Joint) else {}

    @torch.no_grad()
    def _partners(self, pools: Tensor, rng: np.random.Generator) -> Tensor:
        """As (pool, image), like `pools`."""
        run = self.run
        labels = run.labels[pools]
        if isinstance(self.config.auxiliary, Joint):
            embeddings = F.normalize(run.predict(self.encoder, run.split.take(pools.flatten())), dim=1)
            embeddings = embeddings.unflatten(0, pools.shape)
        else:
            embeddings = self.embeddings[pools]
        positive = run.tensor(rng.random(len(pools)) >= self.config.negatives)
        candidates = embeddings
        if isinstance(self.config.auxiliary, BiasLabels | ProxyAsAuxiliary):
            # Labels tie, and the first of equals would be everyone's partner.
            candidates = embeddings + run.tensor(rng.uniform(0, 0.1, tuple(embeddings.shape)))
        index, found = contradicting_partners(embeddings, labels, candidates, labels, run.classes, positive)
        return torch.where(found, pools.gather(1, index), pools)  # With no partner, an image stays unmixed.
