"""Contexts that are joined to a renderer's queue. No GPU at hand need have them, so all this is simulated."""

import contextlib
import gc
from ctypes import byref, c_int, c_int64, c_uint64, c_void_p
from pathlib import Path

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from bench.catalog import NAMES
from bench.options import ROOT
from onnxruntime_ep_kiln import native as trt
from onnxruntime_ep_kiln.native import _c
from support import Graph, assert_close, check, cuda, graphics, random, run_python
from support.engines import Log, build, context_of, refusal

pytestmark = pytest.mark.simulator
APIS = ["d3d12", "vulkan"]
INVALID_VALUE = 1


@pytest.fixture(autouse=True)
def no_graphics_context_stays():
    yield
    gc.collect()


def in_a_process(function, *arguments, **environment):
    """The simulated GPU is chosen once in a process."""
    return run_python(f"import {__name__} as tests\ntests.{function.__name__}(*{arguments})", **environment)


# With 32 keys a tile, wide heads take at least 72 KiB. Under a lower limit, the filter gives way.
GREEDY = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_tactic_filter": "mma keys=32"}
Q = random([1, 40, 256], np.float16, scale=0.25)


def wide_attention():
    g = Graph()
    q = g.input("q", np.float16, Q.shape)
    return g.model(g.MatMul(g.Softmax(g.MatMul(q, g.Transpose(q, perm=[0, 2, 1]))), q, outputs=["y"]))


def reference(q):
    weights = np.exp(q @ q.swapaxes(1, 2))
    return weights / weights.sum(-1, keepdims=True) @ q


def largest_kernel(engine):
    context = context_of(engine, kiln_tag="attention", **GREEDY)
    assert_close(context.run({"q": Q})["y"], reference(Q.astype(np.float64)), 1e-2)
    return kiln.statistics("attention")[-1]["largest_shared_bytes"]


def check_row(normal_kib, high_kib):
    engine = build(wide_attention())
    assert largest_kernel(engine) > 48 << 10
    for high_priority, whole_kib in enumerate([normal_kib, high_kib]):
        kib = whole_kib - 1  # The driver reserves 1 KiB for each block.
        assert _c.result_of(c_int64, "graphics_shared_memory_limit", 0, high_priority).value == kib << 10
        for api in APIS:
            joined = graphics.join(api, graphics.queue(api, 0, high_priority), required=True)
            info = graphics.describe(joined)
            assert (info.limit, info.why_ordinary, cuda.current_context()) == (kib << 10, None, None)
            assert (kib - 16) << 10 < largest_kernel(engine) <= kib << 10
            del joined
            gc.collect()


@pytest.mark.parametrize(
    ("sm", "limits"), [(80, (48, 48)), (86, (48, 48)), (89, (48, 48)), (90, (48, 48)), (100, (48, 84)), (120, (48, 84))]
)
def test_one_engine_keeps_to_the_limit_of_every_gpu_queue_and_api(sm, limits):
    in_a_process(check_row, *limits, KILN_SIMULATE=sm)


def check_plans(path):
    """Preparing loads every kernel, which the driver refuses if it is too large, and launches none."""
    joined = graphics.join("d3d12", required=True)
    context = context_of(build(path, kiln_precision="auto"), kiln_tag="joined", kiln_cache=0)
    assert context.prepare(graphics.create_stream(joined))
    assert kiln.statistics("joined")[-1]["largest_shared_bytes"] <= 47 << 10


@pytest.mark.full
@pytest.mark.parametrize("name", NAMES)
def test_benchmark_models_beside_a_renderer_on_a_small_card(name):
    if not (model := ROOT / "build" / "models" / name / "model.onnx").exists():
        pytest.skip(f"python -m bench.export {name} has not been run")
    in_a_process(check_plans, str(model), KILN_SIMULATE="sm_89-laptop", KILN_SIM_WATCHDOG=1)


def check_unavailable(reason):
    for api in APIS:
        with pytest.raises(trt.KilnError, match=reason):
            graphics.join(api, required=True)
        ordinary = graphics.join(api)
        assert reason in graphics.describe(ordinary).why_ordinary
        assert largest_kernel(build(wide_attention())) > 0
        del ordinary
    limit = _c.result_of(c_int64, "graphics_shared_memory_limit", 0, 1).value
    assert (limit == 0) == (reason == "Turing")


