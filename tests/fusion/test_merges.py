"""Groups that become one kernel where the cost model expects a gain."""

import numpy as np
import pytest

from support import Graph, check, random
from support.plans import check_plan, explain, kernels, steps
from support.quantized import BlockWeights

GEFORCE = pytest.mark.needs_sm(86)


def dense(depth, columns, dtype=np.float16, seed=0):
    return random([depth, columns], dtype, seed=seed, scale=depth**-0.5)


def gated_mlp(width, hidden, dtype=np.float16, quantized=False):
    g = Graph()

    def linear(x, depth, columns, seed):
        if quantized:
            return BlockWeights(depth, columns, seed=seed).nbits(g, x)
        return g.MatMul(x, dense(depth, columns, dtype, seed))

    x = g.input("x", dtype, ["rows", width])
    gate, up = linear(x, width, hidden, 1), linear(x, width, hidden, 2)
    return g.model(g.Add(x, linear(g.Mul(g.Mul(gate, g.Sigmoid(gate)), up), hidden, width, 3)))


def projection_and_norm(depth, width, norm, dtype=np.float16):
    g = Graph()
    x, skip = g.input("x", dtype, [2, "rows", depth]), g.input("skip", dtype, [2, 1, width])
    total = g.Add(g.Add(g.MatMul(x, dense(depth, width, dtype)), random([width], dtype)), skip)
    scale = random([width], dtype, low=0.5, high=1.5)
    return g.model(total, g.Softmax(total) if norm == "Softmax" else g.node(norm, total, scale, axis=-1, epsilon=1e-5))


def exact_norm(depth, width, norm, dtype=np.float16):
    """The CPU provider would round the total before it takes the statistics."""

    def reference(x, skip):
        total = x @ dense(depth, width, dtype) + random([width], dtype) + skip
        if norm == "Softmax":
            powers = np.exp(total - total.max(-1, keepdims=True))
            return total, powers / powers.sum(-1, keepdims=True)
        centred = total - total.mean(-1, keepdims=True) if norm == "LayerNormalization" else total
        scale = random([width], dtype, low=0.5, high=1.5)
        return total, centred / np.sqrt(np.square(centred).mean(-1, keepdims=True) + 1e-5) * scale

    return reference


def norm_feeds(rows, depth, width, dtype=np.float16):
    return {"x": random([2, rows, depth], dtype), "skip": random([2, 1, width], dtype, seed=1)}


@GEFORCE
@pytest.mark.parametrize("rows", [1, 2, 8, 9, 31, 130])
def test_a_gated_mlp_is_two_kernels_at_any_number_of_rows(tmp_path, rows):
    check_plan(tmp_path, gated_mlp(512, 520), {"x": random([rows, 512], np.float16)}, kiln_card="rtx3060")
    assert len(kernels(tmp_path)) == 2


@pytest.mark.parametrize("card", ["rtx2060", "rtx3060", "rtx5070"])
@pytest.mark.parametrize("rows", [1, 16, 77, 512])
def test_a_language_models_gated_mlp_is_two_kernels(card, rows):
    assert len(explain(gated_mlp(576, 1536), {"x": [rows, 576]}, kiln_card=card)) == 2


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(
    ("dtype", "quantized", "tactic"),
    [
        (np.float16, False, "paired tile=128x64"),
        (np.float16, False, "paired warps=2x2x2"),
        (np.float16, False, "paired tile=32x16 split=2"),
        (np.float16, True, "paired"),
        (np.float32, False, "paired"),
    ],
)
def test_paired_products(tmp_path, target_sm, specialize, dtype, quantized, tactic):
    tactic = tactic if specialize else tactic.replace(" split=2", "")
    feeds = {"x": random([37, 544], dtype)}
    model = gated_mlp(544, 96, dtype, quantized)
    check_plan(tmp_path, model, feeds, tactic=tactic, specialize=specialize, nv_target_sm=target_sm)
    assert len(kernels(tmp_path)) == 2


@GEFORCE
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("other", ["codes", "activation"])
def test_a_pair_is_narrowed_only_if_both_products_may_be(tmp_path, other, is_first):
    g, feeds = Graph(), {"x": random([256, 256])}
    x = g.input("x", np.float32, [256, 256])
    if other == "codes":
        scales = random([8, 256], low=0.001, high=0.002)
        right = g.DequantizeLinear(random([256, 256], np.int8), scales, axis=0, block_size=32)
    else:
        right, feeds["k"] = g.Transpose(g.input("k", np.float32, [256, 256])), random([256, 256], seed=1, scale=0.06)
    rights = [right, random([256, 256], scale=0.06)]
    gate, value = (g.MatMul(x, each) for each in rights[:: 1 if is_first else -1])
    options = {"kiln_card": "rtx3060", "kiln_precision": "auto", "optimize": False, "tolerance": 5e-3}
    check_plan(tmp_path, g.model(g.Mul(g.Sigmoid(gate), value)), feeds, tactic="paired", **options)
    assert not any("promoted" in tactic for _, tactic in steps(tmp_path))


