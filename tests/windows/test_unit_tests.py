"""The C++ unit tests and the self-test, in the Windows build."""

from pathlib import Path

import pytest

FOLDERS = sorted({path.parent.name for path in (Path(__file__).parents[1] / "unit").glob("*/*.cpp")})

pytestmark = pytest.mark.full


@pytest.mark.parametrize("folder", FOLDERS)
def test_unit_tests_pass(wine, folder):
    process = wine.run(f"test_{folder}", "--gtest_brief=1", KILN_TEST_ONNXRUNTIME=wine.onnxruntime)
    assert "[  PASSED  ]" in process.stdout and "[  PASSED  ] 0" not in process.stdout


def test_every_family_of_kernels_passes_the_selftest(wine):
    assert "and 0 failed" in wine.run("kiln", "selftest").stdout
