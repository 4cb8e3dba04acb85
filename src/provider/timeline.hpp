#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace kiln::provider {

// Counts the pieces of work given to one stream, and how many of them are known to have finished.
class Timeline {
 public:
  // Call this after queueing the work, so that whoever reads `queued` and then waits for the stream has covered it.
  uint64_t advance() { return ++queued_; }
  uint64_t queued() const { return queued_; }

  void finish_up_to(uint64_t ticket) {
    uint64_t known = finished_;
    while (known < ticket && !finished_.compare_exchange_weak(known, ticket)) {
    }
  }
  bool has_finished(uint64_t ticket) const { return finished_ >= ticket; }
  bool is_idle() const { return has_finished(queued_); }

 private:
  std::atomic<uint64_t> queued_ = 0;
  std::atomic<uint64_t> finished_ = 0;
};

// One piece of work on a stream, or none.
struct Work {
  std::shared_ptr<const Timeline> timeline;
  uint64_t ticket = 0;

  bool is_pending() const { return timeline && !timeline->has_finished(ticket); }
};

}  // namespace kiln::provider
