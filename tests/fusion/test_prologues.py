"""Tiled products that apply a norm or a gate to their left operand on its way into shared memory."""

import ml_dtypes
import numpy as np
import pytest
from layers import check_block, feeds_for, image, model_of

from support import kiln_session
from support.graphs import onnx_type
from support.plans import explain


def normed_product(rows, depth, columns):
    return lambda g: g.linear(g.norm(g.tensor("x", rows, depth), depth), depth, columns)


def excited_product(shape, filters):
    def block(g):
        gate = g.tensor("gate", shape[0], shape[-1], 1, 1)
        return g.Transpose(g.conv(g.Mul(image(g, *shape), gate), shape[-1], filters), perm=[0, 2, 3, 1])

    return block


TACTICS = [
    ("tile=128x64", {}),
    ("tile=96x64 promoted", {"kiln_card": "rtx3060", "kiln_precision": "auto"}),
    ("tile=32x32 warps=2x1x4", {}),
    ("tile=48x64", {}),
    ("tile=64x64", {"nv_target_sm": "sm75"}),
]


@pytest.mark.needs_sm(86)
@pytest.mark.parametrize(("tactic", "options"), TACTICS)
@pytest.mark.parametrize(("rows", "depth"), [(192, 256), (131, 200), (67, 1096)])
def test_a_layer_norm_costs_no_pass(tmp_path, tactic, options, rows, depth):
    block = normed_product(rows, depth, 600)
    feeds = feeds_for(model_of(block))
    feeds["x"][5] += np.float16(200)
    feeds["x"][-1] *= np.float16(1000)
    assert check_block(tmp_path, block, feeds, tactic=f"mma prologue {tactic}", **options) == ["matmul"]


@pytest.mark.needs_sm(86)
@pytest.mark.parametrize(("tactic", "options"), TACTICS)
@pytest.mark.parametrize("shape", [(3, 7, 7, 328), (2, 8, 12, 512)])
def test_an_excitation_costs_no_pass(tmp_path, tactic, options, shape):
    assert check_block(tmp_path, excited_product(shape, 136), tactic=f"mma prologue {tactic}", **options) == ["matmul"]


@pytest.mark.needs_sm(80)
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_gated_pair_of_products_shares_an_rms_norm(tmp_path, dtype):
    def block(g):
        y = g.SimplifiedLayerNormalization(g.tensor("x", 70, 320), g.weights(320, low=0.5, high=1.5))
        # The reference rounds it too, since the gate magnifies that.
        y = g.Cast(g.Cast(y, to=onnx_type(g.rounding)), to=onnx_type(g.dtype))
        return g.Mul(g.silu(g.linear(y, 320, 640)), g.linear(y, 320, 640))

    assert check_block(tmp_path, block, dtype=dtype, tactic="prologue paired") == ["matmul"]


def test_a_split_depth_has_the_statistics_of_whole_rows(tmp_path):
    assert check_block(tmp_path, normed_product(40, 1024, 96), tactic="prologue split=2") == ["matmul"]


def test_an_infinity_at_the_end_of_a_row_stays_one():
    def block(g):
        return g.MatMul(g.Mul(g.tensor("x", 64, 72), g.tensor("gate", 72)), g.weights(72, 600, low=0.5, high=1))

    model = model_of(block)
    feeds = feeds_for(model)
    feeds["x"][3, -1], feeds["gate"][-1] = np.inf, 1
    options = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_tactic_filter": "mma prologue"}
    assert ["prologue" in step["tactic"] for step in explain(model, **options)] == [True]
    (y,) = kiln_session(model, **options).run(None, feeds)
    assert np.isposinf(y[3]).all() and np.isfinite(np.delete(y, 3, 0)).all()


def test_a_norm_is_not_repeated_for_many_tiles_of_columns():
    plan = explain(model_of(normed_product(4096, 768, 3072)), kiln_card="rtx5070")
    assert [step["kernels"] for step in plan] == [["reduce_rows"], ["matmul"]]
