"""Single operators at the sizes that real models use, each stated twice: in ONNX and in PyTorch. All are fp16."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from bench.measure import Array

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Operator:
    nodes: str  # In ONNX's text syntax. The output is `y`.
    peer: Callable[..., Any]  # Takes `torch.nn.functional`, the inputs and the weights.
    inputs: dict[str, Shape]
    weights: dict[str, Shape] = field(default_factory=dict)
    flops: int = 0  # Zero if memory bandwidth is the measure.
    tolerance: float = 0.01  # Rounding to fp16 alone moves an output of six standard deviations by 0.002.

    def save(self, path: Path, weights: Mapping[str, Array], output_shape: Shape) -> None:
        import onnx

        inputs = ", ".join(f"float16{list(shape)} {name}" for name, shape in self.inputs.items())
        header = '<ir_version: 10, opset_import: ["": 20]>'
        model = onnx.parser.parse_model(f"{header} g ({inputs}) => (float16{list(output_shape)} y) {{ {self.nodes} }}")
        model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
        onnx.save(model, path)


def matmul(m: int, n: int, k: int) -> Operator:
    nodes = "transposed = Transpose(w)  y = MatMul(x, transposed)"  # ONNX Runtime folds the transpose.
    return Operator(nodes, lambda f, x, w: f.linear(x, w), {"x": (m, k)}, {"w": (n, k)}, 2 * m * n * k)


def convolution(
    batch: int, height: int, width: int, channels: int, filters: int, size: int, stride: int = 1, groups: int = 1
) -> Operator:
    """Channels are last in the input and the output, as they are between the layers of a network."""
    pad = size // 2
    nodes = f"""
        planar = Transpose<perm=[0,3,1,2]>(x)
        convolved = Conv<strides={[stride] * 2}, pads={[pad] * 4}, group={groups}>(planar, w)
        y = Transpose<perm=[0,2,3,1]>(convolved)"""
    weight = (filters, channels // groups, size, size)
    pixels = batch * math.ceil(height / stride) * math.ceil(width / stride)
    return Operator(
        nodes,
        lambda f, x, w: f.conv2d(x.permute(0, 3, 1, 2), w, None, stride, pad, 1, groups).permute(0, 2, 3, 1),
        {"x": (batch, height, width, channels)},
        {"w": weight},
        flops=2 * pixels * math.prod(weight) if groups == 1 else 0,
        tolerance=0.01 if groups == 1 else 0.02,  # A few taps give channels of very different scales.
    )


def depthwise(batch: int, side: int, channels: int, size: int, stride: int = 1) -> Operator:
    return convolution(batch, side, side, channels, channels, size, stride, groups=channels)


def _attend_with(backend: str, functional: Any, query: Any, key: Any, value: Any) -> Any:
    from torch.nn.attention import SDPBackend, sdpa_kernel

    # Neither cuDNN nor FlashAttention takes the reference's fp32.
    allowed = [backend] if query.is_cuda and query.element_size() == 2 else ["EFFICIENT_ATTENTION", "MATH"]
    with sdpa_kernel([getattr(SDPBackend, name) for name in allowed]):
        return functional.scaled_dot_product_attention(query, key, value)


def attention(batch: int, heads: int, length: int, head_size: int, backend: str = "CUDNN_ATTENTION") -> Operator:
    nodes = f"""
        keys = Transpose<perm=[0,1,3,2]>(k)
        scores = MatMul(q, keys)
        wide_scale = Constant<value=float {{{head_size**-0.5}}}>()
        scale = Cast<to=10>(wide_scale)
        scaled = Mul(scores, scale)
        probabilities = Softmax<axis=-1>(scaled)
        y = MatMul(probabilities, v)"""
    return Operator(
        nodes,
        partial(_attend_with, backend),
        dict.fromkeys("qkv", (batch, heads, length, head_size)),
        flops=4 * batch * heads * length * length * head_size,
        tolerance=0.03,  # Where one key dominates, an output is tens of times the RMS.
    )


def softmax(rows: int, columns: int) -> Operator:
    # The largest probabilities are a hundred times the RMS.
    return Operator("y = Softmax<axis=-1>(x)", lambda f, x: f.softmax(x, -1), {"x": (rows, columns)}, tolerance=0.1)


def layer_norm(rows: int, columns: int) -> Operator:
    return Operator(
        "y = LayerNormalization(x, scale, bias)",
        lambda f, x, scale, bias: f.layer_norm(x, (columns,), scale, bias),
        {"x": (rows, columns)},
        dict.fromkeys(("scale", "bias"), (columns,)),
    )


def relu(count: int) -> Operator:
    return Operator("y = Relu(x)", lambda f, x: f.relu(x), {"x": (count,)})


def _named(make: Callable[..., Operator], *sizes: Shape) -> dict[str, Operator]:
    return {f"{make.__name__.replace('_', '-')}-{'x'.join(map(str, size))}": make(*size) for size in sizes}


OPERATORS = {
    # The small one shows the fixed cost of a call, which every time includes.
    **_named(relu, (256,), (2**25,)),
    **_named(matmul, (4096, 4096, 4096), (4096, 2304, 768), (4096, 768, 3072), (1500, 2048, 512), (197, 3072, 768)),
    **_named(matmul, (128, 2304, 768), (128, 768, 3072), (128, 384, 1536), (1, 8192, 2048)),
    **_named(convolution, (32, 224, 224, 3, 64, 7, 2), (32, 56, 56, 64, 64, 3), (32, 56, 56, 64, 256, 1)),
    **_named(convolution, (32, 14, 14, 256, 256, 3), (1, 14, 14, 256, 256, 3), (1, 7, 7, 512, 512, 3)),
    **_named(convolution, (1, 720, 1280, 64, 64, 3), (1, 128, 128, 512, 512, 3), (1, 512, 512, 128, 128, 3)),
    **_named(depthwise, (1, 112, 96, 3, 2), (1, 14, 672, 5), (32, 56, 144, 3)),
    **_named(attention, (4, 16, 4096, 128), (8, 12, 512, 64), (1, 8, 1500, 64), (1, 12, 197, 64), (1, 12, 128, 32)),
    "attention-4x16x4096x128-flash": attention(4, 16, 4096, 128, "FLASH_ATTENTION"),  # Its peer is FlashAttention-2.
    **_named(softmax, (32768, 1024), (64, 32000)),
    **_named(layer_norm, (4096, 768), (8192, 4096)),
}