@pytest.mark.parametrize(
    ("environment", "reason"), [({"KILN_SIMULATE": 75}, "Turing"), ({"KILN_SIM_DRIVER_VERSION": "12.4"}, "too old")]
)
def test_an_old_gpu_or_driver_is_named_and_gets_an_ordinary_context(environment, reason):
    in_a_process(check_unavailable, reason, **environment)


def test_hardware_scheduling_and_a_null_queue_are_named():
    cuda.library().kiln_sim_set_hardware_scheduling(0)
    try:
        assert "hardware-accelerated GPU scheduling" in graphics.describe(graphics.join("d3d12")).why_ordinary
    finally:
        cuda.library().kiln_sim_set_hardware_scheduling(1)
    for api in APIS:
        assert "is null" in graphics.describe(graphics.join(api, None)).why_ordinary
        with pytest.raises(trt.KilnError, match="is null"):
            graphics.join(api, None, required=True)


@pytest.mark.parametrize(("api", "advice"), [("d3d12", "try a compute queue"), ("vulkan", "another adapter")])
def test_a_context_that_the_driver_refuses_becomes_an_ordinary_one(api, advice):
    with cuda.failing("cuCtxCreate", INVALID_VALUE):
        with pytest.raises(trt.KilnError, match=f"CUDA_ERROR_INVALID_VALUE.*{advice}"):
            graphics.join(api, required=True)
        assert advice in graphics.describe(graphics.join(api)).why_ordinary


def test_a_proxy_of_streamline_stands_for_its_queue():
    assert graphics.describe(graphics.join("d3d12", graphics.queue("d3d12_proxy"), required=True)).limit == 47 << 10


@contextlib.contextmanager
def allocation(context, pooled=False):
    address = c_uint64()
    cuda.call("cuCtxPushCurrent_v2", c_void_p(context))
    cuda.call("cuMemAllocAsync" if pooled else "cuMemAlloc_v2", byref(address), c_uint64(Q.nbytes), None)
    cuda.call("cuCtxSynchronize")
    yield address.value
    cuda.call("cuMemFree_v2", address)
    cuda.call("cuCtxPopCurrent_v2", None)


def test_memory_does_not_cross_the_border_and_no_pool_is_tried():
    engine = build(wide_attention())
    outside = context_of(engine, kiln_specialize="none")
    joined = graphics.join("d3d12", required=True)
    cuda.reset_counts()
    inside = context_of(engine, kiln_specialize="none")
    assert_close(inside.run({"q": Q})["y"], reference(Q.astype(np.float64)), 1e-2)
    assert cuda.calls("cuMemPoolCreate") == cuda.calls("cuMemAllocFromPoolAsync") == 0
    with (
        cuda.primary_context() as primary,
        allocation(primary) as foreign,
        allocation(primary, pooled=True) as pooled,
        allocation(graphics.describe(joined).context) as own,
    ):
        for context, q, y, complaint in [
            (inside, foreign, own, "input 'q' was allocated in another CUDA context"),
            (inside, own, foreign, "output 'y' was allocated in another CUDA context"),
            (inside, pooled, own, "input 'q' is from a memory pool"),
            (outside, own, foreign, "input 'q' was allocated in a CUDA-in-Graphics context"),
        ] * 2:
            assert context.set_tensor_address("q", q) and context.set_tensor_address("y", y)
            assert not context.execute_async_v3(0) and complaint in context.logger.errors[-1]
        assert inside.set_tensor_address("q", own) and inside.set_tensor_address("y", own)
        assert inside.execute_async_v3(0) and inside.synchronize(0)


@pytest.mark.parametrize(
    ("limit", "most"), [("48K", 47 << 10), (49000, 47 << 10), ("84K", 83 << 10), ("64K", 64 << 10)]
)
def test_a_limit_that_is_meant_for_a_graphics_context_leaves_room_for_the_reserved_bytes(limit, most):
    builder = trt.Builder(log := Log())
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, log).parse(wide_attention().SerializeToString())
    config.set_option("nv_max_shared_mem_size", limit)
    assert f"shared memory {most} of" in builder.explain(network, config)["target"]


