"""`run` on tensors that the app owns. The stand-ins here speak the two protocols; test_frameworks.py has real ones."""

import ctypes
import gc
from ctypes import c_size_t, c_uint64, c_void_p

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, cuda, from_device, kiln_session, random, run_python, to_device
from support.examples import affine, affine_model, lookup_model


class CudaArray:
    def __init__(self, array, device_id=0, **changes):
        self.value, self.dtype = to_device(array, device_id=device_id), array.dtype
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "typestr": f"<V{array.itemsize}" if array.dtype.isbuiltin == 2 else array.dtype.str,
            "data": (self.value.data_ptr() if array.size else 0, False),
            **changes,
        }


class DLPackTensor:
    def __init__(self, array):
        self.value, self.streams_asked = to_device(array), []

    def __dlpack__(self, *, stream=None):
        self.streams_asked.append(stream)
        return self.value._ortvalue.__dlpack__()

    def __dlpack_device__(self):
        return 2, 0


def queue_copy(stream, source, destination, nbytes):
    cuda.call("cuMemcpyDtoDAsync_v2", c_uint64(destination), c_uint64(source), c_size_t(nbytes), c_void_p(stream))


@pytest.mark.parametrize("kind", [CudaArray, DLPackTensor, np.asarray])
@pytest.mark.parametrize("given", [None, CudaArray, DLPackTensor, np.asarray])
def test_any_kind_of_input_goes_with_any_kind_of_output(kind, given):
    session = kiln_session(affine_model())
    for rows in (3, 5):
        x = random([rows, 8])
        outputs = {"y": given(np.zeros_like(x))} if given else {}
        (y,) = kiln.run(session, {"x": kind(x)}, outputs).values()
        assert y is outputs["y"] if given else isinstance(y, kiln.DeviceTensor)
        assert_close(y if given is np.asarray else from_device(y.value) if given else y.numpy(), affine(x))


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64, np.bool_, np.int64, np.uint8])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), ()])
def test_an_output_of_any_type_and_shape_can_be_the_next_input(dtype, shape):
    g = Graph()
    session = kiln_session(g.model(g.Transpose(g.input("x", dtype, [None] * len(shape)), outputs=["y"])))
    x = random(shape, dtype)
    once = kiln.run(session, {"x": CudaArray(x)})["y"]
    twice = kiln.run(session, {"x": once})["y"]
    for tensor, expected in [(once, x.T), (twice, x)]:
        assert tensor.numpy().dtype == dtype
        assert_close(tensor.numpy(), expected, 0)


def test_a_size_may_depend_on_data_and_some_outputs_may_be_given():
    g = Graph()
    x = g.input("x", np.float32, [4])
    session = kiln_session(g.model(g.NonZero(x, outputs=["where"]), g.Neg(x, outputs=["negated"])))
    tensor = CudaArray(np.float32([0, 2, 0, 3]))
    results = kiln.run(session, {"x": tensor}, {"negated": tensor})
    assert list(results) == ["where", "negated"]
    assert results["where"].numpy().tolist() == [[1, 3]] and from_device(tensor.value).tolist() == [0, -2, 0, -3]


@pytest.mark.simulator
def test_nothing_is_copied_and_dropped_outputs_are_reused():
    session, x = kiln_session(affine_model(), kiln_specialize="none"), CudaArray(random([3, 8]))
    addresses = {kiln.run(session, {"x": x})["y"].address for _ in range(3)}
    before = cuda.live_objects()
    cuda.reset_counts()
    addresses |= {kiln.run(session, {"x": x})["y"].address for _ in range(20)}
    assert cuda.launches() == 20 and len(addresses) == 1 and cuda.live_objects() == before
    assert not any(cuda.calls(f"cuMemcpy{way}Async") for way in ("HtoD", "DtoH", "DtoD"))
    kiln.run(session, {"x": random([3, 8])})
    assert cuda.calls("cuMemcpyHtoDAsync") == 1


