"""Conversions to and from the types of 8 and 4 bits, over every value."""

import ml_dtypes as ml
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support import Graph, kiln_session, random, run, single_node
from support.graphs import onnx_type

FP8 = [ml.float8_e4m3fn, ml.float8_e4m3fnuz, ml.float8_e5m2, ml.float8_e5m2fnuz]
NIBBLES = [ml.float4_e2m1fn, ml.int4, ml.uint4]
OLD_AND_NEW = [{"nv_target_sm": "sm75"}, {}]

pytestmark = pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")


def every_value(dtype):
    return np.arange(16 if dtype in NIBBLES else 256, dtype=np.uint8).view(dtype)


def around_every_boundary(dtype):
    """Each value, each midpoint, the floats next to those, and every fp16."""
    values = every_value(dtype).astype(np.float64)
    values = np.unique(values[np.isfinite(values)])
    beyond = values[-1] + (values[-1] - values[-2]) / 2
    with np.errstate(over="ignore"):
        points = np.concatenate([values, (values[1:] + values[:-1]) / 2, [beyond, -beyond, 1e38, 1e-44]])
        points = points.astype(np.float32)
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16).astype(np.float32)
    return np.concatenate([points, np.nextafter(points, np.inf), np.nextafter(points, -np.inf), halves])


def convert(x, dtype, options=None, shape=None, **attributes):
    g = Graph(24)
    y = g.Cast(g.input("x", x.dtype, shape or x.shape), to=onnx_type(dtype), **attributes)
    return run(kiln_session(g.model(y), **options or {}), {"x": x})[0]


def assert_same(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual)[actual == 0], np.signbit(expected)[expected == 0])


@pytest.mark.parametrize("options", OLD_AND_NEW, ids=str)
@pytest.mark.parametrize("dtype", [*FP8, ml.float8_e8m0fnu, *NIBBLES])
def test_widening(dtype, options):
    x = every_value(dtype)
    assert_same(convert(x, np.float32, options), x.astype(np.float32))
    assert_same(convert(x[1:], np.float32, options, shape=["n"]), x[1:].astype(np.float32))


@pytest.mark.parametrize("options", OLD_AND_NEW, ids=str)
@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", FP8)
def test_narrowing_to_fp8(dtype, saturate, options):
    x = around_every_boundary(dtype)
    largest = float(ml.finfo(dtype).max)
    with np.errstate(invalid="ignore", over="ignore"):
        expected = (np.clip(x, -largest, largest) if saturate else x).astype(dtype)
    assert_same(convert(x, dtype, options, saturate=saturate), expected)
    g = Graph(24)
    codes = g.Cast(g.input("x", x.dtype, x.shape), to=onnx_type(dtype), saturate=saturate)
    session = kiln_session(g.model(g.Cast(codes, to=onnx_type(x.dtype))), optimize=False, **options)
    assert_same(session.run(None, {"x": x})[0], expected.astype(x.dtype))


@pytest.mark.parametrize("length", [-1, -2, 1024])
def test_narrowing_to_fp4(length):
    x = around_every_boundary(ml.float4_e2m1fn)[:length]
    assert_same(convert(x, ml.float4_e2m1fn), np.where(np.isnan(x), 6, x).astype(ml.float4_e2m1fn))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("mode", ["up", "down", "nearest"])
def test_narrowing_to_e8m0(mode, saturate):
    x = np.abs(around_every_boundary(ml.float8_e8m0fnu))
    fraction, exponent = np.frexp(np.maximum(x.astype(np.float64), 2.0**-127))
    power = np.ldexp(1.0, exponent - 1 + {"up": fraction > 0.5, "down": 0, "nearest": fraction >= 0.75}[mode])
    overflows = np.isinf(x) | (power > 2.0**127)
    expected = np.where(np.isnan(x), np.nan, np.where(overflows, 2.0**127 if saturate else np.nan, power))
    expected = np.where(np.isnan(expected), 255, np.log2(expected) + 127).astype(np.uint8).view(ml.float8_e8m0fnu)
    assert_same(convert(x, ml.float8_e8m0fnu, saturate=saturate, round_mode=mode), expected)


def test_a_double_is_rounded_once():
    x = np.array([1.0625 + 1e-12, 1.1875 - 1e-12, -1e300])
    np.testing.assert_array_equal(convert(x, ml.float8_e4m3fn).astype(np.float32), [1.125, 1.125, -448])


