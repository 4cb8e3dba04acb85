"""What sessions and execution contexts have in common, and what several of one model share."""

import contextlib
import ctypes
import json
import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from onnxruntime_ep_kiln import native as trt
from onnxruntime_ep_kiln.native import _c
from support import (
    Graph,
    assert_close,
    cpu_session,
    cuda,
    empty_on_device,
    kiln_session,
    random,
    run_python,
    to_device,
)
from support.engines import Log, build, context_of, load, small_net
from support.examples import affine, affine_model, bind, chain_of_ifs

X = {"x": random([2, 3, 8, 8])}


def refit(engine, model):
    refitter = trt.Refitter(engine, engine.logger)
    assert trt.OnnxParserRefitter(refitter, engine.logger).refit_from_bytes(model.SerializeToString())
    assert refitter.refit_cuda_engine()


def expected_of(model):
    return cpu_session(model).run(None, X)[0]


def test_a_second_session_plans_nothing_and_outlives_the_first():
    options = {"kiln_precision": "strict", "kiln_specialize": "eager", "kiln_tuning": 0, "kiln_cache": 0}
    first = kiln_session(small_net(), **options)
    first.run(None, X)
    second = kiln_session(small_net(), **options)
    other_weights = kiln_session(small_net(1), **options)
    other_options = kiln_session(small_net(), **options, kiln_fusion=0)
    del first
    for session, seed, plans in [(second, 0, 0), (other_weights, 1, 1), (other_options, 0, 1)]:
        assert_close(session.run(None, X)[0], expected_of(small_net(seed)))
        (counted,) = kiln.statistics(session)
        assert (counted["plans_compiled"], counted["plan"], counted["runs"]) == (plans, "specialized", 1)


def test_a_second_context_plans_nothing_until_a_refit():
    engine = load(build(small_net()))
    contexts = [context_of(engine, kiln_tag=f"context {number}", kiln_specialize="none") for number in range(2)]
    assert [kiln.statistics(f"context {number}")[0]["plans_compiled"] for number in range(2)] == [1, 0]
    refitter = trt.Refitter(engine, engine.logger)
    assert trt.OnnxParserRefitter(refitter, engine.logger).refit_from_bytes(small_net(1).SerializeToString())
    for seed in range(2):
        for context in contexts:
            assert_close(context.run(X)["y"], expected_of(small_net(seed)))
        assert refitter.refit_cuda_engine()


def product(seed):
    """Its weight has 64 KiB."""
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[1, 128] x) => (float[1, 128] y) { y = MatMul(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random([128, 128], seed=seed), "w"))
    return model


@pytest.mark.parametrize("streaming", [0, -1])
@pytest.mark.parametrize("change", ["refit", "streams"])
def test_a_contexts_old_weights_make_room_for_its_new_ones(streams, change, streaming):
    engine, feeds = load(build(product(0), nv_length_aux_stream_array=1)), {"x": random([1, 128])}
    options = {"kiln_memory_budget": "100K", "nv_weight_streaming_budget": streaming, "kiln_specialize": "none"}
    context = context_of(engine, kiln_tag="changing", nv_length_aux_stream_array=1, **options)
    context.run(feeds)
    if change == "refit":
        refit(engine, product(1))
    else:
        context.set_aux_streams(streams[:1])
    assert_close(context.run(feeds)["y"], cpu_session(product(int(change == "refit"))).run(None, feeds)[0])
    assert [each["streamed_weight_bytes"] for each in kiln.statistics("changing")] == [0]


@pytest.mark.simulator
def test_a_refit_works_on_a_gpu_with_room_for_one_set_of_weights():
    code = """
        from support import assert_close
        from support.engines import *
        import numpy as np

        def table(value):
            model = onnx.parser.parse_model(
                '<ir_version: 10, opset_import: ["": 21]> g (int64[1] i) => (float[1, 1024] y) { y = Gather(w, i) }')
            model.graph.initializer.append(onnx.numpy_helper.from_array(random([2560, 1024]) + value, "w"))
            return model

        engine = load(build(table(0)))
        context = context_of(engine, kiln_specialize="none")
        before = context.run({"i": np.int64([3])})["y"]
        refitter = trt.Refitter(engine, engine.logger)
        assert trt.OnnxParserRefitter(refitter, engine.logger).refit_from_bytes(table(1).SerializeToString())
        assert refitter.refit_cuda_engine()
        assert_close(context.run({"i": np.int64([3])})["y"], before + 1)
    """
    run_python(code, KILN_SIM_MEMORY_MB=16)


