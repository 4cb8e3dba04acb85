"""Compares a model part by part, for those in which a rounding in one layer changes all that follows."""

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from .compare import assert_close
from .graphs import onnx_type
from .sessions import kiln_session


def exact_cpu_session(model):
    """Without this setting, x86 processors that lack VNNI saturate their sums of products of bytes."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def strict_session(model):
    return kiln_session(model, kiln_precision="strict", kiln_specialize="none")


def outputs_by_name(session, feeds):
    return dict(zip((value.name for value in session.get_outputs()), session.run(None, feeds), strict=True))


def exposing(model, names):
    """A copy that also returns these tensors."""
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    return exposed


def cut(model, tensors):
    """A copy that returns these tensors while their readers get the given values instead, and the feeds for that."""
    parts = exposing(model, tensors)
    for node in parts.graph.node:
        node.input[:] = [f"{name}.given" if name in tensors else name for name in node.input]
    given = {f"{name}.given": values for name, values in tensors.items()}
    parts.graph.input.extend(helper.make_tensor_value_info(k, onnx_type(x.dtype), x.shape) for k, x in given.items())
    return parts, given


def in_parts(model, names, feeds):
    """The model cut at these tensors, feeds that give each part the CPU provider's inputs, and what it should give."""
    names = list(dict.fromkeys(names))
    expected = outputs_by_name(exact_cpu_session(exposing(model, names)), feeds)
    parts, given = cut(model, {name: expected[name] for name in names})
    return parts, feeds | given, expected


def between_layers(model):
    """What is about to be quantised dynamically, the codes that other quantisers give, and quantised LSTMs' results."""
    constants = {tensor.name for tensor in model.graph.initializer}
    names = []
    for node in model.graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            names.append(node.input[0])
        elif node.op_type == "DynamicQuantizeLSTM":
            names += [node.input[0], node.output[0]]
        elif node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")) and node.input[0] not in constants:
            names.append(node.output[0])
    return [name for name in names if name not in {value.name for value in model.graph.input}]


def assert_layers_close(actual, expected, tolerance=None):
    """A few codes may fall on the other side of a boundary."""
    for name, theirs in expected.items():
        if theirs.dtype.kind == "f":
            assert_close(actual[name], theirs, tolerance, name)
        else:
            steps = np.abs(actual[name].astype(int) - theirs)
            assert steps.max() <= 1 and steps.sum() <= 2 + steps.size / 1000, name
