"""Runs that are prepared, and spread over frames."""

import math

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from onnxruntime_ep_kiln import native as trt
from support import assert_close, cpu_session, empty_on_device, from_device, random, to_device
from support.engines import build, context_of, small_net
from support.examples import lookup_model


@pytest.fixture
def bound():
    context, x, y = (
        context_of(build(small_net()), kiln_tag="sliced"),
        *(empty_on_device(shape, np.float32) for shape in ([6, 3, 8, 8], [6, 10])),
    )
    assert context.set_tensor_address("x", x.data_ptr()) and context.set_tensor_address("y", y.data_ptr())
    return context, x, y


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
