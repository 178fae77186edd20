"""Ray Train workers that run one job after another.

Starting a TorchTrainer takes far longer than a small trial, so one stays up and takes orders through a
mailbox, an epoch at a time. Stopping a trial is then only a matter of not asking for its next epoch,
and no worker is killed while it holds a placement group.
"""

import asyncio
import contextlib
import tempfile
import threading
import uuid
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, TorchTrainer

from raydebias.launch.capacity import TrialResources
from raydebias.launch.request import JobRequest, run_request
from raydebias.parallel import DistContext, join_by_file
from raydebias.training.hardware import device_for
from raydebias.trials.job import JobResult, Report

GO_ON, LEAVE = "go on", "leave"
# Idle workers give their resources back, so that a trial that waits for them is not starved.
IDLE_SECONDS = 15.0
RESTARTS = 5


@ray.remote(num_cpus=0)
class _Mailbox:
    def __init__(self) -> None:
        self.queues: dict[str, asyncio.Queue[Any]] = {"orders": asyncio.Queue(), "reports": asyncio.Queue()}

    async def put(self, queue: str, item: Any) -> None:
        self.queues[queue].put_nowait(item)

    async def take(self, queue: str, timeout: float) -> Any:
        with contextlib.suppress(TimeoutError):
            return await asyncio.wait_for(self.queues[queue].get(), timeout)


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        size, cuda = len(worker_group), backend_config.backend == "nccl"
        path = f"{backend_config.folder}/{uuid.uuid4().hex}"
        ray.get([worker_group.execute_single_async(rank, join_by_file, path, rank, size, cuda) for rank in range(size)])


@dataclass
class _LoopbackConfig(TorchConfig):
    folder: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


def _work(config: dict[str, Any]) -> None:
    mailbox = config["mailbox"]
    dist = DistContext.current(device_for(config["gpus"]))
    reports: Iterator[Report] = iter(())
    while True:
        request = dist.from_leader(ray.get(mailbox.take.remote("orders", IDLE_SECONDS)) if dist.leads else None)
        if request in (None, LEAVE):
            return
        if isinstance(request, JobRequest):
            reports = run_request(request, dist)
        report = next(reports)
        failed = isinstance(report, JobResult) and report.error
        if dist.leads or failed:
            ray.get(mailbox.put.remote("reports", report))
        if failed:
            # The other ranks may be waiting in an exchange, which only the group's end can break.
            raise RuntimeError(failed)


class WorkerGroup:
    def __init__(self, resources: TrialResources) -> None:
        self.resources = resources
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    def run(self, request: JobRequest) -> Generator[Report, None, None]:
        """The job's reports. Where a worker dies, a new group goes on from the checkpoint."""
        restarts = 0
        while restarts <= RESTARTS:
            self._start()
            message: JobRequest | str = request
            while (report := self._ask(message)) is not None:
                if isinstance(report, JobResult) and report.error:
                    self.close()
                yield report
                if isinstance(report, JobResult):
                    return
                message = GO_ON
            restarts += self._error is not None
        yield JobResult(f"Its workers died {restarts} times. The last cause: {self._error}")

    def close(self) -> None:
        if self._thread:
            self._mailbox.put.remote("orders", LEAVE)
            self._thread.join()
            self._thread = None

    def _ask(self, message: JobRequest | str) -> Report | None:
        """None means that the workers are gone."""
        assert self._thread is not None
        self._mailbox.put.remote("orders", message)
        while True:
            alive = self._thread.is_alive()
            report = ray.get(self._mailbox.take.remote("reports", 0.5))
            if report is not None or not alive:
                return report

    def _start(self) -> None:
        if not (self._thread and self._thread.is_alive()):
            here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
            self._mailbox = _Mailbox.options(label_selector=here).remote()  # type: ignore[attr-defined]
            self._error = None
            self._thread = threading.Thread(target=self._fit, daemon=True)
            self._thread.start()

    def _fit(self) -> None:
        resources = self.resources
        backend = "nccl" if resources.gpus else "gloo"
        loopback = ray.util.get_node_ip_address().startswith("127.")
        session = Path(ray._private.worker._global_node.get_session_dir_path())  # type: ignore[attr-defined]
        try:
            with tempfile.TemporaryDirectory(dir=session) as scratch:
                TorchTrainer(
                    _work,
                    train_loop_config={"mailbox": self._mailbox, "gpus": resources.gpus},
                    torch_config=_LoopbackConfig(backend, folder=scratch) if loopback else TorchConfig(backend),
                    scaling_config=ray.train.ScalingConfig(
                        num_workers=resources.workers,
                        use_gpu=bool(resources.gpus),
                        resources_per_worker={"CPU": resources.cpus, "GPU": resources.gpus},
                    ),
                    run_config=ray.train.RunConfig(storage_path=scratch),
                ).fit()
        except Exception as error:
            self._error = error
