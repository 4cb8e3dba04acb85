"""GroupQueryAttention's norms, windowed and quantised caches, padded chunks and shared caches, against NumPy."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest
from onnx.reference import ReferenceEvaluator

from support import Graph, assert_close, cpu_session, from_device, kiln_session, random, single_node, to_device
from support import empty_on_device as empty
from support.plans import check_plan, kernels, steps
from support.sessions import run

CODES = {"int8": (np.int8, 127), "int4": (np.uint8, 7), "fp8": (ml_dtypes.float8_e4m3fn, 448)}
PLANS = {"generic": {"kiln_specialize": "none"}, "specialized": {"kiln_specialize": "eager"}}
ALL_PLANS = PLANS | {"unfused": {"kiln_specialize": "none", "kiln_fusion": 0}}
needs_new_cpu_provider = pytest.mark.skipif(
    tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32), reason="older schemas lack these forms"
)
pytestmark = needs_new_cpu_provider


@dataclass
class Decoder:
    """One layer, and the whole history of its sequences in float64."""

    heads: int = 4
    key_heads: int = 2
    size: int = 32
    dtype: type = np.float16
    has_norms: bool = False
    has_counts: bool = False
    has_bias: bool = False
    codes: str = ""
    scale_shape: tuple = (1,)
    attributes: dict = field(default_factory=dict)

    def __post_init__(self):
        angles = random([700, self.size // 2], high=6.28)
        self.cos, self.sin = np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)
        self.norms = [random([self.size], self.dtype, seed=seed, low=0.5, high=1.5) for seed in (0, 1)]
        self.cache_type, largest = CODES.get(self.codes, (self.dtype, 1))
        self.scales = [random(self.scale_shape, seed=seed, low=2, high=4) / largest for seed in (0, 1)]
        self.history = {}

    def model(self):
        g = Graph()
        packed = g.input("x", self.dtype, ["b", "s", (self.heads + 2 * self.key_heads) * self.size])
        past = [g.input(name, self.cache_type, ["b", self.key_heads, "p", "d"]) for name in ("past_k", "past_v")]
        last = g.input("last", np.int32, ["b"])
        total = g.Cast(g.Gather(g.Shape(g.input("mask", np.int64, ["b", "t"])), 1), to=6)
        operands = [packed, None, None, *past, last, total, self.cos, self.sin, None]
        operands += [g.input("bias", self.dtype, ["b", 1, "s", "t"]) if self.has_bias else None, None]
        operands += self.scales if self.codes else [None, None]
        operands += self.norms if self.has_norms else [None, None]
        operands.append(g.input("counts", np.int32, ["b"]) if self.has_counts else None)
        attributes = {"num_heads": self.heads, "kv_num_heads": self.key_heads, "do_rotary": 1, **self.attributes}
        if self.codes:
            mode = "PER_TENSOR" if self.scale_shape == (1,) else "PER_CHANNEL"
            attributes |= {"k_quant_type": mode, "v_quant_type": mode}
            attributes["kv_cache_bit_width"] = 4 if self.codes == "int4" else 8
        g.GroupQueryAttention(*operands, outputs=["y", "keys", "values"], domain="com.microsoft", **attributes)
        return g.model(("y", self.dtype, None), ("keys", self.cache_type, None), ("values", self.cache_type, None))

    def empty_cache(self, batch, capacity):
        width = self.size // 2 if self.codes == "int4" else self.size
        filling = np.nan if self.codes in ("", "fp8") else 77
        return np.full([batch, self.key_heads, capacity, width], filling, self.cache_type)

    def feeds(self, tokens, counts, total=None):
        lengths = [self.length(b) + count for b, count in enumerate(counts)]
        shape = [len(counts), tokens, (self.heads + 2 * self.key_heads) * self.size]
        feeds = {"x": random(shape, self.dtype, seed=sum(lengths)), "last": np.array(lengths, np.int32) - 1}
        feeds["mask"] = np.ones([len(counts), total or max(*lengths, tokens)], np.int64)
        if self.has_counts:
            feeds["counts"] = np.array(counts, np.int32)
        if self.has_bias:
            feeds["bias"] = random([len(counts), 1, tokens, feeds["mask"].shape[1]], self.dtype)
        return feeds

    def length(self, sequence):
        return self.history[sequence].shape[2] if sequence in self.history else 0

    def prepared(self, x, number, positions):
        if self.has_norms:
            epsilon = self.attributes.get("qk"[number] + "_norm_epsilon", self.attributes.get("qk_norm_epsilon", 1e-6))
            x = x / np.sqrt(np.mean(x * x, -1, keepdims=True) + epsilon) * self.norms[number].astype(np.float64)
        cos, sin = self.cos[positions].astype(np.float64), self.sin[positions].astype(np.float64)
        first, second = np.split(x, 2, -1)
        return np.concatenate([first * cos - second * sin, second * cos + first * sin], -1)

    def step_of(self, number):
        return self.scales[number].astype(np.float64).reshape(-1, 1, self.scale_shape[-1]) if self.codes else 1

    def decoded(self, rows, number):
        if self.codes == "int4":
            rows = np.stack([rows & 15, rows >> 4], -1).reshape(*rows.shape[:-1], -1) - 8.0
        return rows.astype(np.float64) * self.step_of(number)

    def check_rows(self, stored, exact, number):
        """Rounding a value that lies near the middle of two codes may go either way."""
        if not self.codes:
            return assert_close(stored, exact, label="cache")
        largest, step = CODES[self.codes][1], self.step_of(number)
        ratio = np.clip(exact / step, -largest - (self.codes != "fp8"), largest)
        allowed = np.maximum(np.abs(ratio) / 16, 2**-10) if self.codes == "fp8" else 0.5
        assert np.all(np.abs(self.decoded(stored, number) / step - ratio) <= allowed + 1e-5 * largest)

    def resident(self, length, capacity):
        at_once = max(capacity - self.attributes.get("local_window_size", 1) + 1, 1)
        return length + at_once * (-max(length - capacity, 0) // at_once)

    def check(self, feeds, counts, y, caches, tolerance=None):
        """Compares a step's results, and adds its tokens to the history."""
        for b, count in enumerate(counts):
            start, x = self.length(b), feeds["x"][b, :count].astype(np.float64)
            own, end = start + np.arange(count), start + count
            x = x.reshape(count, self.heads + 2 * self.key_heads, self.size).transpose(1, 0, 2)
            q, k, v = np.split(x, [self.heads, self.heads + self.key_heads])
            new = np.stack([self.prepared(k, 1, own), v])
            whole = np.concatenate([self.history.get(b, new[:, :, :0]), new], 2)
            held = self.resident(end, caches[0].shape[2])
            for number, cache in enumerate(caches):
                self.check_rows(cache[b, :, :held], whole[number, :, end - held :], number)
                if self.codes:
                    whole[number, :, end - held :] = self.decoded(cache[b, :, :held], number)
            self.history[b] = whole
            k, v = np.repeat(whole, self.heads // self.key_heads, 1)
            scores = self.prepared(q, 0, own) @ k.transpose(0, 2, 1) * self.size**-0.5
            if self.has_bias:
                scores += feeds["bias"][b, :, :count, :end].astype(np.float64)
            behind = own[:, None] - np.arange(end)
            if self.attributes.get("causal", 1):
                scores[:, (behind < 0) | (behind >= self.attributes.get("local_window_size", end))] = -np.inf
            weights = np.exp(scores) / np.exp(scores).sum(-1, keepdims=True)
            expected = (weights @ v).transpose(1, 0, 2).reshape(count, self.heads * self.size)
            assert_close(y[b, :count], expected, tolerance, f"tokens {start} to {end}")


def converse(decoder, capacity, turns, total=None, tolerance=None, **options):
    """Runs turns of (tokens, counts...) with past and present in one buffer."""
    session = kiln_session(decoder.model(), kiln_tuning=0, **options)
    turns = [turn if isinstance(turn, tuple) else (turn, turn) for turn in turns]
    caches = [to_device(decoder.empty_cache(len(turns[0]) - 1, capacity)) for _ in "kv"]
    for tokens, *counts in turns:
        feeds, binding = decoder.feeds(tokens, counts, total), session.io_binding()
        inputs = {name: to_device(x) for name, x in feeds.items()} | dict(zip(("past_k", "past_v"), caches))
        y = empty([len(counts), tokens, decoder.heads * decoder.size], decoder.dtype)
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in zip(("y", "keys", "values"), [y, *caches]):
            binding.bind_ortvalue_output(name, value)
        session.run_with_iobinding(binding)
        decoder.check(feeds, counts, from_device(y), [from_device(cache) for cache in caches], tolerance)


def converse_apart(decoder, capacity, turns, session):
    caches = [np.nan_to_num(decoder.empty_cache(len(turns[0]) - 1, capacity)) for _ in "kv"]
    for tokens, *counts in turns:
        feeds = decoder.feeds(tokens, counts)
        y, *caches = run(session, feeds | dict(zip(("past_k", "past_v"), caches)))
        decoder.check(feeds, counts, y, caches)


WINDOWED = {"local_window_size": 8, "sliding_window_cache": 1}
FORMS = {
    "bidirectional": ({"attributes": {"causal": 0}}, 40, [(7, 7), (1, 1), (20, 20)]),
    "window": ({"attributes": WINDOWED}, 8, [(5, 5), (1, 1), (2, 2), (1, 1), (3, 3), (21, 21), (1, 1)]),
    "slack": ({"attributes": WINDOWED, "has_bias": True}, 11, [(10, 10), (1, 1), (1, 1), (1, 1), (19, 19)]),
    "chunks": ({"has_counts": True}, 40, [(6, 6, 2), (6, 3, 6), (1, 0, 1), (6, 6, 0)]),
    "window-chunks": ({"has_counts": True, "attributes": WINDOWED}, 8, [(6, 6, 2), (6, 4, 6), (1, 0, 1), (6, 6, 0)]),
    "int8": ({"codes": "int8"}, 40, [(19, 19), (1, 1)]),
    "int4": ({"codes": "int4", "scale_shape": (1, 2, 1, 32)}, 40, [(19, 19), (1, 1)]),
}


@pytest.mark.parametrize(("form", "capacity", "turns"), FORMS.values(), ids=FORMS)
def test_the_reference_agrees_with_the_cpu_provider(form, capacity, turns):
    decoder = Decoder(**form, dtype=np.float32)
    converse_apart(decoder, capacity, turns, cpu_session(decoder.model()))


@pytest.mark.parametrize("plan", ALL_PLANS.values(), ids=ALL_PLANS)
@pytest.mark.parametrize(("form", "capacity", "turns"), FORMS.values(), ids=FORMS)
def test_forms_in_place(form, capacity, turns, plan):
    converse(Decoder(**form), capacity, turns, **plan)


@pytest.mark.parametrize(("form", "capacity", "turns"), FORMS.values(), ids=FORMS)
def test_forms_with_a_present_of_their_own(form, capacity, turns):
    decoder = Decoder(**form)
    converse_apart(decoder, capacity, turns, kiln_session(decoder.model(), kiln_specialize="eager", kiln_tuning=0))


@pytest.mark.parametrize("plan", ALL_PLANS.values(), ids=ALL_PLANS)
@pytest.mark.parametrize("size", [24, 80, 128])
def test_norms(size, plan):
    attributes = {"qk_norm_epsilon": 0.3, "k_norm_epsilon": 0.05}
    converse(Decoder(size=size, has_norms=True, attributes=attributes), 30, [21, 1, 2], **plan)


def test_norms_take_no_launch_of_their_own(tmp_path):
    converse(Decoder(has_norms=True), 8, [1], kiln_specialize="eager", kiln_dump_dir=str(tmp_path))
    assert kernels(tmp_path) == ["pointwise", "cached_attention"]  # all layers share the first


@pytest.mark.parametrize("plan", ALL_PLANS.values(), ids=ALL_PLANS)
def test_a_cache_of_just_the_window_with_a_mask_of_the_greatest_length(plan):
    """As GenAI binds the models for TensorRT RTX, which have no attribute for it."""
    converse(Decoder(attributes={"local_window_size": 8}), 8, [3, 1, 4, 1, 1, 20, 1], total=64, **plan)


def test_a_cache_that_grows_through_the_size_of_the_window():
    decoder = Decoder(attributes={"local_window_size": 8})
    converse_apart(decoder, 0, [(8, 8), (1, 1), (1, 1)], kiln_session(decoder.model(), kiln_specialize="none"))


def test_a_long_window_slides_in_several_turns():
    attributes = {"local_window_size": 600, "sliding_window_cache": 1}
    converse(Decoder(1, 1, attributes=attributes), 600, [150, 150, 299, 1, 1, 3], kiln_specialize="eager")


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("codes", CODES)
def test_quantized_caches_with_norms_and_a_window(target_sm, codes, dtype):
    decoder = Decoder(dtype=dtype, has_norms=True, codes=codes, scale_shape=(1, 2, 1, 32), attributes=WINDOWED)
    converse(decoder, 8, [7, 1, 1], kiln_specialize="eager", nv_target_sm=target_sm)


@pytest.mark.parametrize("options", [{}, {"nv_max_shared_mem_size": 49152}, {"nv_target_sm": "sm75"}], ids=str)
def test_heads_of_512(tmp_path, options):
    decoder = Decoder(2, 1, 512, has_norms=True)
    converse(decoder, 60, [37, 3, 1], kiln_specialize="eager", kiln_dump_dir=str(tmp_path), **options)
    kernel, tactic = steps(tmp_path)[-1]
    assert kernel == "cached_attention" and tactic.startswith("decode")


@pytest.mark.parametrize(
    ("form", "capacity", "changes", "message"),
    [
        ({"has_counts": True}, 9, {"counts": [4]}, "query_seqlens is negative, or exceeds"),
        ({"has_counts": True}, 9, {"counts": [-1]}, "query_seqlens is negative, or exceeds"),
        ({"attributes": WINDOWED}, 2, {}, "a cache of 2 is shorter than the window of 8"),
        ({"attributes": WINDOWED}, 4, {"last": [6]}, "beyond the cache"),
        ({"attributes": WINDOWED}, 8, {"last": [2**31 - 1]}, "beyond the cache"),
        ({"attributes": {"sliding_window_cache": 1}}, 8, {}, "needs a positive local_window_size"),
        ({"attributes": {"causal": 0, "local_window_size": 4}}, 8, {}, "a window needs causal=1"),
    ],
)
def test_bad_input(form, capacity, changes, message):
    decoder = Decoder(**form)
    feeds = decoder.feeds(3, [3]) | {name: np.array(x, np.int32) for name, x in changes.items()}
    feeds |= dict.fromkeys(("past_k", "past_v"), decoder.empty_cache(1, capacity))
    with pytest.raises(Exception, match=message):
        kiln_session(decoder.model()).run(None, feeds)


@pytest.mark.parametrize("plan", ALL_PLANS.values(), ids=ALL_PLANS)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_layer_that_shares_a_cache_averages_its_values(dynamic, plan):
    nothing, keys = np.zeros([1, 0, 32], np.float16), np.zeros([1, 1, 2, 32], np.float16)
    values = keys + np.array([[1], [3]], np.float16)
    operands = [random([1, 1, 32], np.float16), nothing, nothing, keys, values, np.int32([1]), np.array(2, np.int32)]
    model, feeds = single_node(
        "GroupQueryAttention", *operands, dynamic=dynamic, domain="com.microsoft", num_heads=1, kv_num_heads=1
    )
    assert_close(kiln_session(model, **plan).run(None, feeds)[0], np.full([1, 1, 32], 2.0))


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_layer_that_shares_a_cache_only_reads_it(tmp_path, tokens):
    def node(dtype):
        nothing, past = np.zeros([1, 0, 64], dtype), [random([1, 2, 50, 32], np.float16, seed=n) for n in (0, 1)]
        operands = [random([1, tokens, 128], np.float16).astype(dtype), nothing, nothing]
        operands += [*(x.astype(dtype) for x in past), np.int32([49]), np.array(50, np.int32)]
        attributes = {"num_heads": 4, "kv_num_heads": 2, "local_window_size": 30, "domain": "com.microsoft"}
        return single_node("GroupQueryAttention", *operands, dynamic=False, constants=[6], **attributes)

    model, feeds = node(np.float32)
    check_plan(tmp_path, *node(np.float16), reference=lambda **_: cpu_session(model).run(None, feeds))
    assert kernels(tmp_path) == ["cached_attention"]


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize(("tokens", "past"), [(1, 70), (23, 0), (18, 9)])
@pytest.mark.parametrize(
    ("has_mask", "attributes"),
    [(False, {"is_causal": 1}), (True, {"softcap": 2.0}), (False, {"left_window_size": 5, "right_window_size": 2})],
    ids=["causal", "mask", "window"],
)
def test_the_standard_attention_with_a_past_has_the_same_kernels(
    tmp_path, has_mask, attributes, tokens, past, specialize
):
    def model(dtype):
        g = Graph(25)
        q, k, v = g.Split(g.input("x", dtype, ["b", "s", 256]), [128, 64, 64], axis=2, outputs=3)
        mask = g.input("mask", np.bool_, ["s", "t"]) if has_mask else None
        caches = [g.input(name, dtype, ["b", 2, "p", 32]) for name in "kv"]
        return g.model(*g.Attention(q, k, v, mask, *caches, outputs=3, q_num_heads=4, kv_num_heads=2, **attributes))

    feeds = {name: random([2, 2, past, 32], np.float16, seed=ord(name)) for name in "kv"}
    feeds["x"] = random([2, tokens, 256], np.float16)
    if has_mask:
        feeds["mask"] = random([tokens, past + tokens], np.bool_)
    evaluator = ReferenceEvaluator(model(np.float64))
    check_plan(tmp_path, model(np.float16), feeds, reference=lambda **x: evaluator.run(None, x), specialize=specialize)
    assert "cached_attention" in kernels(tmp_path)[-1]
