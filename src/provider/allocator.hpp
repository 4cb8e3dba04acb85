#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "provider/gpu.hpp"

namespace kiln::provider {

// ONNX Runtime's way to an arena.
class Allocator : public OrtAllocator {
 public:
  // A session's, in its context.
  Allocator(const OrtMemoryInfo* info, std::shared_ptr<Gpu> gpu, std::shared_ptr<Arena> arena);
  // The environment's. It does nothing on the GPU until asked, and then uses the context that a session would.
  Allocator(const OrtMemoryInfo* info, const Device& device, const ArenaOptions& options);

 private:
  struct Source {
    std::shared_ptr<Gpu> gpu;
    std::shared_ptr<Arena> arena;
    int64_t blocks = 0;
  };

  explicit Allocator(const OrtMemoryInfo* info);
  void* allocate(size_t bytes, OrtSyncStream* stream) noexcept;
  void release(void* block);
  Source borrow_source(CUstream stream);
  void return_source(const Arena* arena);
  std::vector<Source> sources() const;
  KeyValues statistics() const;

  OrtOwned<OrtMemoryInfo> info_;  // a copy: tensors may outlive the factory
  Place place_;
  const Device* device_ = nullptr;  // only the environment's has one
  ArenaOptions options_;
  mutable std::mutex mutex_;
  std::vector<Source> sources_;
  std::atomic<int64_t> reserves_ = 0;
};

// An allocator has no way to report why it failed, and ONNX Runtime carries on with whatever it returned. So every
// tensor is put through this before use, which throws that reason.
void require_allocated(const TensorView& tensor);

}  // namespace kiln::provider
