"""Carries a plan out, from a locked output folder to its last table."""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import optuna
import torch

from raydebias.config.plan import Plan
from raydebias.data.dataset import Dataset
from raydebias.errors import InputError, RunError
from raydebias.launch.capacity import TrialResources, this_machine
from raydebias.methods.registry import code_to_ship
from raydebias.parallel import DistContext
from raydebias.progress import log
from raydebias.search import resuming
from raydebias.search.changes import keep_rows
from raydebias.search.coordinator import Coordinator
from raydebias.search.results_writer import ResultsWriter
from raydebias.store import layout
from raydebias.store.folder import Folder
from raydebias.store.locked_output import LockedOutput, lock_output
from raydebias.store.manifest import (
    Command,
    remedy,
)
from raydebias.store.rows import StudyRow
from raydebias.training.hardware import device_for
from raydebias.trials.job import Job, Report
from raydebias.trials.preparation import model_inputs, prepare_data
from raydebias.trials.run import run_job

Runner = Callable[[Coordinator], None]


def execute(
    plan: Plan, out: Folder, command: Command, address: str | None, deadline: float = math.inf
) -> dict[str, Dataset]:
    """Returns each study's data. `command` is tune or train. The latter is a study with no trials and one final run."""
    with lock_output(out) as locked, contextlib.ExitStack() as stack:
        stack.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        manifest = resuming.current_manifest(out, plan)
        if manifest is None and (out.read(layout.JOURNAL) or out.exists(layout.RESULTS)):
            raise InputError(f"{out} holds results but no {layout.STUDY}. {remedy(out)}")
        resuming.check_settings(manifest, plan, command, out)
        prepared = prepare_data(plan, resuming.models(manifest))
        plan = prepared.plan
        resuming.check_data(manifest, plan, prepared.datasets, out)
        datasets = model_inputs(prepared, out, not manifest or manifest.spreads_bias)
        # A new folder gets its manifest only once the resources are known to suffice.
        run = None if manifest else stack.enter_context(_runner(plan, locked, command, address))
        writer = ResultsWriter(locked, resuming.updated(manifest, prepared, datasets, command))
        for dataset in prepared.datasets.values():
            keep_rows(out, dataset)
        coordinator = Coordinator(plan, datasets, writer, deadline)
        try:
            if not coordinator.finished:
                writer.publish(coordinator.progress())
                (run or stack.enter_context(_runner(plan, locked, command, address)))(coordinator)
        except BaseException:
            with contextlib.suppress(OSError, RunError):
                writer.publish(coordinator.progress(), "stopped")
            raise
        writer.publish(coordinator.progress(), "stopped at its time limit" if coordinator.waiting else "finished")
        if coordinator.waiting:
            log.info("Stopped at the time limit, with the best model so far. The same command goes on from here.")
        _check_outcome(writer)
    return prepared.datasets


def _check_outcome(writer: ResultsWriter) -> None:
    trials = [rows[0] for rows in writer.trial_rows.values()]
    ended: dict[str, Sequence[StudyRow]] = {"trial": trials, "final run": writer.result_rows()}
    for what, rows in ended.items():
        if rows and all(row.error for row in rows):
            lead = f"Every {what} failed. The first cause" if len(rows) > 1 else "Training failed"
            logs = f"\nLogs: {writer.out}/{layout.LOGS}" * writer.out.exists(layout.LOGS)
            raise RunError(f"{lead}: {rows[0].error}{logs}") from writer.cause


def drain(coordinator: Coordinator, reports_of: Callable[[Job], Iterator[Report]]) -> None:
    """Run the jobs one after another."""
    while job := coordinator.next_job():
        for report in reports_of(job):
            if not coordinator.report(job, report):
                break


@contextlib.contextmanager
def _runner(plan: Plan, locked: LockedOutput, command: str, address: str | None) -> Iterator[Runner]:
    if command == "train" and plan.resources.workers == 1:
        resources = this_machine(torch.get_num_threads()).per_trial(plan.resources)
        yield lambda coordinator: _run_here(coordinator, resources)
        return
    from raydebias.launch.connection import connect
    from raydebias.launch.remote_dataset import check_shared
    from raydebias.launch.tuner import run_jobs

    plug_ins = sorted({code for study in plan.studies if (code := code_to_ship(study.method))})
    wanted = plan.search.concurrency
    at_once = sum(study.budget(plan.search) for study in plan.studies) if wanted == "auto" else wanted
    with connect(address, plan.resources, plug_ins, at_once) as connection:
        if not connection.one_machine and not locked.out.remote:
            check_shared(locked.local / layout.LOCK)
        resources = connection.granted

        def run(coordinator: Coordinator) -> None:
            coordinator.slots = resources.slots if wanted == "auto" else min(wanted, resources.slots)
            log.info("Running up to %d at a time, each on %s.", coordinator.slots, resources)
            coordinator.writer.expects_gpu = bool(resources.gpus)
            run_jobs(coordinator, resources)

        yield run


def _run_here(coordinator: Coordinator, resources: TrialResources) -> None:
    dist, threads = DistContext(device_for(resources.gpus)), torch.get_num_threads()
    torch.set_num_threads(resources.cpus)
    try:
        with torch.random.fork_rng(devices=[]):
            drain(coordinator, lambda job: run_job(job, dist))
    finally:
        torch.set_num_threads(threads)
