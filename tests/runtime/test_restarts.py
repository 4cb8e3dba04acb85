"""A run that starts again, or fails half way, repeats no effect."""

import ctypes

import numpy as np
import onnx
import pytest

from onnxruntime_ep_kiln import native as trt
from onnxruntime_ep_kiln.native import _c
from support import assert_close, cuda, from_device, kiln_session, run_python, to_device
from support.engines import build, context_of


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "restarts": 1]> {text}')


def in_onnx_runtime(model):
    """Gives a function that runs the model on tensors that are on the GPU."""
    session = kiln_session(model, optimize=False)

    def run(**tensors):
        binding = session.io_binding()
        for value in model.graph.input:
            binding.bind_ortvalue_input(value.name, tensors[value.name])
        for value in model.graph.output:
            binding.bind_ortvalue_output(value.name, tensors[value.name])
        session.run_with_iobinding(binding)

    return run


def in_an_engine(model):
    context = context_of(build(model))

    def run(**tensors):
        for value in model.graph.input:
            assert context.set_input_shape(value.name, tensors[value.name].shape())
        for name, tensor in tensors.items():
            assert context.set_tensor_address(name, tensor.data_ptr())
        if not (context.execute_async_v3(0) and context.synchronize(0)):
            raise RuntimeError(context.logger.errors[-1])

    return run


front_ends = pytest.mark.parametrize("front_end", [in_onnx_runtime, in_an_engine])
TWO_SUMS = "t = CumSum(x, zero)  y = CumSum(t, zero)"
PICKED = "kept = Compress(y, keep)  picked = CumSum(kept, zero)"  # a scan along a count has the count read back


def two_sums(x):
    return np.cumsum(np.cumsum(x)).astype(np.float32)


@pytest.mark.parametrize(
    ("rows", "spare_bytes", "arena_bytes"),
    [
        pytest.param(1 << 13, 128 << 10, 64 << 20, marks=pytest.mark.simulator, id="simulated"),
        # A real card hands out pages of 2 MiB. No other test may run while it is full.
        pytest.param(1 << 20, 16 << 20, 512 << 20, marks=[pytest.mark.gpu, pytest.mark.full], id="real"),
    ],
)
def test_memory_that_the_arena_holds_is_taken_without_a_second_run(rows, spare_bytes, arena_bytes):
    text = f"""g (float[8] x, bool[8] keep) => (float[8] y, float z)
        <int64 zero = {{0}}, int64[2] rows = {{{rows}, 1}}> {{
        {TWO_SUMS}  {PICKED}  wide = Expand(picked, rows)  sums = CumSum(wide, zero)
        z = ReduceMax<keepdims=0>(sums) }}"""
    code = f"""
        import numpy as np
        from support import assert_close, cuda, empty_on_device, from_device, to_device
        from test_restarts import in_onnx_runtime, parse, two_sums

        run = in_onnx_runtime(parse({text!r}))
        state, keep, z = to_device(np.ones(8, "f")), to_device(np.ones(8, bool)), to_device(np.float32(0))
        empty_on_device([{arena_bytes}], np.uint8)
        with cuda.primary_context():
            cuda._made_by("cuMemAlloc_v2", cuda.c_size_t(cuda.free_bytes() - {spare_bytes}))
        before = cuda.free_bytes()
        run(x=state, keep=keep, y=state, z=z)
        assert cuda.free_bytes() > before + {arena_bytes // 2}
        assert_close(from_device(state), two_sums(np.ones(8)), 0)
        assert from_device(z) == 120 * {rows}
    """
    run_python(code, KILN_SIM_MEMORY_MB=128)


@front_ends
def test_a_size_that_turns_out_to_need_wide_indices_updates_a_state_once(front_end):
    run = front_end(
        parse(f"""g (float[8] x, float[1] length) => (float[8] y, float[1] z)
            <int64 zero = {{0}}, int64[1] last = {{-1}}, int64[1] width = {{1024}}> {{
            {TWO_SUMS}  most = ReduceMax(y)  nothing = Sub(most, most)  real = Add(length, nothing)
            rows = Cast<to=7>(real)  flat = Mul(rows, width)  ones = ConstantOfShape<value=uint8[1] {{1}}>(flat)
            picked = Gather(ones, last)  z = Cast<to=1>(picked) }}""")
    )
    for rows in (3, 1 << 22, 5, 1 << 22):
        state, z = to_device(np.ones(8, np.float32)), to_device(np.float32([0]))
        run(x=state, length=to_device(np.float32([rows])), y=state, z=z)
        assert_close(from_device(state), two_sums(np.ones(8)), 0)
        assert from_device(z) == 1


