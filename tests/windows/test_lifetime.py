"""Threads and processes end differently on Windows: MinGW emulates thread-local storage, and exit kills threads."""

import onnx
import pytest

from support import assert_close, cpu_session, random
from support.engines import small_net
from support.systems import feeding, written

X = random([2, 3, 8, 8])


@pytest.fixture
def running(tmp_path):
    """Steps that leave Kiln compiling in the background."""
    onnx.save(small_net(), tmp_path / "m.onnx")
    options = ["option=kiln_precision=strict", "option=kiln_cache=0"]
    return [*options, ("open=", tmp_path / "m.onnx"), *feeding(tmp_path, {"x": X}), *[("run=", tmp_path)] * 3]


def test_threads_that_have_run_a_model_may_end(wine, running, tmp_path):
    wine.host(*running, *[("run-on-new-thread=", tmp_path / "last")] * 20, "close", "unregister")
    (expected,) = cpu_session(small_net()).run(None, {"x": X})
    assert_close(written(tmp_path / "last" / "y", expected), expected)


def test_a_process_may_end_with_a_session_and_background_work_alive(wine, running):
    wine.host(*running)


def test_a_dll_may_release_its_session_when_the_process_ends(wine, running, tmp_path):
    """As a static object in a game's plugin does. By then Kiln's threads are dead, and its DLL is detached."""
    source = """
        #include <stdio.h>
        static void (*release)(void);
        void keep(void (*function)(void)) { release = function; }
        __attribute__((destructor)) static void end(void) { release(); puts("released"); fflush(stdout); }"""
    keeper = ("load=", wine.compile_library(tmp_path / "keeper.dll", source))
    start = [("load=", wine.onnxruntime), "start", keeper, "hand-over=keep", ("register=", wine.plugin)]
    assert wine.run("ort_host", *start, *running).stdout == "released\n"
