"""Reads a tensor of any framework through DLPack."""

import ctypes
from collections.abc import Sequence
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_SIZED_TYPES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_OTHER_TYPES = {
    6: "bool",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_pointer_in = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))


class _DLTensor(ctypes.Structure):
    _fields_ = [
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("type_code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    ]


class DLPackView:
    """It never consumes the capsule, whose own destructor therefore releases the tensor."""

    def __init__(self, source: Any, stream: int | None = None) -> None:
        """`source` may be a capsule. Otherwise its framework makes a tensor on the GPU ready in `stream`."""
        if type(source).__name__ == "PyCapsule":
            self._capsule = source
        elif not hasattr(source, "__dlpack__"):
            raise TypeError(f"a {type(source).__name__} is neither a NumPy array nor a DLPack tensor")
        elif stream is None or source.__dlpack_device__()[0] in (_CPU, _CUDA_HOST):
            self._capsule = source.__dlpack__()
        else:
            self._capsule = source.__dlpack__(stream=stream)
        tensor = _DLTensor.from_address(_pointer_in(self._capsule, b"dltensor"))
        if tensor.device_type not in (_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED):
            raise ValueError(f"the tensor is on DLPack's device type {tensor.device_type}, not the CPU or CUDA")
        self.on_host: bool = tensor.device_type in (_CPU, _CUDA_HOST)
        self.device_id: int = tensor.device_id
        self.address: int = (tensor.data or 0) + tensor.byte_offset
        self.shape: list[int] = tensor.shape[: tensor.rank] if tensor.rank else []

        sized = f"{_SIZED_TYPES.get(tensor.type_code, f'type {tensor.type_code} of bits ')}{tensor.bits}"
        self.type_name = _OTHER_TYPES.get(tensor.type_code, sized) + (f"x{tensor.lanes}" if tensor.lanes > 1 else "")

        self.is_dense = not tensor.strides or is_dense(self.shape, tensor.strides, 1)


def is_dense(shape: Sequence[int], strides: Any, stride: int) -> bool:
    """Whether the order is row-major with no gaps, where `stride` is that of one element."""
    for axis in reversed(range(len(shape))):
        if shape[axis] != 1 and strides[axis] != stride:
            return 0 in shape
        stride *= shape[axis]
    return True
