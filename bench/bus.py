"""The rate at which the bus brings pinned host memory to the GPU, which bounds weight streaming."""

import ctypes
from ctypes import byref, c_size_t, c_void_p

from bench.measure import median_milliseconds

_BYTES = 256 << 20


def gigabytes_a_second(device: int) -> float:
    driver = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if result := getattr(driver, name)(*arguments):
            raise RuntimeError(f"{name} returned {result}")

    context, source, target = c_void_p(), c_void_p(), c_void_p()
    call("cuDevicePrimaryCtxRetain", byref(context), device)
    call("cuCtxPushCurrent_v2", context)
    call("cuMemHostAlloc", byref(source), c_size_t(_BYTES), 0)
    call("cuMemAlloc_v2", byref(target), c_size_t(_BYTES))
    milliseconds = median_milliseconds(lambda: call("cuMemcpyHtoD_v2", target, source, c_size_t(_BYTES)))
    call("cuMemFree_v2", target)
    call("cuMemFreeHost", source)
    call("cuCtxPopCurrent_v2", byref(context))
    call("cuDevicePrimaryCtxRelease_v2", device)
    return _BYTES / milliseconds / 1e6
