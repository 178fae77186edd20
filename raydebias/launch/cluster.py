"""Where a command's work runs: the Ray cluster that was asked for, and otherwise a private one on loopback.

Ray is imported and started only once it is needed.
"""

import contextlib
import functools
import logging
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydebias.config.sections import Resources
from raydebias.errors import RunError
from raydebias.launch import capacity, local_cluster
from raydebias.launch.addresses import bypassing_proxies, cluster_address, variables_set
from raydebias.launch.capacity import NODE_START_SECONDS, Capacity, NodeWait, Slots, TrialResources, workers_on
from raydebias.launch.ray_privates import reread_variables
from raydebias.pool import Hardware, Piece, Pool, Result
from raydebias.progress import log

if TYPE_CHECKING:
    from raydebias.launch.sharing import Sharing

# Shorter work is done before Ray's workers would have started.
WORTH_RAY_SECONDS = 20
CORES_LIKE_A_GPU = 20  # Roughly, at encoding pictures that the head sends.


class Cluster(Pool, contextlib.ExitStack):
    """`modules` are files or packages that every worker must be able to import."""

    def __init__(self, address: str | None, resources: Resources, modules: Sequence[str] = ()) -> None:
        contextlib.ExitStack.__init__(self)
        self._address = address
        self._resources = resources
        self._modules = modules
        self._stays_on_cpus = False
        self._takes_gpus = False
        self._connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()  # The caller's own stays.
        self._callers = self._connected
        self._starting: Callable[[], str] | None = None
        self.watch: Callable[[], None] = lambda: None  # Called between any two chunks of work.

    @functools.cached_property
    def _joined(self) -> str | None:
        return None if self._callers else cluster_address(self._address)

    @property
    def private(self) -> bool:
        return not self._callers and not self._joined

    @functools.cached_property
    def capacity(self) -> Capacity:
        if self.private:
            return capacity.this_machine(self._resources.device)
        self.connect()
        joined = capacity.joined_cluster()
        if joined.absent:
            log.warning(
                "Machines that have not joined yet: %d. Trials use each once it does. If only those have GPUs, this "
                "command leaves the GPUs idle: stop it, and run it again once `ray status` lists them.",
                joined.absent,
            )
        return joined

    @functools.cached_property
    def per_trial(self) -> TrialResources:
        usable = Capacity(self.capacity.live, []) if self._stays_on_cpus else self.capacity
        return usable.per_trial(self._resources)

    @property
    def device(self) -> str:
        return self.per_trial.device

    @property
    def one_machine(self) -> bool:  # type: ignore[override]
        return self.private or self.capacity.one_machine

    def expect(self, seconds: Callable[[int], float]) -> None:
        resources = self._resources
        if self.private or resources.gpus != "auto" or self.capacity.live_gpus or not self.capacity.most_gpus:
            return
        slots = workers_on(self.capacity.live, resources.cpus, 0) // resources.workers
        if slots and seconds(slots) < NODE_START_SECONDS:
            log.info(
                "No GPU node is asked for: the work began on CPUs, or they should finish before one could start. "
                "To use GPUs all the same, add --set resources.gpus=1"
            )
            self._stays_on_cpus = True

    def start(self) -> None:
        """Have a private Ray come up meanwhile."""
        if self.private and not self._starting:
            # Ray Train frees a dead trial's placement group through the dashboard.
            dashboard = self._resources.workers > 1
            self._starting = self.enter_context(local_cluster.started(capacity.cores(), dashboard))

    def connect(self) -> None:
        if not self._connected:
            self.start()
            if self._joined:
                log.info("Joining the Ray cluster at %s.", self._joined)
            self.enter_context(_driver(self._wait_for_address, self._joined, self._modules))
            self._connected = True

    @functools.cached_property
    def _sharing(self) -> "Sharing":
        self.connect()
        from raydebias.launch.sharing import sharing

        return self.enter_context(sharing())

    def _take_gpus(self) -> None:
        """From now on, this search counts among those that the nodes with GPUs are there for."""
        from raydebias.launch.sharing import ON_GPUS, sharing

        if not self._takes_gpus and not self.private:
            self.enter_context(sharing(ON_GPUS))
            self._takes_gpus = True

    def in_use(self) -> tuple[float, float | None]:
        """This search's part of the nodes that are up, and of their price for an hour, where all state one."""
        if self.private:
            return 1, None
        searches = len(self._sharing.searches())
        from raydebias.launch.sharing import ON_GPUS, groups_of, own_part

        on_gpus = len(groups_of(ON_GPUS))
        live = capacity.live_nodes()
        parts = [own_part(nodes, searches, on_gpus, self._takes_gpus) for nodes in live]
        if any(nodes.price is None for nodes in live):
            return sum(parts), None
        return sum(parts), sum(part * (nodes.price or 0) for part, nodes in zip(parts, live, strict=True))

    @property
    def slot_price(self) -> float:
        """For an hour of one trial on the dearest kind of node that can be added. 0 where none states a price."""
        each = self.per_trial
        kinds = [replace(nodes, count=1) for nodes in self.capacity.scalable if nodes.count]
        prices = [(one.price or 0) / held for one in kinds if (held := one.workers(each.cpus, each.gpus))]
        return each.workers * max(prices, default=0)

    def _wait_for_address(self) -> str:
        if self._starting:
            return self._starting()
        return str(self._joined)

    def node_wait(self) -> Callable[[], None]:
        """To be called again and again while work is waiting. It raises once no node has come for too long."""
        if self.private:
            return lambda: None
        return NodeWait(self.per_trial, self._resources.wait_minutes).check

    def slots(self, concurrency: int | None) -> Callable[[float], int]:
        """How many trials to run at once, given the seconds that one slot would need for the work that is left."""
        if self.private:
            return lambda seconds: min(concurrency or self.per_trial.slots, self.per_trial.slots)
        if self.per_trial.gpus:
            self._take_gpus()
        return Slots(self.per_trial, concurrency, self._sharing.share).count

    def map(
        self, work: Callable[[Piece, Hardware], Result], chunks: Iterable[Piece], seconds: float, network: bool = False
    ) -> Iterator[Result]:
        for result in self._map(work, chunks, seconds, network):
            yield result
            self.watch()

    def _map(
        self, work: Callable[[Piece, Hardware], Result], chunks: Iterable[Piece], seconds: float, network: bool
    ) -> Iterator[Result]:
        short = seconds < WORTH_RAY_SECONDS
        if not seconds or (short and not network):
            return super().map(work, chunks, seconds, False)
        on_gpus = network and self.device != "cpu"
        now = self.capacity if self.private else replace(self.capacity, live=capacity.live_nodes())
        workers, selector = now.for_encoding(seconds / CORES_LIKE_A_GPU) if on_gpus else (now.live_cpus, {})
        # A GPU may be on another node, and then it alone decides the features' last bits.
        can_run_here = self.private or not on_gpus
        nothing_to_spread_over = self.private and workers == 1
        if can_run_here and (short or nothing_to_spread_over):
            return super().map(work, chunks, seconds, network)
        self.connect()
        from raydebias.launch.actor_pool import map_on_actors

        if not self.private:
            workers = max(self._sharing.share(workers), 1)
        if not on_gpus:
            return map_on_actors(work, chunks, Hardware(1), workers, self.watch)
        self._take_gpus()
        node_wait = self.node_wait()

        def while_waiting() -> None:
            self.watch()
            node_wait()

        return map_on_actors(work, chunks, Hardware(None, self.device), workers, while_waiting, selector)


@contextlib.contextmanager
def _driver(address: Callable[[], str], joined: str | None, modules: Sequence[str]) -> Iterator[None]:
    loopback = not joined or joined.startswith(("127.", "localhost:"))
    variables = {
        # Despite its name, 0 keeps Ray on loopback. Otherwise it finds its address by the route to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0" if loopback else "1",
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder, photos and all.
    }
    handler = signal.getsignal(signal.SIGTERM)
    with variables_set(variables | bypassing_proxies()), reread_variables(variables), contextlib.ExitStack() as stack:
        import ray

        stack.callback(ray.shutdown)
        where = address()
        runtime = {"py_modules": list(modules)} if modules else None
        try:
            ray.init(where, log_to_driver=False, logging_level=logging.CRITICAL, runtime_env=runtime)
        except (ConnectionError, RuntimeError, ray.exceptions.AuthenticationError) as error:
            raise RunError(f"Cannot join Ray at {where}: {error}") from error
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray replaces it.
        yield
