"""The recurrent layers of language models, against the CPU provider in fp32."""

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from support import assert_outputs_close, cpu_session, cuda, from_device, kiln_session, random, single_node, to_device
from support import empty_on_device as empty
from support.compare import is_float
from support.plans import check_plan, steps

pytestmark = pytest.mark.skipif(
    tuple(map(int, ort.__version__.split(".")[:2])) < (1, 32), reason="older ones lack these operators"
)


def node(op_type, *operands, **attributes):
    """Only the first two sizes of an input are free."""
    model, feeds = single_node(op_type, *operands, dynamic=False, **{"domain": "com.microsoft", **attributes})
    for tensor in model.graph.input:
        for size in tensor.type.tensor_type.shape.dim[: 2 if tensor.name == "x0" else 0]:
            size.dim_param = "free"
    return model, feeds


def on_cpu(op_type, *operands, **attributes):
    wide = [x.astype(np.float32) if x is not None and is_float(x.dtype) else x for x in operands]
    model, feeds = single_node(op_type, *wide, domain="com.microsoft", **attributes)
    return cpu_session(model).run(None, feeds)


def check_on_cpu(folder, op_type, operands, attributes, **options):
    expected = on_cpu(op_type, *operands, **attributes)
    check_plan(folder, *node(op_type, *operands, **attributes), reference=lambda **_: expected, **options)


