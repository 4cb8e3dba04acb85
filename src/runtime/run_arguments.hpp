#pragma once

#include <atomic>
#include <cstdint>
#include <optional>
#include <span>

#include "base/cancellation.hpp"
#include "base/dtype.hpp"

// What a front end gives a run.
namespace kiln {

// A dense row-major tensor, of any alignment. An empty one needs no address.
struct RunInput {
  DType type = DType::Undefined;
  std::span<const int64_t> shape;
  const void* data = nullptr;
  bool on_host = false;
};

struct RunOutput {
  void* data = nullptr;
  bool on_host = false;     // then the run waits for the GPU
  bool is_awaited = false;  // by someone who can use it before the run ends
};

class OutputAllocator {
 public:
  // Called once a run for each of the model's outputs, as soon as its shape is known. It may throw.
  virtual RunOutput allocate(int output, DType type, std::span<const int64_t> shape) = 0;
  // The app's own memory for the activations of a run's first stage, aligned to 256 bytes; null if it has too little.
  virtual void* lend_scratch(int64_t /*bytes*/) { return nullptr; }
  // The work that is queued so far completes this awaited output, and more will follow. Not every run can tell.
  virtual void note_early(int /*output*/) {}

 protected:
  ~OutputAllocator() = default;
};

// Counts the requests to stop in the process, which orders them against the starts of runs.
inline std::atomic<uint64_t> stop_requests;

// The app's call that a run is part of.
class RunControl {
 public:
  virtual ~RunControl() = default;

  // Whether the app will wait for the results anyway. A long run is then queued bit by bit, and so can be stopped.
  virtual bool may_wait() const { return false; }
  // A front end's own way to stop a run, beside a StopSwitch. Called from any thread.
  virtual bool is_stopped() const { return false; }

  uint64_t earlier_stop_requests = stop_requests.load(std::memory_order_relaxed);
  // The run's stream has this id and is never captured. Where a front end knows that, the driver need not be asked.
  std::optional<unsigned long long> private_stream_id;
};

// Stops the runs of one session that have begun by then, whichever engine they use or are still waiting for.
class StopSwitch {
 public:
  void press() {
    const uint64_t request = ++stop_requests;
    for (uint64_t known = latest_; known < request && !latest_.compare_exchange_weak(known, request);) {
    }
  }
  bool stops(const RunControl& run) const { return latest_ > run.earlier_stop_requests; }

 private:
  std::atomic<uint64_t> latest_ = 0;
};

// While it lives, the calling thread's work is part of a run, and throws Cancelled once that is told to stop.
class StopScope final : Cancellation {
 public:
  StopScope(const StopSwitch& stop_switch, const RunControl& run) : switch_(stop_switch), run_(run) {}

 private:
  bool is_requested() const override { return switch_.stops(run_) || run_.is_stopped(); }

  const StopSwitch& switch_;
  const RunControl& run_;
  const CancellationScope scope_{this};
};

inline int64_t bytes_of(DType type, std::span<const int64_t> shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return bytes_for(type, count);
}

}  // namespace kiln
