"""Kiln's engine API, with the names of `tensorrt_rtx`. It needs no ONNX Runtime.

>>> from onnxruntime_ep_kiln import native as trt
"""

from . import _c
from ._building import (
    ActivationType,
    Builder,
    BuilderFlag,
    ComputeCapability,
    ElementWiseOperation,
    IBuilderConfig,
    ILayer,
    INetworkDefinition,
    IOptimizationProfile,
    ITensor,
    MatrixOperation,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    OnnxParser,
    ParserError,
)
from ._c import KilnError
from ._custom import load_custom_op_library, register_elementwise_op
from ._running import (
    CudaGraphStrategy,
    DynamicShapesKernelSpecializationStrategy,
    EngineInvalidityDiagnostics,
    EngineValidity,
    ExecutionContextAllocationStrategy,
    ICudaEngine,
    IExecutionContext,
    IOutputAllocator,
    IProfiler,
    IRuntimeCache,
    IRuntimeConfig,
    OnnxParserRefitter,
    Refitter,
    Runtime,
    TensorIOMode,
)
from ._values import DataType, Dims, Dims2, Dims3, Dims4, IHostMemory, ILogger, Logger, Weights, nptype, volume

__all__ = [
    "ActivationType",
    "Builder",
    "BuilderFlag",
    "ComputeCapability",
    "CudaGraphStrategy",
    "DataType",
    "Dims",
    "Dims2",
    "Dims3",
    "Dims4",
    "DynamicShapesKernelSpecializationStrategy",
    "ElementWiseOperation",
    "EngineInvalidityDiagnostics",
    "EngineValidity",
    "ExecutionContextAllocationStrategy",
    "IBuilderConfig",
    "ICudaEngine",
    "IExecutionContext",
    "IHostMemory",
    "ILayer",
    "ILogger",
    "INetworkDefinition",
    "IOptimizationProfile",
    "IOutputAllocator",
    "IProfiler",
    "IRuntimeCache",
    "IRuntimeConfig",
    "ITensor",
    "KilnError",
    "Logger",
    "MatrixOperation",
    "MemoryPoolType",
    "NetworkDefinitionCreationFlag",
    "OnnxParser",
    "OnnxParserRefitter",
    "ParserError",
    "Refitter",
    "Runtime",
    "TensorIOMode",
    "Weights",
    "bfloat16",
    "bool",
    "float16",
    "float32",
    "float64",
    "fp4",
    "fp8",
    "int32",
    "int4",
    "int64",
    "int8",
    "load_custom_op_library",
    "nptype",
    "register_elementwise_op",
    "uint8",
    "volume",
]

__version__: str = _c.decode(_c.ask("version"))

float32 = DataType.FLOAT
float16 = DataType.HALF
bfloat16 = DataType.BF16
float64 = DataType.DOUBLE
int8 = DataType.INT8
int32 = DataType.INT32
int64 = DataType.INT64
uint8 = DataType.UINT8
bool = DataType.BOOL
fp8 = DataType.FP8
int4 = DataType.INT4
fp4 = DataType.FP4
