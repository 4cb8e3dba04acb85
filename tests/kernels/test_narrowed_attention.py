"""fp32 attention at the rate of fp16. A block whose operands do not suit fp16 is done again in TF32."""

import numpy as np
import pytest
from references import softmax

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, kiln_session, random, run_bound
from support.plans import explain, steps

pytestmark = pytest.mark.needs_sm(86)
SCALE = 0.125


def model_of(shapes):
    g = Graph()
    q, k, v, bias = (g.input(name, np.float32, shape) for name, shape in shapes.items())
    return g.model(g.MatMul(g.Softmax(g.Add(g.Mul(g.MatMul(q, g.Transpose(k, perm=[0, 2, 1])), SCALE), bias)), v))


def checked_error(result, *operands):
    """Holds every result to the bound of docs/accuracy.md, and gives the L2 error."""
    q, k, v, bias = (x.astype(np.float64) for x in operands)
    with np.errstate(invalid="ignore"):
        weights = softmax(q @ k.swapaxes(-1, -2) * SCALE + bias)
        exact = weights @ v
        of_scores = np.nan_to_num(2.0**-10 * SCALE * abs(q) @ abs(k).swapaxes(-1, -2)).max(-1, keepdims=True)
        bound = (2.0**-10 + 2.0**-8 + 2 * (of_scores + 2.0**-12)) * (weights @ abs(v))
        is_finite = np.isfinite(exact)
        assert (abs(result - exact) <= bound)[is_finite].all()
    np.testing.assert_array_equal(np.isfinite(result), is_finite)
    return np.linalg.norm(result[is_finite] - exact[is_finite]) / np.linalg.norm(exact[is_finite])


def options_for(words):
    disabled = {} if "prescaled" in words else {"kiln_disabled_tactics": "prescaled"}
    return {"kiln_card": "rtx3060", "kiln_specialize": "eager", "kiln_tactic_filter": words} | disabled


@pytest.fixture(params=["promoted", "promoted prescaled"])
def form(request):
    """Each block narrows the keys and values, or a kernel before them all."""
    return request.param


class Runner:
    def __init__(self, folder, form, tactic="queries=64 keys=32 warps=4x1", keys=90, head=40, channels=24):
        self.shapes = {"q": [1, 70, head], "k": [1, keys, head], "v": [1, keys, channels], "bias": [70, keys]}
        words = f"{form} {tactic}"
        self.session = kiln_session(
            model_of(self.shapes), kiln_deterministic=1, kiln_dump_dir=str(folder), **options_for(words)
        )
        ((kernel, name),) = steps(folder)
        assert kernel == ("narrow_keys attention" if "prescaled" in form else "attention")
        assert set(words.split()) <= set(name.split())

    def operands(self):
        return {name: random(shape, seed=seed) for seed, (name, shape) in enumerate(self.shapes.items())}

    def redone(self):
        return kiln.statistics(self.session)[0]["steps_redone"]

    def check(self, feeds):
        """Gives whether anything was redone."""
        feeds, before = {name: x.astype(np.float32) for name, x in feeds.items()}, self.redone()
        (result,) = self.session.run(None, feeds)
        self.error = checked_error(result, *feeds.values())
        return self.redone() > before


@pytest.mark.parametrize(
    ("tactic", "sizes"),
    [
        ("queries=128 keys=32 warps=4x1", {}),
        ("queries=128 keys=64 warps=8x1", {"head": 64, "channels": 64, "keys": 130}),
        ("queries=32 keys=64 warps=2x2", {}),
        ("queries=64 keys=64 warps=4x1", {"keys": 50}),
        ("", {"head": 80, "channels": 80, "keys": 40}),
    ],
)
def test_tilings(tmp_path, form, tactic, sizes):
    runner = Runner(tmp_path, form, tactic, **sizes)
    feeds = runner.operands()
    assert not runner.check(feeds) and runner.error < 1e-3
    assert runner.check(feeds | {"q": feeds["q"] * 2.0**30, "k": feeds["k"] * 2.0**-30}) and runner.error < 1e-3


