"""Quantises the linear layers of a benchmark model alike in PyTorch and in its ONNX file."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from bench import zoo
from bench.measure import Array

_CALIBRATION_LENGTH = 128


@dataclass(frozen=True)
class Format:
    """Symmetric, with one scale for a layer's input and one for each of its outputs, as Model Optimizer makes them."""

    dtype: torch.dtype
    onnx_type: int
    largest: float

    def scale_for(self, magnitude: Tensor) -> Tensor:
        return (magnitude / self.largest).half().clamp(min=2**-24)

    def codes(self, x: Tensor, scale: Tensor) -> Tensor:
        ratio = x.float() / scale.float()
        if self.dtype.is_floating_point:
            return ratio.clamp(-self.largest, self.largest).to(self.dtype)
        return ratio.round().clamp(-self.largest - 1, self.largest).to(self.dtype)

    def weights(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        scales = self.scale_for(weight.float().abs().amax(1, keepdim=True))
        return self.codes(weight, scales), scales

    def tensor(self, name: str, codes: Tensor) -> onnx.TensorProto:
        return helper.make_tensor(name, self.onnx_type, codes.shape, as_bytes(codes).tobytes(), raw=True)


FORMATS = {
    "int8": Format(torch.int8, onnx.TensorProto.INT8, 127),
    "fp8": Format(torch.float8_e4m3fn, onnx.TensorProto.FLOAT8E4M3FN, 448),
}


def as_bytes(codes: Tensor) -> Array:
    return codes.contiguous().view(torch.uint8).cpu().numpy()


def _linear_layers(model: nn.Module) -> list[nn.Linear]:
    return [layer for layer in model.modules() if isinstance(layer, nn.Linear)]


@torch.no_grad()
def _calibrated(name: str, form: Format) -> tuple[nn.Module, dict[nn.Module, Tensor]]:
    """The model in fp32, and each layer's input scale. A seeded sample on the CPU gives every process the same."""
    model = zoo.build(name).float()
    scales: dict[nn.Module, Tensor] = {}

    def observe(layer: nn.Module, inputs: tuple[Tensor]) -> None:
        scales[layer] = form.scale_for(inputs[0].abs().max())

    hooks = [layer.register_forward_pre_hook(observe) for layer in _linear_layers(model)]
    torch.manual_seed(1)
    model(zoo.ENTRIES[name].sample((1, _CALIBRATION_LENGTH)))
    for hook in hooks:
        hook.remove()
    return model, scales


@torch.no_grad()
def build(name: str, form: Format) -> nn.Module:
    """The reference: fp32 arithmetic on what the codes stand for."""
    model, input_scales = _calibrated(name, form)

    def round_input(layer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        scale = input_scales[layer].to(inputs[0].device)
        return form.codes(inputs[0], scale).float() * scale.float()

    for layer in _linear_layers(model):
        codes, scales = form.weights(layer.weight)
        layer.weight.copy_(codes.float() * scales.float())
        layer.register_forward_pre_hook(round_input)
    return model


def _identity(matrix: Array) -> bytes:
    return hashlib.sha256(matrix.astype(np.float16).tobytes()).digest()


@torch.no_grad()
def rewrite(name: str, form: Format, source: Path, destination: Path) -> None:
    """Puts QuantizeLinear and DequantizeLinear around each layer's MatMul in the exported file."""
    model, input_scales = _calibrated(name, form)
    layers = {_identity(layer.weight.T.numpy()): layer for layer in _linear_layers(model)}
    file = onnx.load(source)
    initializers = {tensor.name: tensor for tensor in file.graph.initializer}
    added = [form.tensor("zero_point", torch.zeros([]).to(form.dtype).reshape(1))]
    nodes = []
    for node in file.graph.node:
        if node.op_type == "MatMul" and node.input[1] in initializers:
            x, w = node.input
            layer = layers.pop(_identity(numpy_helper.to_array(initializers.pop(w))))
            codes, scales = form.weights(layer.weight)
            added += [
                form.tensor(f"{w}.codes", codes.T),
                numpy_helper.from_array(scales[:, 0].numpy(), f"{w}.scales"),
                numpy_helper.from_array(input_scales[layer].numpy(), f"{w}.x_scale"),
            ]
            nodes += [
                helper.make_node("QuantizeLinear", [x, f"{w}.x_scale", "zero_point"], [f"{w}.x_codes"]),
                helper.make_node("DequantizeLinear", [f"{w}.x_codes", f"{w}.x_scale", "zero_point"], [f"{w}.x"]),
                helper.make_node("DequantizeLinear", [f"{w}.codes", f"{w}.scales"], [w], axis=1),
            ]
            node.input[0] = f"{w}.x"
        nodes.append(node)
    if layers:
        raise ValueError(f"{len(layers)} linear layers have no MatMul in {source}")
    graph = helper.make_graph(nodes, name, file.graph.input, file.graph.output, [*initializers.values(), *added])
    onnx.save(helper.make_model(graph, opset_imports=file.opset_import, ir_version=file.ir_version), destination)


def save_product(path: Path, form: Format, rows: int, weights: Tensor, scales: tuple[float, float]) -> None:
    """A model whose input x is codes already, as that of a layer is inside a network."""
    columns, depth = weights.shape
    nodes = [
        helper.make_node("DequantizeLinear", ["x", "x_scale"], ["wide_x"]),
        helper.make_node("DequantizeLinear", ["w", "w_scale"], ["wide_w"]),
        helper.make_node("MatMul", ["wide_x", "wide_w"], ["y"]),
    ]
    constants = [numpy_helper.from_array(np.array(s, np.float16), f"{side}_scale") for side, s in zip("xw", scales)]
    graph = helper.make_graph(
        nodes,
        "product",
        [helper.make_tensor_value_info("x", form.onnx_type, [rows, depth])],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, [rows, columns])],
        [form.tensor("w", weights.T), *constants],
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10), path)
