import pytest

from bench.counters import Counted, read_counts
from bench.geforce import CARDS, Card, Work, project, tensor_costs
from bench.jobs import JobError
from bench.measure import Launch
from bench.projection import Timed, work_of

PRINTED = """==PROF== Connected to process 7
"ID","Process ID","Kernel Name","Block Size","Grid Size","Section Name","Metric Name","Metric Unit","Metric Value"
"0","7","matmul","(128, 1, 1)","(48, 2, 1)","M","dram__bytes.sum","byte","1,024"
"0","7","matmul","(128, 1, 1)","(48, 2, 1)","M","sm__inst_executed_pipe_tensor_op_hmma.sum","inst","2,500"
"0","7","matmul","(128, 1, 1)","(48, 2, 1)","M","sm__inst_executed_pipe_tensor_op_hmma_type_hfma2.sum","inst","500"
"0","7","matmul","(128, 1, 1)","(48, 2, 1)","M","profiler__replayer_passes","pass","1"
"1","7","rows","(256, 1, 1)","(9, 1, 1)","M","dram__bytes.sum","byte","64"
"1","7","rows","(256, 1, 1)","(9, 1, 1)","M","sm__inst_executed_pipe_tensor_op_hmma.sum","inst","72"
"1","7","rows","(256, 1, 1)","(9, 1, 1)","M","sm__inst_executed_pipe_tensor_op_hmma_type_hfma2.sum","inst","72"
"1","7","rows","(256, 1, 1)","(9, 1, 1)","M","profiler__replayer_passes","pass","1"
"""


def plan_with(costs, kernel="matmul", tactic="mma"):
    launches = [Launch(kernel, 3, {"grid": "48x2x1", "tactic": tactic}), Launch("rows", 1, {"grid": "9x1x1"})]
    return Timed({}, launches, [], costs, processors=32, hertz=2e9, l2_error=0.0)


@pytest.mark.parametrize(
    ("form", "cost"),
    [
        ("m16n8k16.row.col.f32.f16.f16.f32", ("hmma", 8)),
        ("m16n8k8.row.col.f32.f16.f16.f32", ("hmma", 4)),
        ("m16n8k16.row.col.f16.f16.f16.f16", ("hmma", 4)),
        ("m16n8k8.row.col.f32.tf32.tf32.f32", ("hmma", 8)),
        ("m16n8k32.row.col.s32.u8.s8.s32", ("imma", 4)),
    ],
)
def test_an_instruction_is_charged_by_its_type_and_shape(form, cost):
    assert tensor_costs(f"ldmatrix.sync.aligned.x4 {{%r0}};\n  mma.sync.aligned.{form} {{%f0}}, {{%r0}};") == {cost}


@pytest.mark.parametrize(
    "instruction", ["mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32", "wgmma.mma_async.sync.aligned.m64n8k16.f32"]
)
def test_an_instruction_without_a_rate_is_not_free(instruction):
    with pytest.raises(ValueError, match="no GeForce rate"):
        tensor_costs(f"{instruction} {{%f0}};")


@pytest.mark.parametrize(("card", "peak"), [("rtx3060", 25.5e12), ("rtx5070", 62e12)])
def test_tensor_time_agrees_with_the_cards_peak(card, peak):
    seconds = project([Work(tensor_cycles=8 * peak / 4096, dram_bytes=0, measured_cycles=0)], CARDS[card])
    assert seconds["tensor"] == pytest.approx(1, rel=0.01)


def test_each_launch_takes_the_longest_of_its_three_times():
    launches = [Work(60, 200, 20), Work(20, 500, 80), Work(0, 100, 140), Work(40, 0, 0)]
    assert project(launches, Card(processors=2, hertz=10, bytes_a_second=100)) == {
        "tensor": 5,
        "DRAM": 5,
        "measured": 7,
    }


def test_counters_and_times_are_joined_by_launch():
    work = work_of(plan_with({"matmul": {("hmma", 8)}}), read_counts(PRINTED))
    assert work == [pytest.approx((16000, 1024, 192000)), pytest.approx((0, 64, 64000))]


@pytest.mark.parametrize(
    ("kernel", "tactic", "cycles"),
    [("matmul", "mma", 8), ("matmul", "mma promoted", 4), ("matmul", "mma sums=fp16", 4), ("attention", "promoted", 6)],
)
def test_the_tactic_tells_the_rate_among_kernels_of_one_name(kernel, tactic, cycles):
    plan = plan_with({kernel: {("hmma", 8), ("hmma", 4)}}, kernel, tactic)
    assert work_of(plan, read_counts(PRINTED.replace("matmul", kernel)))[0].tensor_cycles == 2000 * cycles


@pytest.mark.parametrize("last", [[], [Counted("rows", "8x1x1", {})], [Counted("pointwise", "9x1x1", {})]])
def test_counters_of_another_plan_are_refused(last):
    with pytest.raises(JobError, match="launch 1 is"):
        work_of(plan_with({"matmul": {("hmma", 8)}}), read_counts(PRINTED)[:1] + last)


def test_tensor_instructions_of_no_known_type_are_refused():
    with pytest.raises(JobError, match="its PTX does not show"):
        work_of(plan_with({}), read_counts(PRINTED))


def test_counters_that_took_a_replay_are_refused():
    with pytest.raises(JobError, match="replay matmul"):
        read_counts(PRINTED.replace('"pass","1"', '"pass","2"'))
