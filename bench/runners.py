"""Kiln's sessions as residents: each prepares in a process of its own, and then runs when it is told to."""

import os
import time
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from bench import gpu, kiln
from bench.measure import median_milliseconds
from bench.options import Variant

COLD_START_THREADS = 8


@dataclass
class Sample:
    value: float
    error: float


class Steady:
    """A session that has finished compiling and tuning."""

    def __init__(self, task: kiln.Task, variant: Variant) -> None:
        kiln.import_plugin(variant.package)
        options = dict(variant.provider_options)
        self.green = gpu.make_green_context(variant.processors) if variant.processors else None
        if self.green:
            options["user_compute_stream"] = str(self.green.stream)
        self.session = kiln.BoundSession(task.model, dict(np.load(task.data)), options)
        self.session.run()
        self._first_error = self.session.error()
        self.session.settle()

    def milliseconds(self) -> float:
        return median_milliseconds(self.session.run, seconds=0.05, least_calls=5)

    def error(self) -> float:
        """Repeated runs take another path than the first, so both are checked."""
        self.session.poison_output()
        self.session.run()
        return max(self._first_error, self.session.error())


def prepare_for_start(threads: int, variant: Variant | None = None) -> ModuleType:
    """Does what a start's time leaves out, and confines the process to `threads` cores."""
    import onnxruntime  # noqa: F401

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    plugin = kiln.import_plugin(variant.package if variant else None)
    plugin.register()
    if not gpu.is_simulated():
        gpu.enter_primary_context()
    return plugin


class Cold:
    """A process that is about to open its first session."""

    def __init__(self, task: kiln.Task, variant: Variant) -> None:
        self._model, self._data, self._options = task.model, dict(np.load(task.data)), variant.provider_options
        prepare_for_start(COLD_START_THREADS, variant)

    def start(self) -> Sample:
        """Seconds to the first result."""
        begin = time.perf_counter()
        self._session = kiln.BoundSession(self._model, self._data, self._options)  # Closing it would take time.
        self._session.run()
        return Sample(time.perf_counter() - begin, self._session.error())
