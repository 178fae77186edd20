"""SigLIP, a text-image model: the cosine of a picture's vector and a phrase's says how well the two fit.

Google's weights are loaded into timm's layers, so that a saved model needs nothing that it did not need before.
"""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import safetensors
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from raydebias.errors import RunError
from raydebias.maths.linear import QuickProducts
from raydebias.progress import log

REPOSITORY = "google/siglip-base-patch16-224"
NAME = "siglip"  # Of its image half, as a backbone.
FILES = ("model.safetensors", "tokenizer.json")
WITHOUT = "To do without it, and get a smaller and quicker model, add --set model.names=none"
WIDTH = 768
SIDE = 160  # Under half the work of its own 224. At 128 its features fall apart.
TOKENS = 64
LOGIT_SCALE = 117.0  # From a cosine to a logit, as it was trained.
# Each backbone's features get this mean norm, at which the usual learning rates serve.
NORM = 8.0
# Google's names for the layers, and timm's.
_RENAMED = {
    r"encoder\.layers": "blocks",
    "layer_norm(?=[12])": "norm",
    r"self_attn\.out_proj": "attn.proj",
    r"embeddings\.patch_embedding": "patch_embed.proj",
    r"embeddings\.position_embedding\.weight": "pos_embed",
    r"embeddings\.token_embedding": "tokens",
    "post_layernorm|final_layer_norm": "norm",
    r"head\.probe": "attn_pool.latent",
    r"head\.attention\.out_proj": "attn_pool.proj",
    r"head\.layernorm": "attn_pool.norm",
    r"head\.mlp": "attn_pool.mlp",
}


def _file(name: str) -> str:
    """Left to itself, the hub's client asks even about a file that it has, and retries for minutes."""
    import huggingface_hub as hub

    cached = hub.try_to_load_from_cache(REPOSITORY, name)
    if isinstance(cached, str):
        return cached
    try:
        size = hub.get_hf_file_metadata(hub.hf_hub_url(REPOSITORY, name)).size or 0
        log.info(
            "Downloading %s of %s, %s MB, to read the classes' names. %s",
            name,
            REPOSITORY,
            f"{size / 1e6:,.0f}",
            WITHOUT,
        )
        return hub.hf_hub_download(REPOSITORY, name)
    except Exception as error:  # The hub's own errors, and those of its HTTP client.
        cause = str(error).strip().partition("\n")[0]
        raise RunError(
            f"{REPOSITORY}, which reads the classes' names, is not on this machine and could not be downloaded: "
            f"{cause}\n{WITHOUT}\n"
            f"Or run this where Hugging Face can be reached, and copy that cache to {hub.constants.HF_HUB_CACHE}:\n"
            f"  hf download {REPOSITORY} {' '.join(FILES)}"
        ) from error


def _weights(half: str) -> dict[str, Tensor]:
    state = {}
    with safetensors.safe_open(_file(FILES[0]), "pt") as file:
        for name in file.keys():  # noqa: SIM118
            if name.startswith(half):
                renamed = name.removeprefix(half)
                for pattern, new in _RENAMED.items():
                    renamed = re.sub(pattern, new, renamed)
                state[renamed] = file.get_tensor(name)
    for name in [name for name in state if "q_proj" in name]:
        parts = [state.pop(name.replace("q_proj", f"{part}_proj")) for part in "qkv"]
        state[name.replace("self_attn.q_proj", "attn.qkv")] = torch.cat(parts)
    return state


def image_half(pretrained: bool) -> nn.Module:
    """From pictures of SIDE pixels, with values from -1 to 1."""
    import timm

    with torch.device("meta" if pretrained else "cpu"):
        network = timm.create_model("vit_base_patch16_siglip_224", img_size=SIDE, num_classes=0, act_layer="gelu_tanh")
    if pretrained:
        state = _weights("vision_model.")
        # timm's own resampling smooths the positions, which spoils the features.
        grid = state["pos_embed"].T.reshape(1, WIDTH, 14, 14)
        state["pos_embed"] = F.interpolate(grid, SIDE // 16, mode="bicubic").flatten(2).mT.contiguous()
        for part in ("weight", "bias"):
            joined = state.pop(f"head.attention.in_proj_{part}")
            state[f"attn_pool.q.{part}"], state[f"attn_pool.kv.{part}"] = joined.tensor_split([WIDTH])
        # Rounded, so that a saved model can hold them in half the room.
        network.load_state_dict({name: tensor.half().float() for name, tensor in state.items()}, assign=True)
    return network


class _TextHalf(nn.Module):
    def __init__(self) -> None:
        from timm.layers import GELUTanh
        from timm.models.vision_transformer import Block

        super().__init__()
        norm: Any = functools.partial(nn.LayerNorm, eps=1e-6)
        self.tokens = nn.Embedding(32_000, WIDTH)
        self.pos_embed = nn.Parameter(torch.empty(TOKENS, WIDTH))
        blocks = [Block(WIDTH, 12, qkv_bias=True, act_layer=GELUTanh, norm_layer=norm) for _ in range(12)]
        self.blocks = nn.Sequential(*blocks)
        self.norm = norm(WIDTH)
        self.head = nn.Linear(WIDTH, WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.pos_embed))[:, -1])


@torch.no_grad()
def text_vectors(phrases: Sequence[str]) -> Tensor:
    """Of unit length."""
    from tokenizers import Padding, Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(_file(FILES[1]))
    tokenizer.truncation = Truncation(TOKENS)
    tokenizer.padding = Padding(length=TOKENS, pad_id=1)
    tokens = torch.tensor([list(each.ids) for each in tokenizer.compile().encode_batch(list(phrases))])
    with torch.device("meta"):
        network = _TextHalf()
    network.load_state_dict(_weights("text_model."), assign=True)
    with QuickProducts():
        return F.normalize(torch.cat([network.eval()(part) for part in tokens.split(32)]))


class Names(nn.Module):
    """Joins a backbone's features to SigLIP's, and has the linear head on both that gives the names' logits."""

    mean: Tensor
    scale: Tensor
    start: Tensor  # (feature + 1, class). The last row has the classes' offsets.

    def __init__(self, mean: Tensor, scale: Tensor, start: Tensor) -> None:
        super().__init__()
        self.register_buffer("mean", mean)
        self.register_buffer("scale", scale)
        self.register_buffer("start", start)

    @classmethod
    def load(cls, state: Mapping[str, Tensor]) -> "Names | None":
        return cls(state["mean"], state["scale"], state["start"]) if state else None

    def forward(self, features: Tensor, vectors: Tensor) -> Tensor:
        return (torch.cat([features, F.normalize(vectors)], dim=1) - self.mean) * self.scale
