"""Faults that users have reported in other runtimes."""

import numpy as np
import pytest
from operator_checks import check_node, floats, run_node

from support import Graph, check, is_simulated, random, single_node


@pytest.mark.gpu
def test_gather_beyond_two_billion_elements():
    data = np.zeros([262144, 8960], np.uint8)
    rows = np.array([239674, 255999, 0, -1])
    data[rows] = random([4, 8960], np.uint8)
    np.testing.assert_array_equal(run_node("Gather", data, rows), data[rows])


def test_transpose_of_a_large_image():
    side = 300 if is_simulated() else 2048
    image = random([1, side, side, 3], np.float16)
    planes = run_node("Transpose", image, perm=[0, 3, 1, 2])
    np.testing.assert_array_equal(planes, image.transpose(0, 3, 1, 2))
    np.testing.assert_array_equal(run_node("Transpose", planes, perm=[0, 2, 3, 1]), image)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("width", "keepdims"), [(0, 0), (0, 1), (3, 0)])
def test_sum_over_an_empty_axis(width, keepdims, dynamic):
    model, feeds = single_node("ReduceSum", random([0, width]), [0], keepdims=keepdims, dynamic=dynamic)
    check(model, feeds, reference=lambda x0: x0.sum(0, keepdims=bool(keepdims)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_clip_min_and_max_keep_nan(dtype):
    x, one = np.array([np.nan, -2, 0.5, 2], dtype), np.ones([], dtype)
    np.testing.assert_array_equal(run_node("Clip", x, -one, one), [np.nan, -1, 0.5, 1])
    np.testing.assert_array_equal(run_node("Min", x, one), [np.nan, -2, 0.5, 1])
    np.testing.assert_array_equal(run_node("Max", one, x), [np.nan, 1, 1, 2])


def test_scatter_multiplies_integers_and_adds_more_rows_than_it_has():
    operands = (np.array([value], dtype) for value, dtype in [(2, np.int32), (0, np.int64), (3, np.int32)])
    assert run_node("ScatterElements", *operands, reduction="mul").tolist() == [6]
    indices = random([100, 8], np.int64, low=0, high=4)
    check_node("ScatterElements", random([4, 8]), indices, random([100, 8]), reduction="add", opset=16)


def test_a_bidirectional_lstm_over_shuffled_lengths():
    lengths = np.random.default_rng(0).permutation(np.arange(4, 65, 4, dtype=np.int32))
    weights = [random([2, 128, 32], seed=seed, scale=0.15) for seed in (1, 2)]
    attributes = {"direction": "bidirectional", "hidden_size": 32, "outputs": 3, "constants": [1, 2]}
    check_node("LSTM", random([64, 16, 32]), *weights, None, lengths, tolerance=1e-4, **attributes)


@pytest.mark.parametrize("k", [3841, 20000])
def test_top_k_beyond_3840_with_ties(k):
    check_node("TopK", np.round(random([1, 20000], scale=50)), np.array([k]), outputs=2, tolerance=0)


@pytest.mark.parametrize(("threshold", "kept"), [(0.5, 7900), (3.0, 0)])
def test_suppression_keeps_thousands_of_boxes_or_none(threshold, kept):
    count = 7900 if kept == 0 or not is_simulated() else 5100
    boxes = (np.arange(count)[None, :, None] * [2, 0, 2, 0] + [0, 0, 1, 1]).astype(np.float32)
    scores = np.linspace(2, 1, count, dtype=np.float32)[None, None]
    chosen = run_node("NonMaxSuppression", boxes, scores, [10000], [0.5], [threshold])
    np.testing.assert_array_equal(chosen, np.arange(min(kept, count))[:, None] * [0, 0, 1])


def test_antialiased_cubic_resize_uses_its_coefficient():
    attributes = {"mode": "cubic", "antialias": 1, "cubic_coeff_a": -0.5}
    check_node("Resize", random([1, 1, 64, 64]), None, None, [1, 1, 32, 32], opset=18, **attributes)


@pytest.mark.parametrize(("opset", "mode"), [(18, "bilinear"), (20, "linear")])
def test_grid_sample_of_many_single_rows(opset, mode):
    batch = 99 if is_simulated() else 45056
    check_node(
        "GridSample",
        random([batch, 1, 1, 256]),
        random([batch, 1, 9, 2], scale=0.6),
        mode=mode,
        opset=opset,
        tolerance=1e-4,
    )


def test_grid_sample_of_a_volume():
    depth = 8 if is_simulated() else 512
    # Coordinates near 512 are rounded to 3e-5 of a pixel.
    check_node("GridSample", random([1, 1, depth, 32, 32]), random([1, depth, 32, 32, 3], scale=0.6), tolerance=1e-4)


def test_dilated_max_pool_with_padding():
    x = floats(1, 9, 2, 8, 3, 7, 4, 6, 5).reshape(1, 1, 9)
    values, indices = run_node("MaxPool", x, kernel_shape=[2], pads=[1, 1], dilations=[2], outputs=2, opset=12)
    np.testing.assert_array_equal(values.ravel(), [9, 2, 9, 3, 8, 4, 7, 5, 6])
    np.testing.assert_array_equal(indices.ravel(), [1, 2, 1, 4, 3, 6, 5, 8, 7])


def test_if_whose_branches_differ_in_rank():
    g, squeezed, kept = Graph(), Graph(), Graph()
    x = g.input("x", np.float32, [1, None, 8, 8])
    branches = {"then_branch": squeezed.body(squeezed.Squeeze(x, [1])), "else_branch": kept.body(kept.Identity(x))}
    y = g.Relu(g.If(g.Equal(g.Gather(g.Shape(x), 1), 1), **branches))
    check(g.model(y), *({"x": random([1, channels, 8, 8])} for channels in (1, 2, 1)))


def test_dequantize_rows_gathered_from_a_table():
    g = Graph()
    rows = g.Gather(random([100, 16], np.uint8, high=256), g.input("ids", np.int64, [None]))
    check(g.model(g.DequantizeLinear(rows, 0.02, np.uint8(131))), {"ids": np.array([99, 0, 7, 7])})


def test_eight_bit_floats_between_quantize_and_dequantize():
    g = Graph()
    x = g.DequantizeLinear(g.QuantizeLinear(g.input("x", np.float32, [None]), 0.1, output_dtype=17), 0.1)
    check(g.model(x), {"x": random([300], scale=20)})


def test_two_chained_attention_nodes_in_half_precision():
    g = Graph(opset=23)
    x = g.input("x", np.float16, [1, 8, 128, 64])
    y = g.Attention(x, x, x)

    def attend(x):
        weights = np.exp(x @ x.swapaxes(2, 3) / 8)
        return weights / weights.sum(-1, keepdims=True) @ x

    feeds = {"x": random([1, 8, 128, 64], np.float16, scale=0.5)}
    check(g.model(g.Attention(y, y, y)), feeds, reference=lambda x: attend(attend(x)))


def test_declared_shapes_and_names_are_not_trusted():
    g = Graph()
    a, b = g.input("a", np.float32, ["?", "?"]), g.input("b", np.float32, ["?", "?"])
    model = g.model((g.MatMul(a, b), np.float32, ["?", "?"]))
    check(model, {"a": random([2, 3]), "b": random([3, 5])}, reference=lambda a, b: a @ b)
