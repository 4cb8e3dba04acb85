"""fp32 models under `kiln_precision=fp16`, and products with fp16 sums."""

import ml_dtypes
import numpy as np
import pytest
from references import conv

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, check, kiln_session, random
from support.plans import check_plan, kernels, steps
from support.quantized import BlockWeights

# Without fusion every value is stored, so one that is wrongly narrowed shows.
fused_and_not = pytest.mark.parametrize("fusion", [0, 1])


def dense(g, x, depth=32, columns=32, scale=1.0, seed=0):
    return g.MatMul(x, random([depth, columns], seed=seed, scale=scale * depth**-0.5))


def check_in_fp16(g, output, x, fusion, tolerance=4e-3):
    check(g.model(output), {"x": x}, kiln_precision="fp16", kiln_fusion=fusion, tolerance=tolerance, optimize=False)


def test_products_and_weights_are_fp16_but_inputs_and_outputs_are_not(tmp_path, target_sm):
    g = Graph()
    x = g.Relu(g.Conv(g.input("x", np.float32, [1, 32, 6, 6]), random([64, 32, 3, 3], scale=0.06), pads=[1] * 4))
    model = g.model(dense(g, g.Transpose(x, perm=[0, 2, 3, 1]), 64, 256))
    options = {"kiln_precision": "fp16", "nv_target_sm": target_sm}
    check_plan(tmp_path, model, {"x": random([1, 32, 6, 6])}, tolerance="float16", **options)
    texts = [path.read_text() for path in tmp_path.glob("*.ptx") if "mma" in path.read_text()]
    assert len(texts) >= 2 and all(".f16.f16" in text and "tf32" not in text for text in texts)
    (counts,) = kiln.statistics(kiln_session(model, **options))
    assert counts["weight_bytes"] == 2 * (64 * 32 * 9 + 64 * 256)


def test_products_of_one_input_are_still_merged(tmp_path):
    g = Graph()
    x = g.input("x", np.float32, [1, 12, 32])
    query, key, value = (g.Add(dense(g, x, seed=seed), random([32], seed=seed)) for seed in range(3))
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), 0.125)
    model = g.model(dense(g, g.MatMul(g.Softmax(scores), value)))
    options = {"kiln_precision": "fp16", "kiln_disabled_tactics": "chain"}
    check_plan(tmp_path, model, {"x": random([1, 12, 32])}, tolerance=4e-3, **options)
    assert kernels(tmp_path) == ["matmul", "attention", "matmul"]


@pytest.mark.parametrize("rows", [1, 18])
def test_quantised_weights_stay_packed_and_get_fp16_scales(tmp_path, rows):
    weights, g = BlockWeights(512, 64, 4, 32, None, np.float32), Graph()
    model = g.model(weights.nbits(g, g.input("x", np.float32, [rows, 512])))
    feeds = {"x": random([rows, 512])}
    check_plan(tmp_path, model, feeds, reference=lambda x: x @ weights.values, tolerance=2e-3, kiln_precision="fp16")
    (counts,) = kiln.statistics(kiln_session(model, kiln_precision="fp16"))
    assert counts["weight_bytes"] == 512 * 64 // 2 + 2 * 16 * 64


def test_an_int8_product_stays_exact(tmp_path):
    g = Graph()
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", np.float32, [20, 64]), 0.03, np.int8(0)), 0.03)
    model = g.model(g.MatMul(x, g.DequantizeLinear(random([64, 32], np.int8), random([32], low=0.01, high=0.02))))
    check_plan(tmp_path, model, {"x": random([20, 64])}, tolerance=1e-5, kiln_precision="fp16", optimize=False)


@fused_and_not
@pytest.mark.parametrize("spelt_out", [False, True])
def test_a_norm_whose_squares_overflow(fusion, spelt_out):
    g = Graph()
    y = dense(g, g.input("x", np.float32, [None, 32]), scale=2000)
    if spelt_out:
        y = g.Div(y, g.Sqrt(g.Add(g.ReduceMean(g.Pow(y, 2.0), [-1]), 1e-12)))
    else:
        y = g.LayerNormalization(y, np.ones(32, np.float32))
    check_in_fp16(g, dense(g, y, seed=1), random([5, 32]), fusion)


