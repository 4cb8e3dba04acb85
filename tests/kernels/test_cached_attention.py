"""GroupQueryAttention against NumPy, which in turn is held to the CPU provider."""

from dataclasses import dataclass, field

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, assert_outputs_close, cpu_session, from_device, kiln_session, random, to_device
from support import empty_on_device as empty
from support.engines import build, run_engine
from support.plans import check_plan, steps

TABLE_ROWS = 1400


@dataclass
class Layer:
    heads: int = 6
    key_heads: int = 2
    size: int = 64
    dtype: type = np.float16
    packed: bool = True
    pairs: int = 0
    extras: tuple = ()
    attributes: dict = field(default_factory=dict)
    second_table: int = 0  # its first row

    def __post_init__(self):
        angles = random([TABLE_ROWS, self.pairs], high=6.28)
        self.cos, self.sin = np.cos(angles).astype(self.dtype), np.sin(angles).astype(self.dtype)
        self.sinks = random([self.heads], self.dtype, scale=2)

    def model(self):
        g = Graph()
        widths = [self.heads, self.key_heads, self.key_heads]
        widths = [sum(widths)] if self.packed else widths
        tokens = [g.input(name, self.dtype, ["b", "s", w * self.size]) for name, w in zip("qkv", widths)]
        past = [g.input(name, self.dtype, ["b", self.key_heads, "p", "d"]) for name in ("past_k", "past_v")]
        last = g.input("last", np.int32, ["b"])
        total = g.Cast(g.Gather(g.Shape(g.input("mask", np.int64, ["b", "t"])), 1), to=6)
        operands = [*tokens, None, None][:3] + [*past, last, total]
        operands += [self.cos, self.sin] if self.pairs else [None, None]
        operands.append(g.input("ids", np.int64, ["b", "s"]) if "ids" in self.extras else None)
        operands.append(g.input("bias", self.dtype, ["b", 1, "s", "t"]) if "bias" in self.extras else None)
        operands.append(self.sinks if "sinks" in self.extras else None)
        counts = {"num_heads": self.heads, "kv_num_heads": self.key_heads, "do_rotary": int(self.pairs > 0)}
        outputs = g.GroupQueryAttention(
            *operands, outputs=["y", "keys", "values"], domain="com.microsoft", name="gqa", **counts, **self.attributes
        )
        return g.model(*((name, self.dtype, None) for name in outputs))

    def feeds(self, tokens, starts, capacity=None):
        """What lies beyond a sequence's past is NaN."""
        batch, total = len(starts), max(starts) + tokens
        widths = [self.heads, self.key_heads, self.key_heads]
        widths = [sum(widths)] if self.packed else widths
        feeds = {n: random([batch, tokens, w * self.size], self.dtype, seed=ord(n)) for n, w in zip("qkv", widths)}
        for seed, name in enumerate(("past_k", "past_v")):
            feeds[name] = random([batch, self.key_heads, capacity or max(starts), self.size], self.dtype, seed=seed)
            for sequence, start in enumerate(starts):
                feeds[name][sequence, :, start:] = np.nan
        feeds |= {"last": np.array(starts, np.int32) + tokens - 1, "mask": np.ones([batch, total], np.int64)}
        if "ids" in self.extras:
            feeds["ids"] = 2 * np.array(starts)[:, None] + np.arange(tokens)
        if "bias" in self.extras:
            feeds["bias"] = random([batch, 1, tokens, total], self.dtype)
        return feeds

    def rotate(self, x, positions):
        if self.attributes.get("rotary_interleaved"):
            first, second = slice(0, 2 * self.pairs, 2), slice(1, 2 * self.pairs, 2)
        else:
            first, second = slice(0, self.pairs), slice(self.pairs, 2 * self.pairs)
        cos, sin, y = self.cos[positions].astype(np.float64), self.sin[positions].astype(np.float64), x.copy()
        y[..., first] = x[..., first] * cos - x[..., second] * sin
        y[..., second] = x[..., second] * cos + x[..., first] * sin
        return y.astype(self.dtype).astype(np.float64)

    def reference(self, **feeds):
        whole = np.concatenate([feeds[name].astype(np.float64) for name in "qkv" if name in feeds], 2)
        batch, tokens, _ = whole.shape
        whole = whole.reshape(batch, tokens, -1, self.size).transpose(0, 2, 1, 3)
        capacity = max(feeds["past_k"].shape[2], feeds["mask"].shape[1])
        keys, values = np.zeros([2, batch, self.key_heads, capacity, self.size])
        y = np.zeros([batch, tokens, self.heads * self.size])
        for b, last in enumerate(feeds["last"]):
            start = max(last + 1 - tokens, 0)
            own = start + np.arange(tokens)
            positions, end = feeds["ids"][b, :tokens] if "ids" in feeds else own, start + tokens
            if "ids" in feeds and tokens == feeds["mask"].shape[1]:
                positions = feeds["ids"][0, 0] + own
            positions = positions + (self.second_table if last + 1 > self.second_table else 0)
            q, k, v = np.split(whole[b], [self.heads, self.heads + self.key_heads])
            keys[b, :, :end] = np.concatenate([feeds["past_k"][b, :, :start], self.rotate(k, positions)], 1)
            values[b, :, :end] = np.concatenate([feeds["past_v"][b, :, :start], v], 1)
            k, v = (np.repeat(x[b, :, :end], self.heads // self.key_heads, 0) for x in (keys, values))
            scores = self.rotate(q, positions) @ k.transpose(0, 2, 1) * self.attributes.get("scale", self.size**-0.5)
            if cap := self.attributes.get("softcap"):
                scores = cap * np.tanh(scores / cap)
            if "bias" in feeds:
                scores += feeds["bias"][b, :, :, :end].astype(np.float64)
            behind = own[:, None] - np.arange(end)
            is_seen = (
                (behind >= 0) & (behind < self.attributes.get("local_window_size", end)) & (np.arange(end) <= last)
            )
            weights = np.where(is_seen, np.exp(scores), 0)
            sink = np.exp(self.sinks.astype(np.float64))[:, None, None] if "sinks" in self.extras else 0
            total = weights.sum(-1, keepdims=True) + sink + self.attributes.get("smooth_softmax", 0)
            weights /= np.where(total == 0, 1, total)
            y[b] = (weights[..., : last + 1] @ v[:, : last + 1]).transpose(1, 0, 2).reshape(tokens, -1)
        return [y, keys, values]

    def check(self, folder, *cases, **options):
        check_plan(folder, self.model(), *(self.feeds(*case) for case in cases), reference=self.reference, **options)


FORMS = {
    "plain": {"packed": False, "heads": 2},
    "rotary": {"pairs": 32, "attributes": {"scale": 0.1}},
    "partly-interleaved": {"size": 80, "pairs": 16, "attributes": {"rotary_interleaved": 1}},
    "window": {"size": 32, "attributes": {"local_window_size": 21}},
    "softcap": {"size": 128, "attributes": {"softcap": 1.5}},
    "sinks": {"size": 24, "extras": ("sinks",), "attributes": {"local_window_size": 100}},
    "smooth": {"size": 256, "key_heads": 1, "attributes": {"smooth_softmax": 1}},
    "bias-and-ids": {"size": 16, "pairs": 8, "extras": ("bias", "ids")},
}
CASES = {"decode": (1, [37, 5]), "two": (2, [70]), "prompt": (41, [0, 0]), "more": (25, [130])}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_reference_agrees_with_the_cpu_provider(form, case):
    layer = Layer(**form, dtype=np.float32)
    feeds = layer.feeds(*case)
    assert_close(cpu_session(layer.model()).run(None, feeds)[0], layer.reference(**feeds)[0], 1e-5)


@pytest.mark.parametrize("case", CASES, ids=CASES)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forms(tmp_path, form, case):
    Layer(**form).check(tmp_path, CASES[case])
    decodes = case in ("decode", "two")
    assert any(tactic.startswith("decode" if decodes else "prefill") for _, tactic in steps(tmp_path))


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_generic_plan_and_the_unfused_one(tmp_path, form):
    for fusion in (1, 0):
        Layer(**form).check(tmp_path, *CASES.values(), specialize=False, kiln_fusion=fusion)


@pytest.mark.parametrize("case", [(1, [1100, 3], 1300), (3, [510]), (17, [700])], ids=["decode", "across", "prefill"])
@pytest.mark.parametrize("window", [{}, {"local_window_size": 600}])
def test_blocks_share_out_a_long_cache(tmp_path, target_sm, case, window):
    Layer(3, 1, pairs=32, extras=("sinks",), attributes=window).check(tmp_path, case, nv_target_sm=target_sm)


@pytest.mark.parametrize(
    ("heads", "size", "tokens"), [(2, 128, 16), (4, 128, 7), (8, 128, 16), (3, 80, 13), (2, 256, 1), (4, 256, 16)]
)
@pytest.mark.parametrize("card", ["rtx3060", "h200"])
@pytest.mark.needs_sm(90)
def test_a_few_tokens_take_one_launch(tmp_path, card, heads, size, tokens):
    Layer(heads, 1, size, pairs=16).check(tmp_path, (tokens, [250, 3]), kiln_card=card)
    assert steps(tmp_path)[-1][0] == "cached_attention"


@pytest.mark.parametrize(("sequences", "tactic"), [(2, "prefill keys=128"), (5, "prefill keys=64")])
@pytest.mark.parametrize("window", [{}, {"local_window_size": 70}])
@pytest.mark.needs_sm(86)
def test_a_prompt_that_leaves_processors_free_takes_twice_the_keys_at_once(tmp_path, sequences, tactic, window):
    case = (150, [0, 90, 5, 64, 130][:sequences])
    Layer(pairs=16, heads=2, attributes=window).check(tmp_path, case, tactic=tactic, kiln_card="rtx3060")


@pytest.mark.parametrize(("size", "tokens"), [(8, 8), (8, 16), (16, 16), (24, 16)])
def test_many_queries_of_a_short_head_find_their_new_keys(tmp_path, size, tokens):
    Layer(8, 1, size).check(tmp_path, (tokens, [70]))


@pytest.mark.parametrize("case", [(1, [90]), (4, [62]), (40, [9])], ids=str)
def test_a_head_of_256_on_each_generation(tmp_path, target_sm, case):
    Layer(4, 1, 256, pairs=16).check(tmp_path, case, nv_target_sm=target_sm)


def test_a_cache_that_is_longer_than_its_blocks_expect(tmp_path):
    layer = Layer(2, 1)
    feeds = layer.feeds(1, [1200], 1201) | {"mask": np.ones([1, 4], np.int64)}
    check_plan(tmp_path, layer.model(), feeds, reference=layer.reference)


@pytest.mark.parametrize("case", [CASES["decode"], CASES["more"]])
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (np.float32, {"kiln_precision": "tf32", "tolerance": 3e-3}),
        (np.float32, {"kiln_precision": "strict"}),
        (ml_dtypes.bfloat16, {}),
        (np.float16, {"nv_max_shared_mem_size": 32768}),
    ],
)
def test_types_and_limits(tmp_path, dtype, options, case):
    Layer(size=128, pairs=64, dtype=dtype).check(tmp_path, case, **options)


