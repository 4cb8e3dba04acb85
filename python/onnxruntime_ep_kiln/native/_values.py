"""Types, shapes, weights and loggers: what building and running share."""

import ctypes
import enum
import math
import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from onnxruntime_ep_kiln._plugin import option_text

from . import _c
from ._dlpack import DLPackView, is_dense

_Self = TypeVar("_Self")


class DataType(enum.IntEnum):
    """Named as in TensorRT, and numbered as in ONNX."""

    UNDEFINED = 0
    FLOAT = 1
    UINT8 = 2
    INT8 = 3
    UINT16 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    BOOL = 9
    HALF = 10
    DOUBLE = 11
    UINT32 = 12
    UINT64 = 13
    BF16 = 16
    FP8 = 17
    FP8_E4M3_UZ = 18
    FP8_E5M2 = 19
    FP8_E5M2_UZ = 20
    UINT4 = 21
    INT4 = 22
    FP4 = 23
    E8M0 = 24

    @property
    def itemsize(self) -> float:
        """In bytes, and so 0.5 for the types of 4 bits."""
        bits: int = _c.ask("data_type_bits", int(self))
        return bits // 8 or bits / 8

    def bytes_for(self, count: int) -> int:
        return math.ceil(self.itemsize * count)


# The names of NumPy, and of ml_dtypes where NumPy has none.
ARRAY_TYPES = {
    DataType.FLOAT: "float32",
    DataType.HALF: "float16",
    DataType.DOUBLE: "float64",
    DataType.BF16: "bfloat16",
    DataType.FP8: "float8_e4m3fn",
    DataType.FP8_E4M3_UZ: "float8_e4m3fnuz",
    DataType.FP8_E5M2: "float8_e5m2",
    DataType.FP8_E5M2_UZ: "float8_e5m2fnuz",
    DataType.E8M0: "float8_e8m0fnu",
    DataType.BOOL: "bool",
    DataType.INT8: "int8",
    DataType.INT16: "int16",
    DataType.INT32: "int32",
    DataType.INT64: "int64",
    DataType.UINT8: "uint8",
    DataType.UINT16: "uint16",
    DataType.UINT32: "uint32",
    DataType.UINT64: "uint64",
}
_TYPES_BY_NAME = {name: dtype for dtype, name in ARRAY_TYPES.items()}


def nptype(dtype: DataType) -> Any:
    """The NumPy type of the elements. bfloat16 and the floats of 8 bits need ml_dtypes."""
    import numpy

    if dtype not in ARRAY_TYPES:
        raise TypeError(f"NumPy has no packed type for {dtype.name}")
    if ARRAY_TYPES[dtype].startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401
    return numpy.dtype(ARRAY_TYPES[dtype]).type


class Dims(tuple[int, ...]):
    """A shape, in which -1 is a free size."""

    MAX_DIMS = _c.MAX_RANK

    def __new__(cls, shape: Iterable[int] = ()) -> "Dims":
        return super().__new__(cls, (int(size) for size in shape))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | tuple) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return super().__hash__()


def Dims2(a: int = 0, b: int = 0) -> Dims:
    return Dims((a, b))


def Dims3(a: int = 0, b: int = 0, c: int = 0) -> Dims:
    return Dims((a, b, c))


