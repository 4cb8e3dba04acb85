"""What the benchmarks ask of the CUDA driver itself."""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bench.measure import median_milliseconds

# The bindings are imported late, so that what needs no GPU does not need them.

_PROCESSOR_GROUP = 8  # Hopper divides its processors no finer, unless it may give up clusters.
_IGNORE_SM_COSCHEDULING = 1  # The flag that lets it. Its enumeration has another name in each version of the bindings.


def is_simulated() -> bool:
    return bool(os.environ.get("KILN_SIMULATE"))


def _call(function: str, *arguments: object) -> Any:
    from cuda.bindings import driver

    status, *results = getattr(driver, function)(*arguments)
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"{function} failed with {status!r}")
    return results[0] if results else None


def enter_primary_context() -> Any:
    """Gives the device."""
    _call("cuInit", 0)
    device = _call("cuDeviceGet", 0)
    _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", device))
    return device


def name() -> str:
    if is_simulated():
        return "the simulated driver, whose times mean nothing"
    _call("cuInit", 0)
    return str(_call("cuDeviceGetName", 128, _call("cuDeviceGet", 0)).partition(b"\0")[0].decode())


def copy_gigabytes_a_second() -> float:
    """Of a large copy within the GPU's memory, counting each byte as it is read and as it is written."""
    size = 1 << 30
    enter_primary_context()
    source, target = (_call("cuMemAlloc", size) for _ in range(2))

    def copy() -> None:
        _call("cuMemcpyDtoD", target, source, size)
        _call("cuCtxSynchronize")

    milliseconds = median_milliseconds(copy)
    for memory in (source, target):
        _call("cuMemFree", memory)
    return 2 * size / milliseconds / 1e6


@dataclass(frozen=True)
class Peaks:
    bytes_a_second: float
    multiply_adds_a_second: float  # In fp32, without tensor cores.


def peaks() -> Peaks:
    """At the rated clocks."""
    from cuda.bindings import driver

    _call("cuInit", 0)
    device = _call("cuDeviceGet", 0)

    def attribute(key: str) -> int:
        return int(
            _call("cuDeviceGetAttribute", getattr(driver.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{key}"), device)
        )

    capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
    lanes = attribute("MULTIPROCESSOR_COUNT") * (64 if capability <= (8, 0) else 128)
    transfers_a_second = 2e3 * attribute("MEMORY_CLOCK_RATE")
    return Peaks(transfers_a_second * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8, lanes * 1e3 * attribute("CLOCK_RATE"))


@dataclass(frozen=True)
class GreenContext:
    stream: int
    processors: int  # At least as many as were asked for.
    hertz: float


def make_green_context(processors: int) -> GreenContext:
    from cuda.bindings import driver

    device = enter_primary_context()
    everything = _call("cuDeviceGetDevResource", device, driver.CUdevResourceType.CU_DEV_RESOURCE_TYPE_SM)
    flags = _IGNORE_SM_COSCHEDULING if processors % _PROCESSOR_GROUP else 0
    group = _call("cuDevSmResourceSplitByCount", 1, everything, flags, processors)[0]
    description = _call("cuDevResourceGenerateDesc", [group], 1)
    green = _call(
        "cuGreenCtxCreate", description, device, int(driver.CUgreenCtxCreate_flags.CU_GREEN_CTX_DEFAULT_STREAM)
    )
    stream = _call("cuGreenCtxStreamCreate", green, int(driver.CUstream_flags.CU_STREAM_NON_BLOCKING), 0)
    kilohertz = _call("cuDeviceGetAttribute", driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_CLOCK_RATE, device)
    return GreenContext(int(stream), int(group.sm.smCount), 1e3 * kilohertz)


@contextlib.contextmanager
def profiler_range() -> Iterator[None]:
    enter_primary_context()
    _call("cuProfilerStart")
    yield
    _call("cuProfilerStop")
