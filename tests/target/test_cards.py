"""Planning for a named card, and for the processors of a green context."""

import json
import math
import re

import numpy as np
import onnx
import pytest

import onnxruntime_ep_kiln as kiln
from support import Graph, kiln_session, random, run_python
from support.engines import NO_GPU, built_file, run_program
from support.plans import check_plan, explain, steps

# The oldest GPU that runs each card's instructions.
CARDS = {"rtx2060": 75, "rtx3060": 86, "rtx4060-laptop": 89, "rtx4070": 89, "rtx4090": 89, "rtx5070": 90, "rtx5090": 90}


def layer(rows=96, width=128):
    g = Graph()
    x = g.input("x", np.float16, [rows, width])
    return g.model(g.Relu(g.MatMul(x, random([width, width], np.float16, scale=0.1))))


@pytest.mark.parametrize("card", [pytest.param(card, marks=pytest.mark.needs_sm(sm)) for card, sm in CARDS.items()])
def test_a_session_runs_the_plan_that_explain_shows(tmp_path, card):
    check_plan(tmp_path, layer(), {"x": random([96, 128], np.float16)}, kiln_card=card)
    assert [tactic for _, tactic in steps(tmp_path)] == [step["tactic"] for step in explain(layer(), kiln_card=card)]


@pytest.mark.needs_sm(86)
def test_a_named_card_is_not_tuned():
    def problems_tuned(**options):
        session = kiln_session(layer(), kiln_specialize="eager", kiln_cache=0, **options)
        session.run(None, {"x": random([96, 128], np.float16)})
        return kiln.statistics(session)[0]["problems_tuned"]

    assert problems_tuned(kiln_card="RTX 3060") == 0 < problems_tuned()


def test_an_unknown_card_is_refused_with_the_known_ones():
    with pytest.raises(Exception, match=r"rtx9000.*rtx2060, rtx3060"):
        kiln_session(layer(), kiln_card="rtx9000")


@pytest.mark.simulator
def test_a_gpu_that_lacks_the_cards_instructions_says_so(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    arguments = (built_file("kiln"), f"--onnx={tmp_path / 'm.onnx'}", "--card=rtx4070")
    assert "lacks that card's instructions" in run_program(*arguments, expect=1, KILN_SIMULATE="sm_86").stderr


def test_explain_projects_a_time_without_a_gpu(tmp_path):
    onnx.save(layer(8192, 1024), tmp_path / "m.onnx")

    def shown(*arguments):
        return run_program(built_file("kiln"), "explain", tmp_path / "m.onnx", *arguments, **NO_GPU).stdout

    assert "on rtx3060, by the cost model and not measured; bound by tensor cores 100%" in shown("--card=rtx3060")
    (step,) = json.loads(shown("--card=rtx3060", "--option=kiln_precision=tf32", "--format=json"))["partitions"][0][
        "steps"
    ]
    at_rated_speed = 2 * 8192 * 1024 * 1024 / 25.5e6
    assert at_rated_speed < step["projected_us"] < 1.25 * at_rated_speed


@pytest.mark.parametrize(("card", "gigabytes_per_second"), [("rtx3060", 360), ("rtx5070", 672)])
def test_a_large_pointwise_kernel_is_bound_by_dram(card, gigabytes_per_second):
    g = Graph()
    (step,) = explain(g.model(g.Relu(g.input("x", np.float16, [1 << 28]))), kiln_card=card)
    at_rated_speed = (4 << 28) / gigabytes_per_second / 1000
    assert step["limit"] == "DRAM" and at_rated_speed < step["projected_us"] < 1.4 * at_rated_speed


@pytest.mark.parametrize("card", ["rtx3060", "rtx4070", "rtx5070"])
@pytest.mark.parametrize("shape", [[4, 8, 1000, 64], [1, 12, 197, 64], [1, 20, 1500, 64]])
def test_attention_shares_keys_among_many_queries(card, shape):
    g = Graph()
    query, key, value = (g.input(name, np.float16, shape) for name in "qkv")
    model = g.model(g.MatMul(g.Softmax(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2]))), value))
    (step,) = explain(model, kiln_card=card)
    assert "queries=16 " not in step["tactic"]