def test_a_product_that_needs_its_siblings_result_stays_apart(tmp_path):
    g = Graph()
    x = g.input("x", np.float16, [32, 32])
    first = g.Tanh(g.MatMul(x, dense(32, 32)))
    check_plan(tmp_path, g.model(g.Mul(first, g.MatMul(x, first))), {"x": random([32, 32], np.float16)})
    assert not any("paired" in tactic for _, tactic in steps(tmp_path))


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("width", [24, 90, 203, 512])
@pytest.mark.parametrize("norm", ["LayerNormalization", "SimplifiedLayerNormalization", "Softmax"])
def test_a_product_takes_its_rows_statistics(tmp_path, norm, width, specialize):
    model, feeds = projection_and_norm(72, width, norm), norm_feeds(19, 72, width)
    check_plan(
        tmp_path, model, feeds, tactic="statistics", specialize=specialize, reference=exact_norm(72, width, norm)
    )
    assert kernels(tmp_path) == ["matmul"]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_statistics_on_each_target(tmp_path, target_sm, dtype):
    model, feeds = projection_and_norm(40, 120, "LayerNormalization", dtype), norm_feeds(33, 40, 120, dtype)
    feeds["skip"][0] += 100  # a mean far from zero must not cancel
    reference = exact_norm(40, 120, "LayerNormalization", dtype)
    check_plan(tmp_path, model, feeds, tactic="statistics", nv_target_sm=target_sm, reference=reference)
    assert kernels(tmp_path) == ["matmul"]


def test_a_convolution_stores_a_statistic_of_each_pixel(tmp_path):
    g = Graph()
    features = g.Conv(g.input("x", np.float16, [1, 16, 9, 11]), random([200, 16, 3, 3], np.float16, scale=0.1))
    model = g.model(g.ReduceMax(features, [1]))
    check_plan(tmp_path, model, {"x": random([1, 16, 9, 11], np.float16)}, tactic="statistics")
    assert "reduce_rows" not in kernels(tmp_path)


@pytest.mark.parametrize("card", ["rtx3060", "rtx5070"])
def test_cost_decides_whether_a_norm_joins_its_product(card):
    def step_count(rows, depth, width):
        shapes = {"x": [2, rows, depth], "skip": [2, 1, width]}
        return len(explain(projection_and_norm(depth, width, "LayerNormalization"), shapes, kiln_card=card))

    assert step_count(131072, 128, 128) == 1
    # Whole rows would leave all but one processor idle.
    assert step_count(16, 4096, 512) == 2


def test_disabling_a_word_keeps_the_groups_apart():
    model, shapes = gated_mlp(576, 1536), {"x": [16, 576]}
    assert len(explain(model, shapes, kiln_card="rtx3060", kiln_disabled_tactics="paired")) == 3


def test_a_tiles_padding_raises_no_fault(tmp_path):
    g = Graph()
    divisors = g.MatMulInteger(g.input("x", np.int8, [19, 32]), np.ones([32, 24], np.int8))
    model = g.model(g.ReduceSum(g.Div(np.array(100000, np.int32), divisors), [1]))
    check_plan(tmp_path, model, {"x": np.ones([19, 32], np.int8)}, tactic="statistics")


def test_rows_without_columns_have_statistics():
    g = Graph()
    x, w = g.input("x", np.float32, [19, 32]), g.input("w", np.float32, ["n", 32])
    total = g.ReduceSum(g.Tanh(g.MatMul(x, g.Transpose(g.Slice(w, [0], [24], [0])))), [1])
    feed_sets = [{"x": random([19, 32]), "w": random([columns, 32])} for columns in (5, 0)]
    check(g.model(g.Add(total, np.float32(1))), *feed_sets, kiln_tactic_filter="statistics", kiln_specialize="none")


@pytest.mark.parametrize("disabled", ["", "stream"])
@pytest.mark.parametrize("vocabulary", [100, 50000])
def test_a_streamed_product_looks_up_and_normalises_its_row(vocabulary, disabled):
    g = Graph()
    x = g.Gather(np.zeros([vocabulary, 576], np.float16), g.input("token", np.int64, [1, 1]))
    x = g.SimplifiedLayerNormalization(x, random([576], np.float16), axis=-1, epsilon=1e-5)
    assert len(explain(g.model(g.MatMul(x, dense(576, 960))), kiln_card="h100", kiln_disabled_tactics=disabled)) == 1
