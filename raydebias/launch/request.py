"""Runs a job in a process that Ray started."""

from collections.abc import Generator
from dataclasses import dataclass

import torch

from raydebias.errors import InputError
from raydebias.launch.capacity import TrialResources
from raydebias.launch.remote_dataset import RemoteDataset
from raydebias.parallel import DistContext
from raydebias.trials.failure import failure
from raydebias.trials.job import Job, Report
from raydebias.trials.run import run_job


@dataclass(frozen=True)
class JobRequest:
    job: Job
    dataset: RemoteDataset
    resources: TrialResources


def run_request(request: JobRequest, dist: DistContext) -> Generator[Report, None, None]:
    torch.set_num_threads(request.resources.cpus)
    try:
        request.dataset.deliver(request.job)
    except (InputError, OSError) as error:
        yield failure(error)
    else:
        yield from run_job(request.job, dist)
