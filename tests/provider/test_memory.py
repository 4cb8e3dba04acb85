"""Memory comes back, on the GPU and on the host."""

import gc
import sys

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, cuda, kiln_session, random, run_python
from support.examples import affine, affine_model, ort_release, run_options
from support.processes import IS_SANITIZED


@pytest.mark.simulator
@pytest.mark.parametrize(("devices", "shrinks"), [("cpu:0;gpu:0", True), ("gpu:0", True), ("cpu:0", False)])
def test_the_run_option_shrinks_the_arena(devices, shrinks):
    if ort_release() < (1, 25):
        pytest.skip("ONNX Runtime 1.24 refuses this option for a plugin's device")
    session = kiln_session(affine_model(), kiln_specialize="none", **{"arena.extend_strategy": 1})
    large, small = random([1 << 15, 8]), random([1, 8])
    session.run(None, {"x": large})
    before = cuda.live_bytes()
    (result,) = session.run(None, {"x": small}, run_options({"memory.enable_memory_arena_shrinkage": devices}))
    assert_close(result, affine(small))
    assert (before - cuda.live_bytes() >= 2 * large.nbytes) == shrinks
    assert_close(session.run(None, {"x": large})[0], affine(large))


def two_pass_model():
    """The product cannot fuse away, so a run needs activation memory."""
    g = Graph()
    x = g.input("x", np.float32, ["n", 16])
    return g.model(g.MatMul(g.Relu(g.MatMul(x, np.eye(16, 256, dtype=np.float32))), np.eye(256, 16, dtype=np.float32)))


def test_trim_gives_activations_back_and_the_next_run_is_right():
    session, x = kiln_session(two_pass_model(), kiln_precision="strict", kiln_specialize="none"), random([64, 16])
    for _ in range(3):
        session.run(None, {"x": x})
    assert kiln.statistics(session)[0]["scratch_bytes"] > 0
    kiln.trim(session)
    assert kiln.statistics(session)[0]["scratch_bytes"] == 0
    assert_close(session.run(None, {"x": x})[0], np.maximum(x, 0))


def test_the_budget_can_change_in_a_live_session():
    session, x = kiln_session(two_pass_model(), kiln_precision="strict"), random([512, 16])
    session.set_ep_dynamic_options({"kiln_memory_budget": "64K"})
    with pytest.raises(Exception, match="out of memory"):
        session.run(None, {"x": x})
    session.set_ep_dynamic_options({"kiln_memory_budget": "0", "nv_weight_streaming_budget": "0"})
    assert_close(session.run(None, {"x": x})[0], np.maximum(x, 0))
    with pytest.raises(Exception, match="kiln_precision cannot change"):
        session.set_ep_dynamic_options({"kiln_precision": "tf32"})


@pytest.mark.simulator
def test_sessions_come_and_go_without_a_leak():
    def one_round(stream):
        session, x = kiln_session(affine_model(), user_compute_stream=stream), random([3, 8])
        for _ in range(3):
            assert_close(session.run(None, {"x": x})[0], affine(x))
        del session
        gc.collect()
        return cuda.live_objects()

    with cuda.primary_context(), cuda.streams(1) as (stream,):
        counts = [one_round(stream if step % 2 else 0) for step in range(12)]
    assert counts[-2:] == counts[2:4]


@pytest.mark.simulator
def test_each_driver_call_may_fail_in_turn():
    code = """
        import gc, itertools
        from support import assert_close, cuda, kiln_session, random
        from support.examples import affine, affine_model

        def attempt():
            session = kiln_session(affine_model(), kiln_specialize="none", kiln_compile_threads=1)
            for rows in (3, 3, 3, 3000):
                assert_close(session.run(None, {"x": random([rows, 8])})[0], affine(random([rows, 8])))

        attempt()
        gc.collect()
        baseline, failures = cuda.live_objects(), 0
        for name in NAMES:
            cuda.reset_counts()
            attempt()
            for nth in range(1, cuda.calls(name) + 1):
                with cuda.failing(name, cuda.OUT_OF_MEMORY, nth):
                    try:
                        attempt()
                    except AssertionError:
                        raise
                    except Exception as error:
                        assert "Kiln" in str(error), (name, nth, error)
                        failures += 1
                gc.collect()
                assert cuda.live_objects() == baseline, (name, nth, cuda.live_objects(), baseline)
        assert failures > 10
    """
    names = """
        cuMemAlloc cuMemHostAlloc cuMemAllocFromPoolAsync cuMemPoolCreate cuStreamCreateWithPriority cuEventCreate
        cuEventRecord cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuStreamSynchronize cuModuleLoadData cuLaunchKernelEx
        cuGraphCreate cuGraphInstantiateWithFlags cuGraphLaunch"""
    run_python(code.replace("NAMES", repr(names.split())))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_hosts_copy_of_the_weights_is_released(tmp_path):
    g = Graph()
    table = random([16 << 10, 1024], np.int32)
    onnx.save(g.model(g.Gather(table, g.input("x", np.int64, [1]))), tmp_path / "model.onnx")
    code = f"""
        import ctypes, os, numpy as np
        from support import cuda, is_simulated, kiln_session
        from support.examples import lookup_model

        def host_bytes():
            ctypes.CDLL(None).malloc_trim(0)
            resident = int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
            return resident - (cuda.live_bytes() if is_simulated() else 0)

        warm = kiln_session(lookup_model())
        warm.run(None, {{"x": np.int64([1])}})
        before = host_bytes()
        session = kiln_session({str(tmp_path / "model.onnx")!r})
        print(int(session.run(None, {{"x": np.int64([-1])}})[0].sum()), host_bytes() - before)
    """
    total, growth = map(int, run_python(code).stdout.split())
    assert total == table[-1].sum()
    if IS_SANITIZED:
        pytest.skip("the result is right, but the memory is mostly the sanitizer's")
    assert growth < 0.75 * table.nbytes