def unit_vectors(shape, size, dtype, seed):
    x = random(shape, np.float64, seed=seed).reshape(*shape[:-1], shape[-1] // size, size)
    return (x / np.linalg.norm(x, axis=-1, keepdims=True)).reshape(shape).astype(dtype)


def linear_layer(tokens, heads=(1, 1, 2), sizes=(32, 24), rule="gated_delta", decays=1, dtype=np.float16, batch=2):
    """`heads` are those of the query, the key and the state."""
    key_size, columns = sizes
    operands = [unit_vectors([batch, tokens, heads[n] * key_size], key_size, dtype, n) for n in (0, 1)]
    operands += [random([batch, tokens, heads[2] * columns], dtype), random([batch, heads[2], *sizes], dtype)]
    operands.append(-random([batch, tokens, heads[2] * decays], dtype, high=0.3) if "gated" in rule else None)
    operands.append(random([batch, tokens, heads[2]], dtype, high=1) if "delta" in rule else None)
    return operands, {"q_num_heads": heads[0], "kv_num_heads": heads[2], "update_rule": rule, "outputs": 2}


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("tokens", [1, 3, 16, 37])
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_rules(tmp_path, rule, tokens, specialize):
    check_on_cpu(tmp_path, "LinearAttention", *linear_layer(tokens, rule=rule), specialize=specialize)
    assert steps(tmp_path) == [("linear_attention", "tokens" if specialize and tokens <= 3 else "chunks")]


FORMS = {
    "real-size": {"sizes": (128, 128), "heads": (1, 1, 1), "batch": 1},
    "wide-keys": {"sizes": (256, 16), "heads": (1, 1, 1), "batch": 1},
    "odd-columns": {"sizes": (48, 67)},
    "odd-keys": {"sizes": (13, 6)},
    "shared-states": {"heads": (6, 2, 2)},
    "decay-of-each-key": {"decays": 32},
    "fp32": {"dtype": np.float32},
    "bf16": {"dtype": ml_dtypes.bfloat16},
}


@pytest.mark.parametrize("tokens", [1, 21])
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_forms(tmp_path, form, tokens):
    check_on_cpu(tmp_path, "LinearAttention", *linear_layer(tokens, **form))


def test_each_target(tmp_path, target_sm):
    check_on_cpu(tmp_path, "LinearAttention", *linear_layer(20), nv_target_sm=target_sm)


def test_a_token_may_forget_everything(tmp_path):
    operands, attributes = linear_layer(20)
    operands[4][:, [3, 5]] = -np.inf
    check_on_cpu(tmp_path, "LinearAttention", operands, attributes)


def test_no_tokens_leave_the_state(tmp_path):
    operands, attributes = linear_layer(0)
    expected = [np.zeros([2, 0, 48]), operands[3]]
    check_plan(tmp_path, *node("LinearAttention", *operands, **attributes), reference=lambda **_: expected)


def conv_layer(tokens, taps=4, channels=6, dtype=np.float16, **attributes):
    history = (taps - 1) * attributes.get("dilation", 1)
    x, state = random([2, channels, tokens], dtype), random([2, channels, history], dtype, seed=1)
    if attributes.get("channels_last"):
        x, state = (np.ascontiguousarray(each.transpose(0, 2, 1)) for each in (x, state))
    return [x, random([channels, 1, taps], dtype), random([channels], dtype), state], {"outputs": 2, **attributes}


CONVOLUTIONS = {
    "silu": {"activation": "silu"},
    "one-tap": {"taps": 1},
    "odd-channels": {"channels": 5, "dtype": np.float32},
    "dilated": {"dilation": 4},
    "channels-last": {"channels_last": 1},
    "long": {"taps": 7, "dilation": 3},
    "long-channels-last": {"taps": 19, "channels_last": 1},
}


@pytest.mark.parametrize("specialize", [False, True])
@pytest.mark.parametrize("tokens", [1, 2, 27])
@pytest.mark.parametrize("form", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
def test_convolutions(tmp_path, form, tokens, specialize):
    check_on_cpu(tmp_path, "CausalConvWithState", *conv_layer(tokens, **form), specialize=specialize)


def first_tokens(op_type, operands, count):
    if op_type == "CausalConvWithState":
        return [operands[0][:, :, :count], *operands[1:]]
    return [x if number == 3 else x[:, :count] for number, x in enumerate(operands)]


LAYERS = {
    "attention": ("LinearAttention", linear_layer),
    "conv": ("CausalConvWithState", conv_layer),
    "long-conv": ("CausalConvWithState", lambda tokens: conv_layer(tokens, taps=20)),
}


@pytest.mark.parametrize("tokens", [1, 2, 6])
@pytest.mark.parametrize(("op_type", "layer"), LAYERS.values(), ids=LAYERS)
def test_a_window_keeps_the_states_after_the_last_tokens(tmp_path, op_type, layer, tokens):
    operands, attributes = layer(tokens)
    states = [
        on_cpu(op_type, *first_tokens(op_type, operands, count), **attributes)[1] if count > 0 else 0 * operands[3]
        for count in range(tokens - 2, tokens + 1)
    ]
    expected = [on_cpu(op_type, *operands, **attributes)[0], np.stack(states)]
    operands[3] = np.stack([np.nan * operands[3]] * 2 + [operands[3]])
    for specialize in (False, True):
        model, feeds = node(op_type, *operands, state_window=3, **attributes)
        check_plan(tmp_path, model, feeds, reference=lambda **_: expected, specialize=specialize)


@pytest.mark.simulator
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("layer", ["attention", "conv"])
def test_one_launch_updates_the_state_in_place(layer, tokens):
    op_type, make = LAYERS[layer]
    operands, attributes = make(tokens)
    model, feeds = node(op_type, *operands, **attributes)
    session = kiln_session(model, kiln_specialize="eager", kiln_tuning=0)
    expected = on_cpu(op_type, *operands, **attributes)
    inputs, binding = {name: to_device(x) for name, x in feeds.items()}, session.io_binding()
    outputs = [empty(expected[0].shape, np.float16), inputs["x3"]]
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    for output, value in zip(session.get_outputs(), outputs):
        binding.bind_ortvalue_output(output.name, value)
    cuda.reset_counts()
    session.run_with_iobinding(binding)
    assert_outputs_close([from_device(value) for value in outputs], expected)
    assert cuda.launches() == 1  # a state that went through other memory would take another, to copy it


def delta_net(tokens, is_packed=False, is_flat=False, decay_shape=(4,), **attributes):
    leading = [2 * tokens] if is_flat else [2, tokens]
    operands = [unit_vectors([*leading, 2, 32], 32, np.float16, seed) for seed in (0, 1)]
    operands.append(random([*leading, 4, 16], np.float16))
    if attributes.get("qk_l2_norm"):
        operands = [3 * x for x in operands]
    if is_packed:
        operands = [np.concatenate([x.reshape(*leading, -1) for x in operands], -1), None, None]
    operands += [None, -random([*leading, *decay_shape], high=0.4), random([*leading, 4], high=1)]
    operands.append(random([2, 4, 16, 32]))
    if "gate_activation" in attributes:
        operands += [random([4], low=-3, high=-1), random(decay_shape)]
    return operands, {"outputs": 2, **attributes}


DELTA_NETS = {
    "plain": {},
    "as-built": {"gate_activation": "softplus", "beta_activation": "sigmoid", "qk_l2_norm": 1},
    "packed": {"is_packed": True, "is_flat": True, "scale": 0.5},
    "kda": {"gate_activation": "kda", "gate_lower_bound": -2.0, "decay_shape": (4, 32), "is_flat": True},
}


@pytest.mark.parametrize("tokens", [1, 19])
@pytest.mark.parametrize("form", DELTA_NETS.values(), ids=DELTA_NETS)
def test_gated_delta_net(tmp_path, form, tokens):
    check_on_cpu(tmp_path, "GatedDeltaNet", *delta_net(tokens, **form), tolerance="float16")


def half(*shape, seed=0):
    return random(shape, np.float16, seed=seed)


ANGLES = [random([3, 2, 5], np.int64, low=0, high=9), half(9, 8), half(9, 8, seed=1)]
GATES = {
    "gate": (
        "LinearAttentionGate",
        [half(2, 3, 4), random([4]), random([4], seed=1), half(2, 3, 4, seed=1)],
        {"outputs": 2},
    ),
    "norm": ("GatedRMSNorm", [half(2, 3, 48), half(16), half(2, 3, 48, seed=1)], {"epsilon": 0.1}),
    "sigmoid-norm": ("GatedRMSNorm", [half(2, 3, 48), half(48), half(2, 3, 48, seed=1)], {"activation": "sigmoid"}),
    "add": ("GatedAdd", [half(2, 3, 8), half(2, 3, 8, seed=1), half(2, 3, 1)], {}),
    "sections": (
        "MRotaryEmbedding",
        [half(2, 5, 48), *ANGLES],
        {"mrope_section": [2, 3, 3], "scale": 0.5, "num_heads": 3},
    ),
    "interleaved-sections": (
        "MRotaryEmbedding",
        [half(2, 3, 5, 24), *ANGLES],
        {"mrope_section": [5, 2, 1], "mrope_layout": 1, "interleaved": 1, "rotary_embedding_dim": 16, "num_heads": 3},
    ),
}


@pytest.mark.parametrize(("op_type", "operands", "attributes"), GATES.values(), ids=GATES)
def test_gates_and_rotations(tmp_path, op_type, operands, attributes):
    check_on_cpu(tmp_path, op_type, operands, attributes, specialize=False)


def test_a_gate_that_is_projected(tmp_path):
    def reference(x0, x1, x2, x3):
        return x0 + x1 / (1 + np.exp(-x2 @ x3))

    operands = [half(2, 3, 8), half(2, 3, 8, seed=1), half(2, 3, 20), half(20, 1) / 4]
    check_plan(tmp_path, *node("GatedAdd", *operands), reference=reference)


@pytest.mark.parametrize(
    ("number", "change", "message"),
    [
        (3, lambda x: x[:, :, :5], "the past state has shape"),
        (4, lambda x: np.tile(x, 3), "decay has 6 elements for a token, and must have 2 or 64"),
        (5, lambda x: None, "input 5 is missing"),
        (1, lambda x: x[:, :2], "key has shape"),
    ],
)
def test_bad_input(number, change, message):
    operands, attributes = linear_layer(3)
    operands[number] = change(operands[number])
    model, feeds = node("LinearAttention", *operands, **attributes)
    with pytest.raises(Exception, match=message):
        kiln_session(model).run(None, feeds)


@pytest.mark.parametrize("rule", ["linear", "gated_delta"])
@pytest.mark.parametrize("operand", [1, 2], ids=["key", "value"])
def test_a_nan_reaches_no_earlier_token(tmp_path, rule, operand):
    operands, attributes = linear_layer(37, rule=rule)
    operands[operand][1, 25, 3] = np.nan
    check_on_cpu(tmp_path, "LinearAttention", operands, attributes)


def test_scores_beyond_fp16(tmp_path):
    operands, attributes = linear_layer(8, rule="gated", sizes=(128, 16), heads=(1, 1, 1), batch=1)
    operands[:4] = [operands[0] * 300, operands[0] * 300, operands[2] / 100, operands[3] * 0]
    check_on_cpu(tmp_path, "LinearAttention", operands, attributes)
