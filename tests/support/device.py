"""Which driver the tests run on. Kiln chooses once in a process, when it is first used."""

import ctypes
import functools
import os
import re
import sys

# The newest instruction set that also runs the older ones, which tests reach through `nv_target_sm`.
DEFAULT_SIMULATION = "sm_90"
SYSTEM_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@functools.cache
def _real_compute_capability():
    """That of the first GPU, or None. Asks the driver, so that a Kiln that misses a GPU fails its tests."""
    try:
        driver = ctypes.CDLL(SYSTEM_DRIVER)
    except OSError:
        return None
    major, minor = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceComputeCapability(ctypes.byref(major), ctypes.byref(minor), 0):
        return None
    return 10 * major.value + minor.value


def choose():
    if not is_simulated() and (_real_compute_capability() or 0) < 75:
        os.environ["KILN_SIMULATE"] = DEFAULT_SIMULATION


def is_simulated():
    return bool(os.environ.get("KILN_SIMULATE"))


def compute_capability():
    """As 10 * major + minor."""
    if is_simulated():
        return int(re.search(r"\d+", os.environ["KILN_SIMULATE"]).group())
    return _real_compute_capability()
