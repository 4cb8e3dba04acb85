"""Attention skips the tiles of keys that a mask removes, however the mask is made."""

import numpy as np
import pytest
from references import softmax

from support import Graph, assert_close, cuda, device, kiln_session, random, run_bound
from support.plans import explain, steps

SHAPE = BATCH, HEADS, TOKENS, SIZE = 2, 2, 460, 64
HALF = np.float16
ROW, KEY = np.arange(TOKENS)[:, None], np.arange(TOKENS)
CAUSAL, WINDOW = KEY <= ROW, abs(KEY - ROW) <= 21
PADDED = np.stack([KEY < 101, KEY >= 333])[:, None, None]
LOWEST = float(np.finfo(HALF).min)
each_kernel = pytest.mark.parametrize(
    "tactic",
    [
        "mma queries=64 keys=32",
        "mma queries=128 keys=64",
        pytest.param("mma promoted queries=32 keys=64", marks=pytest.mark.needs_sm(86)),
        pytest.param("wgmma queries=64 keys=64 ordered", marks=pytest.mark.needs_sm(90)),
        pytest.param("wgmma queries=128 keys=64 interleaved", marks=pytest.mark.needs_sm(90)),
    ],
)


def spelt_out(hide, shape=SHAPE):
    g = Graph()
    q, k, v = (g.input(name, HALF, shape) for name in "qkv")
    scores = g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 1, 3, 2])), HALF(0.125))
    return g.model(g.MatMul(g.Softmax(hide(g, scores)), v))


def additive(mask_shape, shape=SHAPE):
    return spelt_out(lambda g, scores: g.Add(scores, g.input("mask", HALF, mask_shape)), shape)


def operands():
    return {name: random(SHAPE, HALF, seed=seed) for seed, name in enumerate("qkv")}


class Runner:
    def __init__(self, folder, model, tactic="mma queries=64 keys=32"):
        options = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_dump_dir": str(folder)}
        options |= {"kiln_card": "rtx3060"} if "promoted" in tactic else {}
        self.session = kiln_session(model, kiln_tactic_filter=f"skipping {tactic}", **options)
        assert any({"skipping", *tactic.split()} <= set(name.split()) for _, name in steps(folder))

    def check(self, feeds, bias, most_computed=None):
        if device.is_simulated():
            cuda.reset_counts()
        (result,) = run_bound(self.session, feeds)
        q, k, v = (np.repeat(x := feeds[name].astype(np.float64), HEADS // x.shape[1], 1) for name in "qkv")
        with np.errstate(invalid="ignore"):
            assert_close(result, softmax(q @ k.swapaxes(-1, -2) / 8 + bias) @ v, 4e-3)
        if most_computed and device.is_simulated():
            assert cuda.executed()["multiply_adds"] < most_computed * 2 * BATCH * HEADS * 512**2 * SIZE


def mask_of(visible, hidden=LOWEST):
    return np.where(visible, 0, hidden).astype(HALF)


@each_kernel
def test_one_plan_follows_each_run_s_mask(tmp_path, tactic):
    runner = Runner(tmp_path, additive([TOKENS, TOKENS]), tactic)
    for mask, most in [(mask_of(CAUSAL), 0.65), (mask_of(WINDOW, -np.inf), 0.5), (mask_of(KEY + ROW >= 0), None)]:
        runner.check(operands() | {"mask": mask}, mask, most)


@each_kernel
def test_padding_on_either_side(tmp_path, tactic):
    mask = mask_of(PADDED, -10000)
    Runner(tmp_path, additive(mask.shape), tactic).check(operands() | {"mask": mask}, mask, 0.35)


@each_kernel
def test_rows_that_are_masked_entirely(tmp_path, tactic):
    runner = Runner(tmp_path, additive([TOKENS, TOKENS]), tactic)
    # Under a finite mask such a row attends to all keys, and under an infinite one it is NaN.
    for hidden in (-10000, -np.inf):
        mask = mask_of(WINDOW & (ROW != 70) & (ROW < 250), hidden)
        runner.check(operands() | {"mask": mask}, mask)


@each_kernel
def test_a_mask_counts_wherever_it_is_not_zero(tmp_path, tactic):
    runner = Runner(tmp_path, additive([TOKENS, TOKENS]), tactic)
    for row, key, bias in [(0, 0, 8), (70, 63, 8), (200, 64, LOWEST), (459, 257, 8), (383, 128, np.nan)]:
        mask = mask_of(CAUSAL)
        mask[row, key] = bias
        runner.check(operands() | {"mask": mask}, mask)


@pytest.mark.simulator
def test_attention_reads_no_mask_where_it_is_level(tmp_path):
    runner, read = Runner(tmp_path, additive([TOKENS, TOKENS])), []
    for bias in (0, -3 * ROW, KEY % 2):
        runner.check(operands() | {"mask": np.full([TOKENS, TOKENS], bias, HALF)}, bias)
        read.append(cuda.executed()["global_bytes"])
    assert read[0] == read[1] < read[2] - 0.9 * 2 * BATCH * HEADS * TOKENS**2


def test_a_boolean_mask_and_a_stored_one(tmp_path):
    boolean = spelt_out(lambda g, scores: g.Where(g.input("mask", bool, WINDOW.shape), scores, HALF(-np.inf)))
    Runner(tmp_path / "boolean", boolean).check(operands() | {"mask": WINDOW}, mask_of(WINDOW, -np.inf), 0.35)
    stored = spelt_out(lambda g, scores: g.Add(scores, mask_of(CAUSAL)))
    Runner(tmp_path / "stored", stored).check(operands(), mask_of(CAUSAL), 0.6)


def test_causal_attention_whose_heads_share_their_keys(tmp_path):
    g = Graph(23)
    k, v = (g.input(name, HALF, [BATCH, 1, TOKENS, SIZE]) for name in "kv")
    model = g.model(g.Attention(g.input("q", HALF, SHAPE), k, v, is_causal=1))
    feeds = {name: x if name == "q" else x[:, :1].copy() for name, x in operands().items()}
    Runner(tmp_path, model).check(feeds, mask_of(CAUSAL, -np.inf), 0.65)


def test_what_shows_through_a_mask_is_not_skipped(tmp_path):
    mask = mask_of(CAUSAL, -10000)
    runner = Runner(tmp_path, additive(mask.shape))
    for name, value in [("k", np.nan), ("v", np.nan), ("v", np.inf)]:
        feeds = operands() | {"mask": mask}
        feeds[name][1, 0, -1, 5] = value
        runner.check(feeds, mask)
    feeds = operands() | {"mask": mask}
    feeds["q"][1, 1, 3], feeds["k"][1, 1, -1] = 48, 32
    runner.check(feeds, mask)


def count_steps(model, **options):
    planned = explain(model, kiln_card="rtx5070", **options)
    return len(planned), any("skipping" in step["tactic"] for step in planned)


def test_only_large_attention_with_a_shared_mask_looks_at_it():
    large = [1, 16, 2048, 64]
    assert count_steps(additive([2048, 2048], large))[1]
    assert count_steps(additive([2048, 2048], large), kiln_disabled_tactics="skipping") == (1, False)
    assert count_steps(additive([16, 2048, 2048], large)) == (1, False)
    assert count_steps(additive([TOKENS, TOKENS])) == (1, False)
    assert count_steps(spelt_out(lambda g, scores: scores, large)) == (1, False)
