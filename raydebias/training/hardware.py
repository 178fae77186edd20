"""The device and the precision that suit this machine."""

import contextlib
import functools
import re
import warnings
from collections.abc import Iterator

import torch

from raydebias.config.sections import TrainSpec
from raydebias.errors import InputError
from raydebias.progress import log

# By the major version of CUDA that torch was built with.
REQUIREMENTS = {"13": "NVIDIA's driver 580 or later, and a card of compute capability 7.5 or more (a T4, not a V100)"}


def choose_device(wanted: str) -> torch.device:
    """`auto` is a GPU that works, or else the CPU. `cuda` and `cuda:N` are refused where they do not."""
    if not isinstance(wanted, str) or not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9]\d?))?", wanted):
        raise InputError(f"The device is auto, cpu, cuda or cuda:N, not '{wanted}'.")
    if wanted == "cpu" or (wanted == "auto" and not torch.cuda.device_count()):
        return torch.device("cpu")
    device = torch.device("cuda" if wanted == "auto" else wanted)
    fault = _fault(device)
    if not fault:
        # Otherwise "fp32" convolutions keep 10 bits, and a card's scores differ from the CPU's and ONNX's.
        torch.backends.cudnn.allow_tf32 = False
        if device.index is None:
            return torch.device("cuda", torch.cuda.current_device())
        return device
    if wanted != "auto":
        raise InputError(f"A GPU was asked for, and {fault}")
    _warn_once(f"Using the CPU, since {fault}")
    return torch.device("cpu")


def _fault(device: torch.device) -> str | None:
    """torch counts cards that it has no driver or no kernels for, so only running one tells."""
    cards = torch.cuda.device_count()
    if (device.index or 0) >= cards:
        fault = f"this machine has only cuda:0 to cuda:{cards - 1}." if cards else "this machine has no GPU."
        if not torch.version.cuda:
            fault += " This torch was built without CUDA."
        return fault
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.ones(1, device=device).add(1).item()
    except (RuntimeError, AssertionError) as error:
        first_line = str(error).strip().partition("\n")[0]
        cause = first_line.partition(". ")[0].rstrip(".")
        if "out of memory" in cause:
            return "the GPU's memory is full. nvidia-smi shows what holds it."
        major = str(torch.version.cuda).partition(".")[0]
        needs = REQUIREMENTS.get(major, f"a driver for CUDA {torch.version.cuda}")
        return (
            f"torch {torch.__version__} cannot use this machine's GPU: {cause}. It needs {needs}. "
            "Update the driver, or install the build of torch for an older CUDA."
        )
    return None


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


def precision_on(precision: str, device: torch.device) -> str:
    if precision != "auto":
        return precision
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        capabilities = torch.cpu.get_capabilities()
        has_bf16 = bool(capabilities.get("avx512_bf16") or capabilities.get("amx_tile"))
    return "bf16" if has_bf16 else "fp32"


def full_precision(precision: str) -> str:
    """For test images. A saved model never runs in bf16, and its scores must be those that it will have."""
    return "fp64" if precision == "fp64" else "fp32"


def with_precision(train: TrainSpec, device: torch.device) -> TrainSpec:
    return train.model_copy(update={"precision": precision_on(train.precision, device)})


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU ({torch.backends.cpu.get_cpu_capability()})"


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
