"""MoE, QMoE and TRT_MoE against NumPy, which in turn is held to the CPU provider."""

from dataclasses import dataclass, field

import ml_dtypes as ml
import numpy as np
import onnxruntime as ort
import pytest

from support import Graph, assert_close, cpu_session, cuda, kiln_session, random
from support.plans import check_plan, kernels
from support.quantized import in_cutlass_order, pack_fields

pytestmark = pytest.mark.skipif(
    tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32), reason="older schemas lack these forms"
)
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def gelu(x):
    return x * sigmoid(2 * (2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))


ACTIVATIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu2": lambda x: np.maximum(x, 0) ** 2,
    "gelu": gelu,
    "geglu": gelu,
    "silu": lambda x: x * sigmoid(x),
    "identity": lambda x: x,
}


@dataclass
class Layer:
    weights: np.ndarray  # in float64
    stored: np.ndarray
    scales: np.ndarray | None = None
    zeros: np.ndarray | None = None
    factors: np.ndarray | None = None
    bias: np.ndarray | None = None


@dataclass
class Experts:
    attributes: dict = field(default_factory=SWIGLU.copy)
    kind: str = ""  # of quantisation
    bits: int = 4
    block: int = 32
    has_zeros: bool = False
    is_prepacked: bool = False
    has_third: bool = False
    has_router_weights: bool = False
    dtype: type = np.float16
    count: int = 5
    chosen: int = 2
    width: int = 128
    inner: int = 64

    def __post_init__(self):
        self.attributes = {"normalize_routing_weights": 1, **self.attributes}
        self.is_fused = self.attributes.get("activation_type") in ("swiglu", "geglu") and not self.has_third
        shapes = [((1 + self.is_fused) * self.inner, self.width), (self.width, self.inner), (self.inner, self.width)]
        make = getattr(self, f"{self.kind or 'plain'}_layer")
        self.layers = [make([self.count, *shape], seed) for seed, shape in enumerate(shapes[: 2 + self.has_third])]
        for seed, layer in enumerate(self.layers):
            layer.bias = random(layer.weights.shape[:2], self.dtype, seed=seed, scale=0.3)

    def plain_layer(self, shape, seed):
        stored = random(shape, self.dtype, seed=seed, scale=shape[2] ** -0.5)
        return Layer(stored.astype(np.float64), stored)

    def int_layer(self, shape, seed):
        block = self.block or shape[2]
        blocks = [*shape[:2], shape[2] // block]
        codes = random(shape, np.uint8, seed=seed, high=2**self.bits)
        zeros = np.full(blocks, 2 ** (self.bits - 1), np.uint8)
        if self.has_zeros:
            zeros += random(blocks, np.uint8, high=3) - np.uint8(1)
        scales = random(blocks, self.dtype, seed=seed, low=1, high=4, scale=2**-self.bits * shape[2] ** -0.5)
        weights = (codes - np.repeat(zeros, block, 2).astype(np.float64)) * np.repeat(scales, block, 2).astype(float)
        stored = pack_fields(in_cutlass_order(codes, self.bits) if self.is_prepacked else codes, self.bits)
        if not self.block:
            scales, zeros = scales[..., 0], zeros[..., 0]
        stored = stored.reshape(self.count, shape[2], -1) if self.is_prepacked else stored
        return Layer(weights, stored, scales, pack_fields(zeros, self.bits) if self.has_zeros else None)

    def fp4_layer(self, shape, seed, block=32, scale_type=ml.float8_e8m0fnu):
        codes = random(shape, np.uint8, seed=seed, high=16)
        scales = random([*shape[:2], shape[2] // block], low=8, high=40).astype(scale_type)
        factors = 2 ** random([self.count], np.int32, low=-10, high=-8).astype(np.float32)
        weights = codes.view(ml.float4_e2m1fn).astype(np.float64) * np.repeat(scales.astype(np.float64), block, 2)
        stored = pack_fields(codes.transpose(0, 2, 1), 4)
        return Layer(weights * factors[:, None, None], stored, scales, factors=factors)

    def nvfp4_layer(self, shape, seed):
        return self.fp4_layer(shape, seed, 16, ml.float8_e4m3fn)

    def fp8_layer(self, shape, seed):
        stored = random(shape, seed=seed, scale=50).astype(ml.float8_e4m3fn)
        if not self.block:
            factors = random([self.count], low=1, high=2) / 800
            return Layer(stored.astype(np.float64) * factors[:, None, None], stored, factors=factors)
        scales = random([self.count, *(-(-size // self.block) for size in shape[1:])], low=1, high=2) / 800
        spread = scales.repeat(self.block, 1).repeat(self.block, 2)[:, : shape[1], : shape[2]]
        return Layer(stored.astype(np.float64) * spread, stored, scales)

    def model(self):
        g = Graph(24)
        operands = [g.input("x", self.dtype, [1, "s", self.width]), g.input("logits", self.dtype, ["s", self.count])]
        layers, attributes = [*self.layers, Layer(None, None)][:3], self.attributes
        for layer in layers:
            operands += [layer.stored, layer.scales, layer.bias] if self.kind else [layer.stored, layer.bias]
        if self.kind:
            operands += [layer.zeros for layer in layers]
            operands.append(g.input("mixing", self.dtype, ["s", self.count]) if self.has_router_weights else None)
            operands += [layer.factors for layer in layers[:2]]
            attributes = {"quant_type": self.kind, "expert_weight_bits": self.bits, **attributes}
            attributes |= {"block_size": self.block} if self.block and "fp4" not in self.kind else {}
        op_type = "QMoE" if self.kind else "MoE"
        return g.model(g.node(op_type, *operands, k=self.chosen, domain="com.microsoft", **attributes))

    def feeds(self, tokens):
        feeds = {"x": random([1, tokens, self.width], self.dtype), "logits": random([tokens, self.count], self.dtype)}
        mixing = random([tokens, self.count], self.dtype, low=0.2, high=1)
        return feeds | ({"mixing": mixing} if self.has_router_weights else {})

    def rounded(self, x):
        return x.astype(self.dtype).astype(np.float64)

    def gated(self, gate, up):
        name = self.attributes["activation_type"]
        if name != "swiglu":
            return ACTIVATIONS[name](gate) * up
        limit, alpha = self.attributes.get("swiglu_limit", np.inf), self.attributes.get("activation_alpha", 1)
        if not self.attributes.get("swiglu_limit_after_activation"):
            gate = np.minimum(gate, limit)
        activated = np.minimum(gate * sigmoid(alpha * gate), limit)
        return activated * (np.clip(up, -limit, limit) + self.attributes.get("activation_beta", 0))

    def project(self, layer, number, x):
        return self.rounded(layer.weights[number]) @ x + layer.bias[number].astype(np.float64)

    def expert(self, number, x):
        def project(layer, x):
            return self.project(layer, number, x)

        first = project(self.layers[0], x)
        if self.has_third:
            hidden = self.gated(first, project(self.layers[2], x))
        elif self.is_fused:
            hidden = self.gated(
                *(first.reshape(2, -1) if self.attributes["swiglu_fusion"] == 2 else first.reshape(-1, 2).T)
            )
        else:
            hidden = ACTIVATIONS[self.attributes.get("activation_type", "relu")](first)
        return project(self.layers[1], self.rounded(hidden))

    def reference(self, x, logits, mixing=None):
        y = np.zeros(x.shape)
        for token, scores in enumerate(logits):
            chosen = np.argsort(-scores, kind="stable")[: self.chosen]
            weights = (np.exp(scores) / np.exp(scores).sum() if mixing is None else mixing[token])[chosen]
            weights = weights / weights.sum() if self.attributes["normalize_routing_weights"] else weights
            y[0, token] = sum(weight * self.expert(number, x[0, token]) for number, weight in zip(chosen, weights))
        return y

    def check(self, folder, *feed_sets, **options):
        feed_sets = [self.feeds(each) if isinstance(each, int) else each for each in feed_sets]
        check_plan(folder, self.model(), *feed_sets, reference=self.reference, **options)


SILU = {"activation_type": "silu"}
ON_CPU = {
    "swiglu": {},
    "gpt-oss": {"attributes": SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 0.7}},
    "softmax-of-all": {"attributes": {"activation_type": "gelu", "normalize_routing_weights": 0}},
    "int4": {"kind": "int"},
    "int4-zeros": {"kind": "int", "has_zeros": True, "block": 16},
    "int4-of-channels": {"kind": "int", "block": 0, "attributes": {"activation_type": "silu"}},
    "int8-of-channels": {"kind": "int", "bits": 8, "block": 0, "has_zeros": True},
    "router-weights": {"kind": "int", "has_router_weights": True},
}
FORMS = ON_CPU | {
    "mixtral": {"has_third": True, "attributes": {"activation_type": "silu"}},
    "geglu-halves": {"attributes": {"activation_type": "geglu", "swiglu_fusion": 2}},
    "late-limit": {"attributes": SWIGLU | {"swiglu_limit": 0.5, "swiglu_limit_after_activation": 1}},
    "odd-sizes": {"width": 72, "inner": 21, "attributes": {"activation_type": "relu2"}},
    "many-chosen": {"count": 20, "chosen": 18, "width": 32, "inner": 16},
    "int2": {"kind": "int", "bits": 2, "has_zeros": True},
    "int3": {"kind": "int", "bits": 3, "attributes": SWIGLU | {"weights_prepacked": 0}},
    "int4-cutlass": {"kind": "int", "is_prepacked": True, "inner": 128},
    "int8-cutlass": {"kind": "int", "is_prepacked": True, "bits": 8, "block": 64},
    "mxfp4": {"kind": "fp4", "inner": 128},
    "mxfp4-square": {"kind": "fp4", "inner": 128, "attributes": SILU},
    "int4-square-raw": {"kind": "int", "inner": 128, "attributes": SILU | {"weights_prepacked": 0}},
    "int4-square-cutlass": {
        "kind": "int",
        "inner": 128,
        "is_prepacked": True,
        "attributes": SILU | {"weights_prepacked": 1},
    },
    "nvfp4": {"kind": "nvfp4"},
    "fp8-squares": {"kind": "fp8", "block": 48},
    "fp8": {"kind": "fp8", "block": 0},
    "bf16": {"kind": "int", "dtype": ml.bfloat16},
    "fp32": {"kind": "int", "dtype": np.float32},
}


@pytest.mark.parametrize("form", ON_CPU.values(), ids=ON_CPU)
def test_the_reference_agrees_with_the_cpu_provider(form):
    experts = Experts(**form, dtype=np.float32)
    feeds = experts.feeds(4)
    assert_close(cpu_session(experts.model()).run(None, feeds)[0], experts.reference(**feeds), 1e-4)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forms(tmp_path, form):
    Experts(**form).check(tmp_path, 1, 0, 13, specialize=False)


@pytest.mark.parametrize("tokens", [1, 9, 50])
def test_the_host_never_waits_for_the_routing(tmp_path, target_sm, tokens):
    Experts(kind="int").check(tmp_path, tokens, nv_target_sm=target_sm)
    product = "routed_matmul" if tokens == 1 else "group_rows routed_matmul"
    assert kernels(tmp_path)[1:] == [product, product, "pointwise"]
    assert "read_back" not in max(tmp_path.glob("*prepare_00_lowered.txt")).read_text()


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("form", [{"kind": "int"}, {"kind": "int", "bits": 8}, {}], ids=["int4", "int8", "fp16"])
def test_a_prompt_fills_several_teams_of_one_expert_and_part_of_another_s(tmp_path, form, specialize):
    experts = Experts(**form, width=416, inner=96)
    feeds = experts.feeds(150)
    feeds["logits"] += np.float16([3, 1, 0, -1, -20])
    experts.check(tmp_path, feeds, specialize=specialize)


def test_warps_share_a_long_depth(tmp_path):
    Experts(kind="int", width=2176, inner=32, count=3).check(tmp_path, 1, 11)


@pytest.mark.parametrize("tokens", [32, 33, 77])
def test_all_tokens_may_choose_the_same_experts(tmp_path, tokens):
    experts = Experts(width=32, inner=16)
    feeds = experts.feeds(tokens)
    feeds["logits"][:, [1, 4]] += 10
    experts.check(tmp_path, feeds)


def test_experts_that_no_token_chooses_are_not_read(tmp_path):
    experts = Experts()
    feeds = experts.feeds(12)
    feeds["logits"][:, 2] = -20
    for layer in experts.layers:
        layer.stored[2] = np.nan
    experts.check(tmp_path, feeds)


@pytest.mark.simulator
def test_a_token_reads_no_more_where_there_are_more_experts():
    def bytes_moved(count):
        experts = Experts(kind="int", width=256, inner=128, count=count)
        session = kiln_session(experts.model(), kiln_specialize="eager", kiln_tuning=0)
        cuda.reset_counts()
        session.run(None, experts.feeds(1))
        return cuda.executed()["global_bytes"]

    assert bytes_moved(32) == pytest.approx(bytes_moved(4), rel=0.01)


def test_more_choices_than_experts_are_refused():
    experts = Experts(chosen=6)
    with pytest.raises(Exception, match="k is 6, and there are 5 experts"):
        kiln_session(experts.model()).run(None, experts.feeds(1))


def test_square_weights_of_unknown_layout_are_refused():
    with pytest.raises(Exception, match="set weights_prepacked to 0 or 1"):
        kiln_session(Experts(SILU, "int", inner=128).model())


def trt_model(experts, **attributes):
    g = Graph()
    operands = [g.input("x", np.float16, [1, "s", experts.width]), g.input("chosen", np.int32, [1, "s", 2])]
    operands.append(g.input("scores", np.float16, [1, "s", 2]))
    layers = [experts.layers[number] for number in (0, 2, 1)]
    operands += [layer.stored.transpose(0, 2, 1) for layer in layers] + [layer.bias for layer in layers]
    return g.model(g.TRT_MoE(*operands, domain="trt", **attributes))


@pytest.mark.parametrize(
    ("form", "attributes"),
    [
        ({"activation_type": "identity"}, {}),
        ({"activation_type": "swiglu", "swiglu_limit": 1.0}, {"activation_type": 1, "swiglu_limit": 1.0}),
    ],
)
def test_experts_that_the_model_chooses(tmp_path, form, attributes):
    experts = Experts(form, has_third=True)

    def reference(x, chosen, scores):
        rows = zip(x[0], chosen[0], scores[0])
        return np.array([[sum(s * experts.expert(e, row) for e, s in zip(*choice)) for row, *choice in rows]])

    feeds = {"x": experts.feeds(11)["x"], "chosen": random([1, 11, 2], np.int32, low=0, high=5)}
    feeds["scores"] = random([1, 11, 2], np.float16, high=1)
    check_plan(tmp_path, trt_model(experts, **attributes), feeds, reference=reference)
    feeds["chosen"][0, 3, 1] = 5
    with pytest.raises(Exception, match="a chosen expert does not exist"):
        kiln_session(trt_model(experts)).run(None, feeds)
