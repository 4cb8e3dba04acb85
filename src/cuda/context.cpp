#include "cuda/context.hpp"

#include <map>
#include <mutex>

#include "base/error.hpp"
#include "cuda/handles.hpp"

namespace kiln {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<CUcontext, std::weak_ptr<GpuContext>> contexts;
};

// With `retained`, takes over one reference to the primary context.
std::shared_ptr<GpuContext> share(const Device& device, CUcontext handle, bool retained) {
  static Registry registry;
  auto made = std::make_shared<GpuContext>(device, handle, retained);
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.contexts, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<GpuContext>& known = registry.contexts[handle];
  if (auto existing = known.lock()) return existing;
  known = made;
  return made;
}

// The app may release a primary context before Kiln is done with it, so Kiln takes its own reference. Asking for one
// that is not active would create it.
std::shared_ptr<GpuContext> adopt(const Device& device, CUcontext handle) {
  unsigned flags = 0;
  int active = 0;
  const auto get_state = driver().cuDevicePrimaryCtxGetState;
  if (get_state && get_state(device.handle, &flags, &active) == CUDA_SUCCESS && active != 0) {
    std::shared_ptr<GpuContext> primary = GpuContext::primary(device);
    if (primary->handle() == handle) return primary;
  }
  return share(device, handle, false);
}

CUdevice device_of(CUcontext context) {
  const ContextScope scope(context);
  CUdevice device = 0;
  KILN_CUDA(cuCtxGetDevice, &device);
  return device;
}

}  // namespace

std::shared_ptr<GpuContext> GpuContext::primary(const Device& device) {
  CUcontext handle = nullptr;
  KILN_CUDA(cuDevicePrimaryCtxRetain, &handle, device.handle);
  return share(device, handle, true);
}

std::shared_ptr<GpuContext> GpuContext::bind(const Device& device, CUstream user_stream) {
  // The default streams have no context of their own.
  if (user_stream && user_stream != CU_STREAM_LEGACY && user_stream != CU_STREAM_PER_THREAD) {
    CUcontext handle = nullptr;
    const CUresult result = driver().cuStreamGetCtx(user_stream, &handle);
    if (result != CUDA_SUCCESS)
      fail(ErrorKind::InvalidArgument, "the app's stream is not valid ({})", describe(result));
    if (device_of(handle) != device.handle) {
      fail(ErrorKind::InvalidArgument, "the app's stream is not on device {} ({})", device.ordinal, device.name);
    }
    return adopt(device, handle);
  }
  CUcontext current = current_context();
  return current && device_of(current) == device.handle ? adopt(device, current) : primary(device);
}

GpuContext::~GpuContext() {
  if (retained_) driver().cuDevicePrimaryCtxRelease(device_.handle);
}

ContextScope::ContextScope(CUcontext context) {
  if (current_context() == context) return;
  KILN_CUDA(cuCtxPushCurrent, context);
  pushed_ = true;
}

ContextScope::~ContextScope() {
  CUcontext popped = nullptr;
  if (pushed_) driver().cuCtxPopCurrent(&popped);
}

RelaxedCaptureScope::RelaxedCaptureScope() {
  const auto exchange = driver().cuThreadExchangeStreamCaptureMode;
  exchanged_ = exchange && exchange(&mode_) == CUDA_SUCCESS;
}

RelaxedCaptureScope::~RelaxedCaptureScope() {
  if (exchanged_) driver().cuThreadExchangeStreamCaptureMode(&mode_);
}

}  // namespace kiln
