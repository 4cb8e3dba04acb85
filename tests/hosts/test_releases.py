"""The oldest and the newest release of ONNX Runtime, from Python and from C++. test_package.py has C#."""

import sys
from pathlib import Path

import pytest

from support import run_python
from support.engines import built_file, run_program
from support.installs import RELEASES, onnxruntime_release

pytestmark = [pytest.mark.full, pytest.mark.parametrize("requirement", RELEASES)]
TESTS = Path(__file__).parents[1]
SUITES = ["hosts/test_python.py", "hosts/test_routing.py", "hosts/test_tensors.py", "provider"]


def test_python(requirement):
    release = onnxruntime_release(requirement)
    found = run_python("import onnxruntime; print(onnxruntime.__file__)", PYTHONPATH=release.python_path).stdout
    assert Path(found.strip()).is_relative_to(release.folder)
    suites = [TESTS / suite for suite in SUITES]
    run_program(sys.executable, "-m", "pytest", "-q", "-k", "not demo", *suites, PYTHONPATH=release.python_path)


def test_cpp(requirement):
    output = run_program(built_file("test_host"), KILN_TEST_ONNXRUNTIME=onnxruntime_release(requirement).library).stdout
    assert "[       OK ] Host.ThreadsShareOneSession" in output
