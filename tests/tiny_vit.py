"""A vision transformer that passes for a pretrained one in this process. Its weights come from a seed."""

import torch
from timm.models import VisionTransformer, build_model_with_cfg, generate_default_cfgs, register_model

NAME = "vit_seeded_patch14"
default_cfgs = generate_default_cfgs({f"{NAME}.zero": {"file": "never read", "input_size": (3, 84, 84)}})


@register_model
def vit_seeded_patch14(pretrained=False, **options):
    sizes = {"img_size": 84, "patch_size": 14, "embed_dim": 48, "depth": 3, "num_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return build_model_with_cfg(VisionTransformer, NAME, False, **sizes | options)
