#pragma once

#include <onnxruntime_c_api.h>

#include <array>
#include <memory>
#include <span>

#include "api/options.hpp"
#include "base/dtype.hpp"
#include "base/error.hpp"

// What every file of the plugin needs to talk to ONNX Runtime.
namespace kiln::provider {

constexpr uint32_t kNvidiaVendorId = 0x10DE;

using Release = std::array<int, 3>;  // such as {1, 24, 4}

struct Host {
  const OrtApi* api = nullptr;
  const OrtEpApi* ep_api = nullptr;
  uint32_t api_version = 0;  // the lower of the host's and the headers'
  Release release{};
};

extern Host host;

// Sets `host`, or returns an error if the host is too old.
OrtStatus* connect_to_host(const OrtApiBase& base) noexcept;

inline const OrtApi& ort() { return *host.api; }
inline const OrtEpApi& ort_ep() { return *host.ep_api; }

[[noreturn]] void throw_status(OrtStatus* status);

inline void check(OrtStatus* status) {
  if (status != nullptr) throw_status(status);
}

// The result of a function that returns it through its last parameter.
template <typename Result, typename Function, typename... Args>
Result ask(Function function, Args... args) {
  Result result{};
  check(function(args..., &result));
  return result;
}

OrtStatus* status_of_current_exception() noexcept;

// Every entry from the host goes through this, so that no exception crosses the C boundary.
template <typename Function>
OrtStatus* guarded(Function&& function) noexcept {
  try {
    function();
    return nullptr;
  } catch (...) {
    return status_of_current_exception();
  }
}

// For entries that have no way to report a failure.
template <typename Function>
void ignoring_errors(Function&& function) noexcept {
  try {
    function();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

struct OrtReleaser {
  void operator()(OrtKeyValuePairs* pairs) const { ort().ReleaseKeyValuePairs(pairs); }
  void operator()(OrtMemoryInfo* info) const { ort().ReleaseMemoryInfo(info); }
  void operator()(OrtNode* node) const { ort().ReleaseNode(node); }
  void operator()(OrtOpAttr* attribute) const { ort().ReleaseOpAttr(attribute); }
  void operator()(OrtCustomOpDomain* domain) const { ort().ReleaseCustomOpDomain(domain); }
  void operator()(OrtValue* value) const { ort().ReleaseValue(value); }
  void operator()(OrtHardwareDevice* device) const { ort_ep().ReleaseHardwareDevice(device); }
  void operator()(OrtKernelRegistry* registry) const { ort_ep().ReleaseKernelRegistry(registry); }
  void operator()(OrtKernelDefBuilder* builder) const { ort_ep().ReleaseKernelDefBuilder(builder); }
  void operator()(OrtKernelDef* definition) const { ort_ep().ReleaseKernelDef(definition); }
  void operator()(OrtProfilingEvent* event) const { ort_ep().ReleaseProfilingEvent(event); }
};

template <typename Object>
using OrtOwned = std::unique_ptr<Object, OrtReleaser>;

KeyValues read_pairs(const OrtKeyValuePairs* pairs);  // which may be null
OrtOwned<OrtKeyValuePairs> make_pairs(const KeyValues& entries);

enum class Place : uint8_t { Pageable, Pinned, Device };

// A tensor of the host's. Reading one allocates nothing.
struct TensorView {
  DType type = DType::Undefined;
  std::span<const int64_t> shape;
  void* data = nullptr;
};

DType element_type_of(ONNXTensorElementDataType type);
TensorView view_of(const OrtValue* value);
size_t byte_count(const OrtValue* value);
Place place_of(const OrtMemoryDevice* device);
inline Place place_of(const OrtValue* value) { return place_of(ort_ep().Value_GetMemoryDevice(value)); }
inline Place place_of(const OrtMemoryInfo* info) { return place_of(ort_ep().MemoryInfo_GetMemoryDevice(info)); }

}  // namespace kiln::provider