@fused_and_not
def test_attention_with_huge_scores_and_a_mask_at_fp32s_limit(tmp_path, fusion):
    g = Graph()
    x = g.input("x", np.float32, [1, 12, 32])
    query, key = (dense(g, x, scale=150, seed=seed) for seed in (1, 2))
    hidden = g.Mul(g.Cast(g.Less(g.Slice(g.Transpose(x, perm=[0, 2, 1]), [0], [1], [1]), 0.0), to=1), -3.4e38)
    scores = g.Add(g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 2, 1])), 2.0**-17), hidden)
    model = g.model(dense(g, g.MatMul(g.Softmax(scores), dense(g, x)), seed=3))
    check_plan(tmp_path, model, {"x": random([1, 12, 32])}, tolerance=4e-3, kiln_precision="fp16", kiln_fusion=fusion)
    assert ("attention" in kernels(tmp_path)) == bool(fusion)
    assert not any("tf32" in path.read_text() for path in tmp_path.glob("*.ptx"))


@fused_and_not
@pytest.mark.parametrize("scale", [1e6, 1e-8])
@pytest.mark.parametrize("place", ["weights", "factor"])
def test_constants_beyond_the_range(fusion, scale, place):
    g = Graph()
    x = g.input("x", np.float32, [None, 32])
    y = dense(g, x, scale=scale) if place == "weights" else g.Mul(dense(g, x), scale)
    check_in_fp16(g, dense(g, g.Relu(y), seed=1), random([5, 32]), fusion)


@fused_and_not
def test_a_residual_stream_may_exceed_the_range(fusion):
    g = Graph()
    stream = g.Mul(g.input("x", np.float32, [None, 32]), 60000.0)
    for seed in range(2):
        stream = g.Add(stream, dense(g, g.LayerNormalization(stream, np.ones(32, np.float32)), scale=5000, seed=seed))
    check_in_fp16(g, g.Neg(stream), random([5, 32]), fusion)


@fused_and_not
def test_sampling_coordinates_and_angles_keep_their_bits(fusion):
    g = Graph()
    width = 4000
    steps_of_flow = g.MatMul(g.input("x", np.float32, [1, 1, 50, 8]), np.eye(8, 2, dtype=np.float32))
    grid = g.Add(g.Mul(steps_of_flow, 2.0**-10), np.array([0.8123, 0], np.float32))
    sampled = g.GridSample(random([1, 1, 1, width]), grid, padding_mode="border")
    waves = g.Sin(g.Add(g.Slice(steps_of_flow, [0], [1], [3]), 1000.3))
    x = random([1, 1, 50, 8], np.float16).astype(np.float32)
    check_in_fp16(g, g.Add(sampled, g.Reshape(waves, [1, 1, 1, 50])), x, fusion, tolerance=1e-3)


@fused_and_not
def test_a_maximum_still_equals_one_of_its_elements(fusion):
    g = Graph()
    y = g.Tanh(dense(g, g.input("x", np.float32, [16, 32])))
    model = g.model(g.Equal(y, g.ReduceMax(y, [1])), dense(g, y))
    session = kiln_session(model, kiln_precision="fp16", kiln_fusion=fusion)
    assert session.run(None, {"x": random([16, 32])})[0].any(1).all()


@pytest.mark.parametrize("tactic", ["mma split=1", "mma split=2", "warps=2x2x2"])
@pytest.mark.parametrize("kind", ["matmul", "conv"])
def test_fp16_sums(tmp_path, target_sm, tactic, kind):
    """Small whole numbers add up exactly in fp16 too, so any misplaced element shows."""
    shapes = ([70, 520], [520, 72]) if kind == "matmul" else ([1, 64, 9, 9], [40, 64, 3, 3])
    x, w = (random(shape, np.int8, low=-2, high=3).astype(np.float16) for shape in shapes)
    g = Graph()
    model = g.model(g.node("MatMul" if kind == "matmul" else "Conv", g.input("x", x.dtype, x.shape), w))
    options = {"kiln_precision": "fp16_accumulate", "nv_target_sm": target_sm, "tactic": f"{tactic} sums=fp16"}
    reference = (lambda x: x @ w) if kind == "matmul" else (lambda x: conv(x, w))
    check_plan(tmp_path, model, {"x": x}, reference=reference, tolerance=0, **options)
    assert any(".f16.f16.f16.f16" in path.read_text() for path in tmp_path.glob("*.ptx"))


