"""Kiln, an ONNX Runtime execution provider that runs models on NVIDIA GPUs with only the display driver.

>>> import onnxruntime_ep_kiln as kiln
>>> session = kiln.create_session("model.onnx")
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import json
import math
import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import onnxruntime

__all__ = [
    "compile_model",
    "create_session",
    "get_ep_name",
    "get_ep_names",
    "get_library_path",
    "register",
    "report",
    "statistics",
    "trim",
    "unavailable_reason",
    "wait_until_settled",
]

_Result = TypeVar("_Result")
_LIBRARY = "onnxruntime_providers_kiln.dll" if sys.platform == "win32" else "libonnxruntime_providers_kiln.so"
_registration_lock = threading.Lock()
_tags: weakref.WeakKeyDictionary[onnxruntime.InferenceSession, str] = weakref.WeakKeyDictionary()
_session_numbers = itertools.count(1)


def get_library_path() -> str:
    """The plugin's absolute path, for `onnxruntime.register_execution_provider_library`."""
    path = Path(__file__).absolute().with_name(_LIBRARY)
    if not path.is_file():
        raise FileNotFoundError(f"{path} is missing: install Kiln with pip, or build it and import from build/python")
    return str(path)


def get_ep_name() -> str:
    """The name under which `register` registers the provider."""
    return "KilnExecutionProvider"


def get_ep_names() -> list[str]:
    """The names of all providers in the library."""
    return [get_ep_name()]


def unavailable_reason() -> str | None:
    """None if Kiln can use a GPU, otherwise one sentence that says why not."""
    reason: bytes | None = _library().kiln_unavailable_reason()
    return None if reason is None else reason.decode(errors="replace")


def register() -> list[onnxruntime.OrtEpDevice]:
    """Registers Kiln with ONNX Runtime unless that has been done, and returns its devices (none without a GPU)."""
    return _register(virtual=False)


def create_session(
    model: str | bytes | os.PathLike[str],
    provider_options: Mapping[str, object] | None = None,
    session_options: onnxruntime.SessionOptions | None = None,
) -> onnxruntime.InferenceSession:
    """Opens a model, given as a path or as serialised bytes, on Kiln.

    The provider option `device_id` picks the GPU; the default is the first. Kiln is added to `session_options`,
    so each call needs an object of its own. Nodes that Kiln declines run on the CPU, but a missing GPU or a bad
    option raises, where a plain `InferenceSession` would move the whole model to the CPU.
    """
    import onnxruntime

    options, session_options = _prepare(provider_options, session_options)
    device = _choose_device(options.pop("device_id", None))
    if session_options.use_deterministic_compute:  # ONNX Runtime does not show this to a plugin.
        options.setdefault("kiln_deterministic", "1")
    tag = options.setdefault("kiln_tag", f"python-{next(_session_numbers)}")
    session_options.add_provider_for_devices([device], options)
    session = _with_trt_types(lambda: onnxruntime.InferenceSession(model, session_options, enable_fallback=0))
    _tags[session] = tag
    return session


def compile_model(
    model: str | bytes | os.PathLike[str],
    output: str | os.PathLike[str],
    provider_options: Mapping[str, object] | None = None,
    session_options: onnxruntime.SessionOptions | None = None,
    embed: bool = False,
) -> None:
    """Writes a compiled (EPContext) model, with no GPU. Unless `embed`, its payload is a `.kiln` file beside it."""
    import onnxruntime

    options, session_options = _prepare(provider_options, session_options)
    session_options.add_provider_for_devices(_register(virtual=True)[:1], options)
    source = model if isinstance(model, bytes) else os.fspath(model)
    compiler = onnxruntime.ModelCompiler(session_options, source, embed_compiled_data_into_model=embed)
    _with_trt_types(lambda: compiler.compile_to_file(os.fspath(output)))


def report() -> str:
    """What this process has done with Kiln, to attach to a bug: driver, options, shapes and tactics, but no weights."""
    from .native import _c

    return _c.text_of("report")


def statistics(session: onnxruntime.InferenceSession | str | None = None) -> list[dict[str, Any]]:
    """Counts, times and the plan in use, for each of Kiln's partitions.

    `session` is one from `create_session`, the `kiln_tag` option of any other, or None for all live sessions.
    """
    size = 4096
    while True:
        buffer = ctypes.create_string_buffer(size)
        length = _library().kiln_statistics(_tag_of(session), buffer, size)
        _raise_if(length == 0)
        if length < size:
            return json.loads(buffer.value.decode(errors="replace"))
        size = 2 * length


