"""Products with quantised weights, against NumPy, in each kernel that expands them."""

import ml_dtypes
import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, check, kiln_session, random
from support.plans import check_plan, kernels
from support.quantized import BlockWeights

BF16 = ml_dtypes.bfloat16


def product(weights, rows, dtype, add):
    g = Graph()
    x = g.input("x", dtype, ["rows", weights.shape[0]])
    exact = weights.astype(dtype).astype(np.float64)
    return (
        g.model(add(g, x)),
        {"x": random([rows, weights.shape[0]], dtype)},
        lambda x: x @ exact,
    )


def check_nbits(folder, rows, weights, **options):
    model, feeds, reference = product(weights.values, rows, weights.dtype, weights.nbits)
    check_plan(folder, model, feeds, reference=reference, **options)


@pytest.mark.parametrize("rows", [1, 3, 8, 21])
@pytest.mark.parametrize(
    ("bits", "block", "zeros"), [(4, 32, None), (4, 16, "packed"), (8, 64, "packed"), (2, 32, "real")]
)
def test_matmul_nbits(tmp_path, target_sm, rows, bits, block, zeros):
    check_nbits(tmp_path, rows, BlockWeights(320, 37, bits, block, zeros), nv_target_sm=target_sm)
    assert kernels(tmp_path) == ["stream_matmul" if rows <= 8 else "matmul"]


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("rows", [1, 18])
@pytest.mark.parametrize(("depth", "block"), [(100, 32), (48, 16), (200, 128), (2, 16)])
def test_a_depth_that_does_not_fill_its_blocks(tmp_path, rows, depth, block, specialize):
    check_nbits(tmp_path, rows, BlockWeights(depth, 19, 4, block, "packed"), specialize=specialize)


@pytest.mark.parametrize("rows", [1, 18])
@pytest.mark.parametrize("precision", ["tf32", "strict"])
def test_fp32_activations(tmp_path, rows, precision):
    weights = BlockWeights(128, 24, 4, 32, "packed", np.float32)
    check_nbits(tmp_path, rows, weights, kiln_precision=precision, tolerance=2e-3 if precision == "tf32" else 1e-5)


@pytest.mark.parametrize(
    "tactic",
    [
        "mma tile=128x128 stages=3",
        "mma tile=16x32 split=2",
        "mma tile=128x96",
        pytest.param("wgmma tile=128x128 consumers=2", marks=pytest.mark.needs_sm(90)),
        pytest.param("wgmma tile=64x48 split=2", marks=pytest.mark.needs_sm(90)),
        pytest.param("wgmma tile=64x256", marks=pytest.mark.needs_sm(90)),
    ],
)
def test_tiles(tmp_path, tactic):
    check_nbits(tmp_path, 70, BlockWeights(608, 150, 4, 32, "packed"), tactic=tactic)


