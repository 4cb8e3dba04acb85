"""Reductions over rows that share a kernel with a sibling, or with the norm whose one row they read."""

import numpy as np
import pytest
from layers import check_block


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("width", [64, 70, 2000])
def test_norms_of_two_parts_of_one_tensor_take_one_kernel(tmp_path, dtype, width):
    def block(g):
        x = g.tensor("x", 3, 10 * width)
        low, high = (g.Reshape(half, [15, width]) for half in g.halves(x, -1))
        return g.norm(low, width), g.LpNormalization(g.Reshape(high, [3, 5, width]), axis=-1)

    assert check_block(tmp_path, block, dtype=dtype) == ["reduce_rows"]


def test_a_reduction_that_needs_all_rows_of_another_comes_after_it(tmp_path):
    def block(g):
        x = g.tensor("x", 16, 64)
        peaks = g.ReduceMax(x, [1])
        return g.ReduceSum(g.Mul(x, g.Gather(peaks, np.arange(16)[::-1].copy())), [1])

    assert check_block(tmp_path, block).count("reduce_rows") == 2


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("width", [96, 2560])
def test_narrow_products_of_one_row_compute_its_norm(tmp_path, dtype, width):
    def block(g):
        x = g.norm(g.tensor("x", 1, 1, width), width)
        return g.Sigmoid(g.linear(x, width, 8)), g.Softplus(g.linear(x, width, 8))

    assert check_block(tmp_path, block, dtype=dtype) == ["reduce_rows"]


def test_a_row_that_is_read_in_another_order_is_stored(tmp_path):
    def block(g):
        x = g.norm(g.tensor("x", 1, 96), 96)
        return g.ReduceSum(g.Mul(g.Mul(x, g.Slice(x, [-1], [-97], [1], [-1])), g.weights(8, 96)), [1])

    assert check_block(tmp_path, block) == ["reduce_rows"] * 2


@pytest.mark.parametrize("width", [64, 70, 2000])
def test_a_norm_of_a_norm_takes_one_kernel(tmp_path, width):
    def block(g):
        first = g.norm(g.tensor("x", 19, width), width)
        return first, g.norm(first, width)

    assert check_block(tmp_path, block) == ["reduce_rows"]


def test_a_norm_that_reads_other_rows_of_a_norm_comes_after_it(tmp_path):
    def block(g):
        first = g.norm(g.tensor("x", 19, 64), 64)
        return first, g.norm(g.Slice(first, [-1], [-20], [0], [-1]), 64)

    assert check_block(tmp_path, block) == ["reduce_rows"] * 2
