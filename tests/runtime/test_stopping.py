"""A run that is told to stop ends soon, with an error, and the session still works."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from onnxruntime_ep_kiln import native as trt
from support import Graph, assert_close, cpu_session, kiln_session, random
from support.engines import Log, build, context_of, small_net
from support.examples import ort_release

LOOP = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (int64 trips, float[4] x) => (float[4] y) <bool go = {1}> {
        y = Loop(trips, go, x) <body = b (int64 i, bool c, float[4] p) => (bool d, float[4] q) {
            d = Identity(c)  q = Tanh(p) }> }""")
X = np.float32([0.5, 1, 2, -3])


def parallel_session(model):
    """Its nodes run on other threads than the caller's."""
    options = ort.SessionOptions()
    options.execution_mode, options.inter_op_num_threads = ort.ExecutionMode.ORT_PARALLEL, 3
    return kiln.create_session(model.SerializeToString(), {}, options)


def by_terminate_flag(model):
    """Gives a function that runs, one that stops, and one that is called before the next run."""
    session, options = kiln_session(model), ort.RunOptions()
    return (
        lambda feeds: session.run(None, feeds, options)[0],
        lambda: setattr(options, "terminate", True),
        lambda: setattr(options, "terminate", False),
    )


def by_session(model):
    session = kiln_session(model)
    return lambda feeds: session.run(None, feeds)[0], lambda: kiln.stop(session), lambda: None


def by_context(model):
    context = context_of(build(model))
    return lambda feeds: context.run(feeds)["y"], context.stop, lambda: None


ways = pytest.mark.parametrize("way", [by_terminate_flag, by_session, by_context])


def seconds_to_stop(run, stop):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run)
        time.sleep(0.2)
        assert not running.done()
        start = time.perf_counter()
        stop()
        error = running.exception()
        seconds = time.perf_counter() - start
    assert "stopped" in str(error) or "terminate" in str(error)
    return seconds


def stop_an_endless_loop(way):
    if ort_release() < (1, 27) and way is by_session:
        pytest.skip("ONNX Runtime drives the loop itself")
    run, stop, resume = way(LOOP)
    for _ in range(2):
        assert_close(run({"trips": np.array(2), "x": X}), np.tanh(np.tanh(X)))
        seconds = seconds_to_stop(lambda: run({"trips": np.array(2**62), "x": X}), stop)
        resume()
    assert_close(run({"trips": np.array(1), "x": X}), np.tanh(X))
    return seconds


@ways
def test_an_endless_loop_stops(way):
    stop_an_endless_loop(way)


def test_the_terminate_flag_stops_its_own_loop_in_parallel_mode():
    session, options = parallel_session(LOOP), [ort.RunOptions(), ort.RunOptions()]
    with ThreadPoolExecutor(2) as pool:
        runs = []
        for own in options:
            runs.append(pool.submit(session.run, None, {"trips": np.array(2**62), "x": X}, own))
            time.sleep(0.3)
        options[0].terminate = True
        has_stopped = bool(wait(runs[:1], 10).done)
        has_gone_on = not wait(runs[1:], 0.2).done
        options[1].terminate = True
        kiln.stop(session)
    assert has_stopped and has_gone_on


def test_a_stop_spares_other_sessions_and_later_runs():
    (run, stop, _), (_, stop_other, _) = by_session(LOOP), by_session(LOOP)
    stop()
    assert_close(run({"trips": np.array(1), "x": X}), np.tanh(X))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(run, {"trips": np.array(2**62), "x": X})
        time.sleep(0.2)
        stop_other()
        time.sleep(0.2)
        has_gone_on = not running.done()
        stop()
    assert has_gone_on


@pytest.mark.skipif(ort_release() < (1, 27), reason="ONNX Runtime drives the loop itself")
def test_a_change_of_the_weight_budget_does_not_wait_for_an_endless_loop():
    running, other = kiln_session(LOOP), kiln_session(LOOP)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(running.run, None, {"trips": np.array(2**62), "x": X})
        try:
            while not (run.done() or kiln.statistics(running)[0]["plans_compiled"]):
                time.sleep(0.05)
            with pytest.raises(Exception, match="a run has not ended within 10 s"):
                other.set_ep_dynamic_options({"nv_weight_streaming_budget": "0"})
        finally:
            kiln.stop(running)
        assert "stopped" in str(run.exception())
    other.set_ep_dynamic_options({"nv_weight_streaming_budget": "0"})
    assert_close(other.run(None, {"trips": np.array(1), "x": X})[0], np.tanh(X))


