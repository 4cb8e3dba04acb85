"""Runs a table of single operators, whose files and peers' times one PyTorch job prepares."""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from bench import kiln
from bench.jobs import JobError, Turns, run_job
from bench.measure import Result
from bench.report import Report

_PYTORCH_TIMEOUT_S = 300


@dataclass
class Prepared:
    machine: str
    tasks: list[kiln.Task] = field(default_factory=list)
    libraries: dict[str, Result] = field(default_factory=dict)  # Empty without a GPU.
    bytes_moved: dict[str, int] = field(default_factory=dict)


def measure(
    options: argparse.Namespace, prepare: Callable[[list[str], Path, Turns], Prepared]
) -> tuple[Report, Prepared]:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            job = partial(prepare, options.names, Path(folder))
            prepared = run_job(job, options.results / "libraries.log", _PYTORCH_TIMEOUT_S)
        except JobError as error:
            sys.exit(f"PyTorch could not run the operators: {error}")
        report = Report(options, ["libraries"] if prepared.libraries else [])
        report.machine = prepared.machine
        for name, result in prepared.libraries.items():
            report.add(name, "libraries", result)
        pending = {
            (task.name, variant.name): pool.submit(kiln.measure, task, variant, options)
            for task in prepared.tasks
            for variant in options.variants
        }
        for (name, column), future in pending.items():
            report.add(name, column, future.result())
    return report, prepared
