"""Jobs: functions run in processes of their own, so that a crash or a hang costs only one result.

Jobs prepare side by side but are timed one at a time, on an otherwise idle machine. A reader-writer lock on a file
arranges that, and the system releases it when a job dies.
"""

import fcntl
import multiprocessing
import os
import signal
import sys
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")


class JobError(Exception):
    pass


class Turns:
    """A job's hold on the machine. Each phase has a time limit, which does not count the wait for its turn."""

    def __init__(self, folder: Path, timeout_s: int) -> None:
        self._lock = os.open(folder / "lock", os.O_CREAT | os.O_RDWR)
        self._timeout_s = timeout_s

    def share(self) -> None:
        self._take(fcntl.LOCK_SH)

    def monopolise(self) -> None:
        self._take(fcntl.LOCK_EX)

    def _take(self, mode: int) -> None:
        signal.alarm(0)
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        fcntl.flock(self._lock, mode)
        signal.alarm(self._timeout_s)  # With no handler, this ends even a process that is stuck in the driver.


def _work(
    job: Callable[[Turns], object], log: Path, timeout_s: int, environment: Mapping[str, str], answer: Connection
) -> None:
    descriptor = os.open(log, os.O_CREAT | os.O_WRONLY | os.O_TRUNC, 0o644)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    os.environ.update(environment)
    # Under "spawn", libraries' semaphores need an orderly exit, and their leak would be reported after the results.
    multiprocessing.set_start_method("fork", force=True)
    try:
        turns = Turns(log.parent, timeout_s)
        turns.share()
        outcome = job(turns)
    except Exception as error:
        traceback.print_exc()
        outcome = JobError(f"{type(error).__name__}: {error}")
    sys.stdout.flush()
    sys.stderr.flush()
    answer.send(outcome)
    os._exit(0)  # PyTorch takes seconds to shut down.


def run_job(job: Callable[[Turns], T], log: Path, timeout_s: int, environment: Mapping[str, str] | None = None) -> T:
    """Runs `job` in a new process and waits for it. Jobs whose logs are in one folder take turns with each other."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_work, args=(job, log, timeout_s, environment or {}, sender))
    process.start()
    sender.close()
    try:
        outcome = receiver.recv()
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGALRM:
            raise JobError(f"no result within {timeout_s} s") from None
        last_words = log.read_text(errors="replace").strip()[-300:] if log.exists() else ""
        raise JobError(f"crashed with exit code {process.exitcode}. {last_words}") from None
    process.join()
    if isinstance(outcome, JobError):
        raise outcome
    return outcome
