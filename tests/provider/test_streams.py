"""The app's own streams and contexts."""

import ctypes

import numpy as np
import pytest

from support import (
    Graph,
    assert_close,
    check,
    cuda,
    empty_on_device,
    from_device,
    is_simulated,
    kiln_session,
    random,
    run_bound,
    to_device,
)
from support.examples import affine, affine_model, aux_options, bind, without_waiting


def write_on(stream, array, value):
    cuda.call(
        "cuMemcpyHtoDAsync_v2",
        ctypes.c_uint64(value.data_ptr()),
        array.ctypes,
        ctypes.c_size_t(array.nbytes),
        ctypes.c_void_p(stream),
    )


def read_on(stream, value):
    array = np.empty(value.shape(), np.float32)
    cuda.call(
        "cuMemcpyDtoHAsync_v2",
        array.ctypes,
        ctypes.c_uint64(value.data_ptr()),
        ctypes.c_size_t(array.nbytes),
        ctypes.c_void_p(stream),
    )
    cuda.synchronize(stream)
    return array


def test_runs_are_ordered_with_the_apps_work_on_its_stream(streams):
    session = kiln_session(affine_model(), user_compute_stream=hex(streams[0]), has_user_compute_stream=True)
    x, y = empty_on_device([3, 8], np.float32), empty_on_device([3, 8], np.float32)
    binding = bind(session, x, y)
    for seed in range(5):
        write_on(streams[0], values := random([3, 8], seed=seed), x)
        session.run_with_iobinding(binding, without_waiting())
        assert_close(read_on(streams[0], y), affine(values))
    del session, binding
    cuda.synchronize(streams[0])


@pytest.mark.simulator
def test_a_run_that_is_told_not_to_wait_does_not(streams):
    session = kiln_session(affine_model(), user_compute_stream=streams[0], kiln_specialize="none")
    binding = bind(session, to_device(random([3, 8])), empty_on_device([3, 8], np.float32))
    session.run_with_iobinding(binding)
    cuda.reset_counts()
    for _ in range(4):
        session.run_with_iobinding(binding, without_waiting())
    assert cuda.calls("cuStreamSynchronize") == cuda.calls("cuEventSynchronize") == 0
    cuda.synchronize(streams[0])
    assert cuda.launches(streams[0]) == cuda.launches() == 4


@pytest.mark.simulator
@pytest.mark.parametrize("is_the_apps", [False, True])
def test_only_the_apps_stream_is_asked_about_in_each_run(streams, is_the_apps):
    """The app may capture it, or destroy it and get another with the same handle."""
    options = {"user_compute_stream": streams[0]} if is_the_apps else {}
    session = kiln_session(affine_model(), kiln_specialize="none", **options)
    binding = bind(session, to_device(random([3, 8])), empty_on_device([3, 8], np.float32))
    session.run_with_iobinding(binding)
    cuda.reset_counts()
    session.run_with_iobinding(binding)
    assert cuda.calls("cuStreamGetId") == is_the_apps


@pytest.mark.parametrize(("priority", "is_high"), [("high", True), ("normal", False)])
def test_a_session_can_make_its_streams_urgent(priority, is_high):
    session, x = kiln_session(affine_model(), kiln_stream_priority=priority), random([3, 8])
    if is_simulated():
        cuda.reset_counts()
    assert_close(session.run(None, {"x": x})[0], affine(x))
    assert not is_simulated() or (cuda.calls("cuCtxGetStreamPriorityRange") > 0) == is_high


def test_a_tensor_dropped_during_a_run_is_not_reused_under_it():
    session, values = kiln_session(affine_model()), random([64, 8])
    x, y = to_device(values), empty_on_device([64, 8], np.float32)
    binding = bind(session, x, y)
    session.run_with_iobinding(binding, without_waiting())
    binding.clear_binding_inputs()
    del x
    others = [to_device(np.zeros([64, 8], np.float32)) for _ in range(3)]
    assert_close(from_device(y), affine(values))
    assert not any(from_device(other).any() for other in others)


