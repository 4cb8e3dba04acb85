"""Counts each launch's tensor instructions and DRAM bytes with Nsight Compute, which runs this module."""

import argparse
import csv
import json
import os
import re
import subprocess
import sys
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench import gpu, kiln
from bench.jobs import JobError, Turns
from bench.options import ROOT, Variant

# Few enough for one pass. A second would replay the kernel, which is slow and finds its data in L2.
_METRICS = {
    "dram": "dram__bytes.sum",
    "hmma": "sm__inst_executed_pipe_tensor_op_hmma.sum",
    "hfma2": "sm__inst_executed_pipe_tensor_op_hmma_type_hfma2.sum",
    "imma": "sm__inst_executed_pipe_tensor_op_imma.sum",
    "passes": "profiler__replayer_passes",
}
_NCU = "ncu --csv --print-units base --profile-from-start off --clock-control none --cache-control none"


@dataclass
class Counted:
    kernel: str
    grid: str  # As in Kiln's traces.
    counts: dict[str, float]  # Bytes as "dram", and tensor instructions by their pipe.


def read_counts(printed: str) -> list[Counted]:
    keys = {metric: key for key, metric in _METRICS.items()}
    launches: dict[str, Counted] = {}
    for row in csv.DictReader(line for line in printed.splitlines() if line.startswith('"')):
        grid = "x".join(re.findall(r"\d+", row["Grid Size"]))
        launch = launches.setdefault(row["ID"], Counted(row["Kernel Name"], grid, {}))
        launch.counts[keys[row["Metric Name"]]] = float(row["Metric Value"].replace(",", ""))
    for launch in launches.values():
        if launch.counts.pop("passes") != 1:
            raise JobError(f"ncu had to replay {launch.kernel}, which spoils its count of DRAM bytes")
        launch.counts["hmma"] -= launch.counts.pop("hfma2")  # Hopper does some plain fp16 arithmetic in that pipe.
    return list(launches.values())


def count(task: kiln.Task, variant: Variant, pipes: Collection[str], options: argparse.Namespace) -> list[Counted]:
    """Counts one steady run. Calls may overlap: they prepare side by side, and are counted one at a time."""
    log = options.results / f"{task.name}.{variant.name}.ncu.log"
    order = {"model": task.model, "data": task.data, "options": variant.provider_options, "package": variant.package}
    order |= {"folder": options.results, "timeout_s": options.timeout}
    command = [
        *_NCU.split(),
        "--metrics",
        ",".join(_METRICS[key] for key in sorted({"dram", "hmma", "hfma2", "passes", *pipes})),
    ]
    command += [sys.executable, "-m", "bench.counters", json.dumps(order, default=os.path.abspath)]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | variant.environment, capture_output=True, text=True)
    log.write_text(done.stdout + done.stderr)
    if done.returncode or not (launches := read_counts(done.stdout)):
        raise JobError(f"ncu ended with {done.returncode}: {(done.stdout + done.stderr).strip()[-250:]}")
    return launches


def _run_once(model: str, data: str, options: dict[str, str], package: str | None, folder: str, timeout_s: int) -> None:
    turns = Turns(Path(folder), timeout_s)
    turns.share()
    kiln.import_plugin(Path(package) if package else None)
    session = kiln.BoundSession(Path(model), dict(np.load(data)), options | {"enable_cuda_graph": "0"})
    session.settle()
    turns.monopolise()  # The DRAM counter would see other processes' traffic.
    session.run()  # Leaves in L2 what a steady run finds there.
    with gpu.profiler_range():
        session.run()


if __name__ == "__main__":
    _run_once(**json.loads(sys.argv[1]))
