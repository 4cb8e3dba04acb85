"""Checks and times single operators through Kiln, beside cuBLAS and cuDNN as PyTorch calls them.

Sizes in the names: matmul MxNxK; convolution batch x height x width x channels x filters x size [x stride];
depthwise batch x side x channels x size [x stride]; attention batch x heads x length x head size.
"""

import math
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from bench import kiln
from bench.jobs import JobError, Turns, run_job
from bench.measure import Result
from bench.operators import OPERATORS
from bench.options import make_parser, parse
from bench.report import Report

_PYTORCH_TIMEOUT_S = 300


def _task(name: str, folder: Path) -> kiln.Task:
    return kiln.Task(name, folder / f"{name}.onnx", folder / f"{name}.npz", OPERATORS[name].tolerance)


def _prepare(names: list[str], folder: Path, turns: Turns) -> tuple[str, dict[str, int], dict[str, Result]]:
    """Writes each task's files, and times PyTorch. Returns the machine, the bytes moved and the results."""
    import torch

    from bench import pytorch

    torch.seed()
    normal = partial(torch.randn, device=pytorch.device(), dtype=torch.float16)
    traffic, results = {}, {}
    for name in names:
        operator, task = OPERATORS[name], _task(name, folder)
        inputs = {key: normal(shape) for key, shape in operator.inputs.items()}
        weights = {key: normal(shape) / math.prod(shape[1:]) ** 0.5 for key, shape in operator.weights.items()}
        laid_out = [w.to(memory_format=torch.channels_last) if w.dim() == 4 else w for w in weights.values()]
        function, arguments = partial(operator.peer, torch.nn.functional), [*inputs.values(), *laid_out]
        expected = pytorch.reference(function, arguments)
        operator.save(task.model, {key: tensor.cpu().numpy() for key, tensor in weights.items()}, expected.shape)
        np.savez(task.data, expected=expected, **{key: tensor.cpu().numpy() for key, tensor in inputs.items()})
        traffic[name] = 2 * (expected.size + sum(tensor.numel() for tensor in arguments))
        if pytorch.device() == "cuda":
            turns.monopolise()
            results[name] = pytorch.Replay(function, arguments).measure(expected, operator.tolerance)
    return pytorch.describe_machine(), traffic, results


def main() -> int:
    options = parse(make_parser("kernels", __doc__), OPERATORS)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        try:
            prepare = partial(_prepare, options.names, Path(folder))
            machine, traffic, libraries = run_job(prepare, options.results / "libraries.log", _PYTORCH_TIMEOUT_S)
        except JobError as error:
            sys.exit(f"PyTorch could not run the operators: {error}")
        report = Report(options, ["libraries"] if libraries else [])
        report.machine = machine
        for name, result in libraries.items():
            report.add(name, "libraries", result)
        pending = {
            (name, variant.name): pool.submit(kiln.measure, _task(name, Path(folder)), variant, options)
            for name in options.names
            for variant in options.variants
        }
        for (name, column), future in pending.items():
            report.add(name, column, future.result())

    def rate(name: str, result: Result) -> str:
        if result.milliseconds is None:
            return "-"
        if flops := OPERATORS[name].flops:
            return f"{flops / result.milliseconds / 1e9:.1f} TFLOP/s"
        return f"{traffic[name] / result.milliseconds / 1e6:.0f} GB/s"

    return report.finish("rate", rate)


if __name__ == "__main__":
    sys.exit(main())
