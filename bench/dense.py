"""Checks and times the operators that sort, scan, select, recur or resample, beside PyTorch.

Each gives one float tensor, so positions are converted on both sides.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench import kiln
from bench.jobs import Turns
from bench.measure import Array, Result, median_milliseconds, relative_error
from bench.options import make_parser, parse
from bench.single import Prepared, measure

_random = np.random.default_rng(0)
Arrays = dict[str, Array]


@dataclass(frozen=True)
class Case:
    nodes: str  # In ONNX's text syntax. The output is `y`.
    inputs: Arrays
    peer: Callable[..., Any]  # Takes `torch` and the inputs.
    constants: Arrays = field(default_factory=dict)
    tolerance: float = 0
    capturable: bool = True  # PyTorch cannot capture what reads a size back.

    def save(self, path: Path) -> None:
        import onnx
        from onnx import helper

        model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 20]> g () => () {{ {self.nodes} }}')
        for name, array in self.inputs.items():
            model.graph.input.append(
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            )
        model.graph.output.append(helper.make_empty_tensor_value_info("y"))
        model.graph.initializer.extend(onnx.numpy_helper.from_array(x, name) for name, x in self.constants.items())
        onnx.save(model, path)


def _normal(*shape: int, dtype: type = np.float32, scale: float = 1) -> Array:
    return (_random.standard_normal(shape, np.float32) * scale).astype(dtype)


def top_k(rows: int, length: int, k: int) -> Case:
    return Case(
        "y, positions = TopK(x, k)", {"x": _normal(rows, length)}, lambda t, x: x.topk(k)[0], {"k": np.array([k])}
    )


def sort(rows: int, length: int) -> Case:
    nodes = "y, positions = TopK<largest=0>(x, k)"
    return Case(nodes, {"x": _normal(rows, length)}, lambda t, x: x.sort()[0], {"k": np.array([length])})


def cumsum(outer: int, length: int, inner: int) -> Case:
    inputs = {"x": _normal(outer, length, inner)}
    return Case("y = CumSum(x, axis)", inputs, lambda t, x: x.cumsum(1), {"axis": np.array(1)}, 1e-3)


def nonzero(rows: int, columns: int) -> Case:
    inputs = {"x": _random.random((rows, columns)) < 0.1}
    return Case(
        "found = NonZero(x)  y = Cast<to=1>(found)", inputs, lambda t, x: x.nonzero().T.float(), capturable=False
    )


def nms(count: int) -> Case:
    def peer(torch: Any, boxes: Any, scores: Any) -> Any:
        import torchvision

        return torchvision.ops.nms(boxes[0], scores[0, 0], 0.5).float()

    corners = _random.uniform(0, 640, (1, count, 2))
    boxes = np.concatenate([corners, corners + _random.uniform(20, 200, corners.shape)], -1).astype(np.float32)
    nodes = """
        kept = NonMaxSuppression(boxes, scores, limit, ratio)
        numbers = Gather<axis=1>(kept, column)
        y = Cast<to=1>(numbers)"""
    inputs = {"boxes": boxes, "scores": _random.permutation(count).astype(np.float32)[None, None]}
    constants = {"limit": np.array([count]), "ratio": np.array([0.5], np.float32), "column": np.array(2)}
    return Case(nodes, inputs, peer, constants, capturable=False)


def lstm(steps: int, batch: int, units: int, dtype: type = np.float32) -> Case:
    weights = {name: _normal(1, 4 * units, units, dtype=dtype, scale=units**-0.5) for name in "wr"}
    modules: dict[object, Any] = {}

    def peer(torch: Any, x: Any) -> Any:
        if x.dtype not in modules:
            modules[x.dtype] = module = torch.nn.LSTM(units, units, bias=False, device=x.device, dtype=x.dtype)
            for parameter, array in zip(module.parameters(), weights.values(), strict=True):
                in_pytorch_order = array.reshape(4, units, units)[[0, 2, 3, 1]].reshape(-1, units)
                parameter.copy_(torch.from_numpy(in_pytorch_order))
        return modules[x.dtype](x)[0][:, None]

    inputs = {"x": _normal(steps, batch, units, dtype=dtype)}
    return Case(f"y = LSTM<hidden_size={units}>(x, w, r)", inputs, peer, weights, 0.03)


def lstm_fp16(steps: int, batch: int, units: int) -> Case:
    return lstm(steps, batch, units, np.float16)


def scatter_add(rows: int, width: int, updates: int) -> Case:
    inputs = {"x": _normal(rows, width), "i": _random.integers(rows, size=(updates, 1)), "u": _normal(updates, width)}
    return Case(
        'y = ScatterND<reduction="add">(x, i, u)', inputs, lambda t, x, i, u: x.index_add(0, i[:, 0], u), tolerance=1e-4
    )


def grid_sample(channels: int, side: int) -> Case:
    line = np.linspace(-1, 1, side, dtype=np.float32)
    grid = np.stack(np.meshgrid(line, line), -1)[None] + _normal(1, side, side, 2, scale=4 / side)
    inputs = {"x": _normal(1, channels, side, side), "grid": grid}
    return Case(
        "y = GridSample(x, grid)",
        inputs,
        lambda t, x, grid: t.nn.functional.grid_sample(x, grid, align_corners=False),
        tolerance=0.01,
    )


def resize(channels: int, side: int) -> Case:
    return Case(
        'y = Resize<mode="linear">(x, , scales)',
        {"x": _normal(1, channels, side, side, dtype=np.float16)},
        lambda t, x: t.nn.functional.interpolate(x, scale_factor=2, mode="bilinear"),
        {"scales": np.array([1, 1, 2, 2], np.float32)},
        0.01,
    )


def conv_transpose(channels: int, filters: int, side: int) -> Case:
    weight = _normal(channels, filters, 4, 4, dtype=np.float16, scale=(4 * channels) ** -0.5)
    placed: dict[object, Any] = {}

    def peer(torch: Any, x: Any) -> Any:
        if x.dtype not in placed:
            placed[x.dtype] = torch.from_numpy(weight).to(x)
        return torch.nn.functional.conv_transpose2d(x, placed[x.dtype], stride=2, padding=1)

    inputs = {"x": _normal(1, channels, side, side, dtype=np.float16)}
    return Case("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1]>(x, w)", inputs, peer, {"w": weight}, 0.01)


def _named(make: Callable[..., Case], *sizes: tuple[int, ...]) -> dict[str, Callable[[], Case]]:
    return {f"{make.__name__.replace('_', '-')}-{'x'.join(map(str, size))}": partial(make, *size) for size in sizes}


CASES = {
    **_named(top_k, (4096, 64, 8), (1, 151936, 50), (64, 128256, 50), (1, 201600, 2000)),
    **_named(sort, (1, 2**20), (64, 32000), (4096, 512)),
    **_named(cumsum, (1, 2**24, 1), (4096, 2048, 1), (8, 1024, 512)),
    **_named(nonzero, (256, 256), (4096, 4096)),
    **_named(nms, (1000,), (10000,)),
    **_named(lstm, (200, 1, 256), (100, 32, 512)),
    **_named(lstm_fp16, (100, 64, 1024)),
    **_named(scatter_add, (10000, 256, 20000)),
    **_named(grid_sample, (32, 512)),
    **_named(resize, (64, 256)),
    **_named(conv_transpose, (256, 128, 64)),
}


def _time_pytorch(case: Case, function: Callable[..., Any], inputs: list[Any], expected: Array) -> Result:
    import torch

    from bench import pytorch

    torch.backends.cudnn.allow_tf32 = True  # PyTorch's default, and Kiln's.
    if case.capturable:
        return pytorch.Replay(function, inputs).measure(expected, case.tolerance)

    def run_and_wait() -> None:
        function(*inputs)
        torch.cuda.current_stream().synchronize()

    error = relative_error(function(*inputs).cpu().numpy(), expected)
    return Result.checked(median_milliseconds(run_and_wait), error, case.tolerance)


def _prepare(names: list[str], folder: Path, turns: Turns) -> Prepared:
    """Writes each task's files, and times PyTorch."""
    import torch

    from bench import pytorch

    prepared = Prepared(pytorch.describe_machine())
    for name in names:
        case = CASES[name]()
        task = kiln.Task(name, folder / f"{name}.onnx", folder / f"{name}.npz", case.tolerance)
        function = partial(case.peer, torch)
        inputs = [torch.from_numpy(array).to(pytorch.device()) for array in case.inputs.values()]
        expected = pytorch.reference(function, inputs)
        case.save(task.model)
        np.savez(task.data, expected=expected, allow_pickle=False, **case.inputs)
        prepared.tasks.append(task)
        if pytorch.device() == "cuda":
            turns.monopolise()
            prepared.libraries[name] = _time_pytorch(case, function, inputs, expected)
    return prepared


def main() -> int:
    report, prepared = measure(parse(make_parser("dense", __doc__), CASES), _prepare)

    def ratio(name: str, result: Result) -> str:
        peer = prepared.libraries[name].milliseconds if prepared.libraries else None
        return f"{result.milliseconds / peer:.2f}x" if peer and result.milliseconds else "-"

    return report.finish("vs PyTorch", ratio)


if __name__ == "__main__":
    sys.exit(main())