def test_an_instruction_rounds_its_fp16_sum_once_and_to_nearest(tmp_path, target_sm):
    """On a GPU this holds the hardware to what the simulated driver does, and the bounds assume."""
    x, w = (random(shape, np.int8, seed=shape[0], low=0, high=50).astype(np.float16) for shape in ([64, 64], [64, 48]))
    terms = 8 if target_sm == "sm75" else 16

    def in_steps(x):
        sums = np.zeros([64, 48], np.float16)
        for start in range(0, 64, terms):
            sums = (sums + x[:, start : start + terms].astype(float) @ w[start : start + terms]).astype(np.float16)
        return sums

    assert (in_steps(x) != (x.astype(float) @ w).astype(np.float16)).mean() > 0.1
    g = Graph()
    options = {
        "kiln_precision": "fp16_accumulate",
        "nv_target_sm": target_sm,
        "tactic": "warps=2x2x1 split=1 sums=fp16",
    }
    model = g.model(g.MatMul(g.input("x", x.dtype, x.shape), w))
    check_plan(tmp_path, model, {"x": x}, reference=in_steps, tolerance=0, **options)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 2e-3), ("fp16_accumulate", 1e-2)])
def test_fp16_sums_are_a_further_choice_with_a_larger_error(tmp_path, precision, tolerance):
    g = Graph()
    model = g.model(g.Neg(dense(g, g.input("x", np.float32, [20, 2048]), 2048)))
    feeds = {"x": random([20, 2048])}
    check_plan(tmp_path, model, feeds, tactic="mma split=1", kiln_precision=precision, tolerance=tolerance)
    assert any("sums=fp16" in tactic for _, tactic in steps(tmp_path)) == (precision == "fp16_accumulate")
    tuned = kiln_session(model, kiln_precision=precision, kiln_specialize="eager")
    assert_close(tuned.run(None, feeds)[0], -feeds["x"] @ random([2048, 32], scale=2048**-0.5), tolerance)


@fused_and_not
@pytest.mark.parametrize("magnitudes", [False, True])
def test_a_mel_spectrogram_of_sixteen_bit_samples(fusion, magnitudes):
    g = Graph()
    samples, angles = g.input("x", np.float32, [1, 1, 1024]), np.outer(np.arange(32), np.arange(128)) * np.pi / 64
    parts = [g.Conv(samples, wave(angles)[:, None].astype(np.float32), strides=[32]) for wave in (np.cos, np.sin)]
    power = g.Add(g.Pow(parts[0], 2.0), g.Mul(parts[1], parts[1]))
    power = g.Transpose(g.Sqrt(power) if magnitudes else power, perm=[0, 2, 1])
    mel = g.Log(g.MatMul(power, random([32, 16], low=0, high=1)))
    check_in_fp16(g, mel, random([1, 1, 1024], low=-32768, high=32768).round(), fusion)


def length(g, y):
    return g.Sqrt(g.ReduceSum(g.Mul(y, y), [-1]))


POLES = {
    "logarithm": lambda g, y: g.Log(length(g, y)),
    "unit vector": lambda g, y: g.Div(y, length(g, y)),
    "reciprocal": lambda g, y: g.Mul(g.Reciprocal(length(g, y)), 1e-9),
    "negative power": lambda g, y: g.Pow(g.ReduceMax(g.Abs(y), [-1]), -0.1),
    "bias of zeros": lambda g, y: g.Log(length(g, g.Add(y, np.zeros(32, np.float32)))),
    "tiny epsilon": lambda g, y: g.Log(g.Add(g.Mul(g.Relu(y), 0.0), 1e-12)),
    "bias that a ReLU takes away": lambda g, y: g.Log(g.ReduceMax(g.Relu(g.Sub(y, 1e-12)), [-1])),
    "count": lambda g, y: g.Reciprocal(g.Cast(g.ReduceMax(g.Cast(g.Greater(y, 0.0), to=7), [-1]), to=1)),
    "mask": lambda g, y: g.ReduceSum(g.Softmax(g.Where(g.Greater(y, 0.0), y, -np.inf)), [-1]),
    "probability near one": lambda g, y: g.Log(g.Sub(1.0, g.Sigmoid(g.Add(y, 8.5)))),
    "tanh near one": lambda g, y: g.Atanh(g.Tanh(g.Add(y, 4.6))),
    "tail of an exponential": lambda g, y: g.Log(g.Softplus(g.Sub(y, 30.0))),
}


