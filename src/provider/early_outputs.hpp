#pragma once

#include <mutex>
#include <vector>

#include "cuda/handles.hpp"
#include "runtime/device/staging.hpp"

namespace kiln::provider {

// The outputs of the latest partition on one stream. ONNX Runtime asks for their downloads once all its kernels are
// queued, so those that are ready early can travel beside the rest. Any thread may call it.
class EarlyOutputs {
 public:
  // `owner` tells partitions apart.
  void begin(const void* owner, size_t count);
  // Gives whether the owner's run before had this output downloaded.
  bool expect(int output, const void* address);
  void note_ready(int output, CUstream stream);
  // They stay valid while that is the latest ticket of the stream's timeline.
  void end(uint64_t ticket);

  // Makes those of the copies that need not wait for the stream, and takes them out. The context must be current.
  void download(std::vector<Copy>& copies, uint64_t ticket, Staging& staging);

 private:
  struct Output {
    const void* address = nullptr;
    bool was_downloaded = false;
    int turn = -1;  // among those that were ready early
    Event ready;
  };

  std::mutex mutex_;
  const void* owner_ = nullptr;
  std::vector<Output> outputs_;
  int turns_ = 0;
  uint64_t ticket_ = 0;  // 0 until the partition is queued
  Stream side_;
};

}  // namespace kiln::provider
