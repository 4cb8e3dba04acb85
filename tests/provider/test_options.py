"""Options take effect through ONNX Runtime. Run this file to bring docs/options.md up to date."""

import json
import re
from pathlib import Path

import numpy as np
import onnxruntime as ort
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, assert_close, check, kiln_session, random
from support.examples import affine, affine_model, ort_release, run_options

PAGE = Path(__file__).parents[2] / "docs" / "options.md"

# As an app written for NVIDIA's TensorRT RTX provider would pass them.
NVIDIA_OPTIONS = {
    "device_id": "0",
    "has_user_compute_stream": "False",
    "user_compute_stream": "0",
    "user_aux_stream_array": "0",
    "nv_length_aux_stream_array": "0",
    "nv_max_workspace_size": "1073741824",
    "nv_max_shared_mem_size": "49152",
    "nv_dump_subgraphs": "0",
    "nv_detailed_build_log": "false",
    "nv_profile_min_shapes": "x:1x8",
    "nv_profile_opt_shapes": "x:2x8",
    "nv_profile_max_shapes": "x:2x8",
    "nv_multi_profile_enable": "1",
    "enable_cuda_graph": "True",
    "nv_use_external_data_initializer": "1",
    "nv_runtime_cache_path": "",
    "nv_weight_streaming_budget": "-1",
    "nv_op_types_to_exclude": "NonZero,TopK",
    "nv_enable_profiling": "0",
    "nv_profiling_output_file": "",
    "nv_use_sync_gpu_allocator": "1",
    "nv_persistent_context_memory": "1",
    "nv_multi_rotary_cache_concat_offset": "4096",
    "multi_rotary_cache_concat_offset": "4096",
    "nv_weight_stripped_engine_enable_experimental": "0",
    "nv_target_sm": "",
    "ep.context_enable": "0",
    "ep.context_embed_mode": "0",
}


def current_page():
    tables = kiln._plugin.library().kiln_options_reference().decode()
    generated = re.compile(r"(<!-- generated[^\n]*-->\n\n).*(\n<!-- end -->)", re.DOTALL)
    page, count = generated.subn(lambda match: match[1] + tables + match[2], PAGE.read_text())
    assert count == 1
    return page


def test_the_options_page_is_current():
    assert PAGE.read_text() == current_page(), (
        "run: PYTHONPATH=build/python:tests python tests/provider/test_options.py"
    )


def test_all_of_nvidias_options_are_accepted_and_profiles_limit_nothing():
    session, x = kiln_session(affine_model(), **NVIDIA_OPTIONS), random([40_000, 8])
    options = run_options({"nv_profile_index": "0", "cuda_graph_annotation_id": "1", "gpu_graph_id": "-1"})
    assert_close(session.run(None, {"x": x}, options)[0], affine(x))


@pytest.mark.parametrize(
    ("key", "value", "accepted"),
    [
        ("kiln_fusion", "perhaps", "0 or 1"),
        ("kiln_specialise", "lazy", "kiln_specialize"),
        ("nv_max_shared_mem_size", "-5", "bytes"),
        ("nv_weight_streaming_budget", "150%", "percentage"),
        pytest.param("nv_target_sm", "sm121", "newer", marks=pytest.mark.simulator),
    ],
)
def test_a_bad_option_is_named_with_what_it_accepts(key, value, accepted):
    with pytest.raises(Exception, match=f"{key}.*{accepted}"):
        kiln_session(affine_model(), **{key: value})


def test_an_ignored_option_warns(capfd):
    kiln_session(affine_model(), nv_profile_opt_shapes="x=3")
    assert "it is ignored" in capfd.readouterr().err


@pytest.mark.needs_sm(80)
def test_strict_precision_keeps_the_bits_that_tf32_drops():
    g = Graph()
    model = g.model(g.MatMul(g.input("x", np.float32, [64, 64]), np.eye(64, dtype=np.float32)))
    x = np.full([64, 64], 1 + 2**-20, np.float32)
    assert_close(kiln_session(model, kiln_precision="strict").run(None, {"x": x})[0], x, 0)
    assert_close(kiln_session(model).run(None, {"x": x})[0], np.ones_like(x), 0)


def test_the_dump_has_graphs_and_ptx_for_the_chosen_target(tmp_path):
    check(affine_model(), {"x": random([2, 8])}, kiln_dump_dir=tmp_path / "dump", nv_target_sm="7.5", kiln_cache=False)
    files = [file for file in (tmp_path / "dump").rglob("*") if file.is_file()]
    kernels = [file.read_text() for file in files if file.suffix == ".ptx"]
    assert kernels and all(".target sm_75" in kernel for kernel in kernels)
    assert len(files) > len(kernels)


def test_the_trace_names_the_nodes_and_fusion_can_be_turned_off(tmp_path):
    g = Graph()
    model = g.model(g.Exp(g.Neg(g.input("x", np.float32, ["n"]), name="negation"), name="growth"))
    counts = []
    for fusion in (True, False):
        file = tmp_path / f"{fusion}.json"
        check(model, {"x": random([5])}, kiln_fusion=fusion, nv_enable_profiling=1, nv_profiling_output_file=file)
        trace = json.loads(file.read_text())
        events = [event for event in (trace["traceEvents"] if isinstance(trace, dict) else trace) if event["ph"] == "X"]
        assert "negation" in str(events) and "growth" in str(events)
        counts.append(len(events))
    assert counts[0] < counts[1]


@pytest.mark.skipif(ort_release() < (1, 25), reason="ONNX Runtime 1.24 takes no events from a plugin")
def test_kernels_reach_onnx_runtimes_profile(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = kiln.create_session(affine_model().SerializeToString(), session_options=options)
    for _ in range(2):
        session.run(None, {"x": random([2, 8])})
    events = json.loads(Path(session.end_profiling()).read_text())
    kernels = [event for event in events if event["cat"] == "Kernel"]
    runs = [event for event in events if event["name"] == "model_run"]
    assert len(kernels) == len(runs) == 2
    for kernel, run in zip(kernels, runs):
        assert "Mul" in kernel["args"]["nodes"]
        assert kernel["ts"] + kernel["dur"] <= run["ts"] + run["dur"] + 2 and kernel["ts"] + kernel["dur"] >= run["ts"]


def test_a_repeated_shape_is_specialised_unless_results_must_repeat():
    x = random([4, 8])
    options = ort.SessionOptions()
    options.use_deterministic_compute = True
    lazy = kiln_session(affine_model(), kiln_cache=False)
    deterministic = kiln.create_session(affine_model().SerializeToString(), {"kiln_cache": False}, options)
    plans = []
    for session in (lazy, deterministic):
        session.run(None, {"x": x})
        first = kiln.statistics(session)[0]["plan"]
        for _ in range(3):
            for _ in range(10):
                assert_close(session.run(None, {"x": x})[0], affine(x))
            assert kiln.wait_until_settled(session, timeout=120)
        plans.append((first, kiln.statistics(session)[0]["plan"]))
    assert plans[0][0] == "generic" != plans[0][1]
    assert plans[1][0] == plans[1][1]


def test_statistics_are_found_by_any_tag():
    tag = 'say "hi" \\ 世界'
    session = kiln_session(affine_model(), kiln_tag=tag)
    assert [entry["tag"] for entry in kiln.statistics(tag)] == [tag]
    del session
    assert kiln.statistics(tag) == []


if __name__ == "__main__":
    PAGE.write_text(current_page())
