import ml_dtypes
import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from support.compare import assert_outputs_close, check, random
from support.graphs import Graph
from support.sessions import cpu_session, kiln_session, run

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
KINDS = [("RNN", {}), ("GRU", {}), ("GRU", {"linear_before_reset": 1}), ("LSTM", {})]
every_kind = pytest.mark.parametrize("op_type, attributes", KINDS, ids=["RNN", "GRU", "linear_GRU", "LSTM"])
FEATURES = 5


def layer(op_type, units, optional="", dtype=np.float32, rounded_to=None, **attributes):
    """A model, and a maker of its feeds. `optional` names the optional inputs that it has."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, graph = GATES[op_type] * units, Graph(22)

    def values(*shape, scale=1.0, seed=0):
        return random(shape, rounded_to or dtype, scale=scale, seed=seed).astype(dtype)

    def given(name, input_type, rank):
        return graph.input(name, input_type, [None] * rank) if name in optional else None

    operands = [
        graph.input("x", dtype, [None, None, FEATURES]),
        values(directions, rows, FEATURES, scale=0.5),
        values(directions, rows, units, scale=0.6 / units**0.5),
        values(directions, 2 * rows, scale=0.3) if "bias" in optional else None,
        given("lengths", np.int32, 1),
        given("hidden", dtype, 3),
    ]
    if op_type == "LSTM":
        operands += [given("cell", dtype, 3), values(directions, 3 * units) if "peepholes" in optional else None]
    model = graph.model(
        *graph.node(op_type, *operands, outputs=3 if op_type == "LSTM" else 2, hidden_size=units, **attributes)
    )

    def feeds(steps, batch):
        order = -1 if attributes.get("layout") else 1
        arrays = {
            "x": values(*(steps, batch)[::order], FEATURES),
            "lengths": ((steps + 3 * np.arange(batch)) % (steps + 1)).astype(np.int32),
            "hidden": values(*(directions, batch)[::order], units, seed=1),
            "cell": values(*(directions, batch)[::order], units, seed=2),
        }
        return {value.name: arrays[value.name] for value in graph.inputs}

    return model, feeds


@every_kind
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
def test_every_input(op_type, attributes, direction):
    model, feeds = layer(op_type, 6, "bias lengths hidden cell peepholes", direction=direction, **attributes)
    check(model, feeds(1, 1), feeds(4, 7))


@every_kind
def test_batches_around_every_tile_edge(plan, op_type, attributes):
    model, feeds = layer(op_type, 20, **attributes)
    check(model, *(feeds(3, batch) for batch in (1, 2, 3, 8, 9, 17)), **plan)


@pytest.mark.parametrize("units, batch", [(1, 2), (33, 2), (66, 9), (128, 1), (132, 9), (289, 1), (516, 5)])
def test_hidden_sizes_around_every_chunk_edge(units, batch):
    model, feeds = layer("LSTM", units, "bias hidden cell")
    check(model, feeds(2, batch), kiln_specialize="eager", kiln_tuning="0")


def test_a_long_sequence():
    model, feeds = layer("GRU", 16, "bias", direction="bidirectional")
    check(model, feeds(150, 2))


@pytest.mark.parametrize(
    "op_type, attributes",
    [
        ("LSTM", {"clip": 0.7}),
        ("LSTM", {"input_forget": 1}),
        ("GRU", {"clip": 0.7}),
        ("RNN", {"clip": 0.7, "activations": ["Relu"]}),
        ("GRU", {"activations": ["HardSigmoid", "LeakyRelu"]}),
        ("GRU", {"activations": ["sigmoid", "ThresholdedRelu"], "activation_alpha": [0.3]}),
        (
            "LSTM",
            {
                "direction": "bidirectional",
                "activations": ["Softsign", "ScaledTanh", "Affine", "Sigmoid", "Elu", "Softplus"],
                "activation_alpha": [0.9, 0.5, 1.3],
                "activation_beta": [0.6, 0.1],
            },
        ),
    ],
    ids=str,
)
def test_attributes(op_type, attributes):
    model, feeds = layer(op_type, 7, "bias hidden cell", **attributes)
    check(model, feeds(4, 3))


@every_kind
def test_batch_first_in_double_precision(op_type, attributes):
    model, feeds = layer(op_type, 6, "bias", np.float64, layout=1, **attributes)
    check(model, feeds(4, 3), reference=lambda **arrays: ReferenceEvaluator(model).run(None, arrays))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_sixteen_bits(dtype):
    model, feeds = layer("LSTM", 24, "bias hidden cell", dtype)
    wide_model, wide_feeds = layer("LSTM", 24, "bias hidden cell", np.float64, rounded_to=dtype)
    assert_outputs_close(
        run(kiln_session(model), feeds(6, 3)), ReferenceEvaluator(wide_model).run(None, wide_feeds(6, 3))
    )


@every_kind
@pytest.mark.parametrize(
    "dtype, units, batch", [(np.float16, 264, 33), (ml_dtypes.bfloat16, 256, 32), (np.float32, 520, 9)]
)
def test_tensor_cores(op_type, attributes, dtype, units, batch):
    check_on_tensor_cores(op_type, dtype, units, batch, {}, **attributes)


def test_tensor_cores_with_wide_tiles(target_sm):
    check_on_tensor_cores("LSTM", np.float16, 776, 41, {"nv_target_sm": target_sm})


def check_on_tensor_cores(op_type, dtype, units, batch, options, **attributes):
    model, feeds = layer(op_type, units, "bias hidden cell", dtype, **attributes)
    wide_model, wide_feeds = layer(op_type, units, "bias hidden cell", rounded_to=dtype, **attributes)
    session = kiln_session(model, kiln_specialize="eager", kiln_tuning="0", **options)
    expected = cpu_session(wide_model).run(None, wide_feeds(2, batch))
    assert_outputs_close(run(session, feeds(2, batch)), expected, "tf32" if dtype == np.float32 else None)


def test_no_steps_or_no_sequences():
    model, feeds = layer("LSTM", 4, "hidden cell")
    session = kiln_session(model)
    sequence, hidden, cell = session.run(None, feeds(0, 2))
    assert sequence.shape == (0, 1, 2, 4)
    assert_outputs_close([hidden, cell], [np.zeros((1, 2, 4))] * 2)
    assert [y.shape for y in session.run(None, feeds(3, 0))] == [(3, 1, 0, 4), (1, 0, 4), (1, 0, 4)]


@pytest.mark.parametrize("length", [-1, 4])
def test_an_impossible_length_is_an_error(length):
    model, feeds = layer("GRU", 4, "lengths")
    with pytest.raises(Exception, match="a sequence length is negative or exceeds"):
        kiln_session(model).run(None, {**feeds(3, 1), "lengths": np.array([length], np.int32)})
