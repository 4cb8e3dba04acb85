"""Products of a few rows, with what is fused before and after them."""

import numpy as np
import pytest

from support import Graph, random
from support.plans import check_plan, kernels
from support.quantized import BlockWeights


def dense(depth, columns, seed=0):
    return random([depth, columns], np.float16, seed=seed, scale=depth**-0.5)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize(
    "tactic",
    [
        "warps=8 slices=1 ahead=4",
        "warps=8 slices=4",
        "warps=16 slices=16",
        pytest.param("warps=8 slices=2 prefetch", marks=pytest.mark.needs_sm(90)),
    ],
)
def test_tactics(tmp_path, rows, tactic):
    g = Graph()
    x = g.input("x", np.float16, ["rows", 1000])
    model = g.model(g.Relu(g.Add(g.MatMul(x, dense(1000, 275)), random([275], np.float16))))
    check_plan(tmp_path, model, {"x": random([rows, 1000], np.float16)}, tactic=f"stream {tactic}")
    assert kernels(tmp_path) == ["stream_matmul"]


@pytest.mark.parametrize("rows", [1, 5])
def test_halved_tiles_for_few_columns_of_many_weights(tmp_path, rows):
    g = Graph()
    x = g.input("x", np.float16, [rows, 4104])
    gated = g.Mul(g.Relu(g.MatMul(x, dense(4104, 275))), g.MatMul(x, dense(4104, 275, seed=1)))
    model = g.model(gated if rows > 1 else g.MatMul(x, dense(4104, 531)))
    check_plan(tmp_path, model, {"x": random([rows, 4104], np.float16)}, tactic="stream halved", kiln_card="rtx4090")


def test_the_generic_plan_of_a_fixed_shape(tmp_path, target_sm):
    g = Graph()
    model = g.model(g.MatMul(g.input("x", np.float16, [8, 2568]), dense(2568, 104)))
    check_plan(tmp_path, model, {"x": random([8, 2568], np.float16)}, specialize=False, nv_target_sm=target_sm)
    assert kernels(tmp_path) == ["stream_matmul"]


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("norm", ["SimplifiedLayerNormalization", "LayerNormalization"])
def test_a_gated_layer_is_two_kernels(tmp_path, rows, quantized, norm):
    g = Graph()

    def linear(x, depth, columns, seed):
        if quantized:
            return BlockWeights(depth, columns, seed=seed).nbits(g, x)
        return g.MatMul(x, dense(depth, columns, seed))

    x = g.input("x", np.float16, [1, "rows", 576])
    normed = g.node(norm, x, random([576], np.float16, low=0.5, high=1.5), axis=-1, epsilon=1e-5)
    gate, up = linear(normed, 576, 480, 1), linear(normed, 576, 480, 2)
    model = g.model(g.Add(x, linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), 480, 576, 3)))
    check_plan(tmp_path, model, {"x": random([1, rows, 576], np.float16)})
    assert kernels(tmp_path) == ["stream_matmul"] * 2


def test_an_operand_that_is_also_an_output_is_stored(tmp_path):
    g = Graph()
    y = g.Softmax(g.input("x", np.float16, ["rows", 512]))
    check_plan(tmp_path, g.model(y, g.MatMul(y, dense(512, 512))), {"x": random([2, 512], np.float16)})
    assert kernels(tmp_path) == ["reduce_rows", "stream_matmul"]
