"""What `enable` puts in place of ONNX Runtime's methods for the device "cuda". Each gets the original first."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from typing import Any

from . import _driver
from ._lending import to_numpy
from ._plugin import NVIDIA
from ._sessions import opened
from ._tensors import c_device

_bindings: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()  # of sessions on Kiln, with their GPUs


def _init_binding(original: Any, binding: Any, session: Any) -> None:
    original(binding, session)
    if session in opened:
        _bindings[binding] = int(opened[session]["device_id"])


def _synchronize(original: Any, binding: Any) -> None:
    """The CUDA provider waits for the whole GPU here, and code that binds PyTorch's tensors relies on that."""
    if binding in _bindings:
        with _driver.on_device(_bindings[binding]):
            _driver.wait_for_context()
    original(binding)


# In older wheels that were built without CUDA, "cuda" names no vendor, and so is not Kiln's memory.


def _make_device(original: Any, ort_device_name: str, device_id: int, vendor_id: int = -1) -> Any:
    return original(ort_device_name, device_id, NVIDIA if ort_device_name == "cuda" and vendor_id < 0 else vendor_id)


def _bind_input(
    original: Any,
    binding: Any,
    name: str,
    device_type: str,
    device_id: int,
    element_type: Any,
    shape: Any,
    buffer_ptr: int,
) -> None:
    if device_type == "cuda":
        binding._iobinding.bind_input(name, c_device(device_id), element_type, shape, buffer_ptr)
    else:
        original(binding, name, device_type, device_id, element_type, shape, buffer_ptr)


def _bind_output(
    original: Any,
    binding: Any,
    name: str,
    device_type: str = "cpu",
    device_id: int = 0,
    element_type: Any = None,
    shape: Any = None,
    buffer_ptr: int | None = None,
) -> None:
    if device_type == "cuda" and buffer_ptr is None:
        binding._iobinding.bind_output(name, c_device(device_id))
    elif device_type == "cuda" and element_type is not None and shape is not None:
        binding._iobinding.bind_output(name, c_device(device_id), element_type, shape, buffer_ptr)
    else:
        original(binding, name, device_type, device_id, element_type, shape, buffer_ptr)


# In wheels that were built with CUDA, these copy through CUDA's own libraries, which need not be installed.


def _from_numpy(original: Any, array: Any, /, device_type: str = "cpu", device_id: int = 0, vendor_id: int = -1) -> Any:
    from onnxruntime import OrtValue

    if device_type != "cuda":
        return original(array, device_type, device_id, vendor_id)
    value = OrtValue.ortvalue_from_shape_and_type(array.shape, array.dtype, device_type, device_id, vendor_id)
    value.update_inplace(array)
    return value


def _update_inplace(original: Any, value: Any, *arguments: Any, **keywords: Any) -> None:
    import numpy
    import onnxruntime

    source = next(iter([*arguments, *keywords.values()]), None)  # whose name differs between releases
    if value.device_name() == "cuda" and isinstance(source, numpy.ndarray):
        host = onnxruntime.OrtValue.ortvalue_from_numpy(numpy.asarray(source, order="C"))
        if (host.data_type(), source.size) != (value.data_type(), math.prod(value.shape())):
            raise RuntimeError(f"a {host.data_type()} {host.shape()} cannot fill a {value.data_type()} {value.shape()}")
        if source.size:
            onnxruntime.copy_tensors([host], [value])
    else:
        original(value, *arguments, **keywords)


def _numpy(original: Any, value: Any) -> Any:
    return to_numpy(value) if value.is_tensor() and value.device_name() == "cuda" else original(value)


REPLACEMENTS: list[tuple[str, str, Callable[..., Any]]] = [
    ("IOBinding", "__init__", _init_binding),
    ("IOBinding", "bind_input", _bind_input),
    ("IOBinding", "bind_output", _bind_output),
    ("IOBinding", "synchronize_inputs", _synchronize),
    ("IOBinding", "synchronize_outputs", _synchronize),
    ("OrtDevice", "make", _make_device),
    ("OrtValue", "numpy", _numpy),
    ("OrtValue", "ortvalue_from_numpy", _from_numpy),
    ("OrtValue", "update_inplace", _update_inplace),
]
