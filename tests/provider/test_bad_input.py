"""Errors name their cause, and the session works afterwards."""

import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime as ort
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import EPFail

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, cuda, empty_on_device, from_device, kiln_session, random, run_python, to_device
from support.examples import affine, affine_model, bind, lookup_model, ort_release, without_waiting


def default_session(model, **options):
    """With Python's fallback on, which would move the session to the CPU after the wrong kind of error."""
    session_options = ort.SessionOptions()
    session_options.add_provider_for_devices(kiln.register()[:1], options)
    return ort.InferenceSession(model.SerializeToString(), session_options)


def error_of(session, run):
    with pytest.raises(Exception) as failure:
        run()
    assert not isinstance(failure.value, EPFail)
    assert session.get_providers()[0] == kiln.get_ep_name()
    return str(failure.value)


def test_sizes_that_contradict_each_other_are_named():
    g = Graph()
    session = default_session(g.model(g.Add(g.input("left", np.float32, ["a"]), g.input("right", np.float32, ["b"]))))
    message = error_of(session, lambda: session.run(None, {"left": random([3]), "right": random([5])}))
    assert all(part in message for part in ("left", "right", "3", "5")), message
    assert_close(session.run(None, {"left": random([3]), "right": random([3])})[0], 2 * random([3]))


def test_an_index_out_of_range_fails_only_its_own_run():
    session = default_session(lookup_model())
    output = empty_on_device([2, 2], np.float32)
    for index in (10, -11, 2**40):
        bad = np.int64([1, index])
        assert "lookup" in error_of(session, lambda bad=bad: session.run(None, {"x": bad}))
        assert_close(session.run(None, {"x": np.int64([1, -1])})[0], [[2, 3], [18, 19]])
        binding = bind(session, to_device(bad), output)
        assert "lookup" in error_of(session, lambda binding=binding: session.run_with_iobinding(binding))
        session.run_with_iobinding(bind(session, to_device(np.int64([0, 9])), output))
        assert_close(from_device(output), [[0, 1], [18, 19]])


@pytest.mark.parametrize("waiter", ["run", "copy", "binding"])
def test_without_waiting_the_next_call_that_waits_reports_the_index(waiter):
    if waiter == "binding" and ort_release() < (1, 25):
        pytest.skip("ONNX Runtime 1.24 does not pass a binding's synchronisation on")
    session, output = default_session(lookup_model()), empty_on_device([1, 2], np.float32)
    binding = bind(session, to_device(np.int64([10])), output)
    session.run_with_iobinding(binding, without_waiting())
    good = {"x": np.int64([3])}
    waiters = {
        "run": lambda: session.run(None, good),
        "copy": lambda: from_device(output),
        "binding": binding.synchronize_outputs,
    }
    assert "lookup" in error_of(session, waiters[waiter])
    assert_close(session.run(None, good)[0], [[6, 7]])


def test_an_output_bound_with_another_shape():
    session, x = default_session(affine_model()), random([3, 8])
    binding = bind(session, to_device(x), empty_on_device([2, 8], np.float32))
    message = error_of(session, lambda: session.run_with_iobinding(binding))
    assert "{2,8}" in message and "{3,8}" in message
    assert_close(session.run(None, {"x": x})[0], affine(x))


def test_an_output_too_large_for_the_gpu():
    g = Graph()
    session = default_session(g.model(g.Expand(g.input("x", np.float32, [1]), g.input("shape", np.int64, [1]))))
    message = error_of(session, lambda: session.run(None, {"x": np.float32([7]), "shape": np.int64([2**38])}))
    assert "out of memory" in message and str(2**40) in message and "free" in message
    assert_close(session.run(None, {"x": np.float32([7]), "shape": np.int64([3])})[0], [7, 7, 7])