@pytest.mark.parametrize("dtype", [ml.int4, ml.uint4])
def test_integers_wrap_to_four_bits(dtype):
    x = np.arange(-128, 127, dtype=np.int8)
    assert_same(convert(x, dtype), x.astype(dtype))


@pytest.mark.parametrize("dtype", [*FP8, ml.float8_e8m0fnu, *NIBBLES])
def test_the_host_folds_small_constants_alike(dtype):
    g = Graph(24)
    parts = every_value(dtype).reshape(-1, 16)
    wide = [g.Cast(part, to=onnx_type(np.float32)) for part in parts]
    again = [g.Cast(g.Cast(x, to=onnx_type(dtype), saturate=0), to=onnx_type(np.float32)) for x in wide]
    for actual in kiln_session(g.model(g.Concat(*wide, axis=0), g.Concat(*again, axis=0)), optimize=False).run(
        None, {}
    ):
        assert_same(actual, parts.ravel().astype(np.float32))


@pytest.mark.parametrize("shape", [[3, 5, 7], [2, 16, 32]], ids=str)
@pytest.mark.parametrize("dtype", [ml.int4, ml.float4_e2m1fn, ml.float8_e5m2])
def test_moving_elements(dtype, shape):
    x = random(shape, np.uint8, high=len(every_value(dtype))).view(dtype)
    g = Graph(24)
    model = g.model(g.Transpose(g.input("x", dtype, shape), perm=[2, 0, 1]))
    assert_same(run(kiln_session(model), {"x": x})[0], x.transpose(2, 0, 1))


SPREADS = [([], {}), ([7], {"axis": -2}), ([3, 3, 6], {"block_size": 3}), ([3, 7, 2], {"axis": 2, "block_size": 4})]


@pytest.mark.parametrize(("shape", "attributes"), SPREADS, ids=str)
@pytest.mark.parametrize("dtype", [*FP8, *NIBBLES])
def test_quantize_and_dequantize(dtype, shape, attributes):
    """The scales are small enough for some values to saturate."""
    is_integer = dtype in (ml.int4, ml.uint4)
    scales = random(shape, low=1, high=2) / np.float32(8 if is_integer else ml.finfo(dtype).max)
    zeros = random(shape, np.uint8, high=16).view(dtype) if is_integer else np.zeros(shape, dtype)
    x = random([3, 7, 6])
    for op_type in ("QuantizeLinear", "DequantizeLinear"):
        model, feeds = single_node(op_type, x, np.asarray(scales), zeros, opset=24, constants=[2], **attributes)
        x = ReferenceEvaluator(model).run(None, feeds)[0]
        assert_same(run(kiln_session(model), feeds)[0], x)


@pytest.mark.parametrize("dtype", FP8)
def test_quantize_without_saturating(dtype):
    x = np.array([1, -1e6, 1e6, np.inf], np.float32)
    model, feeds = single_node("QuantizeLinear", x, np.float32(0.5), np.zeros([], dtype), constants=[2], saturate=0)
    with np.errstate(over="ignore"):
        assert_same(run(kiln_session(model), feeds)[0], (2 * x).astype(dtype))


@pytest.mark.parametrize(
    ("scales", "zeros", "block_size", "message"),
    [
        ([4, 3], [4, 3], 16, r"has shape \[4, 3\], and must have \[4, 4\]"),
        ([4, 4], [4, 2], 16, r"has shape \[4, 2\], and must have \[4, 4\]"),
        ([16], [16], 16, r"has shape \[16\], and must have \[4, 4\]"),
        ([4, 4], [4, 4], 0, r"\[4, 4\] does not broadcast to \[64\]"),
    ],
)
def test_parameters_that_contradict_the_blocks_fail_at_load(scales, zeros, block_size, message):
    g = Graph()
    operands = np.ones([4, 64], ml.int4), np.ones(scales, np.float32), np.zeros(zeros, ml.int4)
    weights = g.DequantizeLinear(*operands, block_size=block_size, name="culprit")
    with pytest.raises(Exception, match=f"DequantizeLinear 'culprit': .*{message}"):
        kiln_session(g.model(g.MatMul(g.input("x", np.float32, ["n", 4]), weights)))
