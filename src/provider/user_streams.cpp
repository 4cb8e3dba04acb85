#include "provider/user_streams.hpp"

#include <algorithm>

#include "base/error.hpp"
#include "cuda/handles.hpp"

namespace kiln::provider {
namespace {

// No system maps its first pages, so a smaller number is a count or an index that was mistaken for an address.
constexpr uintptr_t kLowestAddress = 0x10000;

std::shared_ptr<GpuContext> context_of(const Device& device, CUstream stream, const std::string& role) {
  if (stream == CU_STREAM_LEGACY) return GpuContext::bind(device);
  if (stream == CU_STREAM_PER_THREAD) {
    fail(ErrorKind::InvalidArgument, "{} is the per-thread stream, but a session's work must be on one stream", role);
  }
  if (device_address(stream) < kLowestAddress) {
    fail(ErrorKind::InvalidArgument, "{} is {}, which is not a stream's handle", role, device_address(stream));
  }
  try {
    return GpuContext::bind(device, stream);
  } catch (const Error& error) {
    fail(ErrorKind::InvalidArgument, "{} is not a usable stream: {}", role, error.what());
  }
}

}  // namespace

std::shared_ptr<GpuContext> bind_user_streams(const Device& device, Options& options) {
  EngineOptions& engine = options.engine;
  std::shared_ptr<GpuContext> context;
  if (engine.user_stream != nullptr) context = context_of(device, engine.user_stream, "user_compute_stream");

  if (options.aux_stream_array != 0) {
    const auto* const handles = static_cast<const CUstream*>(as_pointer(options.aux_stream_array));
    const bool is_main_stream = as_pointer(options.aux_stream_array) == engine.user_stream;
    if (options.aux_stream_array < kLowestAddress || options.aux_stream_array % alignof(CUstream) != 0 ||
        is_main_stream) {
      fail(ErrorKind::InvalidArgument, "user_aux_stream_array is not the address of an array of streams");
    }
    engine.user_aux_streams.assign(handles, handles + engine.max_aux_streams);
  }

  const auto& streams = engine.user_aux_streams;
  for (auto stream = streams.begin(); stream != streams.end(); ++stream) {
    const std::string role = kiln::format("stream {} of user_aux_stream_array", stream - streams.begin());
    if (*stream == nullptr) fail(ErrorKind::InvalidArgument, "{} is null", role);
    if (*stream == engine.user_stream) fail(ErrorKind::InvalidArgument, "{} is user_compute_stream", role);
    if (const auto first = std::find(streams.begin(), stream, *stream); first != stream) {
      fail(ErrorKind::InvalidArgument, "{} repeats stream {}", role, first - streams.begin());
    }
    const auto its_context = context_of(device, *stream, role);
    if (context && its_context != context) {
      fail(ErrorKind::InvalidArgument, "{} is in another CUDA context than {}", role,
           engine.user_stream != nullptr ? "user_compute_stream" : "stream 0");
    }
    context = its_context;
  }
  return context ? context : GpuContext::bind(device);
}

}  // namespace kiln::provider
