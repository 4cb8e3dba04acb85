"""Products of two quantised operands, on the tensor cores for their type."""

import itertools

import ml_dtypes as ml
import numpy as np
import pytest
from references import conv

from support import Graph, check, is_simulated, kiln_session, random, run, run_python
from support.plans import check_plan, kernels, steps

FP8 = ml.float8_e4m3fn
# Hardware adds up FP8 products with about 14 bits.
FP8_TOLERANCE = 1e-5 if is_simulated() else 2e-3


def codes(shape, dtype, seed=0):
    if np.issubdtype(dtype, np.integer):
        return random(shape, dtype, low=np.iinfo(dtype).min, high=np.iinfo(dtype).max + 1, seed=seed)
    return np.clip(random(shape, seed=seed, scale=40), -448, 448).astype(dtype)


def dequantized(x, scale, zero=0, axis=0):
    spread = [-1 if i == axis else 1 for i in range(x.ndim)]
    wide = [np.asarray(p).astype(np.float64).reshape(spread) for p in (scale, zero)]
    return (x.astype(np.float64) - wide[1]) * wide[0]


def instructions(folder):
    return "".join(path.read_text() for path in folder.glob("*.ptx"))


def check_matmul(folder, shape, a_type, b_type, a_zero=None, asymmetric=False, dynamic=False, **options):
    rows, columns, depth = shape
    b, scales, bias = codes([depth, columns], b_type), random([columns], low=0.01, high=0.02), random([columns])
    zeros = codes([columns], b_type) if asymmetric else np.zeros(columns, b_type)
    zero = np.array(a_zero or 0, a_type)
    g = Graph()
    x = g.DequantizeLinear(g.input("a", a_type, ["n" if dynamic else rows, depth]), 0.03, zero)
    model = g.model(g.Add(g.MatMul(x, g.DequantizeLinear(b, scales, zeros, axis=1)), bias))
    check_plan(
        folder,
        model,
        {"a": codes([rows, depth], a_type, seed=1)},
        reference=lambda a: dequantized(a, np.float32(0.03), zero) @ dequantized(b, scales, zeros, 1) + bias,
        specialize=not dynamic,
        kiln_precision="tf32",
        optimize=False,
        **options,
    )


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("a_type", "b_type", "a_zero", "asymmetric"),
    [(np.int8, np.int8, 0, False), (np.uint8, np.int8, 77, False), (np.uint8, np.uint8, 3, True)],
)
def test_int8_matmul(tmp_path, target_sm, a_type, b_type, a_zero, asymmetric, dynamic):
    check_matmul(tmp_path, (70, 72, 300), a_type, b_type, a_zero, asymmetric, dynamic, nv_target_sm=target_sm)
    assert ".s32.s8.s8" in instructions(tmp_path)


@pytest.mark.parametrize("shape", [(1, 40, 64), (2, 5, 33), (9, 1, 16), (5, 7, 2), (33, 17, 1)], ids=str)
@pytest.mark.parametrize("dtype", [np.uint8, FP8])
def test_thin_products(tmp_path, shape, dtype):
    is_integer = dtype == np.uint8
    check_matmul(tmp_path, shape, dtype, dtype, 9 * is_integer, is_integer, tolerance=None if is_integer else "tf32")