@pytest.mark.parametrize("named_by", ["argument", "interface"])
@pytest.mark.parametrize(("session_stream", "wait"), [(None, True), (0, True), (0, False), (1, True), (1, False)])
@pytest.mark.parametrize("on_cpu", ["", "Mul", "Add"])
def test_a_run_is_ordered_with_the_apps_stream(streams, named_by, session_stream, wait, on_cpu):
    """The simulated driver runs queued work as late as it may, and fails two streams that race."""
    options = {} if session_stream is None else {"user_compute_stream": streams[session_stream]}
    session = kiln_session(affine_model(), allow_cpu=True, nv_op_types_to_exclude=on_cpu, **options)
    named = {"stream": streams[0]}
    x = CudaArray(np.zeros([3, 8], np.float32), **(named if named_by == "interface" else {}))
    y, result = CudaArray(np.zeros([3, 8], np.float32)), to_device(np.zeros([3, 8], np.float32))
    for seed in range(3):
        source = to_device(values := random([3, 8], seed=seed))
        queue_copy(streams[0], source.data_ptr(), x.value.data_ptr(), values.nbytes)
        kiln.run(session, {"x": x}, {"y": y}, wait=wait, **(named if named_by == "argument" else {}))
        queue_copy(streams[0], y.value.data_ptr(), result.data_ptr(), values.nbytes)
        cuda.synchronize(streams[0])
        assert_close(from_device(result), affine(values))


@pytest.mark.simulator
def test_a_run_that_is_told_not_to_wait_does_not(streams):
    session = kiln_session(affine_model(), user_compute_stream=streams[1], kiln_specialize="none")
    x = DLPackTensor(values := random([3, 8]))
    kiln.run(session, {"x": x})
    cuda.reset_counts()
    y = kiln.run(session, {"x": x}, stream=streams[0], wait=False)["y"]
    z = kiln.run(session, {"x": y}, stream=streams[0], wait=False)["y"]
    assert cuda.calls("cuStreamSynchronize") == cuda.calls("cuEventSynchronize") == 0
    assert x.streams_asked == [1, streams[0]]
    assert_close(z.numpy(), affine(affine(values)))


def test_an_output_that_is_dropped_while_a_stream_reads_it_is_not_overwritten(streams):
    session, values = kiln_session(affine_model()), random([3, 8])
    result = to_device(np.zeros_like(values))
    y = kiln.run(session, {"x": values}, stream=streams[0])["y"]
    queue_copy(streams[0], y.address, result.data_ptr(), y.nbytes)
    del y
    others = [kiln.run(session, {"x": 0 * values}, stream=streams[1]) for _ in range(3)]
    cuda.synchronize(streams[0])
    assert_close(from_device(result), affine(values))
    assert_close(others[0]["y"].numpy(), affine(0 * values))


def test_an_output_outlives_its_session_and_the_process_ends_cleanly():
    code = """
        import gc, onnxruntime_ep_kiln as kiln
        from support import assert_close, kiln_session, random
        from support.examples import affine, affine_model
        kept, dropped = (kiln.run(kiln_session(affine_model()), {"x": random([3, 8])})["y"] for _ in range(2))
        del dropped
        gc.collect()
        kiln.trim()
        assert len(kiln.statistics()) <= 1
        assert_close(kept.numpy(), affine(random([3, 8])))
    """
    run_python(code, MALLOC_PERTURB_=165, GLIBC_TUNABLES="glibc.malloc.tcache_count=0")  # which spoil what is freed


@pytest.mark.parametrize("session_goes_first", [True, False])
def test_a_session_ends_with_its_last_output_and_before_its_stream(session_goes_first):
    class Stream:
        def __init__(self):
            self.owner = cuda.streams(1)
            (self.ptr,) = self.owner.__enter__()

        def __del__(self):
            sessions_at_the_end.append(len(kiln.statistics("ending")))
            self.owner.__exit__(None, None, None)

    sessions_at_the_end = []
    with cuda.primary_context():
        held = [kiln_session(affine_model(), user_compute_stream=Stream(), kiln_tag="ending")]
        held.append(kiln.run(held[0], {"x": kiln.run(held[0], {"x": random([3, 8])})["y"]}, wait=False)["y"])
        del held[0 if session_goes_first else 1]
        assert sessions_at_the_end == []
        held.clear()
        assert sessions_at_the_end == [0]


