"""Runs that are prepared, and spread over frames."""

import ctypes
import functools
import math
import time

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from onnxruntime_ep_kiln import native as trt
from support import Graph, assert_close, cpu_session, cuda, empty_on_device, from_device, random, to_device
from support.engines import build, context_of, load, small_net
from support.examples import lookup_model


@pytest.fixture
def bound():
    context, x, y = (
        context_of(build(small_net()), kiln_tag="sliced"),
        *(empty_on_device(shape, np.float32) for shape in ([6, 3, 8, 8], [6, 10])),
    )
    assert context.set_tensor_address("x", x.data_ptr()) and context.set_tensor_address("y", y.data_ptr())
    return context, x, y


@pytest.mark.simulator
def test_preparing_the_same_shapes_again_holds_nothing_more(bound, streams):
    context, counts = bound[0], []
    for tune in (False, True, True, False, True):
        assert all(context.prepare(streams[0], {"x": [batch, 3, 8, 8]}, tune=tune) for batch in (1, 6))
        counts.append(cuda.live_objects())
    assert len(set(counts[1:])) == 1


def test_a_prepared_run_goes_in_steps_or_at_once_for_any_size_in_between(bound, streams):
    (context, x, y), stream = bound, streams[0]
    with pytest.raises(trt.KilnError, match="prepare"):
        context.step(1, stream)
    assert context.prepare(stream, {"x": [1, 3, 8, 8]}) and context.prepare(stream, {"x": [6, 3, 8, 8]})
    compiled = kiln.statistics("sliced")[-1]["kernels_compiled"]
    for seed, (batch, budget) in enumerate([(6, 0), (3, math.inf), (1, 0.05), (4, 0), (4, None), (6, None)]):
        to_device(values := random([6, 3, 8, 8], seed=seed), x)
        assert context.set_input_shape("x", [batch, 3, 8, 8])
        assert not context.step(0, stream) and context.cancel()
        if budget is None:
            assert context.execute_async_v3(stream)
        else:
            steps = next(count for count in range(1, 20) if context.step(budget, stream))
            assert steps >= 3 if budget == 0 else budget < 1 or steps == 1
        assert context.synchronize(stream)
        assert_close(from_device(y)[:batch], cpu_session(small_net()).run(None, {"x": values[:batch]})[0])
    (*_, statistics) = kiln.statistics("sliced")
    assert (statistics["kernels_compiled"], statistics["problems_tuned"]) == (compiled, 0)


def test_misuse_is_named_and_the_run_goes_on(bound, streams):
    context, x, y = bound
    to_device(values := random([6, 3, 8, 8]), x)
    assert not context.prepare(streams[0]) and "has not been set" in context.logger.errors[-1]
    assert context.prepare(streams[0], {"x": [6, 3, 8, 8]}) and context.cancel()
    assert context.set_input_shape("x", [2, 3, 8, 8]) and not context.execute_async_v3(streams[0])
    assert "have not been prepared" in context.logger.errors[-1]
    assert context.set_input_shape("x", [6, 3, 8, 8]) and not context.step(0, streams[0])
    assert not context.execute_async_v3(streams[0]) and "finish or cancel" in context.logger.errors[-1]
    for budget, stream, complaint in [
        (-1, streams[0], "0 or more"),
        (math.nan, streams[0], "0 or more"),
        (0, streams[1], "same stream"),
    ]:
        with pytest.raises(trt.KilnError, match=complaint):
            context.step(budget, stream)
    assert context.step(math.inf, streams[0]) and context.synchronize(streams[0])
    assert_close(from_device(y), cpu_session(small_net()).run(None, {"x": values})[0])


def test_a_bad_index_in_a_prepared_run_is_reported_once(streams):
    context, y = context_of(build(lookup_model())), empty_on_device([1, 2], np.float32)
    assert context.set_tensor_address("x", index := np.int64([10])) and context.set_tensor_address("y", y.data_ptr())
    assert context.prepare(streams[0]) and context.step(1, streams[0]) and not context.synchronize(streams[0])
    assert "lookup" in context.logger.errors[-1]
    index[0] = 4
    assert context.execute_async_v3(streams[1]) and context.synchronize(streams[1])
    np.testing.assert_array_equal(from_device(y), [[8, 9]])


