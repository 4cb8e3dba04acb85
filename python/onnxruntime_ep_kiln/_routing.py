"""Routes sessions that ask for NVIDIA's providers through Kiln."""

from __future__ import annotations

import functools
import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any

from . import _cuda_memory
from ._nvidia_options import CUDA, CUDA_DEFAULTS, TENSORRT, TENSORRT_RTX, translate
from ._plugin import get_ep_name, option_text, register, unavailable_reason
from ._sessions import add_kiln, complete_options, opened, with_trt_types

if TYPE_CHECKING:
    import onnxruntime

_Providers = dict[str, dict[str, str]]

_OFFERED = [CUDA, TENSORRT, TENSORRT_RTX]
_CPU = "CPUExecutionProvider"
# ir_version 8, opset 13, and a graph "g" whose only output is its input, float x.
_EMPTY_MODEL = bytes.fromhex("0808 3a19 120167 5a090a017812040a020801 62090a017812040a020801 4202100d")

_lock = threading.RLock()
_overrides: dict[str, str] = {}
_replaced: list[tuple[object, str, object]] = []  # an owner, a name, and what that was
_functions: dict[Any, Any] = {}  # each of ONNX Runtime's that has been replaced, by its replacement


def enable(provider_options: Mapping[str, object] | None = None) -> bool:
    """From now on, sessions that ask for the CUDA, TensorRT or TensorRT RTX provider run on Kiln.

    `provider_options` are Kiln's, and override what such a session asks for. Without a usable GPU this warns, changes
    nothing and returns False.
    """
    import onnxruntime

    from .native._values import Config, Logger

    overrides = {key: option_text(key, value) for key, value in (provider_options or {}).items()}
    for key, text in overrides.items():  # Later, ONNX Runtime would answer a bad one by running on the CPU.
        Config(Logger()).set_option(key, text)
    if not register():
        warnings.warn(f"Kiln is not enabled. {unavailable_reason()}", RuntimeWarning, stacklevel=2)
        return False
    with _lock:
        disable()
        _overrides.update(overrides)
        _replace_method(onnxruntime.InferenceSession, "_create_inference_session", _create_inference_session)
        for owner, name, method in _cuda_memory.REPLACEMENTS:
            _replace_method(getattr(onnxruntime, owner), name, method)
        for original, replacement in [
            (onnxruntime.get_available_providers, _get_available_providers),
            (onnxruntime.get_device, _get_device),
        ]:
            _functions[_over(original, replacement)] = original
        _rebind({original: replacement for replacement, original in _functions.items()})
    return True


def disable() -> None:
    """Undoes `enable`. Sessions that are open stay on Kiln."""
    with _lock:
        while _replaced:
            setattr(*_replaced.pop())
        _rebind(_functions)
        _functions.clear()
        _overrides.clear()


def _over(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    """A function that calls `replacement` with `original` first, and `original` alone if it outlives `disable`."""

    @functools.wraps(original)
    def call(*arguments: Any, **keywords: Any) -> Any:
        return replacement(original, *arguments, **keywords) if _replaced else original(*arguments, **keywords)

    return call


def _replace_method(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    """In the class itself, so that subclasses and earlier imports see it."""
    before, method = vars(owner)[name], _over(getattr(owner, name), replacement)
    _replaced.append((owner, name, before))
    setattr(owner, name, staticmethod(method) if isinstance(before, staticmethod | classmethod) else method)


def _rebind(replacements: dict[Any, Any]) -> None:
    """In every module, since `from onnxruntime import get_device` makes a name of its own."""
    by_identity = {id(old): new for old, new in replacements.items()}
    for module in list(sys.modules.values()) if replacements else []:
        if issubclass(type(module), ModuleType):
            names = object.__getattribute__(module, "__dict__")  # without waking a lazy module
            names.update(
                {name: by_identity[id(value)] for name, value in names.copy().items() if id(value) in by_identity}
            )


def _get_available_providers(original: Any) -> list[str]:
    return _OFFERED + [name for name in original() if name not in _OFFERED]


def _get_device(_: Any) -> str:
    return "GPU"


def _create_inference_session(
    original: Any, session: Any, providers: Any, provider_options: Any, *arguments: Any, **keywords: Any
) -> None:
    """Serves the constructor, `set_providers`, and the retry on the CPU after an error."""
    import onnxruntime
    from onnxruntime.capi.onnxruntime_inference_collection import check_and_normalize_provider_args

    opened.pop(session, None)
    ours = [*_OFFERED, get_ep_name()]
    if not any((item[0] if isinstance(item, tuple) and item else item) in ours for item in providers or []):
        original(session, providers, provider_options, *arguments, **keywords)
        return

    session._fallback_providers = [_CPU]
    available = [*onnxruntime.get_available_providers(), get_ep_name()]
    listed = zip(*check_and_normalize_provider_args(providers, provider_options, available))
    asked = {name: values for name, values in listed if name in available}
    stand_ins = [name for name in asked if name in ours]
    wanted: dict[str, str] = {}
    for name in stand_ins:
        wanted = translate(name, asked[name]) | wanted
    given = session._sess_options
    options = complete_options(wanted | _overrides, given or onnxruntime.SessionOptions())
    used: _Providers = {}
    for name, values in asked.items():
        used.setdefault(*((get_ep_name(), options) if name in ours else (name, values)))

    def create(session_options: Any, by_name: bool = False) -> None:
        for name, values in {} if by_name else used.items():
            if name == get_ep_name():
                add_kiln(session_options, values)
            else:
                session_options.add_provider(name, values)
        session._sess_options = session_options
        try:
            with_trt_types(
                lambda: original(session, [*used.items()] if by_name else None, None, *arguments, **keywords)
            )
        except BaseException:
            session._sess_options = given
            raise

    copy = None
    try:
        copy = onnxruntime.SessionOptions() if given is None else _copy_of(given)
        create(copy)
    except Exception as error:
        # A copy lacks the app's own custom operators, and options that insist on the .ort format give no copy.
        if given is None or (copy is not None and "is not a registered function/op" not in str(error)):
            raise
        # Naming Kiln leaves the options as they are, but needs ONNX Runtime 1.25.
        can_name = get_ep_name() in onnxruntime.get_available_providers()
        if not can_name and given.has_providers():
            raise ValueError("before ONNX Runtime 1.25, such SessionOptions serve only one session on Kiln") from error
        create(given, by_name=can_name)

    opened[session] = options
    session._sess_options = given or onnxruntime.SessionOptions()  # without Kiln's entries, in case they are reused
    session._providers = [name for one in session._providers for name in (stand_ins if one == get_ep_name() else [one])]
    session._provider_options = {name: session._provider_options.get(name, {}) for name in session._providers} | {
        name: (CUDA_DEFAULTS if name == CUDA else {}) | asked[name] | {"device_id": options["device_id"]}
        for name in stand_ins
    }


def _copy_of(options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """A provider cannot be taken out again, and apps reuse their options. Only a session hands out a copy of them."""
    from onnxruntime.capi import _pybind_state

    with _lock:
        profiles, options.enable_profiling = options.enable_profiling, False  # which would leave an empty file
        try:
            copy = _pybind_state.InferenceSession(options, _EMPTY_MODEL, False, False).session_options
        finally:
            options.enable_profiling = profiles
    copy.enable_profiling = profiles
    return copy