@fused_and_not
@pytest.mark.parametrize("pole", POLES)
def test_what_a_logarithm_or_a_divisor_is_made_from_does_not_vanish(fusion, pole):
    g = Graph()
    y = dense(g, g.Relu(dense(g, g.input("x", np.float32, [20, 32]))), seed=1)
    check_in_fp16(g, POLES[pole](g, y), random([20, 32], scale=1e-9), fusion)


@pytest.mark.parametrize("guard", ["bias", "epsilon", "floor"])
def test_products_before_a_bias_or_an_epsilon_are_still_fp16(tmp_path, guard):
    g = Graph()
    y = dense(g, g.input("x", np.float32, [20, 32]))
    size = length(g, g.Add(y, random([32])) if guard == "bias" else y)
    divisor = {"bias": lambda: size, "epsilon": lambda: g.Add(size, 1e-6), "floor": lambda: g.Clip(size, 1e-12)}[guard]
    session = kiln_session(g.model(g.Div(y, divisor())), kiln_precision="fp16", kiln_dump_dir=str(tmp_path))
    assert np.isfinite(session.run(None, {"x": random([20, 32], scale=1e-9)})[0]).all()
    assert any(".f16.f16" in path.read_text() for path in tmp_path.glob("*.ptx"))


def test_a_size_that_is_read_back():
    g = Graph()
    x = g.input("x", np.float32, [20, 32])
    kept = g.Compress(dense(g, x), g.Greater(g.ReduceMax(x, [1], keepdims=0), 2.0), axis=0)
    check_in_fp16(g, kept, random([20, 32]), 1)


@pytest.mark.parametrize("rows", [1, 32])
@pytest.mark.parametrize("scales", [(), (64,), (2, 64)], ids=["tensor", "column", "block"])
@pytest.mark.parametrize(("dtype", "scale"), [(np.int8, 1000), (ml_dtypes.int4, 2e4), (ml_dtypes.float8_e4m3fn, 2e4)])
def test_weights_that_overflow_once_dequantised_stay_fp32(dtype, scale, scales, rows):
    g, x = Graph(), random([rows, 64], scale=0.01)
    codes = random([64, 64], np.int8, low=-8, high=8) * (15 if dtype == np.int8 else 1)
    blocks = {"axis": 0, "block_size": 32} if len(scales) == 2 else {}
    weights = g.DequantizeLinear(codes.astype(dtype), np.full(scales, scale, np.float32), **blocks)
    session = kiln_session(g.model(g.MatMul(g.input("x", np.float32, x.shape), weights)), kiln_precision="fp16")
    assert_close(session.run(None, {"x": x})[0] / scale, (x @ codes).astype(np.float32), 4e-3)


@fused_and_not
@pytest.mark.parametrize(("input_scale", "weight_scale"), [(1e6, 1e-2), (1e3, 1e3)])
def test_any_other_overflow_is_an_error_that_names_the_option(fusion, input_scale, weight_scale):
    g = Graph()
    model = g.model(dense(g, g.Relu(dense(g, g.input("x", np.float32, [20, 32]), scale=weight_scale))))
    session, x = kiln_session(model, kiln_precision="fp16", kiln_fusion=fusion), random([20, 32])
    with pytest.raises(Exception, match=r"too large for fp16.*kiln_precision=auto"):
        session.run(None, {"x": x * np.float32(input_scale)})
    x[3, 4] = np.nan
    assert (np.isnan(session.run(None, {"x": x})[0]).all(1) == (np.arange(20) == 3)).all()


def test_a_value_that_merged_rows_do_not_store_does_not_overflow(tmp_path):
    g = Graph()
    y = dense(g, g.input("x", np.float32, [20, 32]), columns=1024, scale=10)
    large = g.Mul(g.Sub(y, g.ReduceMin(y, [1])), np.float32(3000))
    model = g.model(g.ReduceSum(large, [1]), g.ReduceMax(large, [1]))
    options = {"kiln_precision": "fp16", "kiln_disabled_tactics": "statistics,chain", "optimize": False}
    check_plan(tmp_path, model, {"x": random([20, 32])}, tolerance=4e-3, **options)
