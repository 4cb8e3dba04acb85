"""What Kiln claims, and graphs that it shares with the CPU provider."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, assert_outputs_close, check, cpu_session, kiln_session, partitions, random
from support.examples import ort_release

SIN_ON_CPU = {"allow_cpu": True, "nv_op_types_to_exclude": "Sin"}
BODIES_ON_CPU = ort_release() < (1, 24, 4)


def shared_model():
    g = Graph()
    x = g.input("x", np.float32, ["n", 4])
    first = g.Neg(x)
    return g.model(g.Add(g.Mul(g.Sin(first, name="middle"), g.Abs(first)), g.Sin(x)), first)


def test_values_cross_to_the_cpu_and_back():
    feeds = [{"x": random([rows, 4], seed=seed)} for seed, rows in enumerate([3, 3, 3, 0, 40_000, 3])]
    session = check(shared_model(), *feeds, **SIN_ON_CPU)
    assert sorted(map(sorted, partitions(session))) == [["Abs", "Neg"], ["Add", "Mul"]]


def test_parallel_execution_orders_the_cpu_and_the_gpu():
    options = ort.SessionOptions()
    options.execution_mode, options.inter_op_num_threads = ort.ExecutionMode.ORT_PARALLEL, 2
    model = shared_model()
    session = kiln.create_session(model.SerializeToString(), {"nv_op_types_to_exclude": "Sin"}, options)
    for seed in range(10):
        feeds = {"x": random([50, 4], seed=seed)}
        assert_outputs_close(session.run(None, feeds), cpu_session(model).run(None, feeds))


def test_a_declined_node_is_logged_with_its_reason(capfd):
    with pytest.raises(Exception, match="fallback"):
        kiln_session(shared_model(), nv_op_types_to_exclude="Sin")
    assert capfd.readouterr().err.count("declined Sin node 'middle': nv_op_types_to_exclude") == 1


def test_strings_stay_on_the_cpu():
    g = Graph()
    numbers = g.Neg(g.Cast(g.input("text", object, [2]), to=onnx.TensorProto.FLOAT))
    picked = g.SequenceAt(g.SequenceConstruct(numbers, g.Abs(numbers)), g.input("which", np.int64, []))
    feeds = {"text": np.array(["1.5", "-2"], object), "which": np.array(1)}
    session = check(g.model(g.Relu(picked)), feeds, allow_cpu=True)
    assert sorted(map(sorted, partitions(session))) == [["Abs", "Neg", "Relu", "SequenceAt", "SequenceConstruct"]]


def test_a_shape_may_come_from_the_cpu():
    g = Graph()
    shape = g.Abs(g.input("shape", np.int64, [2]))
    model = g.model(g.Reshape(g.Neg(g.input("x", np.float32, [12])), shape))
    feeds = [{"x": random([12]), "shape": np.int64(shape)} for shape in ([-3, 4], [2, -6], [-3, 4])]
    check(model, *feeds, allow_cpu=True, nv_op_types_to_exclude="Abs")


def test_dead_nodes_and_a_model_with_nothing_to_claim():
    g = Graph()
    x = g.input("x", np.float32, [3])
    g.Neg(x)
    check(g.model(g.Sin(x)), {"x": random([3])}, optimize=False, **SIN_ON_CPU)


def test_declared_shapes_may_lie():
    g = Graph()
    x, y = g.input("x", np.float32, ["?", 2]), g.input("y", np.float32, ["?", 2])
    middle = g.Sin(g.Concat(x, y, axis=0))
    model = g.model((g.Neg(middle), np.float32, ["?", 2]))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(middle, onnx.TensorProto.FLOAT, [1, 2]))
    check(model, {"x": random([3, 2]), "y": random([4, 2])}, **SIN_ON_CPU)


def listed_weights_model(constant_size):
    g = Graph()
    x = g.input("x", np.float32, ["n", 6])
    weights = g.constant(random([6, 4], seed=1), g.input("weights", np.float32, [6, 4]))
    shape = g.constant([-1, 2], g.input("shape", np.int64, [2]))
    offset = g.Gather(random([constant_size]), g.input("index", np.int64, []))
    return g.model(g.Add(g.Reshape(g.MatMul(x, weights), shape), offset))


@pytest.mark.parametrize(("constant_size", "engines"), [(4, 2), (2 << 20, 1)])
def test_weights_listed_as_inputs_may_be_overridden(constant_size, engines):
    plain = {"x": random([3, 6]), "index": np.array(2)}
    session = check(listed_weights_model(constant_size), plain, plain)
    assert len(kiln.statistics(session)) == 1

    overrides = [{"weights": random([6, 4], seed=2)}, {}, {"shape": np.int64([4, 3])}, {"weights": random([6, 4])}, {}]
    session = check(listed_weights_model(constant_size), *({**plain, **override} for override in overrides))
    assert len(kiln.statistics(session)) == engines


def branching_model(inner=None):
    """The branches read a run-time value and a constant that nothing outside them reads."""
    g, then, otherwise = Graph(), Graph(), Graph()
    captured, constant = g.Neg(g.input("x", np.float32, ["n", 2])), g.constant([1.0, 2.0])
    chosen = then.Add(captured, constant)
    chosen = then.node(inner, chosen) if inner else chosen
    other = otherwise.Mul(g.input("y", np.float32, ["n", 2]), [3.0, 4.0])
    result = g.If(g.input("flag", np.bool_, []), then_branch=then.body(chosen), else_branch=otherwise.body(other))
    return g.model(g.Abs(result))


BRANCH_FEEDS = [{"x": random([n, 2]), "y": random([n, 2], seed=1), "flag": np.array(n % 2 == 0)} for n in (2, 3, 4, 4)]


def test_if_runs_with_captured_values():
    session = check(branching_model(), *BRANCH_FEEDS, allow_cpu=BODIES_ON_CPU)
    if ort_release() >= (1, 27):
        assert partitions(session) == [["Neg", "If", "Abs"]]


@pytest.mark.parametrize("options", [{"allow_cpu": BODIES_ON_CPU}, SIN_ON_CPU], ids=["whole", "split"])
def test_nested_branches_read_values_and_constants_of_every_level(options):
    g, outer, inner, inner_else, outer_else = (Graph() for _ in range(5))
    x, top = g.input("x", np.float32, [400]), g.constant(random([400], seed=1))
    first, second = (g.input(name, np.bool_, []) for name in ("first", "second"))
    middle, sine = outer.constant(random([400], seed=2)), outer.Sin(x)
    nested = outer.If(
        second,
        then_branch=inner.body(inner.Add(inner.Mul(sine, top), middle)),
        else_branch=inner_else.body((inner_else.constant(random([400], seed=3)), np.float32, [400])),
    )
    model = g.model(g.If(first, then_branch=outer.body(nested), else_branch=outer_else.body(outer_else.Sub(x, top))))
    flags = [(True, True), (True, False), (False, True), (True, True)]
    check(model, *({"x": random([400]), "first": np.array(a), "second": np.array(b)} for a, b in flags), **options)


def test_a_branch_may_be_shared_with_the_cpu():
    check(branching_model("Sin"), *BRANCH_FEEDS, **SIN_ON_CPU)


def test_if_on_the_cpu_may_have_branches_on_the_gpu():
    check(branching_model(), *BRANCH_FEEDS, allow_cpu=True, nv_op_types_to_exclude="If")


def test_loop_carries_a_growing_value_and_stacks_another():
    g, body = Graph(), Graph()
    step = g.Neg(g.input("step", np.float32, [2]))
    trip, going = body.input("trip", np.int64, []), body.input("going", np.bool_, [])
    grown = body.Concat(body.input("carried", np.float32, [None]), step, axis=0)
    scaled = body.Mul(step, body.Cast(trip, to=onnx.TensorProto.FLOAT))
    graph = body.body(
        (body.And(going, body.Less(trip, 3)), np.bool_, []), (grown, np.float32, [None]), (scaled, np.float32, [2])
    )
    results = g.Loop(
        g.input("trips", np.int64, []), np.array(True), g.input("start", np.float32, [None]), body=graph, outputs=2
    )
    feeds = [{"step": random([2]), "start": random([3]), "trips": np.array(trips)} for trips in (2, 0, 9, 1)]
    check(g.model(*results), *feeds, allow_cpu=BODIES_ON_CPU)


@pytest.mark.parametrize("options", [{"allow_cpu": BODIES_ON_CPU}, SIN_ON_CPU], ids=["whole", "split"])
@pytest.mark.parametrize("axis", [0, 1])
def test_scan_walks_any_axis(axis, options):
    g, body = Graph(), Graph()
    total = body.Add(body.input("total", np.float32, [3]), body.input("item", np.float32, [3]))
    graph = body.body((total, np.float32, [3]), (body.Sin(total), np.float32, [3]))
    x = g.input("x", np.float32, [None, None])
    results = g.Scan(
        random([3]), x, body=graph, num_scan_inputs=1, scan_input_axes=[axis], scan_output_axes=[axis], outputs=2
    )
    check(g.model(*results), {"x": random([3, 5] if axis else [5, 3])}, **options)


def test_a_model_local_function_is_expanded_and_claimed():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 20, "local": 1]> g (float[2] x) => (float[2] y) { y = local.Twice(x) }
        <domain: "local", opset_import: ["": 20]> Twice (a) => (b) { b = Add(a, a) }
    """)
    assert_close(kiln_session(model).run(None, {"x": np.float32([1, -2])})[0], [2, -4])
