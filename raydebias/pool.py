"""How the chunks of a data set are worked through. launch/actor_pool.py spreads them over cores and nodes."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

Piece = TypeVar("Piece")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Hardware:
    """What the process that works on a chunk may use."""

    threads: int | None = None  # None is all of this machine's.
    device: str = "cpu"  # As `--device` takes it.


class Pool:
    """One chunk after another, in this process."""

    one_machine = True  # Whether a path means the same file to every worker.

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    @property
    def device(self) -> str:
        return self._device

    def expect(self, seconds: Callable[[int], float]) -> None:
        """Say how long all the work would take on some number of cores, before `device` is first read."""

    def map(
        self, work: Callable[[Piece, Hardware], Result], chunks: Iterable[Piece], seconds: float, network: bool = False
    ) -> Iterator[Result]:
        """The results in any order. `seconds` is roughly what one core would take, and a `network` can use a GPU."""
        for chunk in chunks:
            device = self.device if network else "cpu"
            yield work(chunk, Hardware(device=device))
