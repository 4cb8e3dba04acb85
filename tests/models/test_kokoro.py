"""Kokoro, whose waveform no two implementations give alike, so that it is compared in parts.

It takes the sine of a phase that has been summed over the whole speech, and then feeds its last layers with the phases
of that signal's STFT. Some bins hold only rounding noise, so their phases are anything from -π to π.
"""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import assert_close, is_simulated, kiln_session, partitions, random
from support.parts import (
    assert_layers_close,
    between_layers,
    cut,
    exact_cpu_session,
    exposing,
    in_parts,
    outputs_by_name,
    strict_session,
)
from support.published import KOKORO, KOKORO_INT8, fetch, loaded
from support.quantized_lstm import with_whole_states

pytestmark = [pytest.mark.full] if is_simulated() else []

DURATIONS = "/encoder/Div_output_0"  # in frames, before rounding
PITCH = "/encoder/F0_proj/Conv_output_0"
FEATURES = "/decoder/decoder/decode.3/Div_4_output_0"
SINE_PHASE, SOURCE, STFT, POLAR, LOG_SPECTRUM = (
    f"/decoder/decoder/generator/{node}_output_0"
    for node in ("m_source/l_sin_gen/Transpose_3", "Reshape_3", "STFT", "Concat_3", "conv_post/Conv")
)
# The last cut is before an Exp, which would turn an absolute error into a relative one.
CUTS = [DURATIONS, PITCH, FEATURES, SINE_PHASE, SOURCE, STFT, POLAR, LOG_SPECTRUM]
SAMPLES_IN_FRAME = 600
# Rounding accumulates over a part's layers, and the CPU provider's norm of 11,000 frames alone is 5e-5 from fp64.
TOLERANCE = 1e-4


def speech():
    """Phonemes of "hi", or of "the quick brown fox jumps", in a voice that is made up."""
    fox = [81, 83, 16, 53, 65, 156, 102, 53, 16, 44, 123, 156, 43, 135, 56, 16, 48, 156, 69, 158, 53, 61, 16, 46, 147]
    tokens, speed = ([50, 156, 25], 4) if is_simulated() else ([*fox, 156, 138, 55, 58, 61, 4], 1)
    return {
        "input_ids": np.array([[0, *tokens, 0]]),
        "style": random([1, 256], scale=0.1),
        "speed": np.float32([speed]),
    }


def assert_stft_close(actual, expected):
    """A small bin is a sum that cancels, so its error goes with the largest of its frame."""
    largest = np.abs(expected).max(axis=(2, 3), keepdims=True)
    np.testing.assert_allclose(actual / largest, expected / largest, rtol=0, atol=1e-5)


def test_kokoro_is_one_partition_and_speaks_for_as_long_as_on_the_cpu():
    model = loaded(fetch(*KOKORO))
    session = strict_session(model)
    (actual,), (expected,) = (each.run(None, speech()) for each in (session, exact_cpu_session(model)))
    assert len(partitions(session)) == 1 and actual.shape == expected.shape and np.isfinite(actual).all()


def assert_parts_close(actual, expected):
    assert_stft_close(actual[STFT], expected.pop(STFT))
    for name, theirs in expected.items():
        assert_close(actual[name], theirs, TOLERANCE, name)


def test_each_part_of_kokoro():
    parts, feeds, expected = in_parts(loaded(fetch(*KOKORO)), CUTS, speech())
    assert_parts_close(outputs_by_name(strict_session(parts), feeds), expected)


def test_each_part_of_kokoro_on_kilns_own_inputs():
    """Kiln runs the model uncut, so this also checks the sizes and values that pass from part to part."""
    model = loaded(fetch(*KOKORO))
    actual = outputs_by_name(strict_session(exposing(model, CUTS)), speech())
    parts, given = cut(model, {name: actual[name] for name in CUTS})
    assert_parts_close(actual, outputs_by_name(exact_cpu_session(parts), speech() | given))


def with_tf32_operands(model):
    """For the CPU provider: each product's operands are rounded to 11 bits, by Veltkamp's splitting."""
    rounding = onnx.ModelProto()
    rounding.CopyFrom(model)
    graph = rounding.graph
    graph.initializer.append(numpy_helper.from_array(np.array(2**13 + 1, np.float32), "splitter"))
    for node in graph.node[:]:
        for position in range({"MatMul": 2, "Gemm": 2, "Conv": 2, "ConvTranspose": 2, "LSTM": 3}.get(node.op_type, 0)):
            x, name = node.input[position], f"{node.output[0]}.operand{position}"
            graph.node.append(helper.make_node("Mul", [x, "splitter"], [f"{name}.scaled"]))
            graph.node.append(helper.make_node("Sub", [f"{name}.scaled", x], [f"{name}.excess"]))
            graph.node.append(helper.make_node("Sub", [f"{name}.scaled", f"{name}.excess"], [name]))
            node.input[position] = name
    return rounding


def test_each_part_of_kokoro_in_the_default_precision():
    """A part may move three times as far as TF32's rounding moves it on the CPU: each is one draw of that noise."""
    parts, feeds, expected = in_parts(loaded(fetch(*KOKORO)), CUTS, speech())
    actual = outputs_by_name(kiln_session(parts, kiln_specialize="none"), feeds)
    rounded = outputs_by_name(exact_cpu_session(with_tf32_operands(parts)), feeds)
    assert_stft_close(actual[STFT], expected.pop(STFT))
    for name, theirs in expected.items():
        if noise := np.abs(rounded[name] - theirs).max():
            np.testing.assert_allclose(actual[name], theirs, rtol=0, atol=3 * noise, err_msg=name)
        else:
            assert_close(actual[name], theirs, label=name)


def test_quantized_kokoro_is_one_partition_and_has_the_cpus_durations():
    """Two results that are equally near the unquantised one may be twice as far from each other.

    The CPU provider's own move up to 1.3 times that far when its fp32 weights change in their last bit. Its length
    changes with them, so Kiln's is held to Kiln's durations.
    """
    model = loaded(fetch(*KOKORO_INT8))
    assert len(partitions(kiln_session(model, kiln_specialize="none"))) == 1
    exposed, original = exposing(model, [DURATIONS]), exposing(loaded(fetch(*KOKORO)), [DURATIONS])
    sessions = (kiln_session(exposed, kiln_specialize="none"), exact_cpu_session(exposed), exact_cpu_session(original))
    (waveform, actual), (_, expected), (_, unquantized) = (each.run(None, speech()) for each in sessions)
    assert np.abs(actual - expected).mean() <= 2 * np.abs(expected - unquantized).mean()
    assert np.isfinite(waveform).all() and waveform.size == SAMPLES_IN_FRAME * actual.round().clip(1).sum()


def test_each_layer_of_quantized_kokoro():
    model = loaded(fetch(*KOKORO_INT8))
    parts, feeds, expected = in_parts(model, between_layers(model) + CUTS, speech())
    actual = outputs_by_name(strict_session(parts), feeds)
    assert_stft_close(actual[STFT], expected.pop(STFT))
    assert_layers_close(actual, with_whole_states(model, expected), TOLERANCE)
