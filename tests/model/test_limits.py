"""Past a limit of docs/security.md the refusal is quick and small, and within them long models fit a small stack."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from support import Graph, check, cpu_session, kiln_session, partitions, random, run_python
from support.engines import NO_GPU
from support.graphs import field
from support.processes import IS_SANITIZED

OPSETS = [helper.make_opsetid("", 21), helper.make_opsetid("local", 1)]
# A quarter of what a thread has on Windows.
STACK_BYTES = 16 << 20 if IS_SANITIZED else 256 << 10
MEASURE = """
    import json, re, threading, time
    from pathlib import Path
    from support.engines import Log, try_build

    def peak_mib():
        return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    def for_a_gpu(builder, config):
        config.set_option("nv_max_shared_mem_size", "48K")  # which makes the build compile the model

    def measure(path):
        Path("/proc/self/clear_refs").write_text("5")
        log, memory, start = Log(), peak_mib(), time.process_time()
        try_build(path, log, for_a_gpu)
        results[path.stem] = ["".join(log.errors), time.process_time() - start, peak_mib() - memory]

    results = {{}}
    threading.stack_size({stack})
    for path in sorted(Path({folder!r}).glob("*.onnx")):
        thread = threading.Thread(target=measure, args=[path])
        thread.start()
        thread.join()
    print(json.dumps(results))
