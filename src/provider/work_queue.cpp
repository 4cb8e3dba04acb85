#include "provider/work_queue.hpp"

#include <algorithm>
#include <limits>

#include "provider/ort.hpp"

namespace kiln::provider {

WorkQueue::WorkQueue(std::shared_ptr<GpuContext> context, bool exposed)
    : context_(std::move(context)), exposed_(exposed) {
  const ContextScope scope(*context_);
  owned_ = make_stream();
  stream_ = owned_.get();
}

WorkQueue::WorkQueue(std::shared_ptr<GpuContext> context, CUstream stream)
    : context_(std::move(context)), stream_(stream) {}

WorkQueue::~WorkQueue() {
  ignoring_errors([&] { wait(); });
  timeline_->finish_up_to(std::numeric_limits<uint64_t>::max());
}

bool WorkQueue::is_capturing() const {
  if (!exposed_) return false;
  const ContextScope scope(*context_);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  KILN_CUDA(cuStreamIsCapturing, stream_, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

void WorkQueue::watch(const std::shared_ptr<Engine>& engine) {
  const std::scoped_lock lock(mutex_);
  const auto is_same = [&](const auto& other) { return !other.owner_before(engine) && !engine.owner_before(other); };
  if (std::ranges::any_of(watched_, is_same)) return;
  std::erase_if(watched_, [](const auto& other) { return other.expired(); });
  watched_.push_back(engine);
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
  std::optional<std::string> first;
  const std::scoped_lock lock(mutex_);
  for (const auto& watched : watched_) {
    const auto engine = watched.lock();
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