def test_operands_of_any_size(tmp_path, form):
    runner = Runner(tmp_path, form)
    feeds = runner.operands()
    for power in (-40, -12, 20, 40):
        assert not runner.check(feeds | {"v": feeds["v"] * 2.0**power}) and runner.error < 1e-3
    assert not runner.check(feeds | {"q": feeds["q"] * 2.0**-40, "k": feeds["k"] * 2.0**-40})
    assert not runner.check(feeds | {"v": feeds["v"] * (np.arange(24) % 2)})
    assert runner.check(feeds | {"q": feeds["q"] * 2.0**-14, "k": feeds["k"] * 2.0**14}) and runner.error < 1e-3


def test_what_fp16_would_lose_is_done_again(tmp_path, form):
    runner = Runner(tmp_path, form)

    def changed(**changes):
        feeds = runner.operands()
        for name, (place, factor, offset) in changes.items():
            feeds[name][place] = feeds[name][place] * factor + offset
        return feeds

    late_key, one_score = np.s_[:, 80], np.s_[5, 80]
    assert runner.check(changed(v=(late_key, 1e7, 0)))
    assert runner.check(changed(v=(np.s_[..., 3], 1e-7, 0)))
    assert runner.check(changed(v=(np.s_[..., 3], 0, 3e-7)))
    assert runner.check(changed(v=(late_key, 1e-7, 0), bias=(one_score, 1, 40)))
    assert runner.check(changed(v=(np.s_[:, 32:], 1e-7, 0), bias=(np.s_[:, :32], 1, -18)))
    assert runner.check(changed(k=(np.s_[0, 80, 0], 0, -1e6), q=(np.s_[..., 0], 0, 1e-6)))
    runner.check(changed(v=(np.s_[0, 80, 2], 1, np.inf)))
    runner.check(changed(q=(np.s_[0, 7, 2], 1, np.nan)))
    runner.check(changed(bias=(np.s_[4], 1, -np.inf)))


@pytest.mark.parametrize("channel", [0, 3, 22])
@pytest.mark.parametrize("power", [-28, -40])
def test_a_channel_that_underflows_is_not_taken_for_zeros(tmp_path, form, channel, power):
    runner = Runner(tmp_path, form)
    feeds = runner.operands()
    feeds["v"][..., channel] *= 2.0**power
    assert runner.check(feeds)


def test_one_small_result_keeps_its_digits(tmp_path, form):
    """Under a causal mask, the first queries see only the values that are small."""
    runner = Runner(tmp_path, form)
    for power in range(-36, -11, 3):
        feeds = runner.operands() | {"bias": np.where(np.tri(70, 90), 0, -1e9)}
        feeds["v"][:, :4, 5] *= 2.0**power
        runner.check(feeds)


def test_weights_that_all_underflow_in_one_direction(tmp_path, form):
    """Nearly all the weight goes to a key whose values are zeros."""
    runner = Runner(tmp_path, form, keys=2048)
    feeds = runner.operands()
    for power in range(-33, -14, 3):
        bias = np.where(np.arange(2048) > 0, np.log(1.49 * 2.0**power), 0) * np.ones([70, 1])
        runner.check(feeds | {"q": feeds["q"] * 0, "v": (feeds["v"] * 0 + 1) * (bias[0, :, None] < 0), "bias": bias})


