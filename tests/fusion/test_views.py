"""Rolls, windows, odd rows and roundings, which cost no kernel and no bytes of their own."""

import numpy as np
import pytest
from layers import channels_last, check_block, image, model_of
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from support import Graph, random
from support.plans import check_plan, explain, steps


def rolled(g, x, shift, axis):
    return g.Concat(g.Slice(x, [shift], [9999], [axis]), g.Slice(x, [0], [shift], [axis]), axis=axis)


def in_windows(g, x, *shape):
    """Of 4 x 4 pixels of a 16 x 16 image. Doing it twice gives the image back."""
    return g.Reshape(g.Transpose(g.Reshape(x, [4, 4, 4, 4, -1]), perm=[0, 2, 1, 3, 4]), list(shape))


@pytest.mark.parametrize("shift", [1, 8, -3])
@pytest.mark.parametrize("axes", [[0], [2], [0, 1]])
def test_a_roll_is_a_view(tmp_path, shift, axes):
    def block(g):
        x = g.tensor("x", 9, 11, 24)
        y = x
        for axis in axes:
            y = rolled(g, y, shift, axis)
        return g.Sub(x, y)

    assert check_block(tmp_path, block) == ["pointwise"]


@pytest.mark.parametrize("ends", [(3, 9, 0, 9), (3, 7, 0, 2), (3, 7, 1, 5), (0, 4, 0, 9)])
def test_other_joins_of_two_slices_keep_their_places(tmp_path, ends):
    def block(g):
        x = g.tensor("x", 9, 8)
        return g.Neg(g.Concat(g.Slice(x, [ends[0]], [ends[1]]), g.Slice(x, [ends[2]], [ends[3]]), axis=0))

    check_block(tmp_path, block)


def test_a_residual_joins_a_product_of_windows(tmp_path):
    def block(g):
        windows = g.linear(g.tensor("x", 256, 32), 32, 24)
        return g.Add(g.tensor("skip", 1, 256, 24), in_windows(g, windows, 1, 256, 24))

    assert check_block(tmp_path, block) == ["matmul"]


def test_shifted_windows_of_a_ragged_width_are_chained(tmp_path):
    def block(g):
        x = g.tensor("x", 16, 16, 60)
        y = g.linear(in_windows(g, rolled(g, rolled(g, g.norm(x, 60), 2, 0), 2, 1), 256, 60), 60, 60)
        z = g.Add(x, rolled(g, rolled(g, in_windows(g, y, 16, 16, 60), -2, 0), -2, 1))
        return g.Add(z, g.linear(g.Gelu(g.linear(g.norm(z, 60), 60, 120)), 120, 60))

    assert "pointwise" not in check_block(tmp_path, block, tactic="chain", tolerance=6e-3)


def mlp(g, x, width):
    return g.Add(x, g.linear(g.Gelu(g.linear(g.norm(x, width), width, 2 * width)), 2 * width, width))


@pytest.mark.parametrize("width", [60, 64])
@pytest.mark.parametrize("shift", [0, 2])
def test_a_chain_runs_from_one_partition_into_windows_to_the_next(tmp_path, width, shift):
    def block(g):
        y = in_windows(g, g.linear(g.tensor("x", 256, 64), 64, width), 16, 16, width)
        y = rolled(g, rolled(g, y, -shift, 0), -shift, 1) if shift else y
        z = mlp(g, g.Add(g.tensor("skip", 16, 16, width), y), width)
        return z, g.linear(in_windows(g, g.norm(z, width), 256, width), width, 96)

    assert check_block(tmp_path, block, tactic="chain", tolerance=6e-3) == ["chain"]


@pytest.mark.parametrize("is_kept", [False, True])
def test_a_product_whose_rows_are_repeated_is_chained_unless_all_are_needed(tmp_path, is_kept):
    def block(g):
        y = g.linear(g.tensor("x", 150, 32), 32, 32)
        doubled = g.Reshape(g.Expand(g.Reshape(g.Slice(y, [0], [75]), [75, 1, 32]), [75, 2, 32]), [150, 32])
        z = mlp(g, g.Add(g.tensor("skip", 150, 32), doubled), 32)
        return (z, y) if is_kept else z

    assert len(check_block(tmp_path, block, tactic="chain", tolerance=6e-3)) == (2 if is_kept else 1)


