"""The memory and the copies of a model whose loops the host drives."""

import time

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from support import assert_close, cuda, kiln_session, random
from support.engines import build, context_of

pytestmark = pytest.mark.simulator


def negating_loop(carried=1):
    def each(pattern, separator=", "):
        return separator.join(pattern.format(number) for number in range(carried))

    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (int64 trips, {each("float[n] x{}")}) => ({each("float[n] y{}")}) <bool go = {{1}}> {{
            {each("y{}")} = Loop(trips, go, {each("x{}")}) <body =
                b (int64 i, bool c, {each("float[n] p{}")}) => (bool d, {each("float[n] q{}")}) {{
                    d = Identity(c)  {each("q{0} = Neg(p{0})", " ")} }}> }}""")


def test_more_trips_allocate_no_more():
    session = kiln_session(negating_loop(64), kiln_specialize="none")
    feeds, allocations = {f"x{number}": random([4], seed=number) for number in range(64)}, []
    for trips in (3, 3, 9):
        cuda.reset_counts()
        assert_close(np.stack(session.run(None, {"trips": np.array(trips), **feeds})), -np.stack([*feeds.values()]))
        allocations.append(cuda.calls("cuMemAllocFromPoolAsync"))
    assert allocations[2] == allocations[1] > 0


def test_a_chain_of_loops_holds_only_what_is_still_read():
    body = """b{0} (int64 i{0}, bool c{0}, float[n] p{0}) => (bool d{0}, float[n] q{0}) {{
        d{0} = Identity(c{0})  q{0} = Neg(p{0}) }}"""
    loops = " ".join(f"y{n + 1} = Loop(trips, go, y{n}) <body = {body.format(n)}>" for n in range(12))
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (int64 trips, float[n] y0) => (float[n] y) <bool go = {{1}}> {{ {loops}  y = Add(y12, y1) }}""")
    x = random([1 << 16])
    session = kiln_session(model, kiln_specialize="none", kiln_memory_budget=8 * x.nbytes)
    assert_close(session.run(None, {"trips": np.array(2), "y0": x})[0], 2 * x)


@pytest.mark.parametrize("size", [7, 64])
def test_codes_of_four_bits_pass_between_pieces(size):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (int64 trips, float[{size}] x) => (float[{size}] y) <bool go = {{1}}, float one = {{1}}> {{
            codes = QuantizeLinear<output_dtype = {onnx.TensorProto.UINT4}>(x, one)
            y = Loop(trips, go, x) <body = b (int64 i, bool c, float[{size}] p) => (bool d, float[{size}] q) {{
                d = Identity(c)  f = DequantizeLinear(codes, one)  q = Add(p, f) }}> }}""")
    x = np.arange(size, dtype=np.float32) % 16
    assert_close(kiln_session(model).run(None, {"trips": np.array(18), "x": x})[0], 19 * x)


@pytest.mark.parametrize("on_request", [False, True])
def test_a_loops_tensors_go_back_to_the_driver(on_request):
    session = kiln_session(negating_loop(), kiln_specialize="none", kiln_idle_trim_ms=10**6 if on_request else 400)
    for size in (4, 4000):
        session.run(None, {"trips": np.array(2), "x0": random([size])})
        cuda.reset_counts()
        if on_request:
            kiln.trim(session)
        deadline = time.monotonic() + (0 if on_request else 5)
        while cuda.calls("cuMemPoolTrimTo") == 0 and time.monotonic() < deadline:
            time.sleep(0.01)
        assert cuda.calls("cuMemPoolTrimTo") > 0


def test_large_host_arrays_go_through_pinned_chunks():
    """With no trips, the loop's input becomes its output, and no piece copies it. It fills three chunks."""
    context, x = context_of(build(negating_loop()), kiln_specialize="none"), random([300_000])
    cuda.reset_counts()
    assert_close(context.run({"trips": np.array(0), "x0": x})["y0"], x, 0)
    assert min(cuda.calls("cuMemcpyHtoDAsync"), cuda.calls("cuMemcpyDtoHAsync")) >= 3


def test_a_host_input_that_each_trip_reads_is_copied_once():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (int64 trips, float[4] x, float[n, 4] table) => (float[4] y) <bool go = {1}, float most = {1e30}> {
            y = Loop(trips, go, x) <body = b (int64 i, bool c, float[4] p) => (bool d, float[4] q) {
                row = Gather(table, i)  q = Add(p, row)  sum = ReduceSum<keepdims = 0>(q)  d = Less(sum, most) }> }""")
    session, table, copies = kiln_session(model, kiln_specialize="none"), random([2**19, 4]), {}
    for trips in (1, 2, 12):
        cuda.reset_counts()
        (y,) = session.run(None, {"trips": np.array(trips), "x": np.zeros(4, np.float32), "table": table})
        copies[trips] = cuda.calls("cuMemcpyHtoDAsync")
        assert_close(y, table[:trips].sum(0))
    assert copies[12] - copies[2] <= 2 * 10  # a trip's number and its condition