def test_a_block_whose_keys_are_all_masked_reads_none(tmp_path, form):
    shapes = {"q": [2, 128, 32], "k": [2, 64, 32], "v": [2, 64, 32], "bias": [128, 64]}
    q, k, v, bias = (random(shape, seed=seed) for seed, shape in enumerate(shapes.values()))
    bias[64:] = -np.inf
    words = f"{form} skipping queries=64 keys=32"
    session = kiln_session(model_of(shapes), kiln_tuning=0, kiln_dump_dir=str(tmp_path), **options_for(words))
    assert any(set(words.split()) <= set(name.split()) for _, name in steps(tmp_path))
    (result,) = run_bound(session, dict(zip(shapes, (q, k, v, bias))))
    with np.errstate(invalid="ignore"):
        assert_close(result, softmax(q.astype(np.float64) @ k.swapaxes(1, 2) * SCALE + bias) @ v, "tf32")


def test_large_values_that_a_mask_hides_do_not_cost_the_others_their_digits(tmp_path, form):
    shapes = {"q": [2, 128, 32], "k": [2, 128, 32], "v": [2, 128, 32], "bias": [128, 128]}
    q, k, v, bias = (random(shape, seed=seed) for seed, shape in enumerate(shapes.values()))
    bias[:, :64] = -np.inf
    v[:, :64] *= 2.0**24
    words = f"{form} skipping queries=64 keys=32"
    session = kiln_session(model_of(shapes), kiln_tuning=0, kiln_dump_dir=str(tmp_path), **options_for(words))
    assert any(set(words.split()) <= set(name.split()) for _, name in steps(tmp_path))
    assert checked_error(*run_bound(session, dict(zip(shapes, (q, k, v, bias)))), q, k, v, bias) < 1e-3


def test_each_head_has_its_own_scale_and_peaks(tmp_path, form):
    g = Graph(23)
    shapes = {"q": [2, 4, 100, 32], "k": [2, 2, 100, 32], "v": [2, 2, 100, 32]}
    inputs = [g.input(name, np.float32, shape) for name, shape in shapes.items()]
    model = g.model(g.Attention(*inputs, is_causal=1, scale=SCALE))
    words = f"{form} queries=64 keys=32"
    session = kiln_session(model, kiln_deterministic=1, kiln_dump_dir=str(tmp_path), **options_for(words))
    assert any(set(words.split()) <= set(name.split()) for _, name in steps(tmp_path))
    q, k, v = (random(shape, seed=seed) for seed, shape in enumerate(shapes.values()))
    scales = np.float32([2.0**-30, 1, 2.0**30, 2.0**12]).reshape(2, 2, 1, 1)
    for redone in (0, 1):
        (result,) = run_bound(session, {"q": q, "k": k, "v": v * scales})
        causal = np.where(np.tri(100), 0, -np.inf)
        assert checked_error(result / scales.repeat(2, 1), q, k.repeat(2, 1), v.repeat(2, 1), causal) < 1e-3
        assert kiln.statistics(session)[0]["steps_redone"] == redone
        k[1, 1, 99, 0], q[1, 2:, :, 0] = 1e6, 1e-6


@pytest.mark.parametrize(
    ("tokens", "workspace", "has_copy"), [(4096, 0, True), (128, 0, False), (4096, 1 << 26, False)]
)
def test_keys_are_narrowed_beforehand_if_many_blocks_read_them_and_there_is_room(tokens, workspace, has_copy):
    shape = [12 * 4096 // tokens, tokens, 64]
    model = model_of({"q": shape, "k": shape, "v": shape, "bias": [1]})
    (step,) = explain(model, kiln_card="rtx5070", nv_max_workspace_size=workspace)
    assert ("prescaled" in step["tactic"]) == has_copy


@pytest.mark.parametrize(
    ("card", "precision", "is_narrowed"),
    [("rtx5070", "auto", True), ("rtx5070", "tf32", False), ("h200", "auto", False)],
)
def test_the_cost_model_narrows_where_it_pays(card, precision, is_narrowed):
    model = model_of({"q": [12, 1024, 64], "k": [12, 1024, 64], "v": [12, 1024, 64], "bias": [12, 1024, 1024]})
    (step,) = explain(model, kiln_card=card, kiln_precision=precision)
    assert ("promoted" in step["tactic"]) == is_narrowed
