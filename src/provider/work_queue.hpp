#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "cuda/context.hpp"
#include "cuda/handles.hpp"
#include "provider/early_outputs.hpp"
#include "provider/timeline.hpp"
#include "runtime/execution/engine.hpp"

namespace kiln::provider {

// A CUDA stream, and what Kiln has queued on it. Knowing that, it skips every wait that is not needed.
// Every method may be called from many threads at once, with any context current.
class WorkQueue {
 public:
  // Takes a stream of that context. If it is `exposed`, the app may queue work of its own there, or capture it.
  WorkQueue(std::shared_ptr<GpuContext> context, Stream stream, bool exposed);
  // Uses someone else's stream, which must outlive this.
  WorkQueue(std::shared_ptr<GpuContext> context, CUstream stream);
  ~WorkQueue();

  CUstream stream() const { return stream_; }
  const GpuContext& context() const { return *context_; }
  const Timeline* timeline() const { return timeline_.get(); }
  bool is_exposed() const { return !private_id_; }
  std::optional<unsigned long long> private_id() const { return private_id_; }  // of a stream that is not exposed
  bool is_capturing() const;
  // Null where the app may queue work that Kiln does not know of.
  EarlyOutputs* early_outputs() { return is_exposed() ? nullptr : &early_outputs_; }

  // Call this after queueing something.
  Work note_work() { return {timeline_, timeline_->advance()}; }
  // Call this after waiting for the stream in some other way, with what `timeline()->queued()` was before.
  void note_finished(uint64_t ticket) { timeline_->finish_up_to(ticket); }
  // Makes `synchronize` report this engine's faults. If `reserved`, it reports them only to the calling thread, until
  // that calls `release_faults`: a run must not return its garbage because another thread took its error.
  void watch(const std::shared_ptr<Engine>& engine, bool reserved);
  void release_faults();

  // Waits for what has been noted. A stream that is being captured has nothing to wait for.
  void wait();
  // Waits, and throws if a kernel has met bad input.
  void synchronize();
  // Finds out, without waiting, whether the work has finished.
  void poll();

 private:
  struct Watched {
    std::weak_ptr<Engine> engine;
    std::thread::id reserved_for;
  };

  std::shared_ptr<GpuContext> context_;
  Stream owned_;
  CUstream stream_ = nullptr;
  std::optional<unsigned long long> private_id_;
  std::shared_ptr<Timeline> timeline_ = std::make_shared<Timeline>();
  EarlyOutputs early_outputs_;
  std::mutex mutex_;
  std::vector<Watched> watched_;
  std::atomic<bool> has_watched_ = false;
};

}  // namespace kiln::provider
