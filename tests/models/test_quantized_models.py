"""Models that real tools have quantised.

A value near a boundary between two codes may fall on either side, and all that follows then differs by as much as
quantising itself changes. So besides the whole model, each layer is checked on the CPU provider's own inputs to it.
"""

import itertools

import numpy as np
import onnx
import onnx.version_converter
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from PIL import Image, ImageDraw, ImageFont

from support import check, cpu_session, is_simulated, kiln_session, partitions, random
from support.parts import (
    assert_layers_close,
    between_layers,
    exact_cpu_session,
    in_parts,
    outputs_by_name,
    strict_session,
)
from support.plans import explain
from support.published import DDDDOCR, MINILM, MINILM_INT8, fetch, fetch_from_wheel, loaded, published
from support.quantized_lstm import with_whole_states


def check_each_layer(model, feeds):
    parts, feeds, expected = in_parts(model, between_layers(model), feeds)
    assert_layers_close(outputs_by_name(strict_session(parts), feeds), with_whole_states(model, expected))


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
    check_quantized(tmp_path, loaded(fetch(*MINILM_INT8)), published("minilm", np.float32), sentence())


CARDS = ["rtx2060", "rtx3060", "rtx4060-laptop", "rtx4070", "rtx4090", "rtx5070", "rtx5090", "h100", "h200"]


@pytest.mark.parametrize("card", CARDS)
def test_published_int8_minilm_takes_at_most_65_launches(card):
    steps = explain(fetch(*MINILM_INT8), dict.fromkeys(sentence(), (32, 128)), kiln_card=card)
    assert 0 < sum(len(step["kernels"]) for step in steps) <= 65


def padded_sentences():
    batch, length = (2, 14) if is_simulated() else (8, 128)
    tokens = random([batch, length], np.int64, low=1000, high=30000)
    tokens[0] = np.pad(sentence()["input_ids"][0], (0, length - 12))
    return {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": np.zeros_like(tokens)}


def test_minilm_from_the_transformer_optimizer_and_then_the_quantizer(tmp_path):
    from onnxruntime.transformers.optimizer import optimize_model

    optimized, quantized = str(tmp_path / "optimized.onnx"), str(tmp_path / "quantized.onnx")
    # Not `published`: a copy that has been through fp16 lacks the constants by which the optimiser knows a layer.
    original = fetch(*MINILM)
    optimize_model(loaded(original), "bert", num_heads=12, hidden_size=384, opt_level=0).save_model_to_file(optimized)
    quantization.quantize_dynamic(optimized, quantized, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    model = onnx.load(quantized)
    operators = [node.op_type for node in model.graph.node]
    fused = {"QEmbedLayerNormalization": 1, "QAttention": 6, "SkipLayerNormalization": 12, "BiasGelu": 6}
    assert {name: operators.count(name) for name in fused} == fused
    check_quantized(tmp_path, model, original, padded_sentences())


def captcha(text):
    """Uneven letters on a noisy ground, with a line through them, scaled as ddddocr does it."""
    picture = Image.fromarray(random([64, 28 * len(text) + 16], np.uint8, low=200, high=256))
    pen, font = ImageDraw.Draw(picture), ImageFont.load_default(42)
    for position, (letter, top) in enumerate(zip(text, random([len(text)], np.int64, low=0, high=12))):
        pen.text((8 + 28 * position, int(top)), letter, fill=40, font=font)
    pen.line([0, 44, picture.width, 22], fill=110)
    return {"input1": np.asarray(picture, np.float32)[None, None] / 255}


def labels_in(logits):
    """CTC's greedy decoding, in which 0 is the blank."""
    return [label for label, _ in itertools.groupby(logits.argmax(-1).ravel()) if label]


def test_ddddocr_reads_what_the_cpu_does():
    model = loaded(fetch_from_wheel(*DDDDOCR))
    session, oracle = kiln_session(model, kiln_specialize="none"), exact_cpu_session(model)
    assert len(partitions(session)) == 1
    for text in ["k7", "3n8a", "x5e2hd"] + ([] if is_simulated() else ["b4y7c2p8f3", "2a3b4c5d6e7f8h9k"]):
        actual, expected = (labels_in(each.run(None, captcha(text))[0]) for each in (session, oracle))
        assert actual == expected and len(expected) == len(text), text


def test_each_layer_of_ddddocr():
    check_each_layer(loaded(fetch_from_wheel(*DDDDOCR)), captcha("3n8a" if is_simulated() else "b4y7c2p8f3"))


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
