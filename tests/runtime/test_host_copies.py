"""Copies of host arrays that travel while their own run's kernels work."""

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, cuda, empty_on_device, from_device, kiln_session, random, to_device
from support.compare import assert_outputs_close
from support.engines import build, context_of

WIDTH, ROWS, LAYERS = 32, 2200, 20
WEIGHTS = random([WIDTH, WIDTH], seed=1, scale=0.2)
RUNS_TO_SETTLE = 8
TOLERANCE = 1e-4


def staggered_model():
    """Layers of a small tensor, with a large output after a third of them and a large input after two thirds."""
    g = Graph()

    def layers(x):
        for _ in range(LAYERS):
            x = g.Sin(g.MatMul(x, WEIGHTS))
        return x

    first = layers(g.input("x", np.float32, [4, WIDTH]))
    early = g.Tile(first, np.int64([ROWS // 4, 1]), outputs=["early"])
    second = g.ReduceMax(layers(g.Cos(g.ReduceMax(early, np.int64([0])))), np.int64([0]))
    late = g.Add(g.input("late", np.float32, ["rows", WIDTH]), second)
    last = g.Neg(layers(g.ReduceMax(late, np.int64([0]))), outputs=["last"])
    return g.model((early, np.float32, [ROWS, WIDTH]), (last, np.float32, [1, WIDTH]))


def staggered(x, late):
    def layers(x):
        for _ in range(LAYERS):
            x = np.sin(x @ WEIGHTS.astype(np.float64))
        return x

    first = layers(x)
    second = layers(np.cos(first.max(0, keepdims=True)))
    return np.tile(first, [ROWS // 4, 1]), -layers((late + second).max(0, keepdims=True))


def feeds_of(seed, rows=ROWS):
    return {"x": random([4, WIDTH], seed=seed), "late": random([rows, WIDTH], seed=seed)}


@pytest.fixture
def make_context(request):
    def make(**options):
        context = context_of(build(staggered_model()), kiln_specialize="none", kiln_tag=request.node.name, **options)
        return context, lambda: kiln.statistics(request.node.name)[0]["graph_launches"]

    return make


def graphs_in_a_settled_run(context, graph_launches, rows=ROWS):
    for seed in range(RUNS_TO_SETTLE):
        feeds, before = feeds_of(seed, rows), graph_launches()
        assert_outputs_close(list(context.run(feeds).values()), staggered(**feeds), TOLERANCE)
    return graph_launches() - before


def test_a_stage_is_cut_at_an_early_output_and_at_a_late_input_while_that_is_large(make_context):
    made = make_context()
    assert [graphs_in_a_settled_run(*made, rows) for rows in (ROWS, 5, 3 * ROWS)] == [3, 2, 3]


def test_without_a_second_stream_a_stage_stays_whole(make_context):
    assert graphs_in_a_settled_run(*make_context(nv_length_aux_stream_array=0)) == 1


def test_copies_overlap_beside_branches_and_streamed_weights(make_context):
    assert graphs_in_a_settled_run(*make_context(nv_length_aux_stream_array=2, nv_weight_streaming_budget=1)) > 1


def test_a_late_input_does_not_overtake_the_run_before(make_context, streams):
    """With their outputs on the GPU, the runs are not waited for."""
    context, graph_launches = make_context()
    assert context.set_input_shape("late", [ROWS, WIDTH])
    early = empty_on_device([ROWS, WIDTH], np.float32)
    runs = [(feeds_of(seed), empty_on_device([1, WIDTH], np.float32)) for seed in range(RUNS_TO_SETTLE + 2)]
    for feeds, last in runs:
        for name, address in {**feeds, "early": early.data_ptr(), "last": last.data_ptr()}.items():
            assert context.set_tensor_address(name, address)
        assert context.execute_async_v3(streams[0])
    assert context.synchronize(streams[0])
    assert graph_launches() > len(runs)
    for feeds, last in runs:
        assert_close(from_device(last), staggered(**feeds)[1], TOLERANCE)


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuStreamWaitEvent"])
def test_a_context_works_after_a_failed_overlapping_copy(make_context, name):
    context, graph_launches = make_context()
    for nth in (1, 2):
        assert graphs_in_a_settled_run(context, graph_launches) == 3
        with cuda.failing(name, cuda.OUT_OF_MEMORY, nth), pytest.raises(Exception, match="memory"):
            context.run(feeds_of(0))
    assert graphs_in_a_settled_run(context, graph_launches) == 3


@pytest.fixture
def session():
    return kiln_session(staggered_model(), kiln_specialize="none", kiln_precision="strict")


def graphs_in_settled_runs_of(session, run):
    for seed in range(RUNS_TO_SETTLE + 1):
        feeds, before = feeds_of(seed), kiln.statistics(session)[0]["graph_launches"]
        assert_outputs_close(run(feeds), staggered(**feeds), TOLERANCE)
    return kiln.statistics(session)[0]["graph_launches"] - before


def test_a_session_is_cut_only_at_an_output_that_goes_to_the_host(session):
    def with_bound_output(feeds):
        binding, early = session.io_binding(), to_device(np.zeros([ROWS, WIDTH], np.float32))
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_ortvalue_output("early", early)
        binding.bind_output("last")
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()

    assert graphs_in_settled_runs_of(session, lambda feeds: session.run(None, feeds)) == 2
    assert graphs_in_settled_runs_of(session, with_bound_output) == 1


@pytest.mark.simulator
def test_a_session_s_early_output_waits_only_for_its_own_kernels(session):
    def waits_for(outputs):
        graphs_in_settled_runs_of(session, lambda feeds: session.run(None, feeds))
        cuda.reset_counts()
        session.run(outputs, feeds_of(0))
        return cuda.calls("cuStreamWaitEvent")

    assert waits_for(["early", "last"]) == waits_for(["last"]) + 1


@pytest.mark.simulator
@pytest.mark.parametrize("name", ["cuMemcpyDtoHAsync", "cuStreamWaitEvent", "cuEventRecord"])
def test_a_session_works_after_a_failed_overlapping_copy(session, name):
    assert graphs_in_settled_runs_of(session, lambda feeds: session.run(None, feeds)) == 2
    with cuda.failing(name, cuda.OUT_OF_MEMORY), pytest.raises(Exception, match="memory"):
        session.run(None, feeds_of(0))
    assert graphs_in_settled_runs_of(session, lambda feeds: session.run(None, feeds)) == 2
