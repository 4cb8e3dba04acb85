"""Measures Kiln's cold and warm start, and how its latency falls while it tunes itself. Draws that as SVG."""

import argparse
import ctypes
import json
import math
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from bench import kiln, models
from bench.jobs import JobError, Turns, run_job
from bench.options import ROOT, select
from bench.plot import Series, latency_plot
from bench.report import format_table

_POLL_S = 0.02
_SETTLED_S = 0.3  # How long a start is followed after it has settled.
_TIMEOUT_S = 400


@dataclass
class Start:
    """Times run from the start of session creation."""

    first_result_s: float
    runtime_s: float  # ONNX Runtime's share of creating the session.
    kernels_compiled: int
    tuned_s: float | None = None
    ends_s: list[float] = field(default_factory=list)
    latencies_ms: list[float] = field(default_factory=list)

    def final_ms(self) -> float:
        last = [ms for end, ms in zip(self.ends_s, self.latencies_ms) if end >= self.ends_s[-1] - _SETTLED_S / 2]
        return statistics.median(last)

    def busy_p99_ms(self) -> float:
        busy = [ms for end, ms in zip(self.ends_s, self.latencies_ms) if end <= (self.tuned_s or math.inf)]
        return float(np.percentile(busy or self.latencies_ms, 99))


def _create_context() -> None:
    if os.environ.get("KILN_SIMULATE"):
        return
    driver, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    if driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0):
        raise RuntimeError("the driver gave no context")


def _start(task: kiln.Task, options: dict[str, str], threads: int, limit_s: float, _turns: Turns) -> Start:
    import onnxruntime  # noqa: F401 (so that importing it does not count)

    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    plugin = kiln.import_plugin()
    plugin.register()
    _create_context()
    data = dict(np.load(task.data))

    begin = time.perf_counter()
    session = kiln.BoundSession(task.model, data, options, on_cpu=False)
    session.run()
    first_result_s = time.perf_counter() - begin
    (counts,) = plugin.statistics()
    start = Start(first_result_s, session.creation_s - counts["creation_ms"] / 1e3, counts["kernels_compiled"])
    errors = [session.error()]

    wanted = "generic" if options.get("kiln_specialize") == "none" else "tuned"
    stop, poll = time.perf_counter() + limit_s, 0.0
    while (before := time.perf_counter()) < stop or not start.ends_s:
        session.run()
        after = time.perf_counter()
        start.ends_s.append(after - begin)
        start.latencies_ms.append(1e3 * (after - before))
        if start.tuned_s is None and after > poll:
            poll, (counts,) = after + _POLL_S, plugin.statistics()
            if counts["plan"] == wanted and counts["settled"]:
                start.tuned_s, stop = after - begin, after + _SETTLED_S

    session.poison_output()
    session.run()
    if not (error := max(*errors, session.error())) <= task.tolerance:
        raise ValueError(f"wrong output: the error is {error:.3g}, and {task.tolerance:g} is allowed")
    return start


def _prepare(name: str, options: argparse.Namespace, folder: Path) -> kiln.Task:
    data = folder / f"{name}.npz"
    run_job(partial(models.write_reference, name, data), options.results / f"{name}.reference.log", _TIMEOUT_S)
    return kiln.Task(name, models.exported(name, options, print), data, models.TOLERANCES[name])


def measure(task: kiln.Task, options: argparse.Namespace, folder: Path) -> dict[str, Start]:
    def start(kind: str, provider_options: dict[str, str], threads: int) -> tuple[str, Start]:
        environment = {"CUDA_CACHE_DISABLE": "1", "KILN_CACHE_DIR": str(folder / task.name)}
        job = partial(_start, task, provider_options, threads, options.seconds)
        return kind, run_job(job, options.results / f"{task.name}.{kind}.log", _TIMEOUT_S, environment)

    # Creation is the same without specialising, so the start on two threads also times the generic plan undisturbed.
    generic = {"kiln_specialize": "none", "kiln_cache": "0"}
    return dict([start("generic", generic, 2), start("cold", {}, options.threads), start("warm", {}, options.threads)])


def _figures(starts: dict[str, Start]) -> dict[str, float | None]:
    generic, cold, warm = starts["generic"], starts["cold"], starts["warm"]
    return {
        "cold s": cold.first_result_s,
        "on 2 threads": generic.first_result_s,
        "warm s": warm.first_result_s,
        "ORT's share": warm.runtime_s,
        "compiled warm": warm.kernels_compiled,
        "tuned after s": cold.tuned_s,
        "generic ms": generic.final_ms(),
        "final ms": cold.final_ms(),
        "generic/final": generic.final_ms() / cold.final_ms(),
        "busy p99/generic": cold.busy_p99_ms() / generic.final_ms(),
    }


def report(results: dict[str, dict[str, Start]], options: argparse.Namespace) -> None:
    figures = {name: _figures(starts) for name, starts in results.items()}
    rows = [[name, *("-" if x is None else f"{x:.3g}" for x in row.values())] for name, row in figures.items()]
    print(format_table([["", *next(iter(figures.values()))], *rows]))
    ratios = [row["generic/final"] or 1 for row in figures.values()]
    print(f"The generic plans take {statistics.geometric_mean(ratios):.2f} times as long (geometric mean).")

    (options.results / "startup.json").write_text(json.dumps(figures, indent=1))
    panels = {
        name: [Series(kind, starts[kind].ends_s, starts[kind].latencies_ms) for kind in ("cold", "warm")]
        for name, starts in results.items()
    }
    plot = options.results / "startup.svg"
    plot.write_text(latency_plot(panels))
    print(f"The plot is in {plot}")


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.startup", description=__doc__)
    parser.add_argument("filters", nargs="*", metavar="NAME", help="models, by name or part of it (default: all)")
    parser.add_argument("--threads", type=int, default=8, help="cores that a start may use (default: 8)")
    parser.add_argument("--seconds", type=float, default=25, help="how long to wait for the tuned plan (default: 25)")
    parser.add_argument(
        "--cache", type=Path, default=ROOT / "build" / "models", metavar="FOLDER", help="for the exported models"
    )
    parser.add_argument("--results", type=Path, default=ROOT / "build" / "bench" / "startup", metavar="FOLDER")
    options = parser.parse_intermixed_args()
    if options.threads < 1:
        parser.error("--threads must be at least 1")
    try:
        names = select(models.TOLERANCES, options.filters)
    except ValueError as error:
        parser.error(str(error))
    options.results.mkdir(parents=True, exist_ok=True)
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")

    results = {}
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            tasks = {name: pool.submit(_prepare, name, options, Path(folder)) for name in names}
        for name, task in tasks.items():
            try:
                results[name] = measure(task.result(), options, Path(folder))
                print(f"measured {name}", flush=True)
            except JobError as error:
                print(f"FAILED {name}: {error}", flush=True)
    if os.environ.get("KILN_SIMULATE"):
        print("The driver is simulated, so no time is reported.")
    elif results:
        report(results, options)
    return int(len(results) < len(names))


if __name__ == "__main__":
    sys.exit(main())
