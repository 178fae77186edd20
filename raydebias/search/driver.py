"""Carries a plan out, from a locked output folder to its last table."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from raydebias.config.plan import Plan
from raydebias.errors import InputError, RunError
from raydebias.images.data import Data
from raydebias.images.seen import keep_pictures
from raydebias.images.stored_rows import keep_rows
from raydebias.launch.capacity import NODE_START_SECONDS, PRICE_LABEL, TrialResources, this_machine
from raydebias.launch.cluster import Cluster
from raydebias.methods.registry import check_distinct_names, code_to_ship
from raydebias.parallel import DistContext
from raydebias.progress import log
from raydebias.search import resuming
from raydebias.search.coordinator import Coordinator
from raydebias.search.estimate import seconds_on_cpus
from raydebias.search.listener import Listener
from raydebias.search.results_writer import ResultsWriter
from raydebias.search.study import quiet_optuna
from raydebias.store import layout
from raydebias.store.activity import Running, note_joined, running
from raydebias.store.folder import Folder
from raydebias.store.locked_output import LockedOutput, lock_output
from raydebias.store.output import Command, Manifest, remedy
from raydebias.store.tables import StudyRow
from raydebias.store.written import Written
from raydebias.training.hardware import choose_device, using_threads
from raydebias.trials.inputs import Examined, Prepared, examine_studies, prepare_data
from raydebias.trials.job import Job, Report
from raydebias.trials.run import run_job

Runner = Callable[[Coordinator], None]
RunJob = Callable[[Job], Iterator[Report]]
LOOK_SECONDS = 2.0  # Between two looks at the cluster's nodes.
BUDGET_SHARE = 0.95  # The rest is kept for the last epochs and the report.
NEW_NODES_SHARE = 0.25  # Of a budget, the most that starting and idling nodes may add to it.


@dataclass(frozen=True)
class Limits:
    deadline: float = math.inf  # On the monotonic clock.
    dollars: float = math.inf


class _Watch:
    """Called between any two steps of a search. It heeds a request to stop, and counts what the nodes cost."""

    def __init__(self, search: Running, cluster: Cluster, limits: Limits) -> None:
        self.search = search
        self.cluster = cluster
        self.limits = limits
        self._due = -math.inf
        self()

    def __call__(self) -> None:
        self.search.check()
        if time.monotonic() < self._due:
            return
        self._due = time.monotonic() + LOOK_SECONDS
        nodes, price = self.cluster.in_use()
        self.search.usage = replace(self.search.usage.now(), nodes=nodes, price=price)
        if self.limits.dollars < math.inf and price is None:
            raise InputError(
                f"--budget needs a cluster whose nodes all state their prices, in the label {PRICE_LABEL} as "
                "cluster/aws.yaml does. Here, use --time-limit."
            )

    @property
    def deadline(self) -> float:
        """It comes nearer as nodes join."""
        return min(self.limits.deadline, self.search.usage.reaches(BUDGET_SHARE * self.limits.dollars))

    def affordable(self, seconds: float) -> float:
        """As much of this work as may call for new nodes. One is billed while it starts, and again while it idles."""
        if self.deadline < time.monotonic() + NODE_START_SECONDS:
            return 0
        price = self.cluster.slot_price
        if not price:
            return seconds
        slots = NEW_NODES_SHARE * self.limits.dollars / (price * 2 * NODE_START_SECONDS / 3600)
        return min(seconds, slots * NODE_START_SECONDS)


def execute(
    plan: Plan,
    out: Folder,
    command: Command,
    address: str | None,
    limits: Limits = Limits(),
    trackers: Sequence[type[Listener]] = (),
    reports_of: RunJob | None = None,
) -> dict[str, Data]:
    """Returns each study's data. `train` is a study with no trials and one final run.

    With `reports_of`, that runs each job in turn, in place of Ray.
    """
    shipped_code = {code_to_ship(study.method) for study in plan.studies}
    plug_ins = sorted(code for code in shipped_code if code)
    in_process = reports_of or (command == "train" and plan.resources.workers == 1)
    with (
        quiet_optuna(),
        lock_output(out) as locked,
        running(locked.out) as search,
        Cluster("local" if in_process else address, plan.resources, plug_ins) as cluster,
    ):
        if not cluster.private:
            check_distinct_names(plug_ins)
            note_joined(out)
        cluster.watch = watch = _Watch(search, cluster, limits)
        manifest = resuming.current_manifest(out, {study.label: study.method for study in plan.studies})
        if manifest is None and (out.read(layout.JOURNAL) or out.exists(layout.RESULTS)):
            raise InputError(f"{out} holds results but no {layout.STUDY}. {remedy(out)}")
        resuming.check_settings(manifest, plan, command, out)
        # With target images, a search is often too brief to need Ray.
        if manifest is None and not in_process and not plan.studies[0].data.target_images:
            cluster.start()
        prepared = prepare_data(plan, manifest, out, cluster)
        plan = prepared.resolved.plan
        for note in prepared.notes():
            log.info("%s", note)
        cluster.expect(functools.partial(_seconds_on_cpus, prepared, manifest))
        resolved, inputs = examine_studies(prepared, manifest, locked.out, cluster)
        runner = (
            functools.partial(_in_turn, plan, reports_of, watch)
            if in_process
            else functools.partial(_on_ray, plan, locked, cluster, watch)
        )
        run = None if manifest else runner()  # A new folder gets its manifest only once the resources suffice.
        writer = ResultsWriter(locked, resuming.updated(manifest, resolved, inputs, command), trackers)
        cluster.callback(writer.close)
        _keep_data(writer.written, prepared, inputs)
        coordinator = Coordinator(plan, inputs, writer, watch.deadline)
        try:
            if not coordinator.finished:
                writer.publish(coordinator.progress())
                if run is None:
                    run = runner()
                run(coordinator)
            _check_outcome(writer)
        except BaseException:
            with contextlib.suppress(OSError, RunError):
                writer.publish(coordinator.progress(), "stopped")
            raise
        if coordinator.waiting:
            limit = "budget" if coordinator.deadline < limits.deadline else "time limit"
            writer.publish(coordinator.progress(), f"stopped at its {limit}")
            log.info("Stopped at the %s, with the best model so far. The same command goes on from here.", limit)
        else:
            writer.publish(coordinator.progress(), "finished")
    return prepared.data


def _keep_data(written: Written, prepared: Prepared, inputs: dict[str, Examined]) -> None:
    for key, examination in {each.examination_key: each.examination for each in inputs.values()}.items():
        if key and examination:
            examination.keep(written.out, key)
    for data in {data.summary.fingerprint: data for data in prepared.data.values()}.values():
        keep_rows(written.out, data)
        keep_pictures(written.out, data)
    study = prepared.resolved.plan.studies[0]
    data = prepared.data[study.name]
    if not data.images.generated:
        written.write_list(layout.SPLITS, data.splits_csv(), study.data.files)


def _seconds_on_cpus(prepared: Prepared, manifest: Manifest | None, slots: int) -> float:
    """A resumed search asks for the device that it began on, so that its trials stay comparable."""
    if manifest and manifest.hardware:
        return 0 if manifest.hardware.startswith("CPU") else math.inf
    return seconds_on_cpus(prepared, slots)


def _check_outcome(writer: ResultsWriter) -> None:
    trials = [rows[0] for rows in writer.trial_rows.values()]
    ended: dict[str, Sequence[StudyRow]] = {"trial": trials, "final run": writer.result_rows()}
    for what, rows in ended.items():
        if rows and all(row.error for row in rows):
            lead = f"Every {what} failed. The first cause" if len(rows) > 1 else "Training failed"
            message = f"{lead}: {rows[0].error}"
            if writer.out.exists(layout.LOGS):
                message += f"\nLogs: {writer.out}/{layout.LOGS}"
            raise RunError(message) from writer.cause


def _in_turn(plan: Plan, reports_of: RunJob | None, watch: _Watch) -> Runner:
    if reports_of is None:
        alone = this_machine(plan.resources.device, torch.get_num_threads()).per_trial(plan.resources)
        reports_of = functools.partial(_run_here, resources=alone)

    def run(coordinator: Coordinator) -> None:
        while job := coordinator.next_job():
            _follow(job, reports_of, coordinator, watch)

    return run


def _follow(job: Job, reports_of: RunJob, coordinator: Coordinator, watch: _Watch) -> None:
    for report in reports_of(job):
        if not coordinator.report(job, report):
            break
        watch()


def _on_ray(plan: Plan, locked: LockedOutput, cluster: Cluster, watch: _Watch) -> Runner:
    """Refuses resources that can never be had."""
    resources = cluster.per_trial
    concurrency = None if plan.search.concurrency == "auto" else plan.search.concurrency
    if not cluster.one_machine and not locked.out.remote:
        from raydebias.launch.request import check_shared

        check_shared(locked.local / layout.LOCK)

    def run(coordinator: Coordinator) -> None:
        most = min(concurrency or resources.slots, resources.slots)
        log.info("Running up to %d at a time, each on %s.", most, resources)
        slots = cluster.slots(concurrency)
        coordinator.allowed = slots(0)
        if not cluster.private and not cluster.capacity.scalable and not cluster.capacity.most_gpus:
            log.info("This cluster has no GPU, and declares no workers that it can add: see docs/clusters.md.")
        coordinator.writer.expects_gpu = bool(resources.gpus)
        if not plan.studies[0].data.target_images:
            cluster.start()
        if cluster.private and resources.workers == 1 and not resources.gpus:
            here = functools.partial(_run_here, resources=resources)
            if job := coordinator.next_proxy():  # No trial can start before it, so it trains while Ray comes up.
                _follow(job, here, coordinator, watch)
            if coordinator.is_brief:  # That is done before Ray's workers would have started.
                _in_turn(plan, here, watch)(coordinator)
                return
        cluster.connect()
        from raydebias.launch.tuner import run_jobs

        run_jobs(coordinator, resources, _each_step(coordinator, slots, cluster.node_wait(), watch))

    return run


def _each_step(
    coordinator: Coordinator, slots: Callable[[float], int], node_wait: Callable[[], None], watch: _Watch
) -> Callable[[], None]:
    """A search's slots follow the nodes that are up, the work that is left, and the other searches."""
    looked = time.monotonic()

    def step() -> None:
        nonlocal looked
        watch()
        node_wait()
        if time.monotonic() > looked + LOOK_SECONDS:
            looked = time.monotonic()
            seconds_left = coordinator.progress().seconds_left or 0
            coordinator.allowed = slots(watch.affordable(seconds_left * coordinator.slots))
            coordinator.deadline = watch.deadline

    return step


def _run_here(job: Job, resources: TrialResources) -> Iterator[Report]:
    dist = DistContext(choose_device(resources.device))
    with using_threads(resources.cpus), torch.random.fork_rng(devices=[]):
        yield from run_job(job, dist)
