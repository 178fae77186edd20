"""Encoders, which take float images in [0, 1] and give one feature vector each, and the blocks of timm's."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raydebias.errors import InputError, RunError, suggest
from raydebias.models import siglip

BUILT_IN = ("mlp", "convnet")
MLP_WIDTH = 100
MLP_LINEAR_PART = 2  # Its first layers, which flatten the image and multiply it.
# Up to here, a network that halves the side five times has one pixel left before its last stride.
TINY_SIDE = 16
_DEFAULT_FILE = "pytorch_model.bin"
_TOO_MANY_REQUESTS = 429


class Normalize(nn.Module):
    """Gives images the scale, and if asked the side, that a network expects."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], side: int | None = None) -> None:
        super().__init__()
        self.side = side
        self.register_buffer("mean", torch.tensor(mean).view(1, -1, 1, 1))
        self.register_buffer("std", torch.tensor(std).view(1, -1, 1, 1))

    def forward(self, images: Tensor) -> Tensor:
        if self.side:
            images = nn.functional.interpolate(images, (self.side, self.side), mode="bilinear")
        return (images - self.mean) / self.std


class SideBySide(nn.ModuleList):
    """Several encoders whose features are joined. Views, tokens and heat maps are the first one's."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([encoder(images) for encoder in self], dim=1)


class Copies(SideBySide):
    """Of one backbone, for a method that trains several."""


def _siglip(shape: Sequence[int], pretrained: bool, input_size: int | None) -> tuple[nn.Module, int]:
    return nn.Sequential(Normalize([0.5] * 3, [0.5] * 3, siglip.SIDE), siglip.image_half(pretrained)), siglip.WIDTH


# Pretrained backbones that are not one of timm's. Each is called as `make_encoder` is, but without its name.
BACKBONES = {siglip.NAME: _siglip}


def backbone_fault(name: str, pretrained: bool) -> str | None:
    """Why this backbone cannot be built, if it cannot."""
    if name in BUILT_IN:
        return f"'{name}' has no pretrained weights; try resnet18.a1_in1k." if pretrained else None
    if name in BACKBONES:
        return None
    import timm

    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        near = suggest(architecture, [*BUILT_IN, *timm.list_models()])
        fault = f"'{name}' is not mlp, convnet or a timm model."
        if len(near) < 100:  # Otherwise it lists them all.
            fault += f" {near}"
        return fault.strip()
    weights = timm.list_pretrained(f"{architecture}.*")
    if (tag and name not in weights) or (pretrained and not weights):
        fault = f"timm has no weights named '{name}'."
        if weights:
            fault += f" {suggest(name, weights)}"
        return fault.strip()
    return None


def make_encoder(
    name: str, shape: Sequence[int], pretrained: bool = False, input_size: int | None = None
) -> tuple[nn.Module, int]:
    """The encoder for images of `shape` (channels, height, width), and its number of features."""
    if name == "mlp":
        # With the head's hidden layer these are the papers' three hidden layers of 100.
        first = nn.Linear(math.prod(shape), MLP_WIDTH)
        second = nn.Linear(MLP_WIDTH, MLP_WIDTH)
        return nn.Sequential(nn.Flatten(), first, nn.ReLU(), second, nn.ReLU()), MLP_WIDTH
    if name == "convnet":
        return convnet(shape[0], (32, 64, 128), kernel=3), 128
    if name in BACKBONES:
        return BACKBONES[name](shape, pretrained, input_size)
    return _timm_encoder(name, shape, pretrained, input_size)


def convnet(channels: int, widths: Sequence[int], kernel: int) -> nn.Sequential:
    """Strided convolutions under average pooling. GroupNorm keeps images independent of their batch."""
    layers: list[nn.Module] = []
    for width in widths:
        layers += [nn.Conv2d(channels, width, kernel, 2, kernel // 2), nn.GroupNorm(4, width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten())


def trains_channels_last(encoder: nn.Module) -> bool:
    """Whether to train in the layout that is faster for convolutions.

    In it, the CPU gradient of a strided 1×1 convolution of fewer channels than a vector register holds writes past its
    buffer: https://github.com/uxlfoundation/oneDNN/issues/6035. ReBias, RepVGG, MobileOne and FastViT start with one.
    """
    convolutions = [module for module in encoder.modules() if isinstance(module, nn.Conv2d)]
    for layer in convolutions:
        if layer.kernel_size == (1, 1) and layer.stride != (1, 1) and layer.in_channels < 16:
            return False
    return bool(convolutions)


def _drop_strides_over_one_pixel(network: nn.Module) -> None:
    """There a stride changes nothing, but with one, oneDNN's bf16 gradient reads memory that it never wrote."""
    for layer in network.modules():
        if not isinstance(layer, nn.Conv2d) or layer.stride == (1, 1):
            continue
        if layer.padding == tuple((side - 1) // 2 for side in layer.kernel_size):
            layer.register_forward_pre_hook(functools.partial(_choose_stride, layer.stride))


def _choose_stride(usual: tuple[int, ...], layer: nn.Conv2d, inputs: tuple[Tensor, ...]) -> None:
    layer.stride = (1, 1) if inputs[0].shape[-2:] == (1, 1) else usual


@functools.cache
def own_size_needed(name: str, side: int, pretrained: bool) -> int | None:
    """A timm network's own side, if it cannot run at `side` or its weights do not fit there."""
    import timm

    config = timm.get_pretrained_cfg(name)
    if not config:
        return None
    own = config.input_size[-1]
    if side == own:
        return None
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        try:
            resized, _ = _timm_encoder(name, (3, side, side), False, None)
            resized.eval()(torch.zeros(1, 3, side, side))
        except Exception:  # Each architecture objects in its own way.
            return own
        if not (pretrained and config.fixed_input_size):
            return None
        usual, _ = _timm_encoder(name, (3, own, own), False, None)
    usual_shapes = {key: value.shape for key, value in usual.named_parameters()}
    for key, value in resized.named_parameters():
        # timm resamples position embeddings as it loads, and no other weights.
        if "pos" not in key and value.shape != usual_shapes.get(key):
            return own
    return None


def _timm_encoder(name: str, shape: Sequence[int], pretrained: bool, side: int | None) -> tuple[nn.Module, int]:
    import timm

    architecture = timm.get_pretrained_cfg(name)
    size = (side, side) if side else tuple(shape[1:])
    sized: dict[str, Any] = {}
    if architecture and architecture.fixed_input_size:
        sized["img_size"] = size
    cached = cached_weights(name) if pretrained else {}
    try:
        network: Any = timm.create_model(name, pretrained, pretrained_cfg_overlay=cached, num_classes=0, **sized)
    except Exception as error:
        if not pretrained:
            raise
        if "size mismatch" in str(error):
            own = architecture and architecture.input_size[-1]
            raise InputError(
                f"The weights of {name} do not fit {size[0]}×{size[1]}. Set model.input_size={own}."
            ) from error
        if cached:
            raise RunError(
                f"Cannot load the pretrained weights of {name}: {first_line(error)}\n"
                f"If the download is damaged, delete {Path(cached['file']).resolve()} to have it fetched again."
            ) from error
        raise RunError(f"Cannot download the pretrained weights of {name}: {first_line(error)}") from error
    if max(size) <= TINY_SIDE:
        _drop_strides_over_one_pixel(network)
    config = network.pretrained_cfg
    features = getattr(network, "head_hidden_size", None) or network.num_features
    return nn.Sequential(Normalize(config["mean"], config["std"], side), network), features


def cached_weights(name: str) -> dict[str, Any]:
    """timm's `pretrained_cfg_overlay` for weights that are here, or an empty one for those that it can download.

    Left to itself, timm asks the hub even about weights that it has, and retries for minutes.
    """
    import timm
    from huggingface_hub import try_to_load_from_cache

    config = timm.get_pretrained_cfg(name)
    if not config or not config.hf_hub_id:
        return {}
    repository, _, revision = config.hf_hub_id.partition("@")
    files = _file_names(config.hf_hub_filename or _DEFAULT_FILE)
    for file in files:
        cached = try_to_load_from_cache(repository, file, revision=revision or None)
        if isinstance(cached, str):
            # A plain `custom_load` is for the authors' own file, not the hub's.
            return {"file": cached, "custom_load": config.custom_load == "hf"}
    _check_hub_answers(name, repository, revision or None, files[0])
    return {}


def _file_names(listed: str) -> list[str]:
    """Those that timm tries, in its order."""
    if not listed.endswith(".bin"):
        return [listed]
    safe = Path(listed.replace("pytorch_model", "model")).with_suffix(".safetensors")
    return [safe.as_posix(), listed]


def _check_hub_answers(name: str, repository: str, revision: str | None, file: str) -> None:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    try:
        get_hf_file_metadata(hf_hub_url(repository, file, revision=revision), timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except EntryNotFoundError:  # The hub is there, and may have them under the other name.
        return
    except Exception as error:  # The hub's own errors, and those of its HTTP client.
        response = getattr(error, "response", None)
        if getattr(response, "status_code", None) == _TOO_MANY_REQUESTS:
            return  # A cluster's nodes all ask at once, and the download waits its turn.
        raise RunError(
            f"The pretrained weights of {name} are not on this machine, and {constants.ENDPOINT} does not give them: "
            f"{first_line(error)}\n"
            "To work offline, run this on a machine that reaches Hugging Face:\n"
            f"  python -c \"import timm; timm.create_model('{name}', pretrained=True)\"\n"
            f"Then copy models--{repository.replace('/', '--')} from its ~/.cache/huggingface/hub "
            f"to {constants.HF_HUB_CACHE} here."
        ) from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Block(NamedTuple):
    name: str
    module: nn.Module
    channels: int
    prefix_tokens: int  # Class and register tokens, which belong to no place.

    def places(self, output: Any) -> Tensor | None:
        """The block's output, or its gradient, as (image, place, channel). None where it has no such form."""
        if not isinstance(output, Tensor) or output.ndim < 3:
            return None
        if output.ndim == 3 and output.shape[-1] == self.channels:
            return output[:, self.prefix_tokens :]
        if output.shape[1] == self.channels:
            return output.movedim(1, -1).flatten(1, -2)
        if output.shape[-1] == self.channels:
            return output.flatten(1, -2)
        return None


def blocks_of(encoder: nn.Module) -> list[Block]:
    """From first to last. The MLP and the small convolutional network list none."""
    network = next((module for module in encoder.modules() if hasattr(module, "feature_info")), None)
    if network is None:
        return []
    listed: Any = getattr(network.feature_info, "info", network.feature_info)
    modules = dict(network.named_modules())
    prefix_tokens = getattr(network, "num_prefix_tokens", 0)
    blocks = []
    for block in listed:
        name = block["module"]
        if name in modules:
            blocks.append(Block(name, modules[name], block["num_chs"], prefix_tokens))
    return blocks
