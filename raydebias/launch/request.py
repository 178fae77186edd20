"""Runs a job in a process that Ray started."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import dataclass

import torch

from raydebias.errors import InputError
from raydebias.launch.capacity import TrialResources
from raydebias.launch.remote_dataset import RemoteArrays
from raydebias.parallel import DistContext
from raydebias.store.cache_limit import using_the_cache
from raydebias.training.hardware import choose_device
from raydebias.trials.job import Job, Report, failure
from raydebias.trials.run import run_job


@dataclass(frozen=True)
class JobRequest:
    job: Job
    arrays: dict[str, RemoteArrays]  # By their names in the cache.
    resources: TrialResources


def run_request(request: JobRequest, context: Callable[[torch.device], DistContext]) -> Generator[Report, None, None]:
    # On other nodes than the driver's, no command holds the cache to its size.
    fetches = any(arrays.is_elsewhere for arrays in request.arrays.values())
    with using_the_cache() if fetches else contextlib.nullcontext():
        yield from _run(request, context)


def _run(request: JobRequest, context: Callable[[torch.device], DistContext]) -> Generator[Report, None, None]:
    torch.set_num_threads(request.resources.cpus)
    try:
        dist = context(choose_device(request.resources.device))
        for name, arrays in request.arrays.items():
            arrays.deliver(name, request.job.out)
    except (InputError, OSError) as error:
        yield failure(error)
    else:
        yield from run_job(request.job, dist)
