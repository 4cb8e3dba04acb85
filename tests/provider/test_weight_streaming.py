"""Models whose weights are partly in host memory."""

import json

import numpy as np
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, check, cpu_session, kiln_session, random

WIDTH, LAYERS, TOKENS = 64, 6, 1024
LAYER_BYTES, TABLE_BYTES = 4 * WIDTH * WIDTH, 4 * TOKENS * WIDTH
FEEDS = [{"ids": random([count], np.int64, low=0, high=TOKENS)} for count in (1, 5, 1)]


def model(with_read_back=False):
    g = Graph()
    x = g.Gather(random([TOKENS, WIDTH]), g.input("ids", np.int64, ["n"]))
    for layer in range(LAYERS):
        x = g.Tanh(g.MatMul(x, random([WIDTH, WIDTH], seed=layer, scale=0.125)))
        if with_read_back and layer == 2:
            x = g.Compress(g.Concat(x, g.Neg(x), axis=0), g.Greater(g.Concat("ids", "ids", axis=0), 100), axis=0)
    return g.model(x)


def weights(session):
    (statistics,) = kiln.statistics(session)
    return statistics["weight_bytes"], statistics["streamed_weight_bytes"]


@pytest.mark.parametrize(
    ("budget", "layers_kept", "table_kept"),
    [("0", 6, 1), ("-1", 6, 1), ("100%", 6, 1), ("1", 0, 0), ("0%", 0, 0), (" 12.5 % ", 2, 0), ("48K", 3, 0)],
)
def test_the_budget_is_read_as_nvidias_provider_reads_it(budget, layers_kept, table_kept):
    session = check(model(), *FEEDS, nv_weight_streaming_budget=budget, kiln_specialize="none")
    resident = layers_kept * LAYER_BYTES + table_kept * TABLE_BYTES
    assert weights(session) == (resident, LAYERS * LAYER_BYTES + TABLE_BYTES - resident)
    assert kiln.statistics(session)[0]["scratch_bytes"] < 3 * LAYER_BYTES, "the table is read where it is"


def test_the_budget_changes_in_a_live_session(target_sm):
    session = kiln_session(model(), kiln_precision="strict", nv_target_sm=target_sm, kiln_specialize="none")
    (expected,) = cpu_session(model()).run(None, FEEDS[1])
    for budget, layers_kept in [("32K", 2), ("1", 0), ("64K", 4)]:
        session.set_ep_dynamic_options({"nv_weight_streaming_budget": budget})
        assert_close(session.run(None, FEEDS[1])[0], expected)
        assert weights(session)[0] == layers_kept * LAYER_BYTES
    session.set_ep_dynamic_options({"nv_weight_streaming_budget": "0"})
    assert_close(session.run(None, FEEDS[1])[0], expected)
    assert weights(session) == (LAYERS * LAYER_BYTES + TABLE_BYTES, 0)


def test_streaming_spans_the_stages_of_a_run_and_survives_a_bad_index():
    session = check(model(with_read_back=True), *FEEDS, nv_weight_streaming_budget=1)
    with pytest.raises(Exception, match="out of range"):
        session.run(None, {"ids": np.int64([TOKENS])})
    assert_close(session.run(None, FEEDS[1])[0], cpu_session(model(True)).run(None, FEEDS[1])[0])


def test_a_profiled_run_is_right(tmp_path):
    trace = tmp_path / "trace.json"
    check(model(), *FEEDS, nv_weight_streaming_budget=1, nv_enable_profiling=1, nv_profiling_output_file=trace)
    assert len(json.loads(trace.read_text())) > 0


@pytest.mark.needs_sm(90)
def test_tensor_copies_read_the_staged_weights():
    g = Graph()
    x = g.input("x", np.float16, [128, 128])
    for layer in range(4):
        x = g.MatMul(x, np.roll(np.eye(128, dtype=np.float16), layer + 1, axis=1))
    feeds = [{"x": random([128, 128], np.float16, seed=seed)} for seed in range(2)]
    options = {"kiln_specialize": "eager", "kiln_tuning": 0, "kiln_tactic_filter": "wgmma"}
    check(g.model(x), *feeds, reference=lambda x: np.roll(x, 10, axis=1), nv_weight_streaming_budget=1, **options)
