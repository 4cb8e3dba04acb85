"""Projects the models' times onto GeForce cards, from times and counters of a Hopper card. It measures no GeForce."""

import argparse
import re
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

from bench import counters, kiln, waves
from bench.catalog import NAMES
from bench.export import in_eight_bits, ready_tasks
from bench.geforce import CARDS, LIMITS, Work, project, tensor_costs
from bench.jobs import JobError
from bench.measure import Launch
from bench.options import Variant, parse_names
from bench.report import format_table, mean_and_worst, progress
from bench.runners import Steady

_TIMED_RUNS = 5
# On one stream, so that both the trace and the counters list the launches in the plan's order.
_UNTUNED = waves.EAGER | {"kiln_tuning": "0", "nv_length_aux_stream_array": "0"}
_PTX_FILE = re.compile(r"plan\d+\.(.+)_[0-9a-f]{8}\.ptx$")

Costs = Mapping[str, set[tuple[str, float]]]  # By the kernel's name, those of `tensor_costs`.


@dataclass
class Timed:
    """A plan for a card, as it ran in a green context."""

    choice: dict[str, str]  # The option that chose the plan.
    launches: list[Launch]
    ptx_files: list[str]  # Their names hold their contents' hashes.
    costs: Costs
    processors: int
    hertz: float
    l2_error: float

    def identity(self) -> tuple[object, ...]:
        return (
            *self.ptx_files,
            *((each.kernel, each.details["tactic"], each.details["grid"]) for each in self.launches),
        )

    def describe(self) -> str:
        text = ", ".join(f"{key}={value}" for key, value in self.choice.items())
        if "kiln_card" not in self.choice:
            text += " (this build cannot plan for a named card)"
        return f"untuned with {text}; timed on {self.processors} processors at {self.hertz / 1e9:.2f} GHz"


class _Profiled(Steady):
    def __init__(self, folder: Path, task: kiln.Task, variant: Variant) -> None:
        self._dump = folder / f"{task.name}.{variant.name}"
        self._trace = folder / f"{task.name}.{variant.name}.json"
        tracing = {"nv_enable_profiling": "1", "nv_profiling_output_file": str(self._trace)}
        settings = variant.provider_options | tracing | {"kiln_dump_dir": str(self._dump)}
        self._choice = {"kiln_card": variant.name}
        try:
            super().__init__(task, replace(variant, provider_options=settings | self._choice))
        except Exception as error:  # ONNX Runtime's errors share no other base.
            if "there is no option 'kiln_card'" not in str(error):
                raise
            self._choice = {"nv_target_sm": "sm86"}
            super().__init__(task, replace(variant, provider_options=settings | self._choice))

    def timed(self) -> Timed:
        assert self.green
        for _ in range(2 * _TIMED_RUNS):  # The first half brings the clocks up.
            self.session.run()
        runs = kiln.traced_runs(self._trace)[-_TIMED_RUNS:]
        launches = [
            replace(same[0], microseconds=statistics.median(each.microseconds for each in same))
            for same in zip(*runs, strict=True)
        ]
        costs: dict[str, set[tuple[str, float]]] = defaultdict(set)
        files = []
        for file in sorted(self._dump.iterdir()):
            if named := _PTX_FILE.search(file.name):
                costs[named[1]] |= tensor_costs(file.read_text())
                files.append(named[0])
        green, error = self.green, self.session.l2_error()
        return Timed(self._choice, launches, files, dict(costs), green.processors, green.hertz, error)


def _cycles_of(launch: Launch, forms: set[float]) -> float:
    """Of one tensor instruction, on average. Counters do not tell their types apart, so the PTX and the tactic do."""
    words = launch.details["tactic"].split()
    if "promoted" not in words and "sums=fp16" not in words:
        return max(forms)
    # Attention promotes one of its two products, which are alike if its heads and its values are.
    return (min(forms) + max(forms)) / 2 if launch.kernel == "attention" else min(forms)


def work_of(timed: Timed, counted: Sequence[counters.Counted]) -> list[Work]:
    work = []
    for number, (launch, count) in enumerate(zip_longest(timed.launches, counted)):
        ours, theirs = launch and (launch.kernel, launch.details["grid"]), count and (count.kernel, count.grid)
        if ours != theirs:
            raise JobError(f"launch {number} is {ours} in the trace, but {theirs} in the counters")
        forms: dict[str, set[float]] = defaultdict(set)
        for pipe, cycles in timed.costs.get(launch.kernel, ()):
            forms[pipe].add(cycles)
        if any(amount for key, amount in count.counts.items() if key != "dram" and key not in forms):
            raise JobError(f"{launch.kernel} ran tensor instructions that its PTX does not show")
        tensor_cycles = sum(count.counts[pipe] * _cycles_of(launch, each) for pipe, each in forms.items())
        measured_cycles = launch.microseconds / 1e6 * timed.hertz * timed.processors
        work.append(Work(tensor_cycles, count.counts["dram"], measured_cycles))
    return work


