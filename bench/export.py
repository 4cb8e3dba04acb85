"""Exports the benchmark models with their inputs and references, and shows that zeroing a layer fails the check."""

import argparse
import hashlib
import json
import os
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bench.catalog import NAMES, TOLERANCES
from bench.jobs import JobError, Turns, run_job
from bench.kiln import Task
from bench.options import make_base_parser, parse_names
from bench.report import format_table, progress

if TYPE_CHECKING:
    from bench.subjects import Subject

# The jobs import PyTorch themselves: every process loads this module, and Kiln's must start quickly.

_TIMEOUT_S = 400
_SAMPLED_LAYERS = 8
# Of the error that 8 bits cause. Errors add as squares, so the whole is 0.87 to 1.12 of the reference's.
_UNEXPLAINED_SHARE = 0.5
_SOURCES = ("app_networks.py", "app_zoo.py", "catalog.py", "decoder.py", "subjects.py", "zoo.py")
_locks: dict[str, threading.Lock] = {}


@dataclass
class Check:
    tolerance: float
    zeroing_errors: dict[str, float]  # By layer.

    def missed(self) -> list[str]:
        return [layer for layer, error in self.zeroing_errors.items() if error <= self.tolerance]

    def is_blind(self) -> bool:
        """Whether it misses half of the layers or more."""
        return 2 * len(self.missed()) >= len(self.zeroing_errors)


def _source_hash() -> str:
    return hashlib.sha256(b"".join(Path(__file__).with_name(file).read_bytes() for file in _SOURCES)).hexdigest()


def _write_model(name: str, subject: "Subject", path: Path) -> None:
    import torch

    from bench import app_zoo, decoder

    if isinstance(subject.model, decoder.Decoder):
        return decoder.export(subject.model, path)
    export = partial(torch.onnx.export, f=str(path), input_names=list(subject.feeds))
    if (entry := app_zoo.ENTRIES.get(name.removesuffix("-fp32"))) and entry.torchscript:
        try:
            return export(subject.model, tuple(subject.inputs), opset_version=17, dynamo=False)
        except Exception:  # What it can trace varies with the libraries' versions, and its errors share no base.
            traceback.print_exc()
    model, inputs = subject.model.cpu(), tuple(tensor.cpu() for tensor in subject.inputs)
    torch.cuda.empty_cache()
    export(model, inputs, external_data=True)


def _export(name: str, folder: Path, _turns: Turns) -> None:
    import torch

    from bench import pytorch
    from bench.subjects import Subject

    torch.set_grad_enabled(False)
    subject = Subject.named(name)
    np.savez(folder / "data.npz", expected=subject.expected, **subject.feeds)
    check = Check(subject.tolerance, subject.zeroing_errors(_SAMPLED_LAYERS))
    torch.cuda.empty_cache()  # Dozens of jobs share the GPU.
    _write_model(name, subject, folder / "model.onnx")
    # Written last, so that it marks the folder as complete.
    record = {"source": _source_hash(), "machine": pytorch.describe_machine(), "check": asdict(check)}
    (folder / "export.json").write_text(json.dumps(record))


def _audit(name: str, _turns: Turns) -> Check:
    from bench.subjects import Subject

    subject = Subject.named(name)
    return Check(subject.tolerance, subject.zeroing_errors())


@dataclass(frozen=True)
class Exported:
    task: Task
    check: Check
    machine: str


def find(name: str, cache: Path) -> Exported | None:
    folder = cache / name
    if not (folder / "export.json").exists():
        return None
    record = json.loads((folder / "export.json").read_text())
    if record["source"] != _source_hash():
        return None
    check = Check(**record["check"])
    return Exported(Task(name, folder / "model.onnx", folder / "data.npz", check.tolerance), check, record["machine"])


def exported(name: str, options: argparse.Namespace) -> Exported:
    """Exports the model unless the cache has it."""
    with _locks.setdefault(name, threading.Lock()):
        if not find(name, options.cache):
            (options.cache / name).mkdir(parents=True, exist_ok=True)
            run_job(partial(_export, name, options.cache / name), options.results / f"{name}.export.log", _TIMEOUT_S)
            progress(f"exported {name}")
    found = find(name, options.cache)
    assert found, "the models' sources changed during the export"
    return found


def ready_tasks(options: argparse.Namespace) -> list[Task]:
    """Those of the chosen models that the cache has, so that no timing waits for an export that keeps failing."""
    found = {name: find(name, options.cache) for name in options.names}
    if missing := [name for name, each in found.items() if not each]:
        progress(f"Left out, because bench.export has not put them in {options.cache}: {', '.join(missing)}")
    return [each.task for each in found.values() if each]


def _write_int8_data(name: str, path: Path, _turns: Turns) -> float:
    from bench import rotating
    from bench.subjects import Subject

    return rotating.write_data(Subject.named(name), path)


def in_eight_bits(task: Task, options: argparse.Namespace) -> Task:
    """The task for `kiln_precision=int8`, which `excess_error` checks. A model that it leaves alone keeps its own."""
    data = task.data.with_name("int8.npz")
    error = run_job(partial(_write_int8_data, task.name, data), options.results / f"{task.name}.int8.log", _TIMEOUT_S)
    return replace(task, data=data, tolerance=_UNEXPLAINED_SHARE * error) if error else task


def _check_of(options: argparse.Namespace, name: str) -> Check | None:
    try:
        if options.audit:
            return run_job(partial(_audit, name), options.results / f"{name}.audit.log", _TIMEOUT_S)
        return exported(name, options).check
    except JobError as error:
        progress(f"FAILED {name}: {str(error)[:400]}")
        return None


def _row(name: str, check: Check) -> list[str]:
    errors = check.zeroing_errors
    weakest, caught = min(errors, key=errors.__getitem__), len(errors) - len(check.missed())
    verdict = f"{'BLIND ' if check.is_blind() else ''}{caught}/{len(errors)}"
    return [name, f"{check.tolerance:.4f}", verdict, f"{errors[weakest]:.4f}", weakest[-48:]]


def _is_sharp_enough(name: str, check: Check) -> bool:
    """The twelve are initialised so that every layer shows. The others keep their libraries' weights."""
    return not check.missed() if name in TOLERANCES else not check.is_blind()


def main() -> int:
    parser = make_base_parser("export", __doc__)
    parser.add_argument("--audit", action="store_true", help="export nothing, and zero every layer in turn")
    options = parse_names(parser, NAMES)
    # Twice the cores, or a slow model that starts late would keep all others waiting.
    with ThreadPoolExecutor(2 * (os.cpu_count() or 1)) as pool:
        checks = dict(zip(options.names, pool.map(partial(_check_of, options), options.names)))
    rows = [_row(name, check) for name, check in checks.items() if check]
    print(format_table([["", "tolerance", "zeroed layers caught", "least error", "from zeroing"], *rows]))
    return int(not all(check and _is_sharp_enough(name, check) for name, check in checks.items()))


if __name__ == "__main__":
    sys.exit(main())