def Dims4(a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> Dims:
    return Dims((a, b, c, d))


def volume(shape: Iterable[int]) -> int:
    return math.prod(shape)


def dims_of(dims: _c.CDims) -> Dims:
    if dims.rank < 0:
        raise ValueError("the tensor's rank is free, or known only once it has been computed")
    return Dims(dims.sizes[: dims.rank])


class View:
    """The dense memory of a NumPy array, a DLPack tensor or a CUDA array, which it keeps alive."""

    def __init__(self, tensor: Any, stream: int | None = None) -> None:
        """A DLPack tensor is made ready in `stream`. A CUDA array is ready in its own, which becomes `self.stream`."""
        self._source: object = tensor
        self.device_id: int | None = None  # a CUDA array does not say
        self.stream: int | None = None
        # NumPy exports neither read-only arrays nor those of ml_dtypes through DLPack.
        if hasattr(tensor, "__array_interface__") and hasattr(tensor, "flags"):
            type_name, self.shape, self.on_host = str(tensor.dtype), Dims(tensor.shape), True
            self.address, self.is_read_only = tensor.__array_interface__["data"]
            dense = tensor.flags.c_contiguous
        elif not hasattr(tensor, "__dlpack__") and (array := getattr(tensor, "__cuda_array_interface__", None)):
            import numpy

            if array.get("mask") is not None:
                raise ValueError("the tensor must have no mask")
            element = numpy.dtype(array["typestr"])
            # The interface has no names for bfloat16 and the floats of 8 bits.
            type_name = str(getattr(tensor, "dtype", element) if element.kind == "V" else element)
            self.shape, self.on_host, self.stream = Dims(array["shape"]), False, array.get("stream")
            self.address, self.is_read_only = array["data"]
            dense = not array.get("strides") or is_dense(self.shape, array["strides"], element.itemsize)
        else:
            self._source = exported = DLPackView(tensor, stream)
            type_name, self.shape, self.on_host = exported.type_name, Dims(exported.shape), exported.on_host
            self.address, self.is_read_only, dense = exported.address, False, exported.is_dense
            self.device_id = exported.device_id
        if not dense:
            raise ValueError("the tensor must be contiguous, in row-major order")
        if type_name not in _TYPES_BY_NAME:
            raise TypeError(f"Kiln takes no tensor of {type_name}")
        self.dtype = _TYPES_BY_NAME[type_name]

    @property
    def nbytes(self) -> int:
        return self.dtype.bytes_for(volume(self.shape))


class Weights:
    """Elements in host memory: `Weights(array)`, or `Weights(dtype, address, count)` for the types of 4 bits."""

    def __init__(self, source: Any = DataType.FLOAT, ptr: int = 0, count: int = 0) -> None:
        if isinstance(source, DataType):
            self.dtype, self.address, self.size = source, ptr, count
            return
        self._view = View(source)
        if not self._view.on_host:
            raise ValueError("weights must be in host memory")
        self.dtype, self.address, self.size = self._view.dtype, self._view.address, volume(self._view.shape)

    @property
    def nbytes(self) -> int:
        return self.dtype.bytes_for(self.size)

    def __len__(self) -> int:
        return self.size


def as_weights(weights: Any) -> Weights:
    return weights if isinstance(weights, Weights) else Weights(weights)


class Scoped:
    """TensorRT's objects can stand in a `with` statement, which frees nothing there either."""

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass


class ILogger(Scoped):
    """Subclass it and define `log`, which may be called from any thread."""

    class Severity(enum.IntEnum):
        INTERNAL_ERROR = 0
        ERROR = 1
        WARNING = 2
        INFO = 3
        VERBOSE = 4

    INTERNAL_ERROR, ERROR, WARNING, INFO, VERBOSE = Severity

    def log(self, severity: Severity, msg: str) -> None:
        raise NotImplementedError


class Logger(ILogger):
    """Prints to the standard error stream."""

    def __init__(self, min_severity: ILogger.Severity = ILogger.Severity.WARNING) -> None:
        self.min_severity = min_severity

    def log(self, severity: ILogger.Severity, msg: str) -> None:
        if severity <= self.min_severity:
            print(f"[Kiln] [{'FEWIV'[severity]}] {msg}", file=sys.stderr)


class Logging(Scoped):
    """As in TensorRT, a method that gives a bool or an object logs a failure, and gives False or None."""

    def __init__(self, logger: ILogger) -> None:
        self.logger = logger

    def _refuse(self, reason: str) -> bool:
        self.logger.log(ILogger.Severity.ERROR, reason)
        return False

    def _try(self, function: str, *arguments: Any) -> bool:
        return _c.ask(function, *arguments) == 0 or self._refuse(_c.last_error())

    def _make(self, kind: str, function: str, *arguments: Any, keep: object = None) -> _c.Handle | None:
        try:
            return _c.Handle(kind, function, *arguments, keep=keep)
        except _c.KilnError as error:
            self._refuse(str(error))
            return None

    def _memory(self, function: str, *arguments: Any) -> "IHostMemory | None":
        buffer = self._make("buffer", function, *arguments)
        return IHostMemory._of(buffer) if buffer else None


class Config(Logging):
    def __init__(self, logger: ILogger) -> None:
        super().__init__(logger)
        self._handle = _c.Handle("config", "config_create")
        self._log = _c.LogFunction(lambda _, level, text: logger.log(ILogger.Severity(level), _c.decode(text)))
        _c.call("config_set_logger", self._handle, self._log, None, int(ILogger.Severity.VERBOSE))

    def set_option(self, key: str, value: object) -> None:
        """Sets any of the provider's options, such as `kiln_precision`. A bad key or value raises KilnError."""
        _c.call("config_set", self._handle, key, option_text(key, value))


class IHostMemory(ctypes.Array[ctypes.c_ubyte], Scoped):
    """Bytes that the library made. It is a buffer: write it to a file, or pass it to `bytes` or `memoryview`."""

    _type_ = ctypes.c_ubyte
    _length_ = 0
    _owner: _c.Handle

    @classmethod
    def _of(cls, buffer: _c.Handle) -> "IHostMemory":
        sized: Any = type(cls.__name__, (cls,), {"_length_": _c.ask("buffer_size", buffer)})
        memory = sized.from_address(_c.ask("buffer_data", buffer))
        memory._owner = buffer
        return memory

    @property
    def nbytes(self) -> int:
        return len(self)
