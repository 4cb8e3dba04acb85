"""Kiln in a process where PyTorch already uses the GPU."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, kiln_session, random
from support.examples import affine, affine_model

torch = pytest.importorskip("torch")
SPIN_CYCLES = 40_000_000  # tens of milliseconds, so that work that is not ordered overtakes it


def host(tensor):
    return tensor.detach().cpu().numpy()


def late_copy(values):
    """A tensor that holds zeros until the current stream has spun for a while."""
    source = torch.from_numpy(values).cuda()
    tensor = torch.zeros_like(source)
    torch.cuda.synchronize()
    torch.cuda._sleep(SPIN_CYCLES)
    return tensor.copy_(source)


def test_tensors_on_the_cpu_are_read_whatever_their_strides_and_others_are_refused_by_name():
    session, x, y = kiln_session(affine_model()), torch.randn(8, 3, requires_grad=True).T, torch.zeros(3, 8)
    assert kiln.run(session, {"x": x}, {"y": y})["y"] is y
    assert_close(host(y), affine(host(x)))
    for inputs, outputs, complaint in [
        ({"x": y.to("meta")}, {}, "input 'x': .* on meta"),
        ({"x": y.to_sparse()}, {}, "input 'x': .*sparse"),
        ({"x": y.bfloat16()}, {}, "input 'x': .*not bfloat16"),
        ({"x": y}, {"y": x}, "output 'y': the tensor must be contiguous"),
    ]:
        with pytest.raises((TypeError, ValueError), match=complaint):
            kiln.run(session, inputs, outputs)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.bool_, np.int64])
@pytest.mark.parametrize("shape", [(3, 4), (0, 4), ()])
def test_outputs_are_pytorchs_in_kilns_memory(dtype, shape):
    g = Graph()
    session = kiln_session(g.model(g.Transpose(g.input("x", dtype, [None] * len(shape)), outputs=["y"])))
    x = (torch.randn(shape, device="cuda") * 3).round().to(getattr(torch, np.dtype(dtype).name))
    for tensor in (x, x.t()):
        gc.collect()
        before = torch.cuda.memory_allocated()
        y = kiln.run(session, {"x": tensor})["y"]
        assert y.is_cuda and y.dtype == x.dtype and torch.cuda.memory_allocated() == before
        assert y.shape == tensor.t().shape and torch.equal(y, tensor.t())


@pytest.mark.gpu
@pytest.mark.parametrize("side", [False, True])
@pytest.mark.parametrize(("session_stream", "wait"), [(None, True), ("same", False), ("other", False), ("other", True)])
def test_a_run_is_ordered_with_the_current_stream(side, session_stream, wait):
    current = torch.cuda.Stream() if side else torch.cuda.default_stream()
    options = {"same": {"user_compute_stream": current}, "other": {"user_compute_stream": torch.cuda.Stream()}}
    session = kiln_session(affine_model(), kiln_specialize="none", **options.get(session_stream, {}))
    with torch.cuda.stream(current):
        for seed in range(4):
            y = kiln.run(session, {"x": late_copy(values := random([3, 8], seed=seed))}, wait=wait)["y"]
            assert seed < 3 or current.query() == wait
            assert_close(host(y * 2), 2 * affine(values))


@pytest.mark.gpu
def test_a_dropped_output_lasts_until_pytorch_has_read_it():
    session, values = kiln_session(affine_model()), random([3, 8])
    y = kiln.run(session, {"x": torch.from_numpy(values).cuda()})["y"]
    copy = torch.empty_like(y)
    torch.cuda._sleep(SPIN_CYCLES)
    copy.copy_(y)
    del y
    for _ in range(3):
        session.run(None, {"x": 0 * values})
    assert_close(host(copy), affine(values))


@pytest.mark.gpu
def test_a_run_is_part_of_pytorchs_cuda_graph():
    session = kiln_session(affine_model(), user_compute_stream=torch.cuda.Stream(), kiln_specialize="none")
    x, y, graph = torch.zeros(3, 8, device="cuda"), torch.zeros(3, 8, device="cuda"), torch.cuda.CUDAGraph()
    kiln.run(session, {"x": x + 1}, {"y": y})
    with torch.cuda.graph(graph):
        kiln.run(session, {"x": x + 1}, {"y": y}, wait=False)
        doubled = y * 2
    x.copy_(torch.from_numpy(values := random([3, 8])))
    graph.replay()
    assert_close(host(doubled), 2 * affine(values + 1))


@pytest.mark.gpu
def test_sessions_come_and_go_in_other_threads_while_pytorch_trains():
    def infer(seed):
        x = torch.from_numpy(values := random([64, 8], seed=seed)).cuda()
        session = kiln_session(affine_model())
        for _ in range(20):
            assert_close(host(kiln.run(session, {"x": x})["y"]), affine(values))

    layer, x = torch.nn.Linear(8, 8).cuda(), torch.randn(256, 8, device="cuda")
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(infer, seed) for seed in range(6)]
        for _ in range(300):
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(layer(x), x).backward()
            optimizer.step()
        for job in jobs:
            job.result()
    assert_close(host(layer.weight), np.eye(8), 1e-3)


@pytest.mark.gpu
def test_code_for_the_cuda_provider_binds_pytorchs_addresses():
    kiln.enable()
    try:
        session = ort.InferenceSession(affine_model().SerializeToString(), providers=["CUDAExecutionProvider"])
        for seed in range(3):
            y, binding = torch.empty(3, 8, device="cuda"), session.io_binding()
            x = late_copy(values := random([3, 8], seed=seed))
            binding.bind_input("x", x.device.type, x.device.index, np.float32, tuple(x.shape), x.data_ptr())
            binding.bind_output("y", y.device.type, y.device.index, np.float32, tuple(y.shape), y.data_ptr())
            binding.synchronize_inputs()
            session.run_with_iobinding(binding)
            binding.synchronize_outputs()
            assert_close(host(y), affine(values))
    finally:
        kiln.disable()
    assert kiln.statistics(session)[0]["runs"] == 3


@pytest.mark.gpu
def test_what_a_call_costs():
    session = kiln_session(affine_model(), user_compute_stream=torch.cuda.current_stream())
    x, y = torch.randn(3, 8, device="cuda"), torch.empty(3, 8, device="cuda")
    for label, outputs in [("given", {"y": y}), ("made", {})]:
        times = []
        for _ in range(500):
            start = time.perf_counter()
            result = kiln.run(session, {"x": x}, outputs, wait=False)["y"]
            times.append(time.perf_counter() - start)
        print(f"\nrun with its output {label}: {1e6 * np.median(times):.0f} us on {torch.cuda.get_device_name()}")
        assert_close(host(result), affine(host(x)))
