"""Maps that share a kernel with a sibling, or with the reductions over their rows."""

import numpy as np
import pytest
from layers import check_block

from support import Graph, assert_close, kiln_session, random


def rotated(g, x, half):
    """As a rotary embedding, which reads two places and so is stored."""
    low, high = (g.Slice(x, [start], [start + half], [-1]) for start in (0, half))
    return g.Add(g.Mul(x, g.weights(2 * half)), g.Mul(g.Concat(g.Neg(high), low, axis=-1), g.weights(2 * half)))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("shape", [(3, 50, 64), (2, 7, 70), (2, 3, 2000)])
@pytest.mark.parametrize("reduction", ["ReduceSumSquare", "ReduceMax"])
def test_maps_that_are_stored_and_reduced_take_one_kernel(tmp_path, dtype, shape, reduction):
    def block(g):
        q, k = (rotated(g, g.input(name, g.dtype, shape), shape[-1] // 2) for name in "qk")
        return q, k, g.node(reduction, g.Sub(q, k), [-1])

    assert check_block(tmp_path, block, dtype=dtype) == ["reduce_rows"]


def test_a_map_of_which_only_part_is_reduced_is_stored_whole(tmp_path):
    def block(g):
        q = rotated(g, g.input("q", g.dtype, [6, 64]), 32)
        return q, g.ReduceMax(g.Tile(g.Slice(q, [0], [3], [0]), [2, 1]), [-1])

    check_block(tmp_path, block)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_two_maps_of_one_tensor_take_one_kernel(tmp_path, dtype):
    def block(g):
        x = g.input("x", g.dtype, [5, 33, 96])
        return tuple(rotated(g, g.Slice(x, [start], [start + 32], [-1]), 16) for start in (0, 32))

    assert check_block(tmp_path, block, dtype=dtype) == ["pointwise"]


def test_a_reduction_takes_in_no_more_operands_than_a_kernel_can_have(capfd):
    g, feeds = Graph(), {f"x{number}": random([8, 64], seed=number) for number in range(900)}
    model = g.model(g.ReduceMax(g.Sum(*(g.input(name, np.float32, [8, 64]) for name in feeds)), [1]))
    (result,) = kiln_session(model, kiln_specialize="eager", kiln_tuning=0).run(None, feeds)
    assert_close(result, np.sum(list(feeds.values()), 0, np.float64).max(1, keepdims=True))
    assert "could not be made" not in capfd.readouterr().err
