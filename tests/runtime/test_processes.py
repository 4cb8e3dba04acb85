"""The cache and the background threads, across processes."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import onnx
import pytest

from support import device, random
from support.examples import affine_model
from support.processes import run_python

SESSION = """
import json
import numpy as np
import onnxruntime_ep_kiln as kiln
from support.compare import assert_close, random
from support.graphs import Graph
from support.sessions import kiln_session

def check(runs=1, **options):
    first, second = random((24, 40), seed=1), random((40, 8), seed=2)
    graph = Graph()
    model = graph.model(graph.MatMul(graph.Relu(graph.MatMul(graph.input("x", np.float32, [None, 24]), first)), second))
    session = kiln_session(model, kiln_precision="strict", **options)
    for seed in range(runs):
        x = random((3, 24), seed=seed)
        assert_close(session.run(None, {"x": x})[0], np.maximum(x @ first, 0) @ second, 1e-4)
    return session
"""
REPORT = SESSION + "session = check(kiln_specialize='eager')\nprint(json.dumps(kiln.statistics(session)[0]))"
# No cache entry fits, so the system interrupts the first one half written.
TINY_FILES = """
import resource, signal, sys
sys.dont_write_bytecode = True
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (40, 40))
"""
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on file sizes")


def statistics_of_a_start(cache):
    process = run_python(REPORT, KILN_CACHE_DIR=cache)
    assert "The cache in" not in process.stderr
    return json.loads(process.stdout.splitlines()[-1])


def test_processes_fill_one_cache_at_once_and_the_next_compiles_nothing(tmp_path):
    cache = tmp_path / "缓存 🔥"
    with ThreadPoolExecutor(2) as pool:
        cold = list(pool.map(statistics_of_a_start, [cache, cache]))
    assert sum(each["kernels_compiled"] for each in cold) > 0
    warm = statistics_of_a_start(cache)
    assert (warm["plan"], warm["kernels_compiled"], warm["problems_tuned"]) == ("tuned", 0, 0)


@posix_only
def test_a_process_that_is_killed_while_writing_leaves_a_usable_cache(tmp_path):
    code = SESSION + TINY_FILES + "signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\ncheck()"
    environment = {"PYTHONPATH": os.pathsep.join(sys.path), "KILN_CACHE_DIR": str(tmp_path), "CUDA_CACHE_DISABLE": "1"}
    killed = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, capture_output=True, check=False
    )
    assert killed.returncode == -signal.SIGXFSZ
    assert {path.suffix for path in tmp_path.iterdir()} == {".tmp"}
    assert statistics_of_a_start(tmp_path)["kernels_compiled"] > 0


@posix_only
def test_a_full_disk_costs_one_warning_and_leaves_nothing_behind(tmp_path):
    process = run_python(SESSION + TINY_FILES + "check()", KILN_CACHE_DIR=tmp_path)
    assert process.stderr.count("cannot be written") == 1
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("ending", ["del session", "ctypes.pythonapi.Py_IncRef(ctypes.py_object(session))"])
def test_a_process_ends_cleanly_during_background_work(ending):
    code = "import ctypes\nsession = check(4, kiln_cache=0)\nassert not kiln.statistics(session)[0]['settled']\n"
    run_python(SESSION + code + ending, timeout=60)


def test_static_objects_of_the_host_may_release_a_session(linux, tmp_path):
    """They are destroyed after any that Kiln makes. The C library overwrites all memory that is freed."""
    onnx.save(affine_model(), tmp_path / "model.onnx")
    random([3, 8]).tofile(tmp_path / "x")
    start = [("load=", linux.onnxruntime), "start", ("open-on-cpu=", tmp_path / "model.onnx")]
    start += [("input=x:1:3x8:", tmp_path / "x"), ("run=", tmp_path)]
    at_exit = ["at-exit=release"]
    steps = [("register=", linux.plugin), ("open=", tmp_path / "model.onnx"), ("run=", tmp_path)]
    if device.is_simulated():  # only that driver can count what is left
        at_exit.append("at-exit=contexts")
        steps.append(("load=", linux.simulator))
    tunables = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0:glibc.malloc.perturb=165"
    ended = linux.run("ort_host", *start, *at_exit, *steps, GLIBC_TUNABLES=tunables)
    assert ended.stdout == ("contexts: 0\n" if device.is_simulated() else "")
