"""Models that real tools have quantised.

A value near a boundary between two codes may fall on either side, and all that follows then differs by as much as
quantising itself changes. So besides the whole model, each layer is checked on the CPU provider's own inputs to it.
"""

import numpy as np
import onnx
import onnx.version_converter
import onnxruntime as ort
import pytest
from onnx import helper
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

from support import assert_close, check, cpu_session, kiln_session, partitions, random
from support.graphs import onnx_type
from support.published import fetch, published

MINILM = "Xenova/all-MiniLM-L6-v2"


def exact_cpu_session(model):
    """Without this setting, x86 processors that lack VNNI saturate their sums of products of bytes."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def between_layers(model):
    """What is about to be quantised dynamically, and the codes that other quantisers give."""
    constants = {tensor.name for tensor in model.graph.initializer}
    names = {}
    for node in model.graph.node:
        if node.op_type == "DynamicQuantizeLinear":
            names[node.input[0]] = None
        elif node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")) and node.input[0] not in constants:
            names[node.output[0]] = None
    return [name for name in names if name not in {value.name for value in model.graph.input}]


def check_each_layer(model, feeds):
    names = between_layers(model)
    exposed = onnx.ModelProto.FromString(model.SerializeToString())
    exposed.graph.output.extend(map(helper.make_empty_tensor_value_info, names))
    expected = dict(zip((value.name for value in exposed.graph.output), exact_cpu_session(exposed).run(None, feeds)))
    given = {f"{name}.given": expected[name] for name in names}
    for node in exposed.graph.node:
        node.input[:] = [f"{name}.given" if name in names else name for name in node.input]
    exposed.graph.input.extend(helper.make_tensor_value_info(k, onnx_type(x.dtype), x.shape) for k, x in given.items())
    session = kiln_session(exposed, kiln_precision="strict", kiln_specialize="none")
    for (name, theirs), ours in zip(expected.items(), session.run(None, feeds | given), strict=True):
        if theirs.dtype.kind == "f":
            assert_close(ours, theirs, label=name)
        else:
            steps = np.abs(ours.astype(int) - theirs)
            assert steps.max() <= 1 and steps.sum() <= 2 + steps.size / 1000, name


def check_quantized(folder, quantized, original, feeds):
    session = kiln_session(quantized, kiln_dump_dir=str(folder), kiln_specialize="none")
    assert len(partitions(session)) == 1
    assert any(".s32.s8.s8" in path.read_text() for path in folder.glob("*.ptx"))
    sessions = (session, exact_cpu_session(quantized), cpu_session(original))
    actual, expected, unquantized = (each.run(None, feeds)[0] for each in sessions)
    difference, noise = np.abs(actual - expected), np.abs(expected - unquantized)
    assert difference.mean() <= noise.mean() and difference.max() <= 1.5 * noise.max()
    check_each_layer(quantized, feeds)


def sentence():
    tokens = np.array([[101, 1996, 4248, 2829, 4419, 14523, 2058, 1996, 13971, 3899, 1012, 102]])
    return {"input_ids": tokens, "attention_mask": np.ones_like(tokens), "token_type_ids": np.zeros_like(tokens)}


def test_published_int8_minilm(tmp_path):
    model = onnx.load(fetch(MINILM, "onnx/model_quantized.onnx"))
    check_quantized(tmp_path, model, published("minilm", np.float32), sentence())


@pytest.mark.parametrize("form", [QuantFormat.QDQ, pytest.param(QuantFormat.QOperator, marks=pytest.mark.full)])
def test_minilm_with_weights_of_4_bits(form):
    tool = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    original = onnx.version_converter.convert_version(published("minilm", np.float32), 21)
    quantizer = tool.MatMulNBitsQuantizer(original, block_size=32, is_symmetric=False, quant_format=form)
    quantizer.process()
    assert len(partitions(check(quantizer.model.model, sentence(), tolerance=1e-4, kiln_specialize="none"))) == 1


class Images(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = iter([{"images": random([2, 3, 32, 32], seed=1)}])

    def get_next(self):
        return next(self.batches, None)


def quantize_statically(form, activations, weights, **extra):
    def quantize(source, destination):
        types = {"activation_type": activations, "weight_type": weights}
        quantization.quantize_static(
            source, destination, Images(), form, per_channel=True, extra_options=extra, **types
        )

    return quantize


QUANTIZERS = {
    "qdq": quantize_statically(QuantFormat.QDQ, QuantType.QInt8, QuantType.QInt8),
    "qdq-unsigned": quantize_statically(QuantFormat.QDQ, QuantType.QUInt8, QuantType.QUInt8),
    "operators": quantize_statically(QuantFormat.QOperator, QuantType.QUInt8, QuantType.QInt8),
    "dynamic": lambda *paths: quantization.quantize_dynamic(*paths, weight_type=QuantType.QUInt8),
}


@pytest.mark.parametrize(
    "name", ["qdq", *(pytest.param(name, marks=pytest.mark.full) for name in list(QUANTIZERS)[1:])]
)
def test_resnet_from_onnx_runtimes_quantizer(tmp_path, name):
    original, prepared, quantized = (str(tmp_path / f"{stage}.onnx") for stage in ("original", "prepared", "quantized"))
    onnx.save(published("resnet18", np.float32), original)
    quantization.quant_pre_process(original, prepared, skip_symbolic_shape=True)
    QUANTIZERS[name](prepared, quantized)
    check_quantized(tmp_path, onnx.load(quantized), original, {"images": random([1, 3, 32, 32])})
