#include <algorithm>
#include <array>

#include "sim/driver/api.hpp"

namespace {

struct ErrorText {
  CUresult code;
  const char* name;
  const char* description;
};

#define KILN_SIM_ERROR(name, description) \
  ErrorText { CUDA_ERROR_##name, "CUDA_ERROR_" #name, description }

constexpr std::array texts{
    ErrorText{CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    KILN_SIM_ERROR(INVALID_VALUE, "invalid argument"),
    KILN_SIM_ERROR(OUT_OF_MEMORY, "out of memory"),
    KILN_SIM_ERROR(NOT_INITIALIZED, "the driver is not initialised"),
    KILN_SIM_ERROR(DEINITIALIZED, "the driver is shutting down"),
    KILN_SIM_ERROR(STUB_LIBRARY, "the driver is a stub"),
    KILN_SIM_ERROR(DEVICE_UNAVAILABLE, "the device is busy or unavailable"),
    KILN_SIM_ERROR(NO_DEVICE, "no CUDA device was found"),
    KILN_SIM_ERROR(INVALID_DEVICE, "invalid device ordinal"),
    KILN_SIM_ERROR(INVALID_IMAGE, "invalid kernel image"),
    KILN_SIM_ERROR(INVALID_CONTEXT, "invalid context"),
    KILN_SIM_ERROR(NO_BINARY_FOR_GPU, "no kernel image suits the device"),
    KILN_SIM_ERROR(ECC_UNCORRECTABLE, "uncorrectable memory error"),
    KILN_SIM_ERROR(INVALID_PTX, "PTX compilation failed"),
    KILN_SIM_ERROR(JIT_COMPILER_NOT_FOUND, "the PTX compiler was not found"),
    KILN_SIM_ERROR(UNSUPPORTED_PTX_VERSION, "the PTX version is too new for the driver"),
    KILN_SIM_ERROR(JIT_COMPILATION_DISABLED, "PTX compilation is disabled"),
    KILN_SIM_ERROR(OPERATING_SYSTEM, "a call to the operating system failed"),
    KILN_SIM_ERROR(INVALID_HANDLE, "invalid handle"),
    KILN_SIM_ERROR(ILLEGAL_STATE, "not allowed in the present state"),
    KILN_SIM_ERROR(NOT_FOUND, "the name was not found"),
    KILN_SIM_ERROR(NOT_READY, "not ready"),
    KILN_SIM_ERROR(ILLEGAL_ADDRESS, "illegal memory access"),
    KILN_SIM_ERROR(LAUNCH_OUT_OF_RESOURCES, "the launch needs too many resources"),
    KILN_SIM_ERROR(LAUNCH_TIMEOUT, "the kernel did not finish"),
    KILN_SIM_ERROR(CONTEXT_IS_DESTROYED, "the context has been destroyed"),
    KILN_SIM_ERROR(HOST_MEMORY_ALREADY_REGISTERED, "the memory is already registered"),
    KILN_SIM_ERROR(HOST_MEMORY_NOT_REGISTERED, "the memory is not registered"),
    KILN_SIM_ERROR(ILLEGAL_INSTRUCTION, "illegal instruction"),
    KILN_SIM_ERROR(MISALIGNED_ADDRESS, "misaligned address"),
    KILN_SIM_ERROR(LAUNCH_FAILED, "the kernel failed"),
    KILN_SIM_ERROR(COOPERATIVE_LAUNCH_TOO_LARGE, "too many blocks for a cooperative launch"),
    KILN_SIM_ERROR(NOT_PERMITTED, "not permitted"),
    KILN_SIM_ERROR(NOT_SUPPORTED, "not supported"),
    KILN_SIM_ERROR(SYSTEM_NOT_READY, "the system is not ready"),
    KILN_SIM_ERROR(SYSTEM_DRIVER_MISMATCH, "the display driver and the CUDA driver do not match"),
    KILN_SIM_ERROR(STREAM_CAPTURE_UNSUPPORTED, "not permitted during stream capture"),
    KILN_SIM_ERROR(STREAM_CAPTURE_INVALIDATED, "an earlier error spoiled the capture"),
    KILN_SIM_ERROR(STREAM_CAPTURE_MERGE, "two captures cannot be merged"),
    KILN_SIM_ERROR(STREAM_CAPTURE_UNMATCHED, "the capture did not begin on this stream"),
    KILN_SIM_ERROR(STREAM_CAPTURE_UNJOINED, "a captured stream was not joined"),
    KILN_SIM_ERROR(STREAM_CAPTURE_ISOLATION, "a captured stream cannot wait for work outside the capture"),
    KILN_SIM_ERROR(CAPTURED_EVENT, "not permitted on a captured event"),
    KILN_SIM_ERROR(GRAPH_EXEC_UPDATE_FAILURE, "the graph cannot be updated"),
    KILN_SIM_ERROR(INVALID_CLUSTER_SIZE, "invalid cluster size"),
    KILN_SIM_ERROR(UNKNOWN, "unknown error"),
};

CUresult describe(CUresult code, const char** text, const char* ErrorText::* field) {
  if (!text) return CUDA_ERROR_INVALID_VALUE;
  const auto found = std::find_if(texts.begin(), texts.end(), [&](const ErrorText& row) { return row.code == code; });
  *text = found == texts.end() ? nullptr : (*found).*field;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

CUresult cuGetErrorName(CUresult error, const char** text) { return describe(error, text, &ErrorText::name); }

CUresult cuGetErrorString(CUresult error, const char** text) { return describe(error, text, &ErrorText::description); }
