"""The kernels that make a concatenation's parts write them where they belong."""

import numpy as np
import pytest

from support import Graph, random
from support.plans import check_plan, kernels


def convolve(g, x, inputs, filters, size=3):
    weights = random([filters, inputs, size, size], np.float16, seed=len(g.nodes), scale=(inputs * size * size) ** -0.5)
    return g.Relu(g.Conv(x, weights, pads=[size // 2] * 4))


def dense(g, x, columns):
    return g.MatMul(x, random([16, columns], np.float16, seed=len(g.nodes), scale=0.25))


@pytest.mark.parametrize("specialize", [True, False])
def test_a_block_that_splits_and_gathers_its_channels(tmp_path, specialize):
    g = Graph()
    x = g.input("x", np.float16, [None, 16, None, None])
    parts = list(g.Split(convolve(g, x, 16, 32), axis=1, num_outputs=2, outputs=2))
    parts.append(convolve(g, parts[-1], 16, 24))
    parts.append(convolve(g, parts[-1], 24, 8))
    model = g.model(convolve(g, g.Concat(*parts, axis=1), 64, 16))
    check_plan(tmp_path, model, {"x": random([2, 16, 9, 7], np.float16)}, specialize=specialize)
    copy_of_half = [] if specialize else ["pointwise"]
    assert kernels(tmp_path) == ["pointwise", "conv", *copy_of_half, "conv", "conv", "conv"]


def test_parts_of_free_sizes_that_may_be_empty(tmp_path):
    g = Graph()
    a, b = (g.input(name, np.float16, [None, 16]) for name in "ab")
    model = g.model(g.Concat(dense(g, a, 24), g.Softmax(dense(g, b, 24)), axis=0))
    sizes = [(19, 5), (0, 33), (9, 0)]
    feed_sets = [{"a": random([m, 16], np.float16), "b": random([n, 16], np.float16, seed=1)} for m, n in sizes]
    check_plan(tmp_path, model, *feed_sets, specialize=False)
    assert "pointwise" not in kernels(tmp_path)


def test_a_first_part_that_is_left_to_copy_is_not_taken_for_the_whole(tmp_path):
    g = Graph()
    first, x = g.input("first", np.float16, [20, 16]), g.input("x", np.float16, [30, 16])
    model = g.model(dense(g, g.Concat(first, dense(g, x, 16), axis=0), 8))
    check_plan(tmp_path, model, {"first": random([20, 16], np.float16, seed=1), "x": random([30, 16], np.float16)})
    assert kernels(tmp_path) == ["matmul", "pointwise", "matmul"]


def test_a_reader_waits_for_every_part(tmp_path):
    g = Graph()
    y = dense(g, g.input("x", np.float16, [30, 16]), 16)
    joined = g.Concat(y, g.Neg(y), axis=1)
    model = g.model(joined, g.Mul(g.Slice(joined, [0], [16], [1]), y), g.Mul(g.Slice(joined, [16], [32], [1]), y))
    check_plan(tmp_path, model, {"x": random([30, 16], np.float16)})
