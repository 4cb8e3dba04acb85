#pragma once

#include <array>
#include <functional>
#include <vector>

#include "cuda/handles.hpp"
#include "ptx/memory.hpp"
#include "runtime/kernels/kernel_loader.hpp"

namespace kiln {

// The GPU's work for the next tokens, planned whole and then queued in order, at once or in slices. No part of it
// waits for the host. All methods need the context to be current.
class Round {
 public:
  Round(KernelLoader& kernels, CUstream stream);
  ~Round();
  Round(const Round&) = delete;
  Round& operator=(const Round&) = delete;

  // ---- Planning

  // Host memory that kernels can use, until the round is cleared.
  struct Staged {
    std::byte* host;
    CUdeviceptr device;
  };
  Staged stage(int64_t bytes);
  CUdeviceptr stage(std::span<const std::byte> content);

  // The copies between two fences or tasks share one launch, and have no order.
  void copy(CUdeviceptr to, CUdeviceptr from, int64_t bytes);  // from 0, zeros
  void upload(CUdeviceptr to, std::span<const std::byte> content) { copy(to, stage(content), std::ssize(content)); }
  void fence();

  // A task queues about so much work, takes what that was from the time, and tells whether it is through.
  using Task = std::function<bool(double& microseconds)>;
  void add(Task task);
  // A short kernel, all of whose parameters have 64 bits.
  void launch(const LoadedKernel& kernel, std::array<int64_t, 2> grid, std::vector<uint64_t> arguments);

  // ---- Running

  void queue(double microseconds);  // at least one kernel
  bool is_queued() const { return next_task_ == tasks_.size(); }
  void drop_the_rest() { next_task_ = tasks_.size(); }
  double expected_microseconds() const { return expected_microseconds_; }  // of what has been queued with a limit
  // For what has been queued. It is the next that throws if that has failed.
  void wait() const;
  bool has_finished() const;
  void clear();

  CUstream stream() const { return stream_; }

 private:
  struct Copy {
    uint64_t to, from, bytes, padding;
  };
  struct Page {
    PinnedMemory memory;
    CUdeviceptr address = 0;
    int64_t bytes = 0;
    int64_t used = 0;
  };
  CUresult mark_end();
  void add_launch(const LoadedKernel& kernel, std::array<int64_t, 2> grid, std::vector<uint64_t> arguments,
                  int64_t bytes_moved);

  KernelLoader& kernels_;
  CUstream stream_;
  KernelPtr copy_kernel_;
  Event queued_ = make_event();
  std::vector<Page> pages_;
  std::vector<Copy> copies_;
  std::vector<Task> tasks_;
  size_t next_task_ = 0;
  double expected_microseconds_ = 0;
};

// For writing the kernels of a round.
ptx::Address address_parameter(ptx::Builder& builder);
KernelPtr finish_and_load(ptx::Builder& builder, KernelLoader& kernels, const std::string& name, int threads,
                          int shared_bytes = 0);

}  // namespace kiln