def _time_plans(
    tasks: list[kiln.Task], folder: Path, options: argparse.Namespace
) -> dict[kiln.Task, dict[str, tuple[waves.Cell, Timed | None]]]:
    variants = [_variant(card, {}, folder, options) for card in options.card or CARDS]
    plans: dict[kiln.Task, dict[str, tuple[waves.Cell, Timed | None]]] = defaultdict(dict)
    for task, entrants in waves.in_waves(partial(_Profiled, folder), tasks, variants, options):
        for card, entrant in entrants.items():
            timed = None
            with entrant.failing_alone():
                if not entrant.cell.failure:
                    timed = entrant.resident.call(_Profiled.timed)
                    entrant.cell.check(entrant.resident.call(Steady.error), task.tolerance)
            plans[task][card] = entrant.cell, timed
    return plans


def _variant(card: str, choice: dict[str, str], folder: Path, options: argparse.Namespace) -> Variant:
    """All share a cache, so that nothing is compiled again under the profiler."""
    environment = {"KILN_CACHE_DIR": str(folder / "cache")}
    settings = _UNTUNED | choice | ({"kiln_precision": options.precision} if options.precision else {})
    return Variant(card, settings, environment, options.package, CARDS[card].processors)


def _count_and_project(
    task: kiln.Task, plans: dict[str, tuple[waves.Cell, Timed | None]], folder: Path, options: argparse.Namespace
) -> dict[str, waves.Cell]:
    counted = {}  # Cards that get the same plan share its counts.
    for card, (cell, timed) in plans.items():
        if timed is None:
            continue
        try:
            if timed.identity() not in counted:
                pipes = {pipe for costs in timed.costs.values() for pipe, _ in costs}
                variant = _variant(card, timed.choice, folder, options)
                counted[timed.identity()] = counters.count(task, variant, pipes, options)
            work = work_of(timed, counted[timed.identity()])
        except (JobError, ValueError, KeyError) as error:
            cell.failure = f"{type(error).__name__}: {error}"
            continue
        seconds = project(work, CARDS[card])
        cell.samples = [1e3 * sum(seconds.values())]
        cell.details = {"plan": timed.describe(), "seconds": seconds, "l2_error": timed.l2_error}
        cell.details["launches"] = [[each.kernel, each.details["tactic"], *w] for each, w in zip(timed.launches, work)]
    return {card: cell for card, (cell, _) in plans.items()}


def measure(sheet: waves.Sheet, tasks: list[kiln.Task], options: argparse.Namespace) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plans = _time_plans(tasks, folder, options)
        progress("timed every plan in its green context")
        for wave in waves.batches(tasks, options.counting_jobs):
            with ThreadPoolExecutor(len(wave)) as pool:
                pending = {pool.submit(_count_and_project, task, plans[task], folder, options): task for task in wave}
                for future in as_completed(pending):
                    sheet.add(pending[future].name, future.result())


def _row(sheet: waves.Sheet, name: str) -> list[str]:
    row = [name]
    for cell in (sheet.cell(name, card) for card in CARDS):
        seconds = cell.details.get("seconds")
        row += [cell.text(), *(f"{seconds[limit] / sum(seconds.values()):.0%}" if seconds else "" for limit in LIMITS)]
    return row


def report(sheet: waves.Sheet, baseline: waves.Sheet | None) -> None:
    print(
        f"PROJECTED milliseconds, and the share that each limit binds. From {sheet.machine}; no GeForce was measured."
    )
    headings = ["", *(heading for card in CARDS for heading in (f"{card} projection", *LIMITS))]
    print(format_table([headings, *(_row(sheet, name) for name in sheet.names())]))
    for card in CARDS:
        cells = {name: sheet.cell(name, card) for name in sheet.names()}
        times = {name: cell.value for name, cell in cells.items() if cell.value}
        for plan in {cells[name].details["plan"] for name in times}:
            print(f"{card} plan: {plan}")
        if times:
            print(f"{card} projection, ms: {mean_and_worst(times)}")
        if baseline and times:
            ratios = {name: ms / old for name, ms in times.items() if (old := baseline.cell(name, card).value)}
            print(f"{card} projection over the baseline's: {mean_and_worst(ratios)}")
            errors = {
                name: cells[name].details["l2_error"] / baseline.cell(name, card).details["l2_error"] for name in ratios
            }
            print(f"{card} plan's measured L2 error over the baseline's: {mean_and_worst(errors)}")


def main() -> int:
    parser = waves.make_parser("projection", __doc__)
    parser.add_argument("--card", action="append", choices=CARDS, help="repeatable (default: all)")
    parser.add_argument("--precision", help="a value of kiln_precision, in place of the default")
    parser.add_argument("--counting-jobs", type=waves.positive, default=8, metavar="N", help="profilers at a time")
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="another build's projection.json, to compare with"
    )
    options = parse_names(parser, NAMES)
    if options.baseline and not options.baseline.is_file():
        parser.error(f"there is no file {options.baseline}")
    if not options.report and not shutil.which("ncu"):
        parser.error("Nsight Compute's ncu must be on the path")
    sheet = waves.Sheet(options.results / "projection.json", options.names)
    if not options.report:
        tasks = ready_tasks(options)
        if options.precision == "int8":
            with ThreadPoolExecutor() as pool:
                tasks = list(pool.map(partial(in_eight_bits, options=options), tasks))
        measure(sheet, tasks, options)
    report(sheet, waves.Sheet(options.baseline, options.names) if options.baseline else None)
    return sheet.print_failures()


if __name__ == "__main__":
    sys.exit(main())