def test_sessions_that_share_a_model_draw_their_own_random_numbers():
    g = Graph()
    model = g.model(g.RandomUniformLike(g.input("x", np.float32, [64])))
    sessions = [kiln_session(model) for _ in range(2)]
    first, second = (session.run(None, {"x": random([64])})[0] for session in sessions)
    assert kiln.statistics(sessions[1])[0]["plans_compiled"] == 0
    assert (first != second).sum() > 60


def test_a_change_of_the_weight_budget_keeps_every_session_of_the_model_right():
    g, weights = Graph(), random([64, 64])
    model, x = g.model(g.MatMul(g.input("x", np.float32, [3, 64]), weights)), random([3, 64])
    sessions = [kiln_session(model, kiln_precision="strict", kiln_specialize="none") for _ in range(2)]
    for budget in ("1", "0", "1"):
        for session in sessions * 2:
            assert_close(session.run(None, {"x": x})[0], x @ weights)
        sessions[0].set_ep_dynamic_options({"nv_weight_streaming_budget": budget})
    later = kiln_session(model, kiln_precision="strict", kiln_specialize="none")
    assert [kiln.statistics(each)[0]["streamed_weight_bytes"] > 0 for each in (sessions[0], later)] == [True, False]


def two_partitions():
    g = Graph()
    hidden = g.MatMul(g.input("x", np.float32, [1, 128]), random([128, 128], seed=1))
    return g.model(g.MatMul(g.Softsign(hidden), random([128, 128], seed=2))), {"nv_op_types_to_exclude": "Softsign"}


def two_pieces():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[1, 128] x) => (float[1, 128] y) <int64 trips = {65}, bool go = {1}> {
            hidden = MatMul(x, first)
            looped = Loop(trips, go, hidden) <body = b (int64 i, bool c, float[1, 128] p) => (bool d, float[1, 128] q) {
                d = Identity(c)  q = Neg(p) }>
            y = MatMul(looped, second) }""")
    for seed, name in enumerate(["first", "second"]):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random([128, 128], seed=seed), name))
    return model, {}


@pytest.mark.parametrize("make", [two_partitions, two_pieces])
def test_a_memory_budget_holds_for_the_whole_model(make):
    """Each of the two weights has 64 KiB."""
    (model, options), feeds = make(), {"x": random([1, 128])}
    options |= {"allow_cpu": True, "kiln_precision": "strict", "kiln_specialize": "none"}
    with pytest.raises(Exception, match="out of memory.*budget of 102400"):
        kiln_session(model, kiln_memory_budget="100K", **options).run(None, feeds)
    (y,) = kiln_session(model, kiln_memory_budget="150K", **options).run(None, feeds)
    assert_close(y, cpu_session(model).run(None, feeds)[0])


def two_branches():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n, 128] x) => (float[n, 128] y) <int64 one = {1}> {
            rows = Shape<end = 1>(x)  is_one = Equal(rows, one)
            y = If(is_one) <then_branch = a () => (float[n, 128] p) { p = MatMul(x, first) },
                            else_branch = b () => (float[n, 128] q) { q = MatMul(x, second) }> }""")
    model.graph.initializer.extend(two_pieces()[0].graph.initializer[-2:])
    return model, {}


@pytest.mark.parametrize("make", [two_pieces, two_branches])
@pytest.mark.parametrize("limited_runs_first", [False, True])
def test_a_memory_budget_binds_its_own_session_alone(make, limited_runs_first):
    model, runs = make()[0], [{"x": random([rows, 128])} for rows in ([2, 1] if make is two_branches else [1])]
    limited, free = (kiln_session(model, kiln_precision="strict", kiln_specialize="none") for _ in range(2))
    limited.set_ep_dynamic_options({"kiln_memory_budget": "100K"})
    for session in [limited, free] if limited_runs_first else [free, limited]:
        with pytest.raises(Exception, match="budget of 102400") if session is limited else contextlib.nullcontext():
            for feeds in runs:
                assert_close(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0])