def check_two_gpus():
    for api in APIS:
        with pytest.raises(trt.KilnError, match="another adapter"):
            graphics.join(api, graphics.queue(api, 7), required=api == "vulkan")
        joined = graphics.join(api, device=1)
        assert graphics.describe(joined).device == 1
        context = context_of(build(wide_attention()))
        assert (
            _c.result_of(c_void_p, "context_cuda_context", context._handle).value == graphics.describe(joined).context
        )
        del joined
    with pytest.raises(trt.KilnError, match="another adapter"):
        _c.Handle("graphics", "graphics_from_vulkan", bytes(16), None, 0)


def test_the_adapter_is_found_by_luid_or_uuid():
    in_a_process(check_two_gpus, KILN_SIM_DEVICE_COUNT=2)


def test_the_lower_of_the_contexts_and_the_users_limit_holds():
    model = wide_attention()
    joined = graphics.join("vulkan", required=True)
    assert 32 << 10 < largest_kernel(build(model, nv_max_shared_mem_size="84K")) <= 47 << 10
    assert largest_kernel(build(model, nv_max_shared_mem_size="32K")) <= 32 << 10
    session = check(model, {"q": Q}, reference=reference, tolerance=1e-2, **GREEDY)
    assert kiln.statistics(session)[0]["largest_shared_bytes"] <= 47 << 10
    with pytest.raises(trt.KilnError, match="already has a graphics context"):
        graphics.join("d3d12")
    del joined


def test_a_context_of_the_apps_is_recognised_with_or_without_a_call():
    engine, handle = build(wide_attention()), c_void_p()
    shared = (c_int64 * 2)(1, graphics.queue("d3d12").value)
    cuda.call("cuCtxCreate_v4", byref(handle), (c_int64 * 3)(0, 0, np.frombuffer(shared).ctypes.data), 0, 0)
    try:
        assert largest_kernel(engine) <= 47 << 10
        cuda.call("cuCtxPopCurrent_v2", None)
        adopted = _c.Handle("graphics", "graphics_from_cuda", handle, True)
        assert largest_kernel(engine) <= 47 << 10
        del adopted
        gc.collect()
    finally:
        cuda.call("cuCtxDestroy_v2", handle)
    with cuda.primary_context() as primary, pytest.raises(trt.KilnError, match="not made from a graphics queue"):
        _c.Handle("graphics", "graphics_from_cuda", c_void_p(primary), True)


def test_a_stream_has_the_priority_that_was_asked_for():
    joined, priorities = graphics.join("d3d12"), [c_int(), c_int()]
    for high, priority in enumerate(priorities):
        cuda.call("cuStreamGetPriority", graphics.create_stream(joined, high), byref(priority))
    assert priorities[1].value < priorities[0].value == 0


def test_building_refuses_a_limit_that_is_too_small():
    model = wide_attention()
    assert "the smallest that works is" in refusal(model, nv_max_shared_mem_size=256)
    builder = trt.Builder(log := Log())
    network, config = builder.create_network(), builder.create_builder_config()
    assert trt.OnnxParser(network, log).parse(model.SerializeToString())
    for limit, is_supported in [(256, False), (32 << 10, True)]:
        config.set_memory_pool_limit(trt.MemoryPoolType.TACTIC_SHARED_MEMORY, limit)
        assert builder.is_network_supported(network, config) == is_supported


@pytest.mark.full
def test_the_node_suite_passes_beside_a_renderer_on_a_laptop():
    arguments = ["-q", "-p", "no:cacheprovider", str(Path(__file__).parents[1] / "ops/test_node_suite.py")]
    code = f"""
        import pytest, support.graphics
        joined = support.graphics.join("d3d12", required=True)
        raise SystemExit(pytest.main({arguments}))
    """
    run_python(code, timeout=1200, KILN_SIMULATE="sm_89-laptop", KILN_SIM_WATCHDOG=1)