@pytest.mark.parametrize("batch", [0, 1, 3])
def test_both_operands_are_computed(tmp_path, batch):
    g = Graph()
    a = g.DequantizeLinear(g.input("a", np.uint8, ["n", 2, "m", 40]), 0.03, np.uint8(7))
    b = g.DequantizeLinear(g.input("b", np.int8, ["n", 1, "k", 40]), 0.02, np.int8(-5))
    model = g.model(g.MatMul(a, g.Transpose(b, perm=[0, 1, 3, 2])))
    feeds = {"a": codes([batch, 2, 19, 40], np.uint8), "b": codes([batch, 1, 21, 40], np.int8)}

    def reference(a, b):
        return dequantized(a, np.float32(0.03), 7) @ dequantized(b, np.float32(0.02), -5).swapaxes(2, 3)

    check(model, feeds, reference=reference, optimize=False, kiln_dump_dir=str(tmp_path), kiln_specialize="none")
    assert ".s32.s8.s8" in instructions(tmp_path)


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("device", "instruction"),
    [
        ({"KILN_SIMULATE": "sm_75", "KILN_SIM_NAME": "NVIDIA GeForce GTX 1660"}, "dp4a"),
        ({"KILN_SIMULATE": "sm_89", "KILN_SIM_DRIVER_VERSION": "12.2"}, ".f32.f16.f16"),
    ],
    ids=["no tensor cores", "a driver without FP8"],
)
def test_what_the_machine_lacks_is_done_without(tmp_path, device, instruction):
    calls = [
        f"t.check_matmul(Path({str(tmp_path)!r}), (40, 24, 96), {t}, {t}, tolerance='tf32')"
        for t in ("t.np.int8", "t.FP8")
    ]
    run_python("; ".join(["import test_quantized_products as t", "from pathlib import Path", *calls]), **device)
    assert instruction in instructions(tmp_path) and ".e4m3" not in instructions(tmp_path)


def test_a_depth_that_would_overflow_integer_sums_is_left_to_floats():
    g = Graph()
    a, b = (g.DequantizeLinear(g.input(name, np.uint8, [3, 40000]), 1.0) for name in "ab")
    full = np.full([3, 40000], 255, np.uint8)
    model, feeds = g.model(g.Gemm(a, b, transB=1)), {"a": full, "b": full}
    check(model, feeds, reference=lambda a, b: a.astype(np.float64) @ b.T, optimize=False, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, FP8])
@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_the_tuner_accepts_tactics_that_quantize_their_results(tmp_path, dtype, precision):
    w, x = codes([512, 64], dtype), codes([48, 512], dtype)
    g = Graph()
    y = g.MatMul(g.DequantizeLinear(g.input("x", dtype, x.shape), 0.03), g.DequantizeLinear(w, 0.01))
    exact = dequantized(x, np.float32(0.03)) @ dequantized(w, np.float32(0.01))
    step, zero = np.float32(np.abs(exact).max() / 127), 128 * (dtype == np.uint8)
    model = g.model(g.QuantizeLinear(y, step, np.array(zero, dtype)))
    session = kiln_session(model, kiln_dump_dir=str(tmp_path), kiln_specialize="eager", kiln_precision=precision)
    actual = (run(session, {"x": x})[0].astype(np.float32) - zero) * step
    np.testing.assert_allclose(actual, exact, atol=0.6 * step, rtol=0.07 * (dtype == FP8))
    table = next(tmp_path.glob("*tuning.txt")).read_text()
    assert table.count(" us ") > 1 and "refused" not in table, table


TACTICS = [
    pytest.param("mma", "sm89", marks=pytest.mark.needs_sm(89)),
    pytest.param("mma split=2", "sm89", marks=pytest.mark.needs_sm(89)),
    pytest.param("mma warps=2x1x4", "sm89", marks=pytest.mark.needs_sm(89)),
    pytest.param("wgmma split=1", "sm90", marks=pytest.mark.needs_sm(90)),
    pytest.param("wgmma split=2", "sm90", marks=pytest.mark.needs_sm(90)),
]


@pytest.mark.parametrize(("tactic", "sm"), TACTICS)
@pytest.mark.parametrize(("dtype", "name"), [(np.int8, "s8"), (FP8, "e4m3"), (ml.float8_e5m2, "e5m2")])
def test_each_kernel_multiplies_bytes(tmp_path, dtype, name, tactic, sm):
    tolerance = None if dtype == np.int8 else FP8_TOLERANCE
    check_matmul(tmp_path, (100, 96, 1024), dtype, dtype, tactic=tactic, nv_target_sm=sm, tolerance=tolerance)
    assert f".{name}.{name}" in instructions(tmp_path)
    assert kernels(tmp_path) == ["matmul"]