class Listening(Log):
    """Calls `action` once, on the thread that logs a message with that start."""

    start, action = None, None

    def log(self, severity, msg):
        if self.start and msg.startswith(self.start):
            self.start = None
            self.action()


def listening_engine(model):
    log = Listening()
    return trt.Runtime(log).deserialize_cuda_engine(build(model)), log


@pytest.mark.parametrize("by_tag", [False, True])
@pytest.mark.parametrize("message", ["Prepared the graph", "Ready after"])
def test_a_run_stops_while_it_makes_its_engine(message, by_tag):
    """Under a budget, the context has no engine at all meanwhile."""
    (engine, log), feeds = listening_engine(small_net()), {"x": random([1, 3, 8, 8])}
    context = context_of(engine, kiln_tag="refitted", kiln_memory_budget="1M", nv_detailed_build_log=1)
    refitter = trt.Refitter(engine, log)
    assert trt.OnnxParserRefitter(refitter, log).refit_from_bytes(small_net(1).SerializeToString())
    assert refitter.refit_cuda_engine()
    log.start, log.action = message, (lambda: kiln.stop("refitted")) if by_tag else context.stop
    with pytest.raises(Exception, match="stopped"):
        context.run(feeds)
    assert_close(context.run(feeds)["y"], cpu_session(small_net(1)).run(None, feeds)[0])


BRANCH = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (bool flag, float[n] x) => (float[n] y) {
        y = If(flag) <then_branch = a () => (float[n] p) { p = Tanh(x) },
                      else_branch = b () => (float[n] q) { q = Neg(x) }> }""")
PRODUCT = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[n, n] unit, float[n] x) => (float[n] y) {
        turned = MatMul(unit, unit)  same = MatMul(turned, x)  y = Tanh(same) }""")


@pytest.mark.parametrize(
    ("model", "others", "specialize", "message"),
    [
        pytest.param(LOOP, {"trips": np.array(1)}, "none", "Prepared the graph", id="piece"),
        pytest.param(BRANCH, {"flag": np.array(True)}, "none", "Prepared the graph", id="variant"),
        pytest.param(PRODUCT, {"unit": np.eye(4, dtype=np.float32)}, "eager", "Tuning", id="plan"),
    ],
)
def test_a_run_stops_while_it_waits_for_another_runs_compiling(model, others, specialize, message):
    (engine, log), feeds = listening_engine(model), {"x": X, **others}
    first, second = (context_of(engine, kiln_specialize=specialize, nv_detailed_build_log=1) for _ in range(2))
    compiling, may_go_on = threading.Event(), threading.Event()
    log.start, log.action = message, lambda: (compiling.set(), may_go_on.wait(10))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first.run, feeds)
        assert compiling.wait(60)
        seconds = seconds_to_stop(lambda: second.run(feeds), second.stop)
        may_go_on.set()
        assert_close(running.result()["y"], np.tanh(X))
    assert seconds < 5
    assert_close(second.run(feeds)["y"], np.tanh(X))


@pytest.mark.full
@pytest.mark.gpu
@ways
def test_a_loop_stops_within_100_ms(way):
    assert stop_an_endless_loop(way) < 0.1


@pytest.mark.full
@pytest.mark.gpu
@ways
def test_a_long_chain_of_kernels_stops_within_100_ms(way):
    """Each of the 600 products turns the columns by one place. The rows are repeated on the GPU, to spare the host."""
    g, size, copies = Graph(), 4096, 512
    rows, turn = g.input("x", np.float16, ["rows", size]), g.input("turn", np.float16, [size, size])
    y = g.Tile(rows, np.int64([copies, 1]))
    for _ in range(600):
        y = g.Abs(g.MatMul(y, turn))
    y = g.Reshape(y, np.int64([copies, -1, size]))
    run, stop, resume = way(g.model(g.Concat(g.ReduceMin(y, [0]), g.ReduceMax(y, [0]), axis=0, outputs=["y"])))
    x = np.abs(random([64, size], np.float16))
    feeds = {"x": x, "turn": np.roll(np.eye(size, dtype=np.float16), 1, axis=1)}
    for _ in range(2):
        assert_close(run(feeds), np.roll([x, x], 600, axis=2), 0)
        assert seconds_to_stop(lambda: run(feeds), stop) < 0.1
        resume()
