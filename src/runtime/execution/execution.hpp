#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "runtime/execution/redo_watch.hpp"
#include "runtime/execution/replay.hpp"
#include "runtime/launch/host_copies.hpp"
#include "runtime/launch/pacer.hpp"
#include "runtime/model/compiled_model.hpp"
#include "runtime/run_arguments.hpp"

namespace kiln {

// What a run in flight needs to itself, for one graph of a model. Runs on one stream follow each other in it without
// waiting.
class Execution {
 public:
  enum class Mode : uint8_t {
    Ordinary,
    Captured,  // the app's graph refers to its memory
    Prepared,  // its runs never wait, and allocate only while `may_allocate` is set
  };
  Execution(CompiledModel& compiled, Variants& graph, const EngineOptions& engine_options, Allocator& allocator,
            RunCounters& run_counters, Mode use);
  ~Execution();

  Replay* find_replay(const Variant& variant, bool needs_wide_indices);  // for `key`
  Replay& adopt(const VariantPtr& variant, ProgramPtr program);          // for `key` and `symbols`
  void discard_other_variants();                                         // than that of the latest replay
  // Makes the stage's submitter on first need, and tells it what has changed in the binding.
  Submitter& refreshed_submitter(Replay& replay, int stage);
  StageProfiler& profiler(Replay& replay, int stage);

  // Makes a block, which the current run has not used yet, at least so large. Gives true if it is a new one.
  bool reserve(Block& block, int64_t bytes) {
    if (block.bytes() >= bytes) return false;
    replace(block, bytes);
    return true;
  }
  CUdeviceptr placeholder();  // an address for empty tensors
  CUstream copy_stream();     // null if the app allows no second stream
  std::byte* mailbox(int64_t bytes);
  void need_host(const char* reason) const;  // throws unless its runs may wait for the GPU

  // Kernels report a fault by its number in `fault_messages`, which change only under the pool's lock.
  void expect_faults(std::shared_ptr<const std::vector<std::string>> messages);
  const std::vector<std::string>* fault_messages() const { return fault_messages_.get(); }
  CUdeviceptr reports() const { return reports_address_; }
  bool has_fault() const;
  std::optional<std::string> take_fault();
  void collect_redos();  // under the pool's lock

  void wait_until_idle() const;
  bool is_idle() const;
  // Makes it as good as new after an error. Nothing may be running.
  void reset();

  CompiledModel& model;
  Variants& variants;
  const EngineOptions& options;
  RunCounters& counters;
  const Mode mode;

  struct Memory {
    std::vector<Block> scratch, counters;  // by stage
    std::vector<Block> inputs, outputs;    // for tensors that kernels cannot use in place
    Block streamed_weights;
  };
  Memory memory;
  bool holds_memory = false;
  bool may_allocate = true;

  CUstream stream = nullptr;
  unsigned long long stream_id = 0;
  std::thread::id lessee = std::this_thread::get_id();  // none while it is free
  bool is_leased() const { return lessee != std::thread::id(); }
  Event finished;
  Event inputs_read;
  Pacer pacer;
  VariantPtr variant;  // of the latest run
  int64_t runs = 0;

  // The current run's.
  struct Output {
    bool allocated = false;
    bool staged = false;
    RunOutput place;
    int64_t bytes = 0;
  };
  std::vector<Output> outputs;
  HostCopies host_copies;
  std::vector<int64_t> key;
  std::vector<int64_t> symbols;

 private:
  void replace(Block& block, int64_t bytes);
  void discard(const Replay& replay);
  bool has_recurred();
  KernelReports& kernel_reports() const { return *reinterpret_cast<KernelReports*>(reports_.get()); }

  Allocator& allocator_;
  int64_t budgeted_weight_bytes_ = 0;
  Stream copy_stream_;
  std::vector<std::unique_ptr<Replay>> replays_;  // the most recently used comes first
  std::array<uint64_t, 32> recent_keys_{};
  size_t next_recent_ = 0;
  Block placeholder_;
  PinnedMemory mailbox_;
  int64_t mailbox_bytes_ = 0;
  PinnedMemory reports_;
  CUdeviceptr reports_address_ = 0;
  RedoWatch redo_watch_;
  std::shared_ptr<const std::vector<std::string>> fault_messages_;
};

}  // namespace kiln