def test_geforce_multiplies_int8_four_times_as_fast_as_fp16():
    g = Graph()
    codes = g.MatMulInteger(g.input("x", np.int8, [4096, 4096]), random([4096, 4096], np.int8))
    integers, halves = (
        explain(model, kiln_card="rtx4070", kiln_precision="tf32")[-1] for model in (g.model(codes), layer(4096, 4096))
    )
    assert 2.8 < halves["projected_us"] / integers["projected_us"] <= 4


@pytest.mark.simulator
def test_a_context_with_fewer_processors_gets_a_plan_for_those(tmp_path):
    onnx.save(layer(512, 256), tmp_path / "m.onnx")
    program = f"""
import numpy as np
from support import cuda, kiln_session
from support.plans import steps
with cuda.own_context():
    options = dict(kiln_specialize="eager", kiln_tuning=0, kiln_dump_dir={str(tmp_path)!r})
    session = kiln_session({str(tmp_path / "m.onnx")!r}, **options)
    session.run(None, {{"x": np.ones([512, 256], np.float16)}})
    del session
print(steps({str(tmp_path)!r}))
"""
    whole, small_gpu, green = (
        run_python(program, **setting).stdout
        for setting in ({}, {"KILN_SIM_SM_COUNT": "4"}, {"KILN_SIM_CONTEXT_SM_COUNT": "4"})
    )
    assert green != whole and green.split("tile=")[1].split()[0] == small_gpu.split("tile=")[1].split()[0]


def half_layer(op_type, inputs, weight=None, **attributes):
    g = Graph(23)
    operands = [g.input(f"x{number}", np.float16, shape) for number, shape in enumerate(inputs)]
    return g.model(g.node(op_type, *operands, *([np.ones(weight, np.float16)] if weight else []), **attributes))


@pytest.mark.parametrize("card", ["rtx3060", "rtx4060-laptop", "rtx5070"])
def test_the_limit_of_a_graphics_context_costs_little(card):
    layers = [
        half_layer("MatMul", [[128, 768]], [768, 3072]),
        half_layer("MatMul", [[4096, 768]], [768, 2304]),
        half_layer("Conv", [[32, 256, 14, 14]], [256, 256, 3, 3], pads=[1] * 4),
        half_layer("Conv", [[1, 64, 512, 512]], [64, 64, 3, 3], pads=[1] * 4),
        half_layer("Attention", [[8, 12, 512, 64]] * 3),
        half_layer("Attention", [[1, 24, 4096, 128]] * 3),
    ]
    ratios = []
    for model in layers:
        free, limited = (explain(model, kiln_card=card, nv_max_shared_mem_size=limit) for limit in (0, "48K"))
        assert max(step["shared_bytes"] for step in limited) <= 47 << 10
        ratios.append(sum(step["projected_us"] for step in limited) / sum(step["projected_us"] for step in free))
    assert np.exp(np.log(ratios).mean()) < 1.08, ratios


@pytest.mark.parametrize(("depth", "is_smaller"), [(64, True), (16384, False)])
def test_only_short_products_of_a_generic_plan_take_smaller_tiles_for_shorter_code(depth, is_smaller):
    g = Graph()
    model = g.model(g.Tanh(g.MatMul(g.input("x", np.float16, [65536, depth]), random([depth, 192], np.float16))))

    def area(mode):
        (step,) = explain(model, kiln_card="h200", kiln_specialize=mode)
        return math.prod(map(int, re.search(r"tile=(\d+)x(\d+)", step["tactic"]).groups()))

    assert (area("none") < area("eager")) == is_smaller
