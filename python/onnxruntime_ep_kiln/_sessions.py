"""Opens and compiles models through ONNX Runtime."""

from __future__ import annotations

import itertools
import os
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

from ._plugin import choose_device, library, offered_devices, option_text, raise_if

if TYPE_CHECKING:
    import onnxruntime

_Result = TypeVar("_Result")
_session_numbers = itertools.count(1)

# Kiln's options in each session that this package has opened, always with `device_id` and `kiln_tag`.
opened: weakref.WeakKeyDictionary[onnxruntime.InferenceSession, dict[str, str]] = weakref.WeakKeyDictionary()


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

    session_options = _unused(session_options)
    options = complete_options(provider_options, session_options)
    add_kiln(session_options, options)
    session = with_trt_types(lambda: onnxruntime.InferenceSession(model, session_options, enable_fallback=0))
    opened[session] = options
    # Set last, so that it is released last: the session waits for its stream as it ends.
    session._kiln_stream = (provider_options or {}).get("user_compute_stream")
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

    session_options = _unused(session_options)
    options = _prepare(provider_options)
    session_options.add_provider_for_devices(offered_devices(virtual=True)[:1], options)
    source = model if isinstance(model, bytes) else os.fspath(model)
    compiler = onnxruntime.ModelCompiler(session_options, source, embed_compiled_data_into_model=embed)
    with_trt_types(lambda: compiler.compile_to_file(os.fspath(output)))


def complete_options(
    provider_options: Mapping[str, object] | None, session_options: onnxruntime.SessionOptions
) -> dict[str, str]:
    options = _prepare(provider_options)
    options["device_id"] = choose_device(options.get("device_id")).ep_metadata["cuda_device_id"]
    if session_options.use_deterministic_compute:  # ONNX Runtime does not show this to a plugin.
        options.setdefault("kiln_deterministic", "1")
    options.setdefault("kiln_tag", f"python-{next(_session_numbers)}")
    return options


def add_kiln(session_options: onnxruntime.SessionOptions, options: dict[str, str]) -> None:
    session_options.add_provider_for_devices([choose_device(options["device_id"])], options)


def with_trt_types(open_model: Callable[[], _Result]) -> _Result:
    """No one way to type the outputs of `trt` operators suits all files, so this tries each of KilnTrtTypes."""
    errors = []
    try:
        for trt_types in range(3):
            library().kiln_set_trt_types(trt_types)
            try:
                return open_model()
            except Exception as error:  # ONNX Runtime's errors share no other base.
                if not any(words in str(error) for words in ("type inference failed", "Type Error", "TypeInference")):
                    raise
                errors.append(error)
        raise errors[0]
    finally:
        library().kiln_set_trt_types(0)


def _unused(session_options: onnxruntime.SessionOptions | None) -> onnxruntime.SessionOptions:
    import onnxruntime

    if session_options is not None and session_options.has_providers():
        raise ValueError("session_options already has a provider; give each session its own SessionOptions")
    return session_options or onnxruntime.SessionOptions()


def _prepare(provider_options: Mapping[str, object] | None) -> dict[str, str]:
    options = {key: option_text(key, value) for key, value in (provider_options or {}).items()}
    # ONNX Runtime asks for custom operators before it hands over the options.
    for path in filter(None, options.get("kiln_custom_op_library", "").split(";")):
        raise_if(library().kiln_load_custom_op_library(path.encode()) != 0)
    return options