"""


def one_node(op_type, shape, *operands, **attributes):
    g = Graph()
    return g.model(g.node(op_type, g.input("x", np.float32, shape), *operands, **attributes))


def calling(levels, body, **arguments):
    """The graph calls F0. `body` gives the nodes of each function but the last, from the name of the next."""
    last = [helper.make_node("Neg", ["a"], ["b"])]
    functions = [
        helper.make_function("local", f"F{n}", ["a"], ["b"], body(f"F{n + 1}") if n < levels else last, OPSETS)
        for n in range(levels + 1)
    ]
    model = one_node("F0", [1], domain="local", **arguments)
    model.functions.extend(functions)
    return model


def twice(callee):
    return [helper.make_node(callee, [a], [b], domain="local") for a, b in ["at", "tb"]]


def by_reference(node, **names):
    for name, reference in names.items():
        node.attribute.append(onnx.AttributeProto(name=name, ref_attr_name=reference))
    return node


def graph_argument_that_doubles():
    def body(callee):
        both = by_reference(helper.make_node("If", ["a"], ["r"]), then_branch="g", else_branch="g")
        return [helper.make_node(callee, ["a"], ["b"], domain="local", g=helper.make_graph([both], "g", [], []))]

    return calling(28, body, g=Graph().body())


def list_argument_in_every_call():
    return calling(14, lambda callee: [by_reference(node, p="p") for node in twice(callee)], p=[1] * 100_000)


def nested_branches(levels):
    def graph(nodes, name):
        return nodes + field(12, field(1, name))

    def unary(op_type, name):
        return graph(field(1, field(1, b"x") + field(2, name) + field(4, op_type)), name)

    inner = unary(b"Neg", b"y")
    for _ in range(levels):
        branches = [(b"then_branch", inner), (b"else_branch", unary(b"Abs", b"y"))]
        attributes = b"".join(field(5, field(1, name) + field(6, body)) for name, body in branches)
        inner = graph(field(1, field(1, b"yes") + field(2, b"y") + field(4, b"If") + attributes), b"y")
    g = Graph()
    g.input("x", np.float32, [4]), g.constant(True, "yes")
    return field(7, inner + g.body().SerializeToString()) + field(8, OPSETS[0].SerializeToString())


def sparse_gigabyte():
    model = one_node("Add", [1], "s")
    values, indices = numpy_helper.from_array(np.float32([1]), "s"), numpy_helper.from_array(np.int64([0]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2**28]))
    return model


def maps_within_maps():
    g = Graph()
    parts = g.SplitToSequence(g.input("x", np.float32, [100]))
    return g.model(g.ConcatFromSequence(g.SequenceMap(parts, body=mapping(parts, 4)), axis=0))


def mapping(parts, levels):
    g = Graph()
    if levels > 0:
        g.SequenceMap(parts, body=mapping(parts, levels - 1))
    return g.body(g.Identity(g.input(f"part{levels}", np.float32, [1])))


def sampling_in_many_axes():
    g = Graph()
    operands = [g.input(name, np.float32, [1, channels] + [1] * 22) for name, channels in zip("xwo", [1, 1, 22])]
    return g.model(g.DeformConv(*operands))


def product_of_sums():
    g = Graph()
    padded = g.Pad(g.input("x", np.float32, [None] * 24), [1] * 48)
    return g.model(g.Reshape(padded, [-1]))


# What makes each model, and what the refusal must say.
PAST_A_LIMIT = {
    "rank of an input": (lambda: one_node("Relu", [1] * 25), "rank 25, and the limit is 24"),
    "rank by Unsqueeze": (lambda: one_node("Unsqueeze", [1], np.arange(200)), "rank 201, and the limit"),
    "rank by Reshape": (lambda: one_node("Reshape", [1], np.ones(200, np.int64)), "rank 200, and the limit"),
    "elements of an input": (lambda: one_node("Relu", [2**20, 2**21]), "limit is 2^40 elements"),
    "elements of a result": (lambda: one_node("Expand", [1], [2**30, 2**30]), "too large"),
    "elements beside an empty axis": (lambda: one_node("Expand", [1], [0, 2**40, 2**40]), "too large"),
    "elements that wrap to none": (lambda: one_node("Tile", [2**32], [2**32]), "too large"),
    "values on the host": (lambda: one_node("Expand", [1], np.ones(257, np.int64)), "far too long"),
    "attribute": (lambda: one_node("LRN", [1, 1, 1], size=2**62), "the limit is 2^40"),
    "nesting": (lambda: nested_branches(2000), "nested more than 64 deep"),
    "nodes by calls": (lambda: calling(40, twice), "more than 1048576 nodes"),
    "graphs by calls": (graph_argument_that_doubles, "more than 256 MiB"),
    "lists by calls": (list_argument_in_every_call, "more than 256 MiB"),
    "fields": (lambda: b"\x08\x00" * (2**24 + 1), "more than 16777216 fields"),
    "sparse tensor": (sparse_gigabyte, "unpack to more than"),
    "unrolling": (maps_within_maps, "unrolls to more than"),
    "parts": (lambda: one_node("SplitToSequence", [2**20]), "the limit is 65536"),
    "determinant": (lambda: one_node("Det", [2**20, 2**20]), "the limit is 1024"),
    "sampled axes": (sampling_in_many_axes, "22 spatial axes, and the limit is 6"),
    "terms of a size": (product_of_sums, "too intricate"),
}


def chain(length, link, dtype=np.float32, shape=(None, 8)):
    g = Graph()
    x = g.input("x", dtype, shape)
    for _ in range(length):
        x = link(g, x)
    return g.model(x)


def trim_and_pad(g, x):
    return g.Pad(g.Slice(x, [1], [-1], [0], [2]), [2, 0, 3, 0])


def size_through(length, step):
    g = Graph()
    size = g.Shape(g.input("x", np.float32, [None]))
    for _ in range(length):
        size = step(g, size)
    return g.model(g.ConstantOfShape(g.Mod(size, [7])))


def split_by_an_input(count):
    g = Graph()
    parts = g.SplitToSequence(g.input("x", np.float32, [None]), g.input("lengths", np.int64, [count]))
    return g.model(g.SequenceAt(parts, -1))


def huge_constant():
    """Only the GPU works out one of more than 64 elements."""
    g = Graph()
    return g.model(g.ReduceSum(g.Neg(g.ConstantOfShape([2**18, 2**18], value=np.float32([1])))))


def wide(op_type, count, **attributes):
    g = Graph()
    x = g.input("x", np.float32, [2])
    return g.model(g.node(op_type, *[x] * count, **attributes))


WITHIN_THE_LIMITS = {
    "long chain": lambda: chain(20_000, lambda g, x: g.Neg(x)),
    "chain of slices": lambda: chain(200, trim_and_pad),
    "chain of squared sizes": lambda: size_through(200, lambda g, n: g.Mul(m := g.Add(n, [1]), m)),
    "chain of divided sizes": lambda: size_through(2000, lambda g, n: g.Add(n, g.Div(n, [3]))),
    "wide sum": lambda: wide("Sum", 5000),
    "wide concatenation": lambda: wide("Concat", 500, axis=0),
    "deepest branches": lambda: nested_branches(64),
    "calls": lambda: calling(10, twice),
    "many free parts": lambda: split_by_an_input(10_000),
    "huge constant": huge_constant,
    "highest rank": lambda: one_node("Transpose", [2] * 24),
    "most elements": lambda: one_node("Relu", [2**20, 2**20]),
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """For each model: the error, the processor's seconds and the MiB that building took."""
    folder = tmp_path_factory.mktemp("limits")
    for name, make in {**{name: case[0] for name, case in PAST_A_LIMIT.items()}, **WITHIN_THE_LIMITS}.items():
        model = make()
        (folder / f"{name}.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    # Memory that the allocator kept from one model would hide what the next takes.
    allocator = {"MALLOC_ARENA_MAX": 1, "MALLOC_TRIM_THRESHOLD_": 0}
    return json.loads(run_python(MEASURE.format(folder=str(folder), stack=STACK_BYTES), **NO_GPU, **allocator).stdout)


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_past_a_limit_the_refusal_is_quick_and_small(outcomes, name):
    error, seconds, mebibytes = outcomes[name]
    print(f"{name}: {seconds:.3f} s, {mebibytes:.0f} MiB")
    assert PAST_A_LIMIT[name][1] in error
    if IS_SANITIZED:
        pytest.skip("the outcome is right, but the time and the memory are mostly the sanitizer's")
    assert seconds < 1
    assert mebibytes < 64


@pytest.mark.parametrize("name", WITHIN_THE_LIMITS)
def test_within_the_limits_a_model_compiles_on_a_small_stack(outcomes, name):
    error, seconds, mebibytes = outcomes[name]
    print(f"{name}: {seconds:.3f} s, {mebibytes:.0f} MiB")
    assert error == ""
    if IS_SANITIZED:
        pytest.skip("the outcome is right, but the time and the memory are mostly the sanitizer's")
    assert seconds < 10
    assert mebibytes < 256


def test_sizes_that_became_symbols_keep_their_values():
    check(chain(40, trim_and_pad), {"x": random([50, 8])}, {"x": random([3, 8])})
    grown = size_through(60, lambda g, n: g.Add(n, g.Div(n, [3])))
    check(grown, *({"x": random([length])} for length in (3, 4, 11)))
    check(split_by_an_input(300), {"x": random([600]), "lengths": np.tile([1, 3], 150)})


@pytest.mark.parametrize(
    ("model", "shape", "cause"),
    [
        (one_node("Relu", [1] * 25), [1] * 25, "rank 25, and the limit is 24"),
        (one_node("Relu", [0, 2**30, 2**30]), [0, 2**30, 2**30], "limit is 2^40 elements"),
        (one_node("EyeLike", [2, 2], k=2**41), [2, 2], "the limit is 2^40"),
    ],
    ids=["rank", "elements", "attribute"],
)
def test_onnx_runtime_keeps_a_node_that_is_past_a_limit(model, shape, cause, capfd):
    session = kiln_session(model, allow_cpu=True, nv_detailed_build_log="1")
    assert partitions(session) == []
    assert cause in capfd.readouterr().err
    feeds = {"x": np.ones(shape, np.float32)}
    np.testing.assert_array_equal(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0])
