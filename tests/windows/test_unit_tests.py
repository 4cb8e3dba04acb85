"""The C++ unit tests that meet the system, and the self-test, in the Windows build."""

import pytest

pytestmark = pytest.mark.full


@pytest.mark.parametrize("folder", ["base", "host"])
def test_unit_tests_pass(wine, folder):
    process = wine.run(f"test_{folder}", "--gtest_brief=1", KILN_TEST_ONNXRUNTIME=wine.onnxruntime)
    assert "[  PASSED  ]" in process.stdout and "SKIPPED" not in process.stdout


def test_every_family_of_kernels_passes_the_selftest(wine):
    assert "and 0 failed" in wine.run("kiln", "selftest").stdout