def check_conv(folder, shape, filters, dtype, x_zero=0, asymmetric=False, dynamic=False, window=None, **options):
    attributes = {key: options.pop(key) for key in ("pads", "strides", "dilations", "group") if key in options}
    w_type = np.int8 if dtype == np.uint8 and not asymmetric else dtype
    w = codes([filters, shape[1] // attributes.get("group", 1), *(window or [3] * (len(shape) - 2))], w_type)
    scales, zero = random([filters], low=0.01, high=0.02), np.array(x_zero, dtype)
    zeros = codes([filters], w_type) if asymmetric else np.zeros(filters, w_type)
    g = Graph()
    x = g.input("x", dtype, [None, shape[1], *[None] * (len(shape) - 2)] if dynamic else shape)
    y = g.Conv(g.DequantizeLinear(x, 0.03, zero), g.DequantizeLinear(w, scales, zeros, axis=0), **attributes)
    check_plan(
        folder,
        g.model(y),
        {"x": codes(shape, dtype, seed=1)},
        reference=lambda x: conv(dequantized(x, np.float32(0.03), zero), dequantized(w, scales, zeros), **attributes),
        specialize=not dynamic,
        kiln_precision="tf32",
        optimize=False,
        **options,
    )


CONVOLUTIONS = [
    ([2, 32, 9, 7], 24, {"pads": [1] * 4}),
    ([1, 3, 20, 18], 16, {"pads": [3] * 4, "strides": [2, 2], "window": [7, 7]}),
    ([2, 24, 6, 5], 20, {"window": [1, 1]}),
    ([1, 12, 2, 9], 12, {"pads": [2, 0, 3, 1], "dilations": [2, 1], "strides": [1, 2], "group": 2}),
    ([1, 16, 7, 7], 16, {"pads": [1] * 4, "group": 16}),
    ([2, 16, 30], 8, {"pads": [4, 0]}),
]


@pytest.mark.parametrize(("shape", "filters", "attributes"), CONVOLUTIONS, ids=str)
@pytest.mark.parametrize(("asymmetric", "dynamic"), list(itertools.product([False, True], repeat=2)))
def test_int8_convolution_pads_with_the_zero_point(tmp_path, shape, filters, attributes, asymmetric, dynamic):
    check_conv(tmp_path, shape, filters, np.uint8, 45, asymmetric, dynamic, **attributes)
    assert ".s32.s8.s8" in instructions(tmp_path) or attributes.get("group") == shape[1]


@pytest.mark.parametrize(
    ("tactic", "sm"), [TACTICS[0], TACTICS[3], pytest.param("halo", "sm90", marks=TACTICS[3].marks)]
)
@pytest.mark.parametrize(("dtype", "name"), [(np.int8, "s8"), (FP8, "e4m3")])
def test_each_kernel_convolves_bytes(tmp_path, dtype, name, tactic, sm):
    zero, tolerance = (-128, None) if dtype == np.int8 else (0, FP8_TOLERANCE)
    options = {"tactic": tactic, "nv_target_sm": sm, "tolerance": tolerance}
    check_conv(tmp_path, [1, 128, 16, 16], 32, dtype, zero, pads=[1] * 4, **options)
    assert f".{name}.{name}" in instructions(tmp_path)


@pytest.mark.parametrize("tactic", ["", "depth=32", "warps=2x1x4", "tile=128x128"])
@pytest.mark.parametrize("sm", ["sm75", pytest.param("sm86", marks=pytest.mark.needs_sm(86))])
def test_fp8_filters_stay_packed_where_the_gpu_lacks_the_type(tmp_path, sm, tactic):
    check_conv(tmp_path, [2, 48, 9, 7], 40, FP8, pads=[1] * 4, nv_target_sm=sm, tactic=tactic)
    assert ".f32.f16.f16" in instructions(tmp_path)
    assert "e4m3[40, 48, 3, 3] strides [432, 1, 144, 48] = weight" in next(tmp_path.glob("*hoist*")).read_text()


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("b_type", [FP8, ml.float8_e5m2, np.int8])
def test_weights_stay_packed_where_the_gpu_lacks_fp8(tmp_path, b_type, dynamic):
    check_matmul(tmp_path, (70, 72, 304), FP8, b_type, dynamic=dynamic, nv_target_sm="sm75")
    assert ".f32.f16.f16" in instructions(tmp_path) and "ld.shared.u16" in instructions(tmp_path)


@pytest.mark.parametrize("dtype", [np.int8, FP8, ml.float8_e5m2])
def test_filters_alone_are_quantized(tmp_path, dtype):
    w, scales = codes([24, 16, 3, 3], dtype), random([24], np.float16, low=0.01, high=0.02)
    g = Graph()
    model = g.model(g.Conv(g.input("x", np.float16, [1, 16, 9, 9]), g.DequantizeLinear(w, scales, axis=0)))
    feeds, expected = {"x": random([1, 16, 9, 9], np.float16)}, lambda x: conv(x, dequantized(w, scales))
    check_plan(tmp_path, model, feeds, reference=expected, nv_target_sm="sm75")
    assert "f16[24, 16, 3, 3]" not in next(tmp_path.glob("*hoist*")).read_text()


@pytest.mark.needs_sm(90)
def test_an_image_of_one_pixel_is_copied_with_whole_strides(tmp_path):
    check_conv(tmp_path, [3, 128, 1, 1], 16, np.int8, pads=[1] * 4, tactic="wgmma")


@pytest.mark.parametrize("zero", [0, 31])
def test_transposed_convolution(tmp_path, zero):
    g = Graph()
    x = g.DequantizeLinear(g.input("x", np.int8, [1, 16, 5, 6]), 0.03, np.int8(zero))
    w = g.DequantizeLinear(codes([16, 8, 3, 3], np.int8), 0.01, np.int8(-zero))
    model = g.model(g.ConvTranspose(x, w, strides=[2, 2]))
    check_plan(tmp_path, model, {"x": codes([1, 16, 5, 6], np.int8)}, optimize=False)
    assert ".s32.s8.s8" in instructions(tmp_path)


def fake_quantize(g, x, scale, dtype):
    zero = np.zeros([], dtype)
    return g.DequantizeLinear(g.QuantizeLinear(x, scale, zero), scale, zero)


@pytest.mark.parametrize("dtype", [np.int8, FP8])
def test_quantizing_is_fused_and_siblings_are_merged(tmp_path, dtype, target_sm):
    """The scales are powers of two and the values small integers, so that no rounding is in doubt."""
    weights = [random([64, 64], np.int8, low=-2, high=3, seed=seed).astype(np.float32) for seed in range(4)]
    scales = [np.float32(scale) for scale in (1, 0.5, 0.25, 0.5)]
    bias = random([64], np.int8).astype(np.float32)
    g = Graph()

    def linear(x, scale, number):
        w = fake_quantize(g, weights[number], scales[number], dtype)
        return g.MatMul(fake_quantize(g, x, np.float32(scale), dtype), w)

    hidden = g.Relu(linear(g.Neg(g.input("x", np.float32, [40, 64])), 1, 0))
    q, k, v = g.Add(linear(hidden, 2, 1), bias), linear(hidden, 2, 2), g.Add(bias, linear(hidden, 2, 3))
    model = g.model(g.Concat(q, k, v, axis=0))

    def reference(x):
        ratio = np.maximum(-x @ weights[0], 0) / 2
        hidden = 2 * (np.rint(ratio) if dtype == np.int8 else ratio.astype(dtype).astype(np.float64))
        return np.concatenate([hidden @ weights[1] + bias, hidden @ weights[2], hidden @ weights[3] + bias])

    x = random([40, 64], np.int8, low=-3, high=4).astype(np.float32)
    check_plan(
        tmp_path, model, {"x": x}, reference=reference, kiln_precision="tf32", optimize=False, nv_target_sm=target_sm
    )
    # A small product makes its own operand, unless that is FP8.
    first = [] if dtype == np.int8 or target_sm in ("sm75", "sm86") else ["pointwise"]
    assert kernels(tmp_path) == [*first, "matmul", "matmul", "pointwise"], steps(tmp_path)