def padded_prompt(layer, tokens):
    feeds = layer.feeds(tokens, [0, 0]) | {"last": np.array([tokens - 1, tokens // 3], np.int32)}
    feeds["v"][1, -1] = np.nan
    return feeds


def masked_row(layer, tokens):
    feeds = layer.feeds(tokens, [3])
    feeds["bias"][0, 0, 0] = -np.inf
    return feeds


def scattered_ids(layer, tokens):
    return layer.feeds(tokens, [0, 0]) | {"ids": random([2, tokens], np.int64, low=1)}


def more_ids_than_tokens(layer, tokens):
    return layer.feeds(tokens, [3]) | {"ids": random([1, tokens + 2], np.int64, low=1)}


CORNERS = {
    "padded": (padded_prompt, {"packed": False}),
    "padded-window": (padded_prompt, {"packed": False, "attributes": {"local_window_size": 3}}),
    "masked-row": (masked_row, {"extras": ("bias",)}),
    "first-ids": (scattered_ids, {"extras": ("ids",)}),
    "more-ids": (more_ids_than_tokens, {"extras": ("ids",)}),
}


@pytest.mark.parametrize(("make_feeds", "form"), CORNERS.values(), ids=CORNERS)
@pytest.mark.parametrize("tokens", [2, 70])
def test_padding_masks_and_positions(tmp_path, make_feeds, form, tokens):
    layer = Layer(size=16, pairs=8, **form)
    for fusion in (0, 1):
        check_plan(tmp_path, layer.model(), make_feeds(layer, tokens), reference=layer.reference, kiln_fusion=fusion)


@pytest.mark.skipif(tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32), reason="older ones differ in corners")
@pytest.mark.parametrize(("make_feeds", "form"), CORNERS.values(), ids=CORNERS)
def test_the_reference_agrees_with_the_cpu_provider_in_corners(make_feeds, form):
    layer = Layer(size=16, pairs=8, dtype=np.float32, **form)
    feeds = {name: np.where(np.isnan(x), 0, x) for name, x in make_feeds(layer, 9).items()}
    assert_outputs_close(cpu_session(layer.model()).run(None, feeds), layer.reference(**feeds), 1e-5)


@pytest.mark.parametrize("case", [(1, [37, 5]), (41, [0, 0]), (25, [130])], ids=str)
def test_a_layer_without_keys_of_its_own_reads_a_whole_cache(tmp_path, case):
    layer = Layer(size=16, pairs=8, packed=False)
    feeds = layer.feeds(*case)
    y, keys, values = layer.reference(**feeds)
    feeds |= {"past_k": keys.astype(layer.dtype), "past_v": values.astype(layer.dtype)}
    feeds |= {name: feeds[name][:, :0] for name in "kv"}
    for specialize in (False, True):
        check_plan(tmp_path, layer.model(), feeds, reference=lambda **_: [y, keys, values], specialize=specialize)


class SharedCache:
    """Past and present in one buffer."""

    def __init__(self, layer, capacity, **options):
        self.layer, self.session = layer, kiln_session(layer.model(), kiln_tuning=0, **options)
        self.cache = [to_device(np.full([1, layer.key_heads, capacity, layer.size], np.nan, layer.dtype)) for _ in "kv"]

    def run(self, feeds):
        binding = self.session.io_binding()
        inputs = {name: to_device(x) for name, x in feeds.items()} | dict(zip(("past_k", "past_v"), self.cache))
        y = empty([*feeds["q"].shape[:2], self.layer.heads * self.layer.size], self.layer.dtype)
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name, value in zip(("y", "keys", "values"), [y, *self.cache]):
            binding.bind_ortvalue_output(name, value)
        self.session.run_with_iobinding(binding)
        return from_device(y)

    def step(self, tokens, start):
        feeds = self.layer.feeds(tokens, [start]) | dict(zip(("past_k", "past_v"), map(from_device, self.cache)))
        feeds["q"] = random(feeds["q"].shape, self.layer.dtype, seed=start)
        expected = self.layer.reference(**feeds)
        for cache in expected[1:]:
            cache[:, :, start + tokens :] = np.nan  # a copy would have made these zero
        assert_outputs_close([self.run(feeds), *map(from_device, self.cache)], expected)


def test_one_graph_serves_every_token_of_a_shared_cache():
    shared = SharedCache(Layer(pairs=32), 96)
    shared.step(11, 0)
    for start in range(11, 60):
        shared.step(1, start)
        assert kiln.wait_until_settled(shared.session, timeout=60)
    before = kiln.statistics(shared.session)[0]
    for start in range(60, 96):
        shared.step(1, start)
    after = kiln.statistics(shared.session)[0]
    assert [after[key] - before[key] for key in ("plans_compiled", "graphs_built", "graph_launches")] == [0, 0, 36]


@pytest.mark.parametrize("options", [{"kiln_specialize": "none"}, {"kiln_specialize": "eager"}, {"kiln_fusion": 0}])
@pytest.mark.parametrize("last", [24, 2**31 - 1, -5])
def test_a_length_beyond_the_cache_is_an_error_that_leaves_it_whole(options, last):
    shared = SharedCache(Layer(pairs=32), 24, **options)
    shared.step(24, 0)
    before = [from_device(cache) for cache in shared.cache]
    with pytest.raises(Exception, match=r"gqa.*beyond the cache"):
        shared.run(shared.layer.feeds(1, [3]) | {"last": np.array([last], np.int32)})
    np.testing.assert_array_equal([from_device(cache) for cache in shared.cache], before)
    shared.step(1, 23)


@pytest.mark.parametrize("key", ["nv_multi_rotary_cache_concat_offset", "multi_rotary_cache_concat_offset"])
@pytest.mark.parametrize("extras", [(), ("ids",)])
def test_long_sequences_read_the_second_rotary_table(tmp_path, key, extras):
    layer = Layer(pairs=32, extras=extras, second_table=40)
    layer.check(tmp_path, (1, [39, 40, 5]), (40, [0]), (41, [0]), specialize=False, **{key: 40})


def test_an_engine_keeps_the_row_of_the_second_table():
    layer = Layer(pairs=32, second_table=40)
    feeds = layer.feeds(1, [39, 40])
    engine = build(layer.model(), multi_rotary_cache_concat_offset=40)
    assert_close(run_engine(engine, feeds)[0], layer.reference(**feeds)[0])


def test_a_sequence_beyond_the_second_table_is_an_error():
    layer = Layer(pairs=32)
    session = kiln_session(layer.model(), multi_rotary_cache_concat_offset=TABLE_ROWS // 2)
    with pytest.raises(Exception, match="rotary tables"):
        session.run(None, layer.feeds(1, [TABLE_ROWS // 2]))


def test_the_two_keys_for_the_second_table_must_agree():
    with pytest.raises(Exception, match="concat_offset mean the same, but differ"):
        kiln_session(Layer().model(), multi_rotary_cache_concat_offset=40, nv_multi_rotary_cache_concat_offset=41)