@pytest.mark.simulator
@pytest.mark.parametrize("call", ["cuLinkCreate", "cuModuleLoadData"])
def test_compiling_that_fails_inside_a_run_is_tried_again_by_the_next(call):
    g, x = Graph(), random([2, 3, 5])
    # The number is part of the kernel, so no other session has loaded it already.
    y = g.Add(g.Mul(g.input("x", np.float32, None), random([5])), float(len(call)))
    session = default_session(g.model(y), kiln_cache="0")
    with cuda.failing(call, cuda.OUT_OF_MEMORY):
        assert "out of memory" in error_of(session, lambda: session.run(None, {"x": x}))
    assert_close(session.run(None, {"x": x})[0], x * random([5]) + len(call))


@pytest.mark.parametrize("rows", [200, 80])
def test_an_input_or_an_output_beyond_the_arenas_limit(rows):
    session = default_session(affine_model(), **{"arena.max_mem": "4K"})
    message = error_of(session, lambda: session.run(None, {"x": random([rows, 8])}))
    assert "out of memory" in message and "arena.max_mem" in message
    assert_close(session.run(None, {"x": random([64, 8])})[0], affine(random([64, 8])))


def test_a_pointer_with_no_vendor_is_never_read_stale():
    session, value = kiln_session(affine_model()), to_device(random([2, 8]))
    binding = session.io_binding()
    try:
        binding.bind_input("x", "cuda", 0, np.float32, [2, 8], value.data_ptr())
    except RuntimeError as error:
        assert "vendor_id=0x10DE" in str(error)
        return
    to_device(later := random([2, 8], seed=1), into=value)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], affine(later))


@pytest.mark.simulator
def test_a_failing_wait_is_an_error_and_not_a_result():
    session, x = default_session(affine_model(), kiln_specialize="none"), random([2, 8])
    binding = bind(session, to_device(x), empty_on_device([2, 8], np.float32))
    session.run_with_iobinding(binding)
    with cuda.failing("cuStreamSynchronize", cuda.ILLEGAL_ADDRESS):
        assert "ILLEGAL_ADDRESS" in error_of(session, lambda: session.run_with_iobinding(binding))
        assert "ILLEGAL_ADDRESS" in error_of(session, lambda: session.run(None, {"x": x}))
    assert_close(session.run(None, {"x": x})[0], affine(x))


@pytest.mark.parametrize(
    "environment",
    [
        {"KILN_SIMULATE": None, "CUDA_VISIBLE_DEVICES": ""},
        {"KILN_SIMULATE": "sm_61"},
        {"KILN_SIMULATE": "banana"},
        {"KILN_SIMULATE": "sm_86", "KILN_SIM_DRIVER_VERSION": "11080"},
    ],
    ids=["no GPU", "an old GPU", "an unknown simulation", "an old driver"],
)
def test_with_no_usable_gpu_the_library_loads_and_says_why(environment):
    code = """
        import onnxruntime_ep_kiln as kiln
        assert kiln.register() == []
        print(kiln.unavailable_reason())
    """
    process = run_python(code, **environment)
    reason = process.stdout.strip()
    assert len(reason.splitlines()) == 1 and len(reason.split()) > 4
    assert reason in process.stderr


@pytest.mark.parametrize("sharing", ["session", "session and stream", "stream"])
def test_a_bad_index_fails_the_thread_that_gave_it(sharing):
    def work(session, index):
        binding = bind(session, to_device(np.int64([index])), output := empty_on_device([1, 2], np.float32))
        for _ in range(300):
            if index >= 10:
                assert "lookup" in error_of(session, lambda: session.run_with_iobinding(binding))
            else:
                session.run_with_iobinding(binding)
                binding.synchronize_outputs()
                assert_close(from_device(output), [[2 * index, 2 * index + 1]])

    with cuda.primary_context(), cuda.streams(1) as (stream,), ThreadPoolExecutor(4) as pool:
        options = {"user_compute_stream": stream} if "stream" in sharing else {}
        sessions = [kiln_session(lookup_model(), **options) for _ in range(4)]
        list(pool.map(work, sessions[:1] * 4 if "session" in sharing else sessions, [1, 10, 2, 11]))
        sessions.clear()
        gc.collect()
