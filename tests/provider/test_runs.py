"""The ways in which an app runs a session."""

import threading
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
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
from support.examples import affine, affine_model, bind


def test_each_plain_run_follows_its_values_and_shape():
    session = kiln_session(affine_model())
    for seed, rows in enumerate([2, 2, 2, 2, 5, 0, 2, 2, 300, 2]):
        x = random([rows, 8], seed=seed)
        assert_close(session.run(None, {"x": x})[0], affine(x))


def test_a_binding_follows_its_values_and_addresses():
    session = kiln_session(affine_model())
    pairs = [(empty_on_device([3, 8], np.float32), empty_on_device([3, 8], np.float32)) for _ in range(2)]
    bindings = [bind(session, x, y) for x, y in pairs]
    for seed, which in enumerate([0, 0, 0, 0, 1, 0, 1, 1]):
        x = random([3, 8], seed=seed)
        to_device(x, into=pairs[which][0])
        session.run_with_iobinding(bindings[which])
        assert_close(from_device(pairs[which][1]), affine(x))
    assert kiln.statistics(session)[0]["runs"] == 8


def test_a_binding_takes_host_arrays_and_allocates_outputs():
    session, x = kiln_session(affine_model()), random([4, 8])
    assert_close(run_bound(session, {"x": x})[0], affine(x))
    binding = session.io_binding()
    binding.bind_cpu_input("x", x)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], affine(x))


def test_an_output_may_be_bound_to_its_input():
    session, x = kiln_session(affine_model()), random([4, 8])
    value = to_device(x)
    session.run_with_iobinding(bind(session, value, value))
    assert_close(from_device(value), affine(x))


@pytest.mark.simulator
def test_a_steady_bound_run_is_one_launch_and_one_wait():
    session = kiln_session(affine_model(), kiln_specialize="none")
    binding = bind(session, to_device(random([3, 8])), empty_on_device([3, 8], np.float32))
    for _ in range(5):
        session.run_with_iobinding(binding)
    cuda.reset_counts()
    session.run_with_iobinding(binding)
    assert cuda.calls("cuStreamSynchronize") == 1
    assert cuda.calls("cuGraphLaunch") + cuda.calls("cuLaunchKernelEx") == 1
    for needless in ("cuEventSynchronize", "cuStreamWaitEvent", "cuMemAlloc", "cuMemcpyDtoHAsync", "cuEventCreate"):
        assert cuda.calls(needless) == 0, needless


@pytest.mark.simulator
def test_a_steady_plain_run_waits_once_and_patches_nothing():
    session, feeds = kiln_session(affine_model(), kiln_specialize="none"), {"x": random([3, 8])}
    for _ in range(5):
        session.run(None, feeds)
    cuda.reset_counts()
    session.run(None, feeds)
    counts = [cuda.calls(name) for name in ("cuStreamSynchronize", "cuMemAlloc", "cuGraphExecKernelNodeSetParams")]
    assert counts == [1, 0, 0]


@pytest.mark.parametrize("size", [0, 1, 65536, 65537, 512 * 1024, 512 * 1024 + 1, 5_000_003])
def test_copies_of_every_size_arrive_whole(size):
    data = random([size], np.uint8, high=256)
    first, second = to_device(data), empty_on_device([size], np.uint8)
    ort.copy_tensors([first], [second])
    assert_close(from_device(second), data)


def test_many_outputs_share_the_staging_chunks():
    g = Graph()
    sizes = [3, 200_000, 1, 0, 131_072, 400_001, 17]
    outputs = [g.Neg(g.input(f"x{i}", np.float32, [size])) for i, size in enumerate(sizes)]
    check(g.model(*outputs), {f"x{i}": random([size]) for i, size in enumerate(sizes)}, tolerance=0)


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint16, np.int64, np.float16, ml_dtypes.bfloat16, np.float64])
def test_every_type_crosses_the_border(dtype):
    g = Graph()
    model = g.model(g.Concat(g.input("x", dtype, ["n"]), random([3], dtype), axis=0))
    x = random([5], dtype)
    assert_close(run_bound(kiln_session(model), {"x": x})[0], np.concatenate([x, random([3], dtype)]), 0)


def test_scalars_unknown_ranks_and_values_that_only_pass_through():
    g = Graph()
    x, scale, unused = g.input("x", np.float32, None), g.input("scale", np.float32, []), g.input("u", np.int32, [2])
    model = g.model(g.Mul(x, scale), g.Identity(x), (unused, np.int32, [2]), g.constant([1.0, 2.0]))
    feeds = [{"x": random(shape), "scale": random([]), "u": np.int32([4, 5])} for shape in ([3], [], [2, 3], [4])]
    check(model, *feeds)


def test_external_weights_under_a_path_that_is_not_ascii(tmp_path):
    g = Graph()
    model = g.model(g.Add(g.input("x", np.float32, [700]), weights := random([700], seed=1)))
    file = tmp_path / "模型 ü" / "model.onnx"
    file.parent.mkdir()
    onnx.save(model, file, save_as_external_data=True, location="weights.bin", size_threshold=0)
    session = kiln_session(file)
    with open(file.with_name("weights.bin"), "r+b") as data:
        data.write(bytes(weights.nbytes))
    assert_close(session.run(None, {"x": random([700])})[0], random([700]) + weights)


def test_the_imported_opset_decides_the_meaning():
    for opset in (11, 13):
        g = Graph(opset)
        check(g.model(g.Softmax(g.input("x", np.float32, [2, 3, 4]), axis=1)), {"x": random([2, 3, 4])})


def test_threads_run_one_session_at_once():
    session = kiln_session(affine_model())
    start = threading.Barrier(8)

    def work(thread):
        start.wait()
        for step in range(25 if is_simulated() else 500):
            x = random([1 + thread + step % 2, 8], seed=1000 * thread + step)
            result = session.run(None, {"x": x}) if thread % 2 else run_bound(session, {"x": x})
            assert_close(result[0], affine(x))
        assert cuda.current_context() is None

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


def test_threads_create_sessions_at_once_and_another_runs_them():
    with ThreadPoolExecutor(4) as pool:
        sessions = list(pool.map(lambda width: kiln_session(affine_model(width)), range(1, 9)))
    for width, session in enumerate(sessions, 1):
        x = random([2, width])
        assert_close(session.run(None, {"x": x})[0], affine(x))


def test_onnx_runtimes_own_helpers_reach_the_gpu():
    session, x = kiln_session(affine_model()), random([4, 8])
    given = ort.OrtValue.ortvalue_from_numpy(x, "gpu", 0, vendor_id=0x10DE)
    result = ort.OrtValue.ortvalue_from_shape_and_type([4, 8], np.float32, "gpu", 0, vendor_id=0x10DE)
    binding = bind(session, given, result)
    for values in (x, -x):
        given.update_inplace(values)
        session.run_with_iobinding(binding)
        assert_close(result.numpy(), affine(values))


def test_a_long_chain_follows_shapes_that_keep_changing_and_then_settle():
    g = Graph()
    y = g.input("x", np.float32, ["rows", 8])
    for layer in range(30):
        y = g.Sin(g.MatMul(y, random([8, 8], seed=layer, scale=0.3)))
    rows = [*range(3, 15), 0, *range(15, 25), *[30] * 10]
    session = check(
        g.model(y),
        *({"x": random([n, 8], seed=run)} for run, n in enumerate(rows)),
        kiln_specialize="none",
        tolerance=1e-4,
    )
    assert kiln.statistics(session)[0]["graphs_built"] <= 5
