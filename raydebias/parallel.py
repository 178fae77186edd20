"""The only user of torch.distributed.

Every rank draws the same batch. The encoder runs on the rank's share of the rows, the features are
gathered differentiably, and each rank computes the same loss. Averaging the gradients then gives
exactly one process's gradient, second-order terms included.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, distributed, nn


class PeerLostError(Exception):
    """Another rank is gone. The run is not at fault, and can go on from its checkpoint."""


def _exchange(collective: Callable[..., Any], *arguments: Any) -> None:
    try:
        collective(*arguments)
    except RuntimeError as error:
        raise PeerLostError(str(error)) from error


class _Sum(torch.autograd.Function):
    """An all-reduce, whose backward is itself."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        total = tensor.clone(memory_format=torch.contiguous_format)
        _exchange(distributed.all_reduce, total)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return _Sum.apply(gradient)


@dataclass(frozen=True)
class DistContext:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls, device: torch.device) -> "DistContext":
        return cls(device, distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def _share(self, rows: int) -> tuple[int, int]:
        return rows * self.rank // self.size, rows * (self.rank + 1) // self.size

    def own_rows(self, rows: int) -> slice | list[int]:
        """Those that `map_rows` reads. BatchNorm needs two, and a rank with none must still join the backward pass."""
        start, stop = self._share(rows)
        if stop - start > 1 or self.size == 1:
            return slice(start, stop)
        return [start % rows, (start + 1) % rows]

    def map_rows(self, function: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
        """`function(inputs)`, with each rank computing its own rows."""
        if self.size == 1:
            return function(inputs)
        rows = len(inputs)
        start, stop = self._share(rows)
        own = function(inputs[self.own_rows(rows)])[: stop - start]
        return _Sum.apply(nn.functional.pad(own, (0, 0, start, rows - stop)))

    def average(self, tensors: Iterable[Tensor]) -> None:
        """Replace each tensor by its mean over the ranks, in one exchange."""
        tensors = list(tensors)
        if self.size == 1 or not tensors:
            return
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors])
        _exchange(distributed.all_reduce, flat)
        flat /= self.size
        for tensor, part in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.view(tensor.shape))

    def from_leader(self, value: Any) -> Any:
        if self.size == 1:
            return value
        box = [value]
        _exchange(distributed.broadcast_object_list, box, 0)
        return box[0]

    def synchronise_batch_norm(self, module: nn.Module) -> nn.Module:
        """On CPUs torch has no synchronised BatchNorm, so each rank normalises its own rows."""
        if self.size > 1 and self.device.type == "cuda":
            from timm.layers import convert_sync_batchnorm

            return convert_sync_batchnorm(module)
        return module

    def average_batch_norm(self, module: nn.Module) -> None:
        """Give all ranks the same running statistics, so that one checkpoint describes them all."""
        self.average(
            buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var"))
        )


def join_by_file(path: str, rank: int, size: int, cuda: bool) -> None:
    """Form a group on one machine without a TCP store, which would listen on every interface."""
    distributed.init_process_group("nccl" if cuda else "gloo", f"file://{path}", rank=rank, world_size=size)