class Outcomes:
    """Sessions of a model with 16 outcomes, each of which has 256 KiB of weights of its own."""

    def __init__(self):
        self.model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
            g (bool[4] flags, float[n, 256] x) => (float[n, 1] y) <float one = {{1}}, int64[1] axes = {{1}}> {{
                {chain_of_ifs(4, "w")}  product = MatMul(x, w4)  y = ReduceMax(product, axes) }}""")
        self.model.graph.initializer.append(onnx.numpy_helper.from_array(random([256, 256]), "w0"))
        self.oracle = cpu_session(self.model)

    def open(self, **options):
        return kiln_session(self.model, optimize=False, kiln_specialize="none", kiln_precision="strict", **options)

    def check(self, session, outcomes, rows=1):
        for outcome in outcomes:
            feeds = {"flags": np.array([outcome >> bit & 1 for bit in range(4)], bool), "x": random([rows, 256])}
            assert_close(session.run(None, feeds)[0], self.oracle.run(None, feeds)[0])


@pytest.mark.parametrize("count", [1, 2])
def test_branches_that_were_taken_earlier_make_room_for_new_ones(count):
    outcomes = Outcomes()
    sessions = [outcomes.open(kiln_memory_budget="2M") for _ in range(count)]
    for session in 2 * sessions:
        outcomes.check(session, range(16))


def test_branches_that_were_taken_earlier_make_room_for_activations():
    outcomes = Outcomes()
    outcomes.check(session := outcomes.open(kiln_memory_budget="2M"), range(4))
    outcomes.check(session, [3], rows=700)


def test_branches_that_another_session_took_make_room_in_a_budget():
    outcomes = Outcomes()
    limited, free = outcomes.open(), outcomes.open()
    limited.set_ep_dynamic_options({"kiln_memory_budget": "2M"})
    outcomes.check(free, range(16))
    outcomes.check(limited, [15, 0])


@pytest.mark.parametrize("limit", [{"kiln_tuning_memory": "1K"}, {"nv_max_workspace_size": "1M"}])
def test_what_was_tuned_within_a_limit_does_not_bind_a_session_without_it(tmp_path, monkeypatch, limit):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    options = {"kiln_specialize": "eager", "kiln_tuning_candidates": 2}
    for own in (limit, {}):
        session = kiln_session(product(0), **options, **own)
        session.run(None, {"x": random([1, 128])})
    assert kiln.statistics(session)[0]["problems_tuned"] > 0


def test_a_memory_budget_leaves_another_session_its_tuning():
    options = {"kiln_precision": "strict", "kiln_specialize": "eager", "kiln_tuning_candidates": 2, "kiln_cache": 0}
    limited, free = (kiln_session(small_net(), **options) for _ in range(2))
    limited.set_ep_dynamic_options({"kiln_memory_budget": "1K"})
    assert_close(free.run(None, X)[0], expected_of(small_net()))
    assert kiln.statistics(free)[0]["plan"] == "tuned"


@pytest.mark.parametrize("make", [two_pieces, two_branches])
@pytest.mark.parametrize("budget", ["70K", "50%"])
@pytest.mark.parametrize("live", [False, True])
def test_a_weight_budget_holds_for_all_graphs_of_a_partition(make, budget, live):
    model, runs = make()[0], [{"x": random([rows, 128])} for rows in ([2, 1] if make is two_branches else [1])]
    option = {"nv_weight_streaming_budget": budget}
    session = kiln_session(model, kiln_precision="strict", kiln_specialize="none", **({} if live else option))
    for _ in range(2):
        for feeds in runs:
            assert_close(session.run(None, feeds)[0], cpu_session(model).run(None, feeds)[0])
        if live:
            session.set_ep_dynamic_options(option)
    (counted,) = kiln.statistics(session)
    assert (counted["weight_bytes"], counted["streamed_weight_bytes"]) == (65536, 65536)


def test_a_refused_weight_budget_changes_nothing(streams):
    """The session's second engine is made by the run that overrides `scale`."""
    model, stream = product(0), ctypes.c_void_p(streams[0])
    model.graph.node[0].output[0] = "unscaled"
    model.graph.node.append(onnx.helper.make_node("Mul", ["unscaled", "scale"], ["y"]))
    model.graph.input.append(onnx.helper.make_tensor_value_info("scale", onnx.TensorProto.FLOAT, [128]))
    model.graph.initializer.append(onnx.numpy_helper.from_array(random([128]), "scale"))
    options, x = {"user_compute_stream": streams[0], "kiln_specialize": "none"}, random([1, 128])
    other, session = (kiln_session(model, **options) for _ in range(2))
    binding, graph = bind(session, to_device(x), empty_on_device([1, 128], np.float32)), ctypes.c_void_p()
    other.run(None, {"x": x})
    held = kiln.statistics(other)[0]["scratch_bytes"]
    cuda.call("cuStreamBeginCapture_v2", stream, 0)
    session.run_with_iobinding(binding)
    cuda.call("cuStreamEndCapture", stream, ctypes.byref(graph))
    with pytest.raises(Exception, match="weights cannot move"):
        session.set_ep_dynamic_options({"nv_weight_streaming_budget": "1"})
    cuda.call("cuGraphDestroy", graph)

    session.run(None, {"x": x, "scale": random([128], seed=1)})
    assert [each["streamed_weight_bytes"] for each in kiln.statistics(session)] == [0, 0]
    assert kiln.statistics(other)[0]["scratch_bytes"] == held
    later = kiln_session(model, **options)
    assert kiln.statistics(later)[0]["plans_compiled"] == 0