def test_a_run_can_be_captured_if_it_is_given_its_outputs(streams):
    session = kiln_session(affine_model(), user_compute_stream=streams[1], kiln_specialize="none")
    x, y = CudaArray(random([3, 8])), CudaArray(random([3, 8]))
    kiln.run(session, {"x": x}, {"y": y})
    stream, graph, executable = c_void_p(streams[0]), c_void_p(), c_void_p()
    gc.collect()
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    try:
        with pytest.raises(ValueError, match="output 'y': a run that is being captured"):
            kiln.run(session, {"x": x}, stream=streams[0], wait=False)
        kiln.run(session, {"x": x}, {"y": y}, stream=streams[0], wait=False)
    finally:
        cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    cuda.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, c_uint64(0))
    to_device(values := random([3, 8], seed=1), into=x.value)
    cuda.call("cuGraphLaunch", executable, stream)
    cuda.synchronize(streams[0])
    assert_close(from_device(y.value), affine(values))
    cuda.call("cuGraphExecDestroy", executable)
    cuda.call("cuGraphDestroy", graph)


def test_a_host_input_may_have_any_strides():
    x = random([8, 3]).T
    assert_close(kiln.run(kiln_session(affine_model()), {"x": x})["y"].numpy(), affine(x))


def test_a_bad_tensor_is_refused_by_name_and_the_session_goes_on():
    session, x = kiln_session(affine_model()), random([3, 8])
    for inputs, outputs, complaint in [
        ({"x": CudaArray(x, strides=(4, 12))}, {}, "input 'x': the tensor must be contiguous"),
        ({"x": CudaArray(x, mask=x)}, {}, "input 'x': the tensor must have no mask"),
        ({"x": CudaArray(x, typestr=">f4")}, {}, "input 'x': Kiln takes no tensor of >f4"),
        ({"x": CudaArray(x, data=(x.ctypes.data, False))}, {}, "input 'x': the address .* is not in a GPU's memory"),
        ({"x": x.tolist()}, {}, "input 'x': a list is neither"),
        ({"x": CudaArray(x.astype(np.float16))}, {}, r"input 'x': the model wants tensor\(float\), not float16"),
        ({"x": CudaArray(random([3, 7]))}, {}, "invalid dimensions for input: x"),
        ({"x": x, "z": x}, {}, "the model has no input 'z', only: x"),
        ({}, {}, r"Required inputs \(\['x'\]\) are missing"),
        ({"x": x}, {"z": x}, "the model has no output 'z', only: y"),
        ({"x": x}, {"y": random([8, 3]).T}, "output 'y': the tensor must be contiguous"),
        ({"x": x}, {"y": np.frombuffer(bytes(96), np.float32)}, "output 'y': the tensor is read-only"),
        ({"x": x}, {"y": CudaArray(x.astype(np.int32))}, r"output 'y': the model wants tensor\(float\), not int32"),
        ({"x": x}, {"y": CudaArray(random([2, 8]))}, "(?i)shape"),
    ]:
        with pytest.raises(Exception, match=complaint):
            kiln.run(session, inputs, outputs)
    with pytest.raises(ValueError, match="wait=False needs .* user_compute_stream"):
        kiln.run(session, {"x": x}, wait=False)
    assert_close(kiln.run(session, {"x": CudaArray(x, strides=(32, 4))})["y"].numpy(), affine(x))


def test_a_bad_index_raises():
    with pytest.raises(Exception, match="lookup"):
        kiln.run(kiln_session(lookup_model()), {"x": CudaArray(np.int64([10]))})


def test_a_session_may_be_the_apps_own_but_must_be_on_kiln():
    model, options, x = affine_model().SerializeToString(), ort.SessionOptions(), random([3, 8])
    with pytest.raises(ValueError, match="no input or output on Kiln"):
        kiln.run(ort.InferenceSession(model), {"x": x})
    options.add_provider_for_devices(kiln.register()[:1], {})
    assert_close(kiln.run(ort.InferenceSession(model, options), {"x": CudaArray(x)})["y"].numpy(), affine(x))


@pytest.mark.simulator
def test_a_tensor_on_another_gpu_is_refused():
    code = """
        import pytest, onnxruntime_ep_kiln as kiln
        from test_tensors import *
        session, x = kiln_session(affine_model(), device_id=1), random([3, 8])
        for tensor in (CudaArray(x), DLPackTensor(x)):
            with pytest.raises(ValueError, match="input 'x': the tensor is on GPU 0, but the session is on GPU 1"):
                kiln.run(session, {"x": tensor})
        y = kiln.run(session, {"x": CudaArray(x, device_id=1)})["y"]
        assert y.device_id == 1
        assert_close(y.numpy(), affine(x))
    """
    run_python(code, KILN_SIM_DEVICE_COUNT=2)
