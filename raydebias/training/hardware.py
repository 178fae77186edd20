"""The device and the precision that suit this machine."""

import torch

from raydebias.config.sections import TrainSpec


def device_for(gpus: float) -> torch.device:
    usable = gpus and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if usable else torch.device("cpu")


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()


def with_precision(train: TrainSpec, device: torch.device) -> TrainSpec:
    if train.precision != "auto":
        return train
    return train.model_copy(update={"precision": "bf16" if has_fast_bf16(device) else "fp32"})


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"
