"""Runs a job in a process that Ray started."""

from collections.abc import Generator
from dataclasses import dataclass

import torch

from raydebias.errors import InputError
from raydebias.launch.capacity import Allotment
from raydebias.launch.delivery import Parcel
from raydebias.parallel import World
from raydebias.trials.failure import failure
from raydebias.trials.job import Job, Report
from raydebias.trials.run import run_job


@dataclass(frozen=True)
class Order:
    job: Job
    parcel: Parcel
    allotment: Allotment


def carry_out(order: Order, world: World) -> Generator[Report, None, None]:
    torch.set_num_threads(order.allotment.cpus)
    try:
        order.parcel.deliver(order.job)
    except (InputError, OSError) as error:
        yield failure(error)
    else:
        yield from run_job(order.job, world)
