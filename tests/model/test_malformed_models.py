"""Models that no checker has seen, which the fuzzers or a reading of the operators turned up.

Each once crashed the host, stalled it, gave a wrong result, or made Kiln blame itself.
"""

import numpy as np
import onnx
import pytest

from support.engines import build, built_file, refusal, run_engine, run_program

HEAD = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
# A graph's inputs and constants, its nodes, and what the refusal must say.
CASES = [
    ("(float[2] x, int64[2] i)", "y = Add (x, i)", "cannot have the types (f32, i64)"),
    ("(float[2] x)", "y = Where (x, x, x)", "f32 stands where bool is needed"),
    ("(float[2] x)", "y = Sub (x)", "input 1 is missing"),
    ("(float[2, 2] x, int8[2, 2] w)", "y = MatMul (x, w)", "f32 is multiplied with i8"),
    ("(float[1, 1, 4] x, double[1, 1, 2] w)", "y = Conv (x, w)", "f32 is multiplied with f64"),
    ("(float[2] x, float s)", "y = QuantizeLinear (x, s, s)", "the result cannot be of type f32"),
    ("(float[1, 1, 1] x, int16[1, 1, 1] r)", "y = RNN (x, x, r)", "R is i16, and X is f32"),
    ("(float[2] x)", " = Split <num_outputs = 2> (x) y = Neg (x)", "it has no output"),
    ("(float[2] x)", " = RandomUniformLike (x) y = Neg (x)", "it has no output"),
    ("(float[2] x)", "y = BatchNormalization <training_mode = 1> (x, c, c, c, c)", "training needs a batch"),
    ("(float[2] x)", "y = Pad (x, far)", "a pad of -4294967296 is beyond the limit"),
    ("(float[1, 1, 4] x)", "y = MaxPool <kernel_shape = [1], pads = [4294967296, -4294967296]> (x)", "the pads"),
    ("(float[1, 1, 4] x)", "y = MaxPool <kernel_shape = [65536], dilations = [65536]> (x)", "a window spans"),
    ("(float[1, 0, 4] x, float[0, 4294967296, 1] w)", "y = Conv <group = 4294967296> (x, w)", "too large"),
    (
        "(float[1, 16] x, int8[1, 1, 8] w)",
        "y = com.microsoft.MatMulNBits <K = 16, N = 1, block_size = 16> (x, w, c)",
        "must be packed in u8",
    ),
    ("(float[2] x)", "y = Loop <body = b (int64 i, bool go) => (bool go) {}> (zero)", "has 1 outputs instead of 2"),
    ("(float[2] x)", "y = Loop <body = b (int64 i, bool go) => (bool go, x) {}> (zero)", "declares no type for 'x'"),
    ("(float[2] x)", "y = Loop <body = b (i, go) => (on, x) { on = Identity () }> (zero)", "cannot be inferred"),
]


def model_of(inputs, nodes):
    constants = "<float[1] c = {1}, int64 zero = {0}, int64[2] far = {4294967296, -4294967296}>"
    return onnx.parser.parse_model(f"{HEAD} g {inputs} => (y) {constants} {{ {nodes} }}")


@pytest.mark.parametrize(("inputs", "nodes", "cause"), CASES, ids=[case[2] for case in CASES])
def test_the_refusal_names_the_cause(inputs, nodes, cause):
    error = refusal(model_of(inputs, nodes), nv_max_shared_mem_size="48K")
    assert cause in error and "report this" not in error


def test_a_sequence_for_the_lengths_of_parts_beside_a_loop_that_the_host_drives():
    model = onnx.parser.parse_model(f"""{HEAD} g (float[2] x, int64 trips) => (float[2] y) {{
        z = Loop <body = b (int64 i, bool go, float[2] s) => (bool go, float[2] t) {{ t = Neg (s) }}> (trips, , x)
        lengths = SequenceEmpty ()
        parts = SplitToSequence (z, lengths)
        y = ConcatFromSequence <axis = 0> (parts)
    }}""")
    with pytest.raises(Exception, match="a sequence stands where the lengths must be"):
        run_engine(build(model), {"x": np.float32([1, 2]), "trips": np.array(1)})


def test_padding_whose_offset_in_bytes_overflows(tmp_path):
    """The overflow itself shows only with KILN_SANITIZE=undefined."""
    graph = "g (int32[20, 10, n] x) => (y) <int64[3] to = {2147483647, 1, 1}> { y = CenterCropPad (x, to) }"
    onnx.save(onnx.parser.parse_model(HEAD + graph), tmp_path / "m.onnx")
    explained = run_program(built_file("kiln"), "explain", tmp_path / "m.onnx", "--shapes=x:20x10x644245104")
    assert "in 1 steps" in explained.stdout and "[2147483647, 1, 1]" in explained.stdout
