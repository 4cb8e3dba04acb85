"""Runs the suite on the GPU if there is one, and on the simulated driver otherwise."""

import gc
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support import cuda, device  # noqa: E402

STAGED_PACKAGE = Path(__file__).parents[1] / "build" / "python"
MARKERS = {
    "full": "a long sweep, run only with --full",
    "simulator": "needs the simulated driver, for its checks, counters or planted faults",
    "gpu": "needs a real GPU",
    "needs_sm(capability)": "needs a GPU, real or simulated, of at least this compute capability",
}


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the long sweeps")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if STAGED_PACKAGE.is_dir() and str(STAGED_PACKAGE) not in sys.path:
        sys.path.insert(0, str(STAGED_PACKAGE))
    device.choose()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # of ONNX Runtime and GenAI

    cache = tempfile.mkdtemp(prefix="kiln-test-cache-")
    os.environ["KILN_CACHE_DIR"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_report_header():
    kind = "the simulated driver" if device.is_simulated() else "a GPU"
    return f"kiln: on {kind}, sm_{device.compute_capability()}"


def pytest_collection_modifyitems(config, items):
    if config.getoption("--full"):
        return
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("full")])
    items[:] = [item for item in items if not item.get_closest_marker("full")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulator") and not device.is_simulated():
        pytest.skip("needs the simulated driver")
    if item.get_closest_marker("gpu") and device.is_simulated():
        pytest.skip("needs a real GPU")
    for marker in item.iter_markers("needs_sm"):
        if device.compute_capability() < marker.args[0]:
            pytest.skip(f"needs sm_{marker.args[0]} or newer")


@pytest.fixture
def streams():
    """Five of the app's own, in the primary context."""
    with cuda.primary_context(), cuda.streams(5) as handles:
        yield handles
        gc.collect()


@pytest.fixture(params=[pytest.param(f"sm{sm}", marks=pytest.mark.needs_sm(sm)) for sm in (75, 86, 90)])
def target_sm(request):
    """A value of the option `nv_target_sm` for each family of tensor-core instructions."""
    return request.param


@pytest.fixture(scope="session")
def wine():
    """The Windows build, as a `System` of support/systems.py."""
    from support.systems import Wine

    if reason := Wine.why_unavailable():
        pytest.skip(reason)
    with Wine.started() as started:
        yield started


@pytest.fixture(scope="session")
def linux():
    from support.systems import Linux

    return Linux()


@pytest.fixture(params=["linux", "windows"])
def system(request):
    """Each of the two builds."""
    return request.getfixturevalue({"linux": "linux", "windows": "wine"}[request.param])
