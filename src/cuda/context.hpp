#pragma once

#include <memory>

#include "cuda/device.hpp"
#include "cuda/driver.hpp"

namespace kiln {

// A CUDA context that Kiln works in. There is one object for each context, for as long as someone holds it.
class GpuContext {
 public:
  // The context of `user_stream` if there is one, else the thread's current one if that is on `device`, else the
  // device's primary context. Throws if the stream is on another device.
  static std::shared_ptr<GpuContext> bind(const Device& device, CUstream user_stream = nullptr);
  static std::shared_ptr<GpuContext> primary(const Device& device);

  GpuContext(const Device& device, CUcontext handle, bool retained)
      : device_(device), handle_(handle), retained_(retained) {}
  ~GpuContext();
  GpuContext(const GpuContext&) = delete;
  GpuContext& operator=(const GpuContext&) = delete;

  CUcontext handle() const { return handle_; }
  const Device& device() const { return device_; }
  bool is_primary() const { return retained_; }

 private:
  const Device& device_;
  CUcontext handle_;
  bool retained_;  // Kiln keeps a primary context alive; any other is its maker's to keep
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
