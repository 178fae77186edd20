"""Carries a plan out, from a locked output folder to its last table."""

import contextlib
import math
from collections.abc import Callable, Iterator

import optuna
import torch

from raydebias.data.dataset import Dataset
from raydebias.errors import InputError, RunError
from raydebias.launch.capacity import Allotment, this_machine
from raydebias.methods.registry import code_to_ship
from raydebias.parallel import World
from raydebias.progress import log
from raydebias.search import record as records
from raydebias.search.changes import keep_rows
from raydebias.search.coordinator import Coordinator
from raydebias.search.ledger import Ledger
from raydebias.spec.plan import Plan
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.output import remedy
from raydebias.store.workspace import Workspace, open_workspace
from raydebias.training.hardware import device_for
from raydebias.trials.job import Job, Report
from raydebias.trials.preparation import model_inputs, prepare_data
from raydebias.trials.run import run_job

Runner = Callable[[Coordinator], None]


def execute(
    plan: Plan, out: Folder, command: str, address: str | None, deadline: float = math.inf
) -> dict[str, Dataset]:
    """Returns each study's data. `command` is tune or train. The latter is a study with no trials and one final run."""
    with open_workspace(out) as workspace, contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        record = records.current_record(out, plan)
        if record is None and (out.read(layout.JOURNAL) or out.exists(layout.RESULTS)):
            raise InputError(f"{out} holds results but no {layout.STUDY}. {remedy(out)}")
        records.check_settings(record, plan, command, out)
        prepared = prepare_data(plan, records.models(record))
        plan = prepared.plan
        records.check_data(record, plan, prepared.datasets, out)
        datasets = model_inputs(prepared, out, (record or {}).get("spreads_bias", True))
        # A new folder gets its record only once the resources are known to suffice.
        run = None if record else stack.enter_context(_runner(plan, workspace, command, address))
        ledger = Ledger(workspace, records.updated(record, prepared, datasets, command))
        for dataset in prepared.datasets.values():
            keep_rows(out, dataset)
        coordinator = Coordinator(plan, datasets, ledger, deadline)
        try:
            if not coordinator.finished:
                ledger.publish(coordinator.progress())
                (run or stack.enter_context(_runner(plan, workspace, command, address)))(coordinator)
        except BaseException:
            with contextlib.suppress(OSError, RunError):
                ledger.publish(coordinator.progress(), "stopped")
            raise
        ledger.publish(coordinator.progress(), "stopped at its time limit" if coordinator.waiting else "finished")
        if coordinator.waiting:
            log.info("Stopped at the time limit, with the best model so far. The same command goes on from here.")
        _check_outcome(ledger)
    return prepared.datasets


def _check_outcome(ledger: Ledger) -> None:
    for what, rows in (
        ("trial", [rows[0] for rows in ledger.trial_rows.values()]),
        ("final run", ledger.result_rows()),
    ):
        if rows and all(row.get("error") for row in rows):
            lead = f"Every {what} failed. The first cause" if len(rows) > 1 else "Training failed"
            logs = f"\nLogs: {ledger.out}/{layout.LOGS}" * ledger.out.exists(layout.LOGS)
            raise RunError(f"{lead}: {rows[0]['error']}{logs}") from ledger.cause


def drain(coordinator: Coordinator, reports_of: Callable[[Job], Iterator[Report]]) -> None:
    """Run the jobs one after another."""
    while job := coordinator.next_job():
        for report in reports_of(job):
            if not coordinator.report(job, report):
                break


@contextlib.contextmanager
def _runner(plan: Plan, workspace: Workspace, command: str, address: str | None) -> Iterator[Runner]:
    if command == "train" and plan.resources.workers == 1:
        allotment = this_machine(torch.get_num_threads()).allot(plan.resources)
        yield lambda coordinator: _run_here(coordinator, allotment)
        return
    from raydebias.launch.connection import connect
    from raydebias.launch.delivery import check_shared
    from raydebias.search.tuner import run_jobs

    plug_ins = sorted({code for study in plan.studies if (code := code_to_ship(study.method))})
    wanted = plan.search.concurrency
    at_once = sum(study.budget(plan.search) for study in plan.studies) if wanted == "auto" else wanted
    with connect(address, plan.resources, plug_ins, at_once) as connection:
        if not connection.one_machine and not workspace.out.remote:
            check_shared(workspace.local / layout.LOCK)
        allotment = connection.allotment

        def run(coordinator: Coordinator) -> None:
            coordinator.slots = allotment.slots if wanted == "auto" else min(wanted, allotment.slots)
            log.info("Running up to %d at a time, each on %s.", coordinator.slots, allotment)
            coordinator.ledger.expects_gpu = bool(allotment.gpus)
            run_jobs(coordinator, allotment)

        yield run


def _run_here(coordinator: Coordinator, allotment: Allotment) -> None:
    world, threads = World(device_for(allotment.gpus)), torch.get_num_threads()
    torch.set_num_threads(allotment.cpus)
    try:
        with torch.random.fork_rng(devices=[]):
            drain(coordinator, lambda job: run_job(job, world))
    finally:
        torch.set_num_threads(threads)
