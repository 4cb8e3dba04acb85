#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <thread>

#include "cuda/device.hpp"
#include "cuda/driver.hpp"

namespace kiln {

// A CUDA context that Kiln works in. There is one object for each context, for as long as someone holds it.
class GpuContext {
 public:
  // The context of `user_stream` if there is one, else the thread's current one if that is on `device`, else the
  // device's primary context. Throws if the stream is on another device.
  static std::shared_ptr<GpuContext> bind(const Device& device, CUstream user_stream = nullptr);
  // Creating a context takes a third of a second, so one that does not exist yet is made in the background.
  static std::shared_ptr<GpuContext> primary(const Device& device);

  // Kiln keeps a primary context alive, for which `handle` is null; any other is its maker's to keep.
  GpuContext(const Device& device, CUcontext handle) : device_(device), is_primary_(!handle), handle_(handle) {}
  ~GpuContext();
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;

  bool is_ready() const { return handle_.load(std::memory_order_acquire) != nullptr; }
  // Waits until the context exists, and throws if it cannot be made.
  CUcontext handle() const { return is_ready() ? handle_.load(std::memory_order_relaxed) : retain_primary(); }
  const Device& device() const { return device_; }
  bool is_primary() const { return is_primary_; }

 private:
  CUcontext retain_primary() const;

  const Device& device_;
  bool is_primary_;
  mutable std::atomic<CUcontext> handle_;
  mutable std::mutex retaining_;
  std::thread creator_;
};

// Makes a context current, and gives the thread its own back at the end.
class ContextScope {
 public:
  explicit ContextScope(CUcontext context);
  explicit ContextScope(const GpuContext& context) : ContextScope(context.handle()) {}
  ~ContextScope();
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;

 private:
  bool pushed_ = false;
};

// Lets the thread allocate, load and wait without spoiling a stream capture that the app has under way.
class RelaxedCaptureScope {
 public:
  RelaxedCaptureScope();
  ~RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;

 private:
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  bool exchanged_ = false;
};

}  // namespace kiln
