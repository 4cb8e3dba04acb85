"""The C functions of kiln/graphics.h, and stand-ins for a renderer's objects that the simulated driver takes."""

import ctypes
import mmap
import os
import types
from ctypes import byref, c_char_p, c_float, c_int32, c_int64, c_uint64, c_void_p

import numpy as np

from onnxruntime_ep_kiln.native import _c

from . import cuda
from .graphs import onnx_type

MEMORY = {"resource": 0, "heap": 1, "win32": 2, "fd": 3}
SEMAPHORES = {"fence": 0, "win32": 1, "fd": 2}
FORMATS = {"rgba8": 0, "bgra8": 1, "rgba16f": 2}


class _Info(ctypes.Structure):
    _fields_ = [("device", c_int32), ("context", c_void_p), ("limit", c_int64), ("why_ordinary", c_char_p)]


class _Image(ctypes.Structure):
    _fields_ = [
        ("offset", c_uint64),
        *((name, c_int32) for name in ("width", "height", "format", "target", "type", "channels", "last", "blue")),
        *((name, c_float * 4) for name in ("scale", "bias")),
    ]


def queue(api, device=0, high_priority=False):
    make = getattr(cuda.library(), f"kiln_sim_{api}_queue")
    make.restype = c_void_p
    return c_void_p(make(device, high_priority))


def uuid(device):
    cuda.call("cuDeviceGetUuid_v2", identity := ctypes.create_string_buffer(16), device)
    return identity


def join(api, shared=..., required=False, device=0):
    shared = queue(api, device) if shared is ... else shared
    arguments = [uuid(device), shared] if api == "vulkan" else [shared]
    return _c.Handle("graphics", f"graphics_from_{api}", *arguments, required)


def describe(graphics):
    info = _c.result_of(_Info, "graphics_describe", graphics)
    why = info.why_ordinary and info.why_ordinary.decode()
    return types.SimpleNamespace(device=info.device, context=info.context, limit=info.limit, why_ordinary=why)


def create_stream(graphics, high_priority=False):
    return _c.result_of(c_void_p, "graphics_create_stream", graphics, high_priority)


class Shared:
    """Memory that both a renderer and Kiln see."""

    def __init__(self, size):
        self._file = open(os.memfd_create("shared"), "r+b")  # noqa: SIM115
        self._file.truncate(size)
        self.bytes = np.frombuffer(mmap.mmap(self._file.fileno(), size), np.uint8)

    def __del__(self):
        self._file.close()

    def _handle(self, kind):
        return c_int64(os.dup(self._file.fileno()) if kind == "fd" else self.bytes.ctypes.data)

    def as_memory(self, graphics, kind="fd"):
        arguments = (MEMORY[kind], self._handle(kind), c_uint64(self.bytes.size), False)
        return _c.Handle("memory", "memory_import", graphics, *arguments, keep=self)

    def as_semaphore(self, graphics, kind="fd"):
        return _c.Handle("semaphore", "semaphore_import", graphics, SEMAPHORES[kind], self._handle(kind), keep=self)


def import_image(memory, width, height, form, dtype, channels=3, last=False, blue=False, scale=1, bias=0, offset=0):
    factors = [(c_float * 4)(*np.broadcast_to(values, 4)) for values in (scale, bias)]
    image = _Image(offset, width, height, FORMATS[form], False, onnx_type(dtype), channels, last, blue, *factors)
    return _c.Handle("image", "image_import", memory, byref(image), keep=memory)


def convert(direction, image, address, capacity, width, height, stream):
    _c.call(f"image_{direction}_tensor", image, c_void_p(address), c_int64(capacity), width, height, stream)
