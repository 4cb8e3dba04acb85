"""What only hardware can show about sharing the GPU. `pytest -s --full` prints the figures; nothing else may use it."""

import ctypes
import functools
import gc
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from bench.measure import median_milliseconds
from support import (
    Graph,
    assert_close,
    cpu_session,
    cuda,
    empty_on_device,
    from_device,
    is_simulated,
    kiln_session,
    random,
    to_device,
)
from support.examples import aux_options, bind, chain_of_ifs
from support.published import with_floats_as

pytestmark = pytest.mark.full
MIB = 1 << 20
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="asks the C library for its statistics")


def convolve(g, x, inputs, outputs, size, stride=1, gain=1.0):
    scale = gain * (2 / (inputs * size * size)) ** 0.5
    weights = random([outputs, inputs, size, size], np.float16, seed=len(g.nodes), scale=scale)
    bias = random([outputs], np.float16, seed=len(g.nodes), scale=0.1)
    return g.Conv(x, weights, bias, pads=[size // 2] * 4, strides=[stride] * 2)


def resnet50(batch):
    g = Graph()
    x = g.Relu(convolve(g, g.input("x", np.float16, [batch, 3, 224, 224]), 3, 64, 7, 2))
    x, channels = g.MaxPool(x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        for block in range(blocks):
            stride = 2 if block == 0 and width > 64 else 1
            y = g.Relu(convolve(g, g.Relu(convolve(g, x, channels, width, 1)), width, width, 3, stride))
            shortcut = x if block else convolve(g, x, channels, 4 * width, 1, stride, 0.7)
            x, channels = g.Relu(g.Add(convolve(g, y, width, 4 * width, 1, gain=0.3), shortcut)), 4 * width
    head = random([channels, 1000], np.float16, scale=channels**-0.5)
    return g.model(g.MatMul(g.Flatten(g.GlobalAveragePool(x)), head, outputs=["y"])), [batch, 3, 224, 224]


def recurrent_heads():
    g = Graph()
    x = g.input("x", np.float16, [200, 1, 64])
    ends = [
        g.LSTM(x, *(random([1, 256, 64], np.float16, seed=2 * i + j, scale=0.1) for j in (0, 1)), hidden_size=64)
        for i in range(5)
    ]
    return g.model(g.Concat(*ends, axis=-1, outputs=["y"])), [200, 1, 64]


def convolution_towers():
    g = Graph()
    ends = [g.input("x", np.float16, [1, 128, 28, 28])] * 5
    for _ in range(4):
        ends = [g.Relu(convolve(g, end, 128, 128, 3)) for end in ends]
    return g.model(g.Concat(*ends, axis=1, outputs=["y"])), [1, 128, 28, 28]


class Bound:
    """A session of an fp16 model with its tensors on the GPU, checked against the CPU provider in fp32."""

    def __init__(self, model, shape, **options):
        x = random(shape, np.float16)
        (self.expected,) = cpu_session(with_floats_as(model, np.float32)).run(None, {"x": x.astype(np.float32)})
        self.session, self.y = kiln_session(model, **options), empty_on_device(self.expected.shape, np.float16)
        self.binding = bind(self.session, to_device(x), self.y)
        for _ in range(6):
            self.run()
        kiln.wait_until_settled(self.session)
        self.checked_run()

    def run(self):
        self.session.run_with_iobinding(self.binding)

    def checked_run(self):
        """Gives its milliseconds."""
        to_device(np.full(self.expected.shape, np.nan, np.float16), self.y)
        start = time.perf_counter()
        self.run()
        milliseconds = 1e3 * (time.perf_counter() - start)
        assert_close(from_device(self.y), self.expected, 2e-2)
        return milliseconds


@pytest.mark.gpu
@pytest.mark.parametrize("make", [recurrent_heads, convolution_towers])
def test_the_time_of_five_branches(streams, make):
    arrays = [aux_options(streams[1 : 1 + count]) for count in (2, 4)]
    ways = {"one line": {"nv_length_aux_stream_array": 0}, "default": {}, "2 aux": arrays[0][1], "4 aux": arrays[1][1]}
    times = {
        name: median_milliseconds(Bound(*make(), user_compute_stream=streams[0], **options).run)
        for name, options in ways.items()
    }
    print(f"\n{make.__name__}:", ", ".join(f"{name} {ms:.3f} ms" for name, ms in times.items()))
    assert times["default"] < 1.05 * times["one line"]
    if make is recurrent_heads:
        assert times["4 aux"] < times["2 aux"] < 0.8 * times["one line"]


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 8])
def test_idle_activations_return_to_the_driver_and_cost_the_next_run_little(batch):
    idle_s = 0.3
    bound = Bound(*resnet50(batch), kiln_idle_trim_ms=round(1e3 * idle_s), kiln_tuning=0)
    steady, returns, firsts = median_milliseconds(bound.run), [], []
    for _ in range(3):
        bound.run()
        start, busy, held = time.perf_counter(), cuda.free_bytes(), kiln.statistics(bound.session)[0]["scratch_bytes"]
        while (freed := cuda.free_bytes() - busy) <= 0 and time.perf_counter() < start + 4 * idle_s:
            time.sleep(0.002)
        returns.append(time.perf_counter() - start)
        assert kiln.statistics(bound.session)[0]["scratch_bytes"] == 0
        firsts.append(bound.checked_run())
    print(
        f"\nResNet-50 at batch {batch}: activations {held / MIB:.1f} MiB; {freed / MIB:.0f} MiB returned after at most "
        f"{1e3 * max(returns):.0f} ms; steady run {steady:.2f} ms, first runs after that {np.round(firsts, 2)} ms"
    )
    assert freed >= held and max(returns) <= idle_s
    assert statistics.median(firsts) <= steady + 5


def memory_in_use():
    """The heap's bytes, and the GPU's apart from a constant."""

    class Heap(ctypes.Structure):
        _fields_ = [("counts", ctypes.c_size_t * 10)]

    gc.collect()
    kiln.wait_until_settled()
    kiln.trim()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Heap
    counts = mallinfo2().counts
    return np.array([counts[4] + counts[7], -cuda.free_bytes()])


def classifier(seed=0):
    g = Graph()
    x = g.MatMul(g.input("x", np.float32, ["rows", 16]), random([16, 64], seed=seed, scale=0.3))
    return g.model(g.Softmax(g.MatMul(g.Relu(x), random([64, 8], scale=0.2))))


@linux_only
def test_a_soak_of_16_threads_and_mixed_shapes():
    runs = 16_000 if is_simulated() else 100_000
    session, oracle = kiln_session(classifier(), kiln_precision="strict"), cpu_session(classifier())
    inputs = [random([rows, 16], seed=seed) for rows in (1, 2, 3, 7, 16, 33, 64, 100, 257, 0) for seed in (0, 1)]
    expected = [oracle.run(None, {"x": x})[0] for x in inputs]

    def work(thread, steps):
        for step in range(steps):
            which = (thread + step // 7 * 3 + step % 2) % len(inputs)
            (y,) = session.run(None, {"x": inputs[which]})
            assert y.shape == expected[which].shape and np.abs(y - expected[which]).max(initial=0) < 1e-5

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(work, range(16), [runs // 80] * 16))
        before, start = memory_in_use(), time.perf_counter()
        list(pool.map(work, range(16), [runs // 16] * 16))
        seconds, (host, device) = time.perf_counter() - start, (memory_in_use() - before) / MIB
    print(f"\n{runs} runs in {seconds:.1f} s; host memory {host:+.2f} MiB, device memory {device:+.2f} MiB")
    assert host < 8 and device < 8


def branches_and_sequences(ifs):
    """Ifs on the rows of x, and then the last of them as a sequence has it."""
    return onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 21]>
        g (bool[{ifs}] flags, float[rows, n] y0) => (float[1, n] y) <float one = {{1}}, int64 last = {{-1}}> {{
            {chain_of_ifs(ifs, "y")}  rows = SplitToSequence(y{ifs})  y = SequenceAt(rows, last) }}""")


@linux_only
@pytest.mark.parametrize("ifs", [40, 16, 3])
def test_a_soak_of_ever_new_branches_lengths_and_shapes(ifs):
    """The longest chain runs by regions. The others have a variant for each outcome and length, more than are kept."""
    runs, draw = 150 if is_simulated() else 1000, np.random.default_rng(0)
    options = {"kiln_specialize": "none"} if ifs == 3 else {}  # so that plans count variants
    session, samples, seen = kiln_session(branches_and_sequences(ifs), optimize=False, **options), [], set()
    for _ in range(3):
        for _ in range(runs):
            flags, x = draw.random(ifs) < 0.5, random(draw.integers(1, [20, 500]))
            seen.add((*flags, len(x)))
            expected = functools.reduce(lambda y, flag: -y if flag else y + 1, flags, x[-1:])
            assert_close(session.run(None, {"flags": flags, "y0": x})[0], expected)
        samples.append(memory_in_use())
    host, device = (samples[2] - samples[1]) / MIB
    print(f"\nThe last third of {3 * runs} runs: host memory {host:+.2f} MiB, device memory {device:+.2f} MiB")
    assert host < 4 and device <= 2
    if ifs == 3:
        assert kiln.statistics(session)[0]["plans_compiled"] > 1.5 * len(seen), "evicted variants are made again"


@linux_only
def test_200_rounds_of_sessions(streams):
    rounds, x = 10 if is_simulated() else 200, random([5, 16])

    def one_round(number):
        options = {"user_compute_stream": streams[0]} if number % 2 else {}
        session = kiln_session(classifier(number), kiln_precision="strict", **options)
        (expected,) = cpu_session(classifier(number)).run(None, {"x": x})
        for _ in range(1 + number % 5):  # Some end during background work.
            assert_close(session.run(None, {"x": x})[0], expected)

    for number in range(rounds // 5):
        one_round(number)
    samples = [memory_in_use()]
    for quarter in np.array_split(range(rounds), 4):
        for number in quarter:
            one_round(int(number))
        samples.append(memory_in_use())
    host, device = ((samples[1:] - samples[0]) / MIB).T
    print(f"\n{rounds} rounds; MiB gained after each quarter: host {host.round(2)}, device {device.round(2)}")
    assert host[-1] < 2 and device[-1] <= 0


# This comes last: the driver's tracing stays attached, and keeps records of all that a process makes.
@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 4])
def test_the_drivers_trace_shows_kernels_on_the_apps_streams_alone(streams, count, tmp_path):
    profiler = pytest.importorskip("torch.profiler")
    array, options = aux_options(streams[1 : 1 + count])
    bound = Bound(*convolution_towers(), user_compute_stream=streams[0], **options)
    marker = empty_on_device([2000], np.uint8)
    with profiler.profile(activities=[profiler.ProfilerActivity.CUDA]) as profile:
        # The trace numbers streams in its own way, so each gets a fill whose size names it.
        for number, stream in enumerate(streams[: 1 + count]):
            size = ctypes.c_size_t(1001 + number)
            cuda.call("cuMemsetD8Async", ctypes.c_uint64(marker.data_ptr()), 0, size, ctypes.c_void_p(stream))
            cuda.synchronize(stream)
        for _ in range(3):
            bound.checked_run()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    given = {e["args"]["stream"] for e in events if e.get("cat") == "gpu_memset" and e["args"]["bytes"] > 1000}
    used = [e["args"]["stream"] for e in events if e.get("cat") == "kernel"]
    print(f"\nkernels on the main and {count} auxiliary streams:", [used.count(stream) for stream in sorted(given)])
    assert len(given) == 1 + count and set(used) == given
