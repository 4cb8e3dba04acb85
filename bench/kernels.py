"""Checks and times single operators through Kiln, beside cuBLAS and cuDNN as PyTorch calls them.

Sizes in the names: matmul MxNxK; convolution batch x height x width x channels x filters x size [x stride];
depthwise batch x side x channels x size [x stride]; attention batch x heads x length x head size.
"""

import math
import sys
from functools import partial
from pathlib import Path

import numpy as np

from bench import kiln
from bench.jobs import Turns
from bench.measure import Result
from bench.operators import OPERATORS
from bench.options import make_parser, parse
from bench.single import Prepared, measure


def _prepare(names: list[str], folder: Path, turns: Turns) -> Prepared:
    """Writes each task's files, and times PyTorch."""
    import torch

    from bench import pytorch

    torch.seed()
    normal = partial(torch.randn, device=pytorch.device(), dtype=torch.float16)
    prepared = Prepared(pytorch.describe_machine())
    for name in names:
        operator = OPERATORS[name]
        task = kiln.Task(name, folder / f"{name}.onnx", folder / f"{name}.npz", operator.tolerance)
        prepared.tasks.append(task)
        inputs = {key: normal(shape) for key, shape in operator.inputs.items()}
        weights = {key: normal(shape) / math.prod(shape[1:]) ** 0.5 for key, shape in operator.weights.items()}
        laid_out = [w.to(memory_format=torch.channels_last) if w.dim() == 4 else w for w in weights.values()]
        function, arguments = partial(operator.peer, torch.nn.functional), [*inputs.values(), *laid_out]
        expected = pytorch.reference(function, arguments)
        operator.save(task.model, {key: tensor.cpu().numpy() for key, tensor in weights.items()}, expected.shape)
        np.savez(task.data, expected=expected, **{key: tensor.cpu().numpy() for key, tensor in inputs.items()})
        prepared.bytes_moved[name] = 2 * (expected.size + sum(tensor.numel() for tensor in arguments))
        if pytorch.device() == "cuda":
            turns.monopolise()
            prepared.libraries[name] = pytorch.Replay(function, arguments).measure(expected, operator.tolerance)
    return prepared


def main() -> int:
    report, prepared = measure(parse(make_parser("kernels", __doc__), OPERATORS), _prepare)

    def rate(name: str, result: Result) -> str:
        if result.milliseconds is None:
            return "-"
        if flops := OPERATORS[name].flops:
            return f"{flops / result.milliseconds / 1e9:.1f} TFLOP/s"
        return f"{prepared.bytes_moved[name] / result.milliseconds / 1e6:.0f} GB/s"

    return report.finish("rate", rate)


if __name__ == "__main__":
    sys.exit(main())
