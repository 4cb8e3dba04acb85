#include "cuda/context.hpp"

#include <functional>
#include <map>
#include <mutex>

#include "base/error.hpp"
#include "cuda/handles.hpp"

namespace kiln {
namespace {

struct Registry {
  std::mutex mutex;
  std::map<std::pair<int, CUcontext>, std::weak_ptr<GpuContext>> contexts;
};

// A null handle stands for the primary context. `start` is called on an object that is new.
std::shared_ptr<GpuContext> share(const Device& device, CUcontext handle,
                                  const std::function<void(GpuContext&)>& start = {}) {
  static Registry registry;
  const std::lock_guard lock(registry.mutex);
  std::erase_if(registry.contexts, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<GpuContext>& known = registry.contexts[{device.ordinal, handle}];
  if (auto existing = known.lock()) return existing;
  auto made = std::make_shared<GpuContext>(device, handle);
  if (start) start(*made);
  known = made;
  return made;
}

bool primary_exists(const Device& device) {
  unsigned flags = 0;
  int active = 0;
  const auto get_state = driver().cuDevicePrimaryCtxGetState;
  return get_state && get_state(device.handle, &flags, &active) == CUDA_SUCCESS && active != 0;
}

// The app may release a primary context before Kiln is done with it, so Kiln takes its own reference. Asking for one
// that is not active would create it.
std::shared_ptr<GpuContext> adopt(const Device& device, CUcontext handle) {
  if (primary_exists(device)) {
    std::shared_ptr<GpuContext> primary = GpuContext::primary(device);
    if (primary->handle() == handle) return primary;
  }
  return share(device, handle);
}

CUdevice device_of(CUcontext context) {
  const ContextScope scope(context);
  CUdevice device = 0;
  KILN_CUDA(cuCtxGetDevice, &device);
  return device;
}

}  // namespace

std::shared_ptr<GpuContext> GpuContext::primary(const Device& device) {
  return share(device, nullptr, [](GpuContext& context) {
    if (primary_exists(context.device_)) {
      context.retain_primary();
      return;
    }
    context.creator_ = std::thread([&context] {
      try {
        context.retain_primary();
      } catch (...) {  // NOLINT(bugprone-empty-catch): whoever needs the handle tries again and gets the error
      }
    });
  });
}

CUcontext GpuContext::retain_primary() const {
  const std::lock_guard lock(retaining_);
  if (!is_ready()) {
    CUcontext handle = nullptr;
    KILN_CUDA(cuDevicePrimaryCtxRetain, &handle, device_.handle);
    handle_.store(handle, std::memory_order_release);
  }
  return handle_;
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
  if (creator_.joinable()) creator_.join();
  if (is_primary_ && is_ready()) driver().cuDevicePrimaryCtxRelease(device_.handle);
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