def wait_until_settled(session: onnxruntime.InferenceSession | str | None = None, timeout: float | None = None) -> bool:
    """Waits at most `timeout` seconds for background compiling and tuning to end, and says whether they have."""
    milliseconds = -1 if timeout is None or timeout == math.inf else max(0, math.ceil(1000 * timeout))
    result = _library().kiln_wait_until_settled(_tag_of(session), milliseconds)
    _raise_if(result < 0)
    return bool(result)


def trim(session: onnxruntime.InferenceSession | str | None = None) -> None:
    """Gives activation memory back now, rather than after the idle time."""
    _raise_if(_library().kiln_trim(_tag_of(session)) < 0)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(get_library_path())
    library.kiln_unavailable_reason.restype = ctypes.c_char_p
    library.kiln_last_error.restype = ctypes.c_char_p
    library.kiln_options_reference.restype = ctypes.c_char_p
    library.kiln_statistics.argtypes = [ctypes.c_char_p, ctypes.c_char_p, ctypes.c_size_t]
    library.kiln_statistics.restype = ctypes.c_size_t
    library.kiln_wait_until_settled.argtypes = [ctypes.c_char_p, ctypes.c_int64]
    library.kiln_trim.argtypes = [ctypes.c_char_p]
    return library


def _with_trt_types(open_model: Callable[[], _Result]) -> _Result:
    """No one way to type the outputs of `trt` operators suits all files, so this tries each of KilnTrtTypes."""
    errors = []
    try:
        for trt_types in range(3):
            _library().kiln_set_trt_types(trt_types)
            try:
                return open_model()
            except Exception as error:  # ONNX Runtime's errors share no other base.
                if not any(words in str(error) for words in ("type inference failed", "Type Error", "TypeInference")):
                    raise
                errors.append(error)
        raise errors[0]
    finally:
        _library().kiln_set_trt_types(0)


def _register(virtual: bool) -> list[onnxruntime.OrtEpDevice]:
    import onnxruntime

    with _registration_lock:
        try:
            name = get_ep_name() + (".virtual" if virtual else "")
            onnxruntime.register_execution_provider_library(name, get_library_path())
        except Exception as error:
            # A library that offers no device is listed nowhere, so only this error shows that it is registered.
            if "library is already registered" not in str(error):
                raise
    devices = [device for device in onnxruntime.get_ep_devices() if device.ep_name == get_ep_name()]
    return [device for device in devices if ("is_virtual" in device.ep_metadata) == virtual]


def _prepare(
    provider_options: Mapping[str, object] | None, session_options: onnxruntime.SessionOptions | None
) -> tuple[dict[str, str], onnxruntime.SessionOptions]:
    import onnxruntime

    if session_options is not None and session_options.has_providers():
        raise ValueError("session_options already has a provider; give each session its own SessionOptions")
    options = {key: _option_text(value) for key, value in (provider_options or {}).items()}
    # ONNX Runtime asks for custom operators before it hands over the options.
    for path in filter(None, map(str.strip, options.get("kiln_custom_op_library", "").split(";"))):
        _raise_if(_library().kiln_load_custom_op_library(path.encode()) != 0)
    return options, session_options or onnxruntime.SessionOptions()


def _raise_if(failed: bool) -> None:
    if failed:
        raise RuntimeError(_library().kiln_last_error().decode(errors="replace"))


def _tag_of(session: onnxruntime.InferenceSession | str | None) -> bytes | None:
    if session is None:
        return None
    if not isinstance(session, str) and session not in _tags:
        raise ValueError("the session is not from create_session; give it the option kiln_tag, and pass that tag")
    return (session if isinstance(session, str) else _tags[session]).encode()


def _option_text(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


def _choose_device(device_id: str | None) -> onnxruntime.OrtEpDevice:
    devices = {device.ep_metadata["cuda_device_id"]: device for device in register()}
    if not devices:
        raise RuntimeError(unavailable_reason() or "ONNX Runtime lists no device for Kiln.")
    chosen = min(devices, key=int) if device_id is None else device_id.strip()
    if chosen not in devices:
        raise ValueError(f"device_id is '{device_id}', but the usable GPUs are: {', '.join(devices)}")
    return devices[chosen]