@front_ends
def test_a_run_that_fails_after_reading_a_size_back_leaves_its_state(front_end):
    run = front_end(
        parse(f"""g (float[8] x, bool[8] keep) => (float[8] y, float z)
            <int64 zero = {{0}}, int64[2] pairs = {{-1, 2}}> {{
            {TWO_SUMS}  {PICKED}  [pairing] rows = Reshape(picked, pairs)
            z = ReduceMax<keepdims=0>(rows) }}""")
    )
    state, z = to_device(np.ones(8, np.float32)), to_device(np.float32(0))
    with pytest.raises(Exception, match="pairing"):
        run(x=state, keep=to_device(np.arange(8) < 3), y=state, z=z)
    run(x=state, keep=to_device(np.arange(8) < 4), y=state, z=z)
    assert_close(from_device(state), two_sums(np.ones(8)), 0)
    assert from_device(z) == 20


@front_ends
def test_a_branch_that_was_guessed_wrong_updates_a_state_once(front_end):
    run = front_end(
        parse(f"""g (float[8] x) => (float[8] y, float[8] z) <int64 zero = {{0}}, float nought = {{0}}> {{
            {TWO_SUMS}  sum = ReduceSum<keepdims=0>(y)  positive = Greater(sum, nought)
            z = If(positive) <then_branch = a () => (float[8] p) {{ p = Identity(y) }},
                              else_branch = b () => (float[8] q) {{ q = Neg(y) }}> }}""")
    )
    for sign in (1, -1, -1, 1):
        state, z = to_device(np.full(8, sign, np.float32)), to_device(np.zeros(8, np.float32))
        run(x=state, y=state, z=z)
        assert_close(from_device(state), sign * two_sums(np.ones(8)), 0)
        assert_close(from_device(z), two_sums(np.ones(8)), 0)


@pytest.fixture(scope="module")
def delay_line():
    """Registers restarts::Delay, which gives the input of the call before, and yields the tensor that holds it."""
    pointer, held = ctypes.c_void_p, to_device(np.zeros(4, np.float32))

    class Bound(ctypes.Structure):
        _fields_ = [("data", pointer), ("type", ctypes.c_int32), ("dims", _c.CDims)]

    class LaunchCall(ctypes.Structure):
        _fields_ = [("inputs", ctypes.POINTER(Bound)), ("outputs", ctypes.POINTER(Bound)), ("attributes", pointer)]
        _fields_ += [("count", ctypes.c_size_t), ("workspace", pointer), ("stream", pointer)]

    @ctypes.CFUNCTYPE(pointer, pointer, pointer)
    def launch(_, address):
        call = LaunchCall.from_address(address)
        for to, source in [(call.outputs[0].data, held.data_ptr()), (held.data_ptr(), call.inputs[0].data)]:
            cuda.call("cuMemcpyDtoDAsync_v2", pointer(to), pointer(source), ctypes.c_size_t(16), pointer(call.stream))

    floats = (ctypes.c_int32 * 1)(trt.float32.onnx_number)
    op = _c.CustomOp(ctypes.sizeof(_c.CustomOp), b"restarts", b"Delay", floats, 1, floats, 1)
    op.launch = ctypes.cast(launch, pointer)
    _c.call("register_custom_op", ctypes.byref(op))
    yield held


def branching(before, then, otherwise):
    return parse(f"""g (float[4] x) => (float[4] y) <float nought = {{0}}> {{
        {before}  sum = ReduceSum<keepdims=0>(d)  positive = Greater(sum, nought)
        y = If(positive) <then_branch = a () => (float[4] p) {{ p = {then} }},
                          else_branch = b () => (float[4] q) {{ q = {otherwise} }}> }}""")


@front_ends
@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (branching("d = restarts.Delay(x)", "Identity(d)", "Neg(d)"), [0, 1, 2, 3, 4, 5]),
        (branching("d = Identity(x)", "restarts.Delay(d)", "Neg(d)"), [0, 2, 3, 1, 5, 4]),
    ],
    ids=["before a branch", "in a branch"],
)
def test_a_custom_operator_with_a_state_runs_once(delay_line, front_end, model, expected):
    to_device(np.zeros(4, np.float32), into=delay_line)
    run, y = front_end(model), to_device(np.zeros(4, np.float32))
    for value, right in zip([1, -2, -3, 4, -5, 6], expected, strict=True):
        run(x=to_device(np.full(4, value, np.float32)), y=y)
        assert_close(from_device(y), np.full(4, right, np.float32), 0)
