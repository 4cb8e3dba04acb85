"""What a steady run costs the host. `pytest -s --full` prints the figures; nothing else may use the GPU."""

import ctypes
from functools import partial

import numpy as np
import onnxruntime as ort
import pytest

from bench.measure import median_milliseconds
from support import Graph, cpu_session, cuda, empty_on_device, kiln_session, random, to_device
from support.examples import bind

pytestmark = [pytest.mark.full, pytest.mark.gpu]
SHAPE = [2, 2]


def microseconds(call):
    return 1e3 * min(median_milliseconds(call) for _ in range(3))


def graph_and_wait(session, binding, stream):
    """The same kernels as a graph of the app's own, with nothing but the driver involved."""
    graph, executable, stream = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p(stream)
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    session.run_with_iobinding(binding)
    cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    cuda.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64(0))
    launch, wait = cuda.library().cuGraphLaunch, cuda.library().cuStreamSynchronize
    return microseconds(lambda: (launch(executable, stream), wait(stream)))


def onnx_runtime_alone():
    g = Graph()
    session = cpu_session(g.model(g.Neg(g.input("x", np.float32, SHAPE), outputs=["y"])))
    binding = bind(session, *(ort.OrtValue.ortvalue_from_numpy(random(SHAPE)) for _ in "xy"))
    return microseconds(partial(session.run_with_iobinding, binding))


def test_a_steady_run_adds_little_to_onnx_runtime_and_the_graphs_launch(streams):
    g = Graph()
    model = g.model(g.Softmax(g.Softmax(g.input("x", np.float32, SHAPE), axis=0), axis=1, outputs=["y"]))
    tensors = to_device(random(SHAPE)), empty_on_device(SHAPE, np.float32)
    own, captured = (
        kiln_session(model, kiln_specialize="eager", **o) for o in ({}, {"user_compute_stream": streams[0]})
    )
    whole = microseconds(partial(own.run_with_iobinding, bind(own, *tensors)))
    binding = bind(captured, *tensors)
    captured.run_with_iobinding(binding)
    launch, host = graph_and_wait(captured, binding, streams[0]), onnx_runtime_alone()
    print(f"\na run takes {whole:.1f} us, its graph {launch:.1f} us, and a run on the CPU provider {host:.1f} us")
    assert whole - launch - host <= 5
