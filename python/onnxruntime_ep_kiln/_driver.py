"""The few driver calls that order a framework's streams with Kiln's."""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path

from ._plugin import get_library_path, register

_NOT_READY = 600
_EVENT_DISABLE_TIMING = 2
_POINTER_DEVICE_ORDINAL = 9
_SEARCH_SYSTEM32 = 0x800


@functools.cache
def _driver() -> ctypes.CDLL:
    """The one that Kiln has already chosen and loaded."""
    on_windows = sys.platform == "win32"
    if register()[0].ep_metadata["simulated"] == "1":
        return ctypes.CDLL(str(Path(get_library_path()).with_name("kiln_sim.dll" if on_windows else "libkiln_sim.so")))
    return ctypes.CDLL("nvcuda.dll", winmode=_SEARCH_SYSTEM32) if on_windows else ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: object, allowed: int = 0) -> int:
    result: int = getattr(_driver(), function)(*arguments)
    if result not in (0, allowed):
        name = c_char_p()
        _driver().cuGetErrorName(result, byref(name))
        raise RuntimeError(f"{function} failed with {name.value.decode() if name.value else result}")
    return result


@functools.cache
def _primary_context(ordinal: int) -> c_void_p:
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), ordinal)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def on_device(ordinal: int) -> Iterator[None]:
    """Works in the context that a framework would: the current one if it is on that GPU, or else the primary one."""
    context, device = c_void_p(), c_int(-1)
    _call("cuCtxGetCurrent", byref(context))
    if context:
        _call("cuCtxGetDevice", byref(device))
    if device.value == ordinal:
        yield
        return
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(context))


class Event:
    """The end of what a stream has been given so far. It must be closed."""

    def __init__(self, stream: int) -> None:
        self._as_parameter_ = c_void_p()
        _call("cuEventCreate", byref(self._as_parameter_), _EVENT_DISABLE_TIMING)
        try:
            _call("cuEventRecord", self, c_void_p(stream))
        except RuntimeError:
            self.close()
            raise

    def has_passed(self, wait: bool) -> bool:
        return _call("cuEventSynchronize" if wait else "cuEventQuery", self, allowed=_NOT_READY) == 0

    def close(self) -> None:
        _call("cuEventDestroy_v2", self)


def order(first: int, then: int) -> None:
    """Makes one stream wait for another, on the GPU."""
    if first != then:
        with contextlib.closing(Event(first)) as event:
            _call("cuStreamWaitEvent", c_void_p(then), event, 0)


def wait_for_stream(stream: int) -> None:
    _call("cuStreamSynchronize", c_void_p(stream))


def wait_for_context() -> None:
    _call("cuCtxSynchronize")


def is_capturing(stream: int) -> bool:
    status = c_int()
    _call("cuStreamIsCapturing", c_void_p(stream), byref(status))
    return status.value != 0


def device_of(address: int) -> int:
    ordinal = c_int()
    try:
        _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_uint64(address))
    except RuntimeError as error:
        raise ValueError(f"the address {address:#x} is not in a GPU's memory") from error
    return ordinal.value
