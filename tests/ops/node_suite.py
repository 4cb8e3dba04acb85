"""ONNX's own test cases for single operators, as far as they concern Kiln."""

import functools
import pickle
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto, numpy_helper

from support import cpu_session

KILN_TYPES = {
    getattr(TensorProto, name)
    for name in ["BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE"]
    + [f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
}
# The CPU provider lacks many cases of these, and cannot take them from NumPy.
SMALL_TYPES = {number for name, number in TensorProto.DataType.items() if name.startswith(("FLOAT8", "FLOAT4"))}
SMALL_TYPES |= {TensorProto.INT4, TensorProto.UINT4}
CACHE = Path(__file__).parents[2] / "build" / f"node-suite-{onnx.__version__}-{ort.__version__}.pickle"


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def types_of(case):
    return {x.type.tensor_type.elem_type for x in [*case.model.graph.input, *case.model.graph.output]}


class Case:
    def __init__(self, case):
        self.name, self.rtol, self.atol = case.name, case.rtol, case.atol
        self.types = types_of(case)
        self.model = case.model.SerializeToString()
        inputs, outputs = case.data_sets[0]
        self.feeds = {value.name: as_array(x) for value, x in zip(case.model.graph.input, inputs)}
        self.expected = [as_array(x) for x in outputs]

    def assert_outputs(self, outputs):
        """With the case's own tolerances, as ONNX's runner does."""
        assert len(outputs) == len(self.expected)
        for actual, expected in zip(outputs, self.expected):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if actual.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
            else:
                wide = actual.astype(np.float64), expected.astype(np.float64)
                np.testing.assert_allclose(*wide, rtol=self.rtol, atol=self.atol)

    def is_too_new(self):
        """For the installed ONNX Runtime to read."""
        try:
            cpu_session(self.model)
        except Exception as error:  # ONNX Runtime's errors share no other base.
            return "Unsupported model IR version" in str(error)
        return False

    def passes_on_cpu(self):
        try:
            self.assert_outputs(cpu_session(self.model).run(None, self.feeds))
        except Exception:  # ONNX Runtime's errors share no other base.
            return False
        return True


def collect():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        every_case = collect_testcases(None)
    numeric = [Case(case) for case in every_case if types_of(case) <= KILN_TYPES | SMALL_TYPES]
    ort.set_default_logger_severity(4)
    try:
        return {
            case.name: case
            for case in numeric
            if (not case.is_too_new() if case.types & SMALL_TYPES else case.passes_on_cpu())
        }
    finally:
        ort.set_default_logger_severity(2)


@functools.cache
def cases():
    """Those that have only numeric or bool tensors and that the CPU provider passes, and those of the small types."""
    if CACHE.exists():
        return pickle.loads(CACHE.read_bytes())
    collected = collect()
    CACHE.parent.mkdir(exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=CACHE.parent, delete=False) as file:
        pickle.dump(collected, file)
    Path(file.name).replace(CACHE)
    return collected
