#include "provider/work_queue.hpp"

#include <algorithm>
#include <limits>

#include "provider/ort.hpp"

namespace kiln::provider {

WorkQueue::WorkQueue(std::shared_ptr<GpuContext> context, Stream stream, bool exposed)
    : context_(std::move(context)), owned_(std::move(stream)), stream_(owned_.get()) {
  if (exposed) return;
  const ContextScope scope(*context_);
  private_id_ = stream_id(stream_);
}

WorkQueue::WorkQueue(std::shared_ptr<GpuContext> context, CUstream stream)
    : context_(std::move(context)), stream_(stream) {}

WorkQueue::~WorkQueue() {
  ignoring_errors([&] { wait(); });
  timeline_->finish_up_to(std::numeric_limits<uint64_t>::max());
}

bool WorkQueue::is_capturing() const {
  if (!is_exposed()) return false;
  const ContextScope scope(*context_);
  return kiln::is_capturing(stream_);
}

void WorkQueue::watch(const std::shared_ptr<Engine>& engine, bool reserved) {
  const std::scoped_lock lock(mutex_);
  auto watched = std::ranges::find_if(watched_, [&](const Watched& other) {
    return !other.engine.owner_before(engine) && !engine.owner_before(other.engine);
  });
  if (watched == watched_.end()) {
    std::erase_if(watched_, [](const Watched& other) { return other.engine.expired(); });
    watched = watched_.insert(watched_.end(), {engine, {}});
    has_watched_ = true;
  }
  if (reserved) watched->reserved_for = std::this_thread::get_id();
}

void WorkQueue::release_faults() {
  if (!has_watched_) return;
  const std::scoped_lock lock(mutex_);
  for (Watched& watched : watched_) {
    if (watched.reserved_for == std::this_thread::get_id()) watched.reserved_for = {};
  }
}

void WorkQueue::wait() {
  const uint64_t ticket = timeline_->queued();
  if (timeline_->has_finished(ticket)) return;
  const ContextScope scope(*context_);
  if (is_capturing()) return;
  const RelaxedCaptureScope relaxed;
  KILN_CUDA(cuStreamSynchronize, stream_);
  timeline_->finish_up_to(ticket);
}

void WorkQueue::synchronize() {
  wait();
  if (!has_watched_) return;
  std::optional<std::string> first;
  const std::scoped_lock lock(mutex_);
  for (const Watched& watched : watched_) {
    if (watched.reserved_for != std::thread::id() && watched.reserved_for != std::this_thread::get_id()) continue;
    const auto engine = watched.engine.lock();
    if (!engine) continue;
    // Later faults may only follow from the first. All are taken, or the next run would report them.
    while (auto fault = engine->take_fault(stream_)) {
      if (!first) first = std::move(fault);
    }
  }
  if (first) throw Error(ErrorKind::InvalidArgument, *first);
}

void WorkQueue::poll() {
  const uint64_t ticket = timeline_->queued();
  if (timeline_->has_finished(ticket)) return;
  const ContextScope scope(*context_);
  const RelaxedCaptureScope relaxed;
  if (!is_capturing() && driver().cuStreamQuery(stream_) == CUDA_SUCCESS) timeline_->finish_up_to(ticket);
}

}  // namespace kiln::provider
