"""Products of some dozens of rows with large weights, as when several sequences are decoded at once."""

import ml_dtypes
import numpy as np
import pytest

from support import Graph, cuda, kiln_session, random
from support.plans import check_plan, kernels
from support.quantized import BlockWeights


def linear(g, x, depth, columns, bits=16, seed=0):
    if bits < 16:
        return BlockWeights(depth, columns, bits=bits, seed=seed).nbits(g, x)
    return g.MatMul(x, random([depth, columns], np.float16, seed=seed, scale=depth**-0.5))


def layer(depth, columns, bits=16):
    g = Graph()
    product = linear(g, g.input("x", np.float16, ["rows", depth]), depth, columns, bits)
    return g.model(g.Relu(g.Add(product, random([columns], np.float16))))


def rows_of(rows, depth, dtype=np.float16):
    return {"x": random([rows, depth], dtype)}


@pytest.mark.parametrize("rows", [9, 27])
@pytest.mark.parametrize("tactic", ["lines=128 slices=1", "lines=32 slices=2", "lines=16 slices=4"])
def test_tactics(tmp_path, rows, tactic):
    check_plan(tmp_path, layer(1000, 275), rows_of(rows, 1000), tactic=f"thin {tactic}")
    assert kernels(tmp_path) == ["thin_matmul"]


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize(("rows", "bits", "depth"), [(9, 4, 1056), (16, 4, 2080), (27, 8, 1001)])
@pytest.mark.parametrize(
    "tactic",
    [
        "lines=256 slices=1 warps=8 split=1",
        "lines=128 slices=2 warps=8 split=3",
        "lines=64 slices=1 warps=4 split=4",
        "lines=16 slices=4 warps=4 split=2",
    ],
)
def test_rows_through_shared_memory(tmp_path, rows, bits, depth, tactic):
    check_plan(tmp_path, layer(depth, 275, bits), rows_of(rows, depth), tactic=f"thin staged {tactic}")


@pytest.mark.parametrize("bits", [4, 8, 16])
@pytest.mark.parametrize("depth", [1001, 1056])
def test_weights(tmp_path, bits, depth):
    check_plan(tmp_path, layer(depth, 270, bits), rows_of(12, depth), tactic="thin")


def test_each_target(tmp_path, target_sm):
    check_plan(tmp_path, layer(1024, 256, 4), rows_of(17, 1024), tactic="thin", nv_target_sm=target_sm)


def test_bf16(tmp_path):
    dtype = ml_dtypes.bfloat16
    g, weights = Graph(), random([1024, 256], dtype, scale=1 / 32)
    model = g.model(g.MatMul(g.input("x", dtype, ["rows", 1024]), weights))
    feeds = rows_of(10, 1024, dtype)
    check_plan(tmp_path, model, feeds, tactic="thin", reference=lambda x: x @ weights.astype(np.float64))


def test_rows_too_long_for_shared_memory(tmp_path):
    check_plan(tmp_path, layer(16384, 24, 4), rows_of(8, 16384), tactic="thin")


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("bits", [4, 16])
def test_a_gated_layer(tmp_path, bits, specialize):
    g = Graph()
    x = g.input("x", np.float16, [1, "rows", 576])
    gate, up = (linear(g, x, 576, 480, bits, seed) for seed in (1, 2))
    model = g.model(g.Add(x, linear(g, g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), 480, 576, bits, 3)))
    feeds = {"x": random([1, 11, 576], np.float16)}
    check_plan(tmp_path, model, feeds, tactic="thin" * specialize, specialize=specialize)
    assert not specialize or kernels(tmp_path) == ["thin_matmul"] * 2


def test_a_generic_plan_chooses_by_the_rows_of_each_run(tmp_path):
    feed_sets = [rows_of(rows, 1024) for rows in (1, 17, 0, 16, 40, 9)]
    check_plan(tmp_path, layer(1024, 260, 4), *feed_sets, specialize=False)
    assert kernels(tmp_path) == ["matmul thin_matmul"]


@pytest.mark.parametrize("limit", [0, 8192])
@pytest.mark.parametrize("columns", [130, 131])
def test_many_warps_share_the_depth_and_add_a_residual(tmp_path, columns, limit):
    g = Graph()
    x = g.input("x", np.float16, ["rows", 2080])
    model = g.model(g.Add(linear(g, x, 2080, columns, 4), g.Slice(x, [2080 - columns], [2080], [1])))
    feeds = [rows_of(rows, 2080) for rows in (1, 0, 9, 16)]
    check_plan(tmp_path, model, *feeds, specialize=False, nv_max_shared_mem_size=limit)
    assert "thin_matmul" in kernels(tmp_path)[0]


@pytest.mark.simulator
def test_a_generic_plan_pads_one_row_to_eight():
    session = kiln_session(layer(1024, 256, 4), kiln_specialize="none")
    cuda.reset_counts()
    session.run(None, rows_of(1, 1024))
    assert cuda.executed()["multiply_adds"] == 8 * 1024 * 256


OPERANDS = {
    "transposed": ([512, 16], lambda g, x: g.Transpose(x)),
    "odd-start": ([16, 520], lambda g, x: g.Slice(x, [3], [515], [1])),
    "later-rows": ([20, 1024], lambda g, x: g.Slice(x, [4, 512], [20, 1024])),
    "heads": ([8, 16, 64], lambda g, x: g.Reshape(g.Transpose(x, perm=[1, 0, 2]), [16, 512])),
    "transposed-rows": ([4, 3, 512], lambda g, x: g.Transpose(x, perm=[1, 0, 2])),
}


@pytest.mark.parametrize(("shape", "view"), OPERANDS.values(), ids=OPERANDS)
def test_rows_that_are_a_view(tmp_path, shape, view):
    g = Graph()
    model = g.model(linear(g, view(g, g.input("x", np.float16, shape)), 512, 512))
    check_plan(tmp_path, model, {"x": random(shape, np.float16)}, tactic="thin")