def test_a_session_works_in_the_apps_context_and_leaves_nothing_there():
    with cuda.own_context() as context, cuda.streams(1) as (stream,):
        for options in ({"user_compute_stream": stream}, {}):
            session, x = kiln_session(affine_model(), **options), random([3, 8])
            assert_close(run_bound(session, {"x": x})[0], affine(x))
            with cuda.primary_context() as primary:
                assert_close(session.run(None, {"x": x})[0], affine(x))
                assert cuda.current_context() == primary
            assert cuda.current_context() == context
            del session
    assert_close(run_bound(kiln_session(affine_model()), {"x": x})[0], affine(x))


def branches_model(count):
    g = Graph()
    x = g.input("x", np.float32, [16, 32])
    ends = [
        g.Softmax(g.MatMul(g.Softmax(g.Add(x, random([32], seed=i))), random([32, 32], seed=i))) for i in range(count)
    ]
    return g.model(g.Concat(*ends, axis=0))


@pytest.mark.parametrize("count", [2, 4])
def test_branches_run_on_the_apps_auxiliary_streams_and_no_others(streams, count):
    array, options = aux_options(streams[1 : 1 + count])
    if is_simulated():
        cuda.reset_counts()
    feeds = [{"x": random([16, 32], seed=seed)} for seed in range(4)]
    check(branches_model(count + 1), *feeds, user_compute_stream=streams[0], **options)
    if is_simulated():
        counts = [cuda.launches(stream) for stream in streams[: 1 + count]]
        assert min(counts) > 0 and sum(counts) == cuda.launches()
        assert cuda.calls("cuStreamCreateWithPriority") == cuda.calls("cuStreamCreate") == 0


def test_the_auxiliary_array_is_read_only_at_creation(streams):
    array, options = aux_options(streams[1:3])
    session, x = kiln_session(affine_model(), **options), random([3, 8])
    array[0] = array[1] = 0
    assert_close(session.run(None, {"x": x})[0], affine(x))


@pytest.mark.parametrize(
    ("picks", "length", "complaint"),
    [
        ([1, 2], 0, "positive nv_length_aux_stream_array"),
        ([1, 2], -1, "positive nv_length_aux_stream_array"),
        ([1, None], 2, "stream 1 of user_aux_stream_array is null"),
        ([1, 2, 1], 3, "stream 2 of user_aux_stream_array repeats stream 0"),
        ([1, 0], 2, "stream 1 of user_aux_stream_array is user_compute_stream"),
    ],
)
def test_a_bad_auxiliary_array_is_named(streams, picks, length, complaint):
    array, options = aux_options([None if pick is None else streams[pick] for pick in picks])
    with pytest.raises(Exception, match=complaint):
        kiln_session(affine_model(), user_compute_stream=streams[0], **options | {"nv_length_aux_stream_array": length})


def test_streams_of_two_contexts_are_refused(streams):
    with cuda.own_context(), cuda.streams(1) as foreign:
        array, options = aux_options([streams[1], *foreign])
        with pytest.raises(Exception, match="stream 1 of user_aux_stream_array is in another CUDA context"):
            kiln_session(affine_model(), user_compute_stream=streams[0], **options)


@pytest.mark.parametrize("handle", [2, 7])
def test_a_number_that_is_no_usable_stream_is_refused(handle):
    with pytest.raises(Exception, match="user_compute_stream is"):
        kiln_session(affine_model(), user_compute_stream=handle)


def test_a_run_can_be_captured_into_the_apps_graph(streams):
    stream = ctypes.c_void_p(streams[0])
    session = kiln_session(affine_model(), user_compute_stream=streams[0], kiln_specialize="none")
    x, y = to_device(random([3, 8])), empty_on_device([3, 8], np.float32)
    binding = bind(session, x, y)
    session.run_with_iobinding(binding)
    graph, executable = ctypes.c_void_p(), ctypes.c_void_p()
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    try:
        session.run_with_iobinding(binding)
        with pytest.raises(Exception, match="captured"):
            session.run(None, {"x": random([3, 8])})
    finally:
        cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    cuda.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64(0))
    write_on(streams[0], values := random([3, 8], seed=1), x)
    cuda.call("cuGraphLaunch", executable, stream)
    assert_close(read_on(streams[0], y), affine(values))
    cuda.call("cuGraphExecDestroy", executable)
    cuda.call("cuGraphDestroy", graph)
