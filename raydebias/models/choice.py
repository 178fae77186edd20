"""What `auto` stands for in the model section."""

import re

from raydebias.config.sections import ModelSpec
from raydebias.errors import InputError
from raydebias.models.backbones import BUILT_IN, backbone_fault, own_size_needed

AUTO = "auto"
DEFAULT_BACKBONE = "vit_small_patch14_reg4_dinov2.lvd142m"
# A pretrained network sees too few patches of a smaller image, so that is enlarged.
SMALLEST_INPUT = 168
# Smaller images are digits and icons, not photos.
SMALLEST_PHOTO = 32
# Up to here the MLP also stands in where settings need pixels, which a frozen backbone does not give.
LARGEST_FOR_MLP = 48


def chosen_model(model: ModelSpec, image_size: int, needs_pixels: bool = False) -> ModelSpec:
    """The section with no `auto` left in it."""
    if model.backbone == AUTO:
        small = image_size < SMALLEST_PHOTO or (needs_pixels and image_size <= LARGEST_FOR_MLP)
        if small and True not in (model.pretrained, model.frozen):
            return model.model_copy(update={"backbone": "mlp", "pretrained": False, "frozen": False})
        _check_frozen_is_allowed(model)
        backbone, pretrained, frozen = DEFAULT_BACKBONE, True, True
    else:
        backbone = model.backbone
        pretrained = not backbone_fault(backbone, True) if model.pretrained == AUTO else bool(model.pretrained)
        frozen = pretrained and not needs_pixels if model.frozen == AUTO else bool(model.frozen)
    enlarged = frozen and AUTO in (model.backbone, model.frozen) and image_size < SMALLEST_INPUT
    input_size = model.input_size or (SMALLEST_INPUT if enlarged else None)
    # A vision transformer would ignore the rows and columns that fill no whole patch.
    if (patch := re.search(r"_(?:patch|p)(\d+)", backbone)) and (side := input_size or image_size) % int(patch[1]):
        input_size = min(side + -side % int(patch[1]), 1024 - 1024 % int(patch[1]))
    return model.model_copy(
        update={"backbone": backbone, "pretrained": pretrained, "frozen": frozen, "input_size": input_size}
    )


def _check_frozen_is_allowed(model: ModelSpec) -> None:
    """A network that trains needs other rates than a head does, so `auto` does not stand for one."""
    if model.pretrained is False:
        raise InputError(
            "model.pretrained is false, but for these images the backbone `auto` is a pretrained one. "
            "To train from scratch, name a backbone, as in --set model.backbone=convnet"
        )
    if model.frozen is False:
        raise InputError(
            "model.frozen is false, but for these images the backbone `auto` is a frozen one. "
            "To fine-tune it, use --space own_images_finetune. Or name a backbone, as in "
            "--set 'model={backbone: resnet18.a1_in1k, pretrained: true}'"
        )


def fitted_model(model: ModelSpec, image_size: int, needs_pixels: bool = False) -> ModelSpec:
    """As `chosen_model`, and at its own size where a timm network takes no other. That may mean building it."""
    chosen = chosen_model(model, image_size, needs_pixels)
    side = chosen.input_size or image_size
    if chosen.backbone in (*BUILT_IN, DEFAULT_BACKBONE):
        return chosen
    if (own := own_size_needed(chosen.backbone, side, bool(chosen.pretrained))) and model.input_size:
        raise InputError(f"model.input_size: {chosen.backbone} cannot take {side}×{side}. Its own size is {own}.")
    return chosen.model_copy(update={"input_size": own}) if own else chosen


def centre_crop(model: ModelSpec) -> tuple[float, str]:
    """The share of the shorter side that the backbone's own preprocessing keeps, and its filter."""
    import timm

    config = timm.get_pretrained_cfg(DEFAULT_BACKBONE if model.backbone == AUTO else model.backbone)
    return (min(config.crop_pct, 1.0), config.interpolation) if config else (1.0, "bilinear")


def describe_model(model: ModelSpec) -> str:
    start = "frozen and pretrained" if model.frozen else "pretrained" if model.pretrained else "from scratch"
    return f"{model.backbone}, {start}" + (
        f", resizing images to {model.input_size}×{model.input_size}" if model.input_size else ""
    )