def test_a_group_norm_with_channels_last_loads_vectors(tmp_path):
    def block(g):
        x = g.conv(image(g, 2, 32, 32, 8), 8, 80)
        grouped = g.InstanceNormalization(g.Reshape(x, [2, 4, -1]), g.weights(4), g.weights(4))
        return channels_last(g, g.conv(g.Reshape(grouped, [2, 80, 32, 32]), 80, 8, 3))

    check_block(tmp_path, block, tolerance=6e-3)
    (norm,) = (tactic for kernel, tactic in steps(tmp_path) if kernel == "reduce_rows")
    assert "lanes=4" in norm


def skewed_scores(g):
    """As for relative positions, where each query's row is shifted by its own number."""
    scores = g.MatMul(g.tensor("x", 2, 40, 32), g.weights(2, 32, 79, scale=0.2))
    padded = g.Reshape(g.Pad(scores, [0, 0, 1, 0, 0, 0]), [2, 80, 40])
    return g.Slice(g.Reshape(g.Slice(padded, [1], [80], [1]), [2, 40, 79]), [0], [40], [2])


def test_a_product_of_odd_rows_is_widened_where_nothing_shows_it(tmp_path, target_sm):
    check_block(tmp_path, skewed_scores, nv_target_sm=target_sm)
    assert explain(model_of(skewed_scores))[0]["results"][0]["shape"] == [2, 40, 80]


def test_a_widened_column_reaches_no_sum(tmp_path):
    def block(g):
        return g.ReduceSum(
            g.Slice(g.MatMul(g.tensor("x", 2, 40, 32), g.tensor("y", 2, 32, 79)), [1], [99], [2]), [0, 2]
        )

    check_block(tmp_path, block, tolerance=6e-3)


@pytest.mark.parametrize("is_also_read_whole", [False, True])
def test_a_map_is_stored_in_the_type_that_all_its_readers_want(tmp_path, is_also_read_whole):
    g, x = Graph(), random([64, 64])
    wide = g.Tanh(g.Exp(g.input("x", np.float32, x.shape)))
    views = [g.Tile(wide, [2, 2]), g.Tile(g.Transpose(wide), [3, 1])]
    outputs = [g.Cast(view, to=TensorProto.FLOAT16) for view in views] + [g.Tile(wide, [1, 5])] * is_also_read_whole
    check_plan(tmp_path, g.model(*outputs), {"x": x})
    types = [result["type"] for step in explain(g.model(*outputs)) for result in step["results"]]
    assert types.count("f32") == 2 * is_also_read_whole


@pytest.mark.parametrize("to", [TensorProto.FLOAT, TensorProto.INT32, TensorProto.DOUBLE])
def test_a_map_that_is_stored_in_fp16_is_rounded_for_readers_in_its_own_kernel(tmp_path, to):
    g, x = Graph(), np.linspace(60000, 70000, 64, dtype=np.float32)
    wide = g.Sqrt(g.Mul(g.input("x", np.float32, [64]), x))
    rounded = [g.Cast(each, to=TensorProto.FLOAT16) for each in (wide, g.Reshape(wide, [8, 8]))]
    model = g.model(
        g.IsInf(g.Cast(rounded[0], to=TensorProto.FLOAT)), g.Cast(g.Min(rounded[1], np.float16(65000)), to=to)
    )
    with np.errstate(over="ignore"):
        halves = x.astype(np.float16)
    expected = [
        np.isinf(halves),
        np.minimum(halves, np.float16(65000)).reshape(8, 8).astype(tensor_dtype_to_np_dtype(to)),
    ]
    check_plan(tmp_path, model, {"x": x}, reference=lambda x: expected, optimize=False)
