"""Random graphs against the CPU provider. KILN_FUZZ_SEEDS=1000-2000, or one number, chooses other seeds."""

import os
import pickle
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from cases import random_case, shrink
from drafting import RUNS


def seeds():
    if chosen := os.environ.get("KILN_FUZZ_SEEDS"):
        ends = [int(end) for end in chosen.split("-")]
        return range(ends[0], ends[-1] + 1)
    return [pytest.param(seed, marks=[pytest.mark.full] if seed >= 70 else []) for seed in range(2000)]


def fault_in_a_new_process(case):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer).failure() or '', end='')"
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(
        [sys.executable, "-c", program], input=pickle.dumps(case), capture_output=True, env=environment, check=True
    )
    return RuntimeError((done.stderr + done.stdout).decode()) if done.stdout else None


@pytest.mark.parametrize("seed", seeds())
def test_random_graph(seed, tmp_path, capfd):
    def failure_of(case):
        # Kiln only warns of a faster plan or tactic that is broken, and carries on without it.
        failure = case.failure()
        warning = re.search(r"\[W:[^]]*Kiln\] (.*)", capfd.readouterr().err, re.DOTALL)
        return failure or (warning and RuntimeWarning(warning[1]))

    case = random_case(seed)
    if failure := failure_of(case):
        # A kernel's fault spoils the CUDA context for the rest of the process.
        is_fatal = re.search("CUDA_ERROR_(ILLEGAL|MISALIGNED|LAUNCH|ASSERT)", str(failure))
        case, failure = shrink(
            case, *((RuntimeError(failure), fault_in_a_new_process) if is_fatal else (failure, failure_of))
        )
        onnx.save(case.model(case.is_half), tmp_path / "model.onnx")
        for run in range(RUNS):
            np.savez(tmp_path / f"feeds{run}.npz", **case.feeds(run, case.is_half))
        report = f"Seed {seed}: {str(failure)[:1000]}\nShrunk, and saved in {tmp_path}:\n{case.describe()}"
        if is_fatal:
            pytest.exit(report, returncode=pytest.ExitCode.TESTS_FAILED)
        pytest.fail(report, pytrace=False)


def test_a_seed_always_gives_the_same_case():
    assert random_case(7).model(False) == random_case(7).model(False)


def test_shrinking_finds_the_node_at_fault():
    def planted(case):
        return AssertionError() if any(node.op_type == "Transpose" for node in case.nodes) else None

    case = next(case for case in map(random_case, range(200)) if len(case.nodes) > 15 and planted(case))
    small, _ = shrink(case, planted(case), planted)
    assert [node.op_type for node in small.nodes] == ["Transpose"]


def test_a_wrong_element_is_noticed(monkeypatch):
    import cases

    class Spoiled:
        def __init__(self, model, **_):
            self.session = cases.cpu_session(model)

        def __getattr__(self, name):
            return getattr(self.session, name)

        def run(self, names, feeds):
            first, *others = self.session.run(names, feeds)
            first.flat[first.size // 2] += 0.1 * np.abs(first).max()
            return [first, *others]

    monkeypatch.setattr(cases, "kiln_session", Spoiled)
    case = next(case for case in map(random_case, range(99)) if not case.is_half)
    assert isinstance(case.failure(), AssertionError)
