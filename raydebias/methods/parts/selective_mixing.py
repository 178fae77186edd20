"""SelecMix's pairing and mixing, for the methods that train on its mixtures."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

import torch
from pydantic import AfterValidator, Field
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.config.sections import Settings
from raydebias.data.batches import Batch
from raydebias.data.loading import one_ahead
from raydebias.maths.losses import generalized_contrastive
from raydebias.maths.pairing import contradicting_partners, mix, pool_for
from raydebias.methods.base import Update
from raydebias.methods.context import TrainContext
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
        self.partners = torch.arange(run.size, device=run.dist.device)  # Rewritten before each use.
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

    def batches(self) -> Iterator[Batch]:
        """Shuffled batches. Each run of `pool` images is paired within itself just before it is needed."""
        run = self.run
        steps = list(run.shuffled())
        pool_count = max(1, round(run.size / self.pool))
        pools = iter(torch.cat(steps).tensor_split(pool_count))
        paired = 0
        for rows in one_ahead(map(run.prefetch, steps)):
            while paired < len(rows):
                pool = next(pools)
                self._pair(pool)
                paired += len(pool)
            paired -= len(rows)
            yield run.batch(rows)

    def auxiliary_updates(self, batch: Batch) -> Iterator[Update]:
        if isinstance(self.config.auxiliary, Joint):
            embeddings = embed(self.encoder, batch.inputs)
            loss = generalized_contrastive(embeddings, batch.labels, self.config.temperature, self.config.q)
            yield Update(loss, self.optimizer, name="auxiliary_loss")

    def mixed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Each image mixed with its partner, and the partner's label."""
        run = self.run
        rows = self.partners[batch.rows]
        partners = run.inputs(rows)
        weight = run.tensor(self.config.mixing.draw(run.rng, len(rows)))
        mixed = mix(batch.inputs, partners, weight)
        run.show(batch.inputs, partners, mixed)
        return mixed, run.labels[rows]

    def diagnostics(self) -> dict[str, Any]:
        return {"embed": self.encoder} if isinstance(self.config.auxiliary, Joint) else {}

    @torch.no_grad()
    def _pair(self, pool: Tensor) -> None:
        run = self.run
        labels = run.labels[pool]
        if isinstance(self.config.auxiliary, Joint):
            embeddings = F.normalize(run.predict(self.encoder, run.split.take(pool)), dim=1)
        else:
            embeddings = self.embeddings[pool]
        positive = run.rng.random() >= self.config.negatives
        candidates = embeddings
        if isinstance(self.config.auxiliary, BiasLabels | ProxyAsAuxiliary):
            # Labels tie, and the first of equals would be everyone's partner.
            candidates = embeddings + run.tensor(run.rng.uniform(0, 0.1, tuple(embeddings.shape)))
        index, found = contradicting_partners(embeddings, labels, candidates, labels, run.classes, positive)
        self.partners[pool] = torch.where(found, pool[index], pool)  # With no partner, an image stays unmixed.
