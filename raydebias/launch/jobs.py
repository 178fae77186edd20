"""Runs commands on a cluster's head as Ray Jobs. A search goes on when the submitting machine disconnects."""

import asyncio
import contextlib
import logging
import re
import shlex
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from ray.exceptions import AuthenticationError
from ray.job_submission import JobStatus, JobSubmissionClient

from raydebias.errors import InputError, RunError
from raydebias.launch.addresses import bypassing_proxies, variables_set
from raydebias.progress import log
from raydebias.store import layout
from raydebias.store.activity import OWNER_VARIABLE, user
from raydebias.store.cache import digest

# Ray's own lines in a job's log, such as those about its runtime environment.
_RAY_LINE = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d,\d+\s|Running entrypoint for job")
# What the command line puts before an error's message.
_ERROR = "\nError: "


def submit(address: str, space: Path, code: Sequence[str], options: Sequence[str]) -> str:
    """Run `raydebias tune` on the head, follow it, and return its output folder.

    The space file and `code` are uploaded. If the same search is running already, this follows that one.
    """
    log_text = _run(address, space, code, options)
    return _named_folder(options) or _folder_that_the_head_chose(log_text)


def _named_folder(options: Sequence[str]) -> str | None:
    """`--out`, where it means the same on every machine."""
    for option in options:
        name, _, value = option.partition("=")
        if name == "--out" and (value.startswith("/") or "://" in value):
            return value
    return None


def _folder_that_the_head_chose(log_text: str) -> str:
    """It follows from the head's home and RAYDEBIAS_OUT, and a Ray Job returns nothing but its log."""
    before_the_file, _, _ = log_text.rpartition(f"/{layout.RESULTS}\n")
    _, found, folder = before_the_file.rpartition("\nResults: ")
    if not found:
        raise RunError("The job finished, but its log names no output folder. Name a bucket with --out.")
    return folder


@contextlib.contextmanager
def _dashboard(address: str) -> Iterator[JobSubmissionClient]:
    logging.getLogger("ray.dashboard").setLevel(logging.ERROR)
    try:
        with variables_set(bypassing_proxies()):  # A tunnel to the dashboard is on loopback.
            yield JobSubmissionClient(address)
    except (InputError, RunError, BrokenPipeError):
        raise
    except AuthenticationError:
        raise InputError(f"{address} needs the cluster's token, in ~/.ray/auth_token or RAY_AUTH_TOKEN.") from None
    except (OSError, ValueError):
        raise InputError(f"No Ray dashboard answers at {address}. Is the tunnel (`ray dashboard`) open?") from None
    except RuntimeError as error:
        raise RunError(f"{address} did not take the job: {error}") from error


def _run(address: str, space: Path, code: Sequence[str], options: Sequence[str]) -> str:
    """Returns the log of a job that succeeded."""
    key = digest(user(), space.name, space.read_bytes().hex(), options)
    with _dashboard(address) as client:
        job = _running_job(client, key) or _start(client, space, code, options, key)
        ending = f"raydebias stop {job} --address {address}"
        log.info("Following job %s. It goes on without this machine. To end it: %s", job, ending)
        try:
            log_text = _follow(client, job, log.info)
            _check_success(client, job, log_text)
        except OSError:
            raise RunError(f"Lost {address}. Job {job} goes on, and the same command follows it again.") from None
        except KeyboardInterrupt:
            log.warning("The search is still running on the cluster. To end it: %s", ending)
            raise
    return log_text


def run_on_head(address: str, command: str, argument: str | None, show: Callable[[str], None]) -> None:
    """`searches`, `stop` or `logs`, as a short job of its own. For a job's id, Ray itself answers the last two."""
    with _dashboard(address) as client:
        is_job = command != "searches" and argument in {job.submission_id for job in client.list_jobs()}
        if argument and is_job and command == "stop":
            show(_stop(client, argument))
        elif argument and is_job:
            _, marker, error = _follow(client, argument, show).partition(_ERROR)
            show(f"{marker}{error}Job {argument}: {client.get_job_status(argument).lower()}".lstrip())
        else:
            words = shlex.join([command, "--", argument] if argument else [command])
            job = client.submit_job(entrypoint=f"cd && exec python -m raydebias {words}", runtime_env=_environment())
            try:
                _check_success(client, job, _follow(client, job, show))
            finally:
                _stop(client, job)
                client.delete_job(job)


def _stop(client: JobSubmissionClient, job: str) -> str:
    if not client.stop_job(job):
        return f"Job {job} is not running."
    while not client.get_job_status(job).is_terminal():
        time.sleep(0.5)
    return f"Job {job} has stopped. The command that began it resumes it."


def _environment() -> dict[str, Any]:
    # Left alone, Ray gives a job three seconds to stop.
    return {"env_vars": {OWNER_VARIABLE: user(), "RAY_JOB_STOP_WAIT_TIME_S": "60"}}


def _running_job(client: JobSubmissionClient, key: str) -> str | None:
    for job in client.list_jobs():
        metadata = job.metadata or {}
        if not job.status.is_terminal() and metadata.get("raydebias") == key:
            return job.submission_id
    return None


def _start(client: JobSubmissionClient, space: Path, code: Sequence[str], options: Sequence[str], key: str) -> str:
    with tempfile.TemporaryDirectory() as upload:
        for path in (space, *map(Path, code)):
            if path.is_dir():
                shutil.copytree(path, Path(upload, path.name))
            else:
                shutil.copy(path, upload)
        # The job's own folder is temporary, so relative paths start from the head's home.
        command = f'space="$PWD"/{shlex.quote(space.name)}; cd && exec python -m raydebias tune --space "$space"'
        return client.submit_job(
            entrypoint=f"{command} {shlex.join(options)}",
            runtime_env=_environment() | {"working_dir": upload},
            metadata={"raydebias": key},
        )


def _follow(client: JobSubmissionClient, job: str, show: Callable[[str], None]) -> str:
    """Show the job's log up to its error, if it has one, and return all of it."""
    log_text: Future[str] = Future()

    async def tail() -> None:
        text = ""
        shown = 0
        try:
            async for more in client.tail_job_logs(job):
                text += more
                before, marker, _ = text.partition(_ERROR)
                lines = before.split("\n")
                if not marker:
                    lines.pop()  # The last line is not whole yet.
                for line in lines[shown:]:
                    if not _RAY_LINE.match(line):
                        show(line)
                shown = len(lines)
            log_text.set_result(text)
        except Exception as error:
            log_text.set_exception(ConnectionError(error))

    # In a thread, since a notebook's own already has an event loop. Ctrl-C need not wait for it.
    threading.Thread(target=asyncio.run, args=(tail(),), daemon=True).start()
    return log_text.result()


def _check_success(client: JobSubmissionClient, job: str, log_text: str) -> None:
    info = client.get_job_info(job)
    if info.status == JobStatus.SUCCEEDED:
        return
    if not info.status.is_terminal():
        raise ConnectionError
    _, _, error = log_text.partition(_ERROR)
    message = error.strip() or f"Job {job} {info.status.lower()}. The same command resumes it."
    if info.driver_exit_code == 2:
        raise InputError(message)
    raise RunError(message)