@pytest.mark.parametrize("priority", ["normal", "high"])
def test_a_context_makes_streams_of_the_priority_that_is_asked_for(priority):
    context, number = context_of(build(affine_model()), kiln_stream_priority=priority), ctypes.c_int()
    stream = _c.result_of(ctypes.c_void_p, "context_create_stream", context._handle)
    with cuda.primary_context():
        cuda.call("cuStreamGetPriority", stream, ctypes.byref(number))
    assert (number.value < 0) == (priority == "high")


@pytest.mark.parametrize("detailed", [0, 1])
def test_a_context_logs_in_detail_on_request(detailed):
    engine, messages = load(build(affine_model())), []
    log = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int32, ctypes.c_char_p)(lambda _, __, m: messages.append(m))
    config = engine.create_runtime_config()
    config.set_option("nv_detailed_build_log", detailed)
    _c.call("config_set_logger", config._handle, log, None, int(Log.WARNING))
    assert engine.create_execution_context(config)
    assert any(message.startswith(b"Ready after") for message in messages) == bool(detailed)


@pytest.mark.parametrize("rows", [2049, 40001, 140001])
def test_large_host_arrays_arrive_whole(rows):
    """The sizes take one chunk, several chunks, and several threads."""
    x = random([rows, 8])
    assert_close(kiln_session(affine_model(), kiln_specialize="none").run(None, {"x": x})[0], affine(x))
    assert_close(context_of(build(affine_model()), kiln_specialize="none").run({"x": x})["y"], affine(x))


@pytest.mark.simulator
def test_an_upload_does_not_wait_for_the_uploads_of_another_stream():
    """Each fills a ring of staging memory, and the simulated driver runs nothing until the host waits.

    It has a process of its own, since reusing a ring from an earlier test would count as a wait too.
    """
    run_python("""
        from support import assert_close, cuda, empty_on_device, from_device, random
        from support.engines import build, context_of, load
        from support.examples import affine, affine_model

        with cuda.primary_context(), cuda.streams(2) as streams:
            engine, x = load(build(affine_model())), random([60000, 8])
            runs = [(context_of(engine, kiln_specialize="none"), empty_on_device(x.shape, x.dtype), s) for s in streams]
            for context, y, stream in runs:
                assert context.set_tensor_address("x", x) and context.set_tensor_address("y", y.data_ptr())
                cuda.reset_counts()
                assert context.execute_async_v3(stream)
            assert cuda.calls("cuEventSynchronize") == 0
            for context, y, stream in runs:
                assert context.synchronize(stream)
                assert_close(from_device(y), affine(x))
            del runs, context
        """)


def test_an_engine_with_tuning_results_starts_tuned_with_a_copy_of_the_library(tmp_path):
    def with_kernels_for_a_batch_of_2(builder, config):
        profile = builder.create_optimization_profile()
        profile.set_shape("x", *[X["x"].shape] * 3)
        config.add_optimization_profile(profile)
        config.num_compute_capabilities = 1
        assert config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)

    (tmp_path / "engine").write_bytes(build(small_net(), with_kernels_for_a_batch_of_2, kiln_cache=0))
    package = Path(kiln.__file__).parent
    shutil.copytree(package, tmp_path / package.name, copy_function=shutil.copy)
    code = f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import json
        from support.engines import *
        assert kiln.get_library_path().startswith(sys.path[0])
        context = context_of(Path({str(tmp_path / "engine")!r}).read_bytes(), kiln_cache=0)
        y = context.run({{"x": random([2, 3, 8, 8])}})["y"]
        kiln.wait_until_settled()
        print(json.dumps([y.tolist(), kiln.statistics()[0]]))
    """
    os.utime(tmp_path / package.name / Path(kiln.get_library_path()).name, (1, 1))
    y, counted = json.loads(run_python(code).stdout)
    assert_close(np.float32(y), expected_of(small_net()))
    assert (counted["plan"], counted["problems_tuned"], counted["tuning_ms"]) == ("tuned", 0, 0)
