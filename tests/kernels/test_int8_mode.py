"""`kiln_precision=int8`: large products are rotated and quantised, with no calibration."""

import ml_dtypes
import numpy as np
import pytest
from references import attention

import onnxruntime_ep_kiln as kiln
from support import Graph, kiln_session, random
from support.plans import explain

HALF = np.float16


def row_errors(result, exact):
    return np.linalg.norm(result - exact, axis=-1) / np.linalg.norm(exact, axis=-1)


def linear(weights, rows=None, finish=lambda g, y: y):
    g = Graph()
    return g.model(finish(g, g.MatMul(g.input("x", weights.dtype, [rows, len(weights)]), weights)))


@pytest.mark.parametrize("dtype", [HALF, np.float32, ml_dtypes.bfloat16])
def test_weights_take_a_byte_each(dtype):
    session = kiln_session(linear(random([512, 576], dtype)), kiln_precision="int8")
    assert 512 * 576 < kiln.statistics(session)[0]["weight_bytes"] < 1.1 * 512 * 576


def in_eight_bits(rows, block):
    rotation = np.ones([1, 1])
    while len(rotation) < block:
        rotation = np.kron(rotation, 0.5 - np.eye(4)[::-1])
    rows = (rows.astype(np.float64).reshape(-1, block) @ rotation).reshape(rows.shape)
    step = abs(rows).max(1, keepdims=True) / 127
    return np.round(rows / step) * step


@pytest.mark.parametrize(
    ("dtype", "depth", "block"), [(HALF, 576, 64), (np.float32, 576, 64), (HALF, 512, 256), (HALF, 4352, 256)]
)
def test_rotation_tames_outliers_in_rows_of_any_scale(dtype, depth, block, target_sm):
    x, weights = random([21, depth]), random([depth, 520], dtype, scale=0.05)
    x[:, [7, 300]] *= 60
    x = (x * 2.0 ** np.arange(-13, 8)[:, None]).astype(dtype)
    exact = x.astype(np.float64) @ weights
    (result,) = kiln_session(linear(weights), kiln_precision="int8", nv_target_sm=target_sm).run(None, {"x": x})
    rotated, plain = (in_eight_bits(x, size) @ in_eight_bits(weights.T, size).T for size in (block, 1))
    np.testing.assert_allclose(row_errors(result, exact), row_errors(rotated, exact), rtol=0.15)
    assert row_errors(result, exact).mean() < row_errors(plain, exact).mean() / 2
    assert (abs(result - exact) < 0.06 * exact.std(1, keepdims=True)).all()


def test_zeros_stay_zero_and_nan_stays_in_its_row():
    x = random([6, 512], HALF)
    x[1], x[2, 9], x[3, 9], x[4] = 0, np.nan, np.inf, 60000
    session = kiln_session(linear(random([512, 512], HALF, scale=1e-3)), kiln_precision="int8")
    (result,) = session.run(None, {"x": x})
    assert (result[1] == 0).all() and np.isnan(result[2]).all() and not np.isfinite(result[3]).any()
    assert np.isfinite(result[[0, 4, 5]]).all()


@pytest.mark.full
def test_the_deepest_product_in_eight_bits():
    x, weights = random([3, 1 << 15], HALF), random([1 << 15, 512], HALF, scale=0.01)
    session = kiln_session(linear(weights), kiln_precision="int8", kiln_specialize="none")
    assert kiln.statistics(session)[0]["weight_bytes"] < 1.1 * weights.size
    assert row_errors(session.run(None, {"x": x})[0], x.astype(np.float32) @ weights.astype(np.float32)).max() < 0.02


def attend(tokens, size):
    g = Graph()
    q, k, v = (g.input(name, HALF, [2, tokens, size]) for name in "qkv")
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), HALF(0.125))
    return g.model(g.MatMul(g.Softmax(scores), v))


@pytest.mark.parametrize("card", ["rtx2060", pytest.param("rtx3060", marks=pytest.mark.needs_sm(86))])
def test_scores_are_of_codes_whatever_the_keys_share(tmp_path, card):
    feeds = {name: random([2, 150, 64], HALF, seed=seed) for seed, name in enumerate("qkv")}
    feeds["k"] += random([64], HALF, scale=30)
    exact = attention(*(x.astype(np.float64) for x in feeds.values()), 0.125)
    session = kiln_session(attend(None, 64), kiln_precision="int8", kiln_card=card, kiln_dump_dir=str(tmp_path))
    assert row_errors(session.run(None, feeds)[0], exact).max() < 0.035
    assert all(".s8.s8" in path.read_text() for path in tmp_path.glob("*attention_*.ptx"))
    assert any(tmp_path.glob("*attention_*.ptx"))


def test_small_and_exact_products_are_left_alone():
    def launches(model):
        return [len(explain(model, kiln_card="rtx5070", kiln_precision=mode)) for mode in ("auto", "int8")]

    weights = random([512, 512], HALF)
    assert launches(linear(weights, 1024)) == [1, 2]
    assert launches(linear(weights, 32)) == launches(linear(weights[:, :64], 1024)) == [1, 1]
    assert launches(attend(256, 64)) == [1, 1]
    assert len(set(launches(linear(weights, 1024, lambda g, y: g.ArgMax(y, axis=1))))) == 1