def many_branches_on_a_size():
    """So many that ordinary runs go by pieces. Each adds 1 if there are more rows than its number, and else negates."""
    g, count = Graph(), 100
    y = x = g.input("x", np.float32, ["rows", 4])
    rows = g.Gather(g.Shape(x), 0)
    for number in range(count):
        adding, negating = Graph(), Graph()
        y = g.If(
            g.Greater(rows, number % 5),
            then_branch=adding.body((adding.Add(y, np.float32(1)), np.float32, None)),
            else_branch=negating.body((negating.Neg(y), np.float32, None)),
        )
    values = random([3, 4])
    expected = functools.reduce(lambda y, number: y + 1 if number % 5 < 3 else -y, range(count), values)
    return g.model(g.Identity(y, outputs=["y"])), values, expected


@pytest.mark.parametrize("way", ["plain", "prepared", "captured"])
def test_a_model_with_many_ifs_can_still_run_without_the_host(way, streams):
    model, values, expected = many_branches_on_a_size()
    context, x, y = context_of(build(model)), to_device(values), empty_on_device([3, 4], np.float32)
    assert context.set_input_shape("x", [3, 4]) and list(context.get_tensor_shape("y")) == [3, 4]
    assert context.set_tensor_address("x", x.data_ptr()) and context.set_tensor_address("y", y.data_ptr())
    stream, graph, executable = ctypes.c_void_p(streams[0]), ctypes.c_void_p(), ctypes.c_void_p()
    if way == "prepared":
        assert context.prepare(streams[0]) and context.step(math.inf, streams[0])
    elif way == "captured":
        cuda.call("cuStreamBeginCapture_v2", stream, 0)
        is_recorded = context.execute_async_v3(streams[0])
        cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
        assert is_recorded
        cuda.call("cuGraphInstantiateWithFlags", ctypes.byref(executable), graph, ctypes.c_uint64(0))
        cuda.call("cuGraphLaunch", executable, stream)
        cuda.call("cuGraphExecDestroy", executable)
        cuda.call("cuGraphDestroy", graph)
    else:
        assert context.execute_async_v3(streams[0])
    assert context.synchronize(streams[0])
    assert_close(from_device(y), expected)


def test_tuning_goes_on_once_the_prepared_context_is_gone(streams):
    engine, feeds = load(build(small_net(7))), {"x": random([5, 3, 8, 8])}
    prepared, other = (context_of(engine, kiln_cache=0, kiln_tag=tag) for tag in ("prepared", "other"))
    assert prepared.prepare(streams[0], {"x": [1, 3, 8, 8]})

    def becomes(plan, seconds):
        end = time.monotonic() + seconds
        while kiln.statistics("other")[-1]["plan"] != plan and time.monotonic() < end:
            assert_close(other.run(feeds)["y"], expected)
            time.sleep(0.05)
        return time.monotonic() < end

    (expected,) = cpu_session(small_net(7)).run(None, feeds)
    assert becomes("specialized", 60) and not becomes("tuned", 1)
    del prepared
    assert becomes("tuned", 60)


def test_a_first_slice_allows_for_work_that_grows_faster_than_the_tensors(streams):
    """Attention's does. The plan is estimated for one of the two lengths that were prepared."""
    g = Graph()
    y = g.input("x", np.float16, [1, "tokens", 16])
    for _ in range(2):
        y = g.MatMul(g.Softmax(g.MatMul(y, g.Transpose(y, perm=[0, 2, 1]))), y)
    context = context_of(build(g.model(g.Identity(y, outputs=["y"]))))
    assert all(context.prepare(streams[0], {"x": [1, tokens, 16]}) for tokens in (2048, 16))
    tensors = {name: to_device(np.zeros([1, 2048, 16], np.float16)) for name in "xy"}
    assert all(context.set_tensor_address(name, tensor.data_ptr()) for name, tensor in tensors.items())
    assert context.set_input_shape("x", [1, 2040, 16])
    assert not context.step(0.05, streams[0]) and context.cancel() and context.synchronize(streams[0])
