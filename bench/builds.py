"""Compares this build of Kiln with another in one run: tuned speed and cold starts, on both paths."""

import argparse
import sys

from bench import waves
from bench.catalog import NAMES
from bench.export import ready_tasks
from bench.kiln import Task
from bench.options import Variant, package_folder, parse_names
from bench.plot import ratio_chart
from bench.report import mean_and_worst
from bench.runners import Cold, Steady

_PATHS = {"native": {}, "rtx": {"nv_target_sm": "sm86"}}


def _variants(measure: str, options: argparse.Namespace) -> list[Variant]:
    settings = waves.EAGER if measure == "ms" else {}
    environment = {} if measure == "ms" else {"CUDA_CACHE_DISABLE": "1"}
    return [
        Variant(f"{path}-{measure}-{build}", settings | _PATHS[path], environment, package)
        for path in options.path or _PATHS
        for build, package in [("old", options.baseline), ("new", options.package)]
    ]


def _measure_starts(sheet: waves.Sheet, tasks: list[Task], options: argparse.Namespace) -> None:
    """A process starts once, so each sample takes a wave. Every other one goes backwards."""
    for number in range(options.starts):
        variants = _variants("cold-s", options)[:: -1 if number % 2 else 1]
        for task, processes in waves.in_waves(Cold, tasks, variants, options):
            cells = waves.start_in_turn(task, processes)
            for column, cell in cells.items() if number else ():
                earlier = sheet.cell(task.name, column)
                cell.samples, cell.failure = earlier.samples + cell.samples, earlier.failure or cell.failure
            sheet.add(task.name, cells)


def measure(sheet: waves.Sheet, tasks: list[Task], options: argparse.Namespace) -> None:
    if options.only != "cold":
        for task, sessions in waves.in_waves(Steady, tasks, _variants("ms", options), options):
            sheet.add(task.name, waves.time_in_turn(task, sessions))
    if options.only != "speed":
        _measure_starts(sheet, tasks, options)


def report(sheet: waves.Sheet, options: argparse.Namespace) -> None:
    columns = [f"{path}-{measure}" for measure in ("ms", "cold-s") for path in _PATHS]
    ratios = {column: found for column in columns if (found := sheet.ratios(f"{column}-new", f"{column}-old"))}
    title = f"The new build's time over the old one's, on {sheet.machine}"
    print(title)
    print(sheet.ratio_table([(f"{column}-new", f"{column}-old") for column in ratios]))
    for column, found in ratios.items():
        print(f"{column}: {mean_and_worst(found)}")
    if ratios:
        rows = {name: {key: found[name] for key, found in ratios.items() if name in found} for name in sheet.names()}
        ratio_chart(title, rows).savefig(options.results / "builds.svg")


def main() -> int:
    parser = waves.make_parser("builds", __doc__)
    parser.add_argument("--baseline", type=package_folder, metavar="FOLDER", help="holds the old onnxruntime_ep_kiln")
    parser.add_argument("--only", choices=["speed", "cold"], help="take one of the two measures")
    parser.add_argument("--path", action="append", choices=_PATHS, help="repeatable (default: both)")
    parser.add_argument("--starts", type=waves.positive, default=3, metavar="N", help="cold starts for each median")
    options = parse_names(parser, NAMES)
    if not options.baseline and not options.report:
        parser.error("--baseline is needed, except with --report")
    sheet = waves.Sheet(options.results / "builds.json", options.names)
    if not options.report:
        measure(sheet, ready_tasks(options), options)
    report(sheet, options)
    return sheet.print_failures()


if __name__ == "__main__":
    sys.exit(main())