@pytest.mark.parametrize("rows", [2, 18])
@pytest.mark.parametrize("dtype", [np.float16, pytest.param(BF16, marks=pytest.mark.needs_sm(80))])
@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize(
    "code_type", [ml_dtypes.int4, ml_dtypes.uint4, np.int8, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn]
)
def test_dequantize_then_matmul(tmp_path, rows, dtype, block, code_type):
    """Every code occurs."""
    depth, columns = 128, 20
    count = 256 if code_type in (np.int8, ml_dtypes.float8_e4m3fn) else 16
    codes = np.random.default_rng(0).permutation(np.arange(depth * columns) % count).astype(np.uint8).view(code_type)
    codes = np.where(np.isnan(codes.astype(np.float32)), 0, codes).astype(code_type).reshape(depth, columns)
    scales = random([depth // block, columns] if block else [columns], dtype, low=0.5 / count, high=1 / count)
    values = codes.astype(np.float32) * (np.repeat(scales, block, 0) if block else scales).astype(np.float32)

    def add(g, x):
        g.opsets[""] = 23
        return g.MatMul(x, g.DequantizeLinear(codes, scales, axis=0 if block else 1, block_size=block))

    model, feeds, reference = product(values, rows, dtype, add)
    check_plan(tmp_path, model, feeds, reference=reference, optimize=False)
    assert kernels(tmp_path) == ["stream_matmul" if rows <= 8 else "matmul"]


@pytest.mark.parametrize("rows", [1, 18])
def test_query_key_and_value_become_one_product(tmp_path, rows):
    parts = [BlockWeights(64, columns, 4, 32, "packed") for columns in (32, 16, 24)]
    g = Graph()
    x = g.input("x", np.float16, ["rows", 64])
    model = g.model(g.Concat(*(g.Softmax(part.nbits(g, x)) for part in parts), axis=1))
    check_plan(tmp_path, model, {"x": random([rows, 64], np.float16)})
    assert sum("matmul" in kernel for kernel in kernels(tmp_path)) == 1


def test_tied_weights_stay_packed_and_are_held_once():
    weights = BlockWeights(256, 512, 4, 32, None)
    g = Graph()
    ids = g.input("ids", np.int64, ["n"])
    codes, scales = g.constant(weights.packed_codes), g.constant(weights.scales)
    rows = g.Reshape(codes, [512, 128])
    x = g.GatherBlockQuantized(rows, ids, scales, block_size=32, bits=4, domain="com.microsoft")
    model = g.model(g.MatMulNBits(x, codes, scales, K=256, N=512, bits=4, block_size=32, domain="com.microsoft"))
    exact = weights.values.astype(np.float16).astype(np.float64)
    feeds = {"ids": np.array([5, -1, 77])}
    session = check(model, feeds, reference=lambda ids: exact.T[ids] @ exact)
    assert kiln.statistics(session)[0]["weight_bytes"] == weights.packed_codes.nbytes + weights.scales.nbytes


@pytest.mark.parametrize("code_type", [ml_dtypes.int4, ml_dtypes.uint4, np.uint8])
@pytest.mark.parametrize(("gather_axis", "quantize_axis"), [(0, 2), (1, 1), (2, 0)])
def test_gather_block_quantized(code_type, gather_axis, quantize_axis):
    if code_type == np.uint8:
        gather_axis, quantize_axis, shape = 0, 2, [5 + gather_axis, 3, 24]
    else:
        shape = [20, 18, 34]
    blocks = list(shape)
    blocks[quantize_axis] = -(-shape[quantize_axis] // (8 if code_type == np.uint8 else 16))
    zero_shape = [*blocks[:2], 2] if code_type == np.uint8 else blocks
    data, zeros = (
        random(s, np.uint8, high=256 if code_type == np.uint8 else 16).view(code_type) for s in (shape, zero_shape)
    )
    g = Graph()
    ids = g.input("ids", np.int64, [2, 2])
    attributes = {"gather_axis": gather_axis, "quantize_axis": quantize_axis, "block_size": 16}
    y = g.GatherBlockQuantized(data, ids, random(blocks), zeros, domain="com.microsoft", **attributes)
    check(g.model(y), {"ids": np.array([[0, 4], [-1, 2]])})


def test_group_indices_and_a_bias():
    weights = BlockWeights(64, 8, 4, 16, "packed", np.float32)
    groups = np.random.default_rng(0).permutation(np.arange(64) // 16).astype(np.int32)
    g = Graph()
    x = g.input("x", np.float32, [3, 64])
    model = g.model(weights.nbits(g, x, groups, random([8])))
    matrix = (weights.codes.reshape(8, 64) - weights.points[:, groups]) * weights.scales[:, groups]
    check(model, {"x": random([3, 64])}, reference=lambda x: x @ matrix.T + random([8]))


@pytest.mark.parametrize("spoiled", ["packed_codes", "scales", "packed_zeros"])
def test_sizes_that_contradict_the_block_size_are_refused_at_load(spoiled):
    weights = BlockWeights(128, 8, 4, 32, "packed")
    setattr(weights, spoiled, getattr(weights, spoiled)[:, 1:])
    g = Graph()
    model = g.model(weights.nbits(g, g.input("x", np.float16, ["n", 128]), name="projection"))
    with pytest.raises(Exception, match=r"projection.*block size"):
        kiln_session(model)
