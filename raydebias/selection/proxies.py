"""Which kind of bias proxy a study has, and its fitting and loading."""

from raydebias.config.sections import ModelSpec, ProxySpec
from raydebias.data.dataset import Dataset
from raydebias.models.backbones import BUILT_IN
from raydebias.models.weights import unpack
from raydebias.parallel import DistContext
from raydebias.selection.gce import GceProxy
from raydebias.selection.gce_folds import deep_batch_size
from raydebias.selection.ridge import RidgeProxies
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.training.factory import MethodFactory


def chosen_proxy(spec: ProxySpec, model: ModelSpec) -> ProxySpec:
    """The kind that suits the model. On frozen features folds cost little, so ridge proxies score on them all."""
    if spec.kind == "auto":
        spec = spec.model_copy(update={"kind": "ridge" if model.pretrained else "gce"})
    if spec.scored_on == "auto" and spec.kind == "ridge" and model.frozen:
        spec = spec.model_copy(update={"scored_on": "all_folds"})
    return spec


def sized(spec: ProxySpec, model: ModelSpec, dataset: Dataset, largest: int) -> ProxySpec:
    """A deep network's GCE proxy takes at most the classifier's batch, `largest`, which must fit the GPU anyway."""
    if spec.batch_size or model.frozen or model.backbone in BUILT_IN:
        return spec
    return spec.model_copy(update={"batch_size": min(deep_batch_size(dataset.info["sizes"]["train"]), largest)})


def on_features(features: Dataset, model: ModelSpec, dist: DistContext) -> MethodFactory:
    return MethodFactory(features, model.model_copy(update={"frozen": True}), dist, pooled=True)


def fit_proxy(
    dataset: Dataset, features: Dataset, model: ModelSpec, spec: ProxySpec, precision: str, dist: DistContext
) -> GceProxy | RidgeProxies:
    if spec.kind == "ridge":
        return RidgeProxies.fit(on_features(features, model, dist), spec)
    return GceProxy.fit(MethodFactory(dataset, model, dist), spec, precision)


def load_proxy(folder: Folder, spec: ProxySpec, dist: DistContext) -> GceProxy | RidgeProxies:
    if (data := folder.read(layout.PROXY)) is None:
        raise FileNotFoundError(f"{folder}/{layout.PROXY} is missing")
    tensors, about = unpack(data)
    if spec.kind == "ridge":
        return RidgeProxies(**{name: tensor.to(dist.device) for name, tensor in tensors.items()}, about=about)
    return GceProxy(spec, about["precision"], tensors)
