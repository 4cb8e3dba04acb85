#include "provider/sync_stream.hpp"

#include <algorithm>
#include <exception>

#include "base/lifetime.hpp"

namespace kiln::provider {
namespace {

struct ThreadRun {
  bool is_open = false;
  std::vector<std::weak_ptr<WorkQueue>> queues;
};

ThreadRun& thread_run() { return per_thread<ThreadRun>(); }

class SyncStream : public OrtSyncStreamImpl {
 public:
  SyncStream(std::shared_ptr<Gpu> gpu, std::shared_ptr<WorkQueue> queue);

  Gpu& gpu() const { return *gpu_; }
  WorkQueue& queue() const { return *queue_; }

  // ONNX Runtime makes its notifications anew for every run, so their events are kept here.
  Event take_event() {
    const std::scoped_lock lock(mutex_);
    if (spare_events_.empty()) return make_event();
    Event event = std::move(spare_events_.back());
    spare_events_.pop_back();
    return event;
  }

  void give_back(Event event) {
    const std::scoped_lock lock(mutex_);
    spare_events_.push_back(std::move(event));
  }

 private:
  std::shared_ptr<Gpu> gpu_;
  std::shared_ptr<WorkQueue> queue_;
  std::mutex mutex_;
  std::vector<Event> spare_events_;
};

class Notification : public OrtSyncNotificationImpl {
 public:
  explicit Notification(SyncStream& stream) : OrtSyncNotificationImpl{}, stream_(stream) {
    static constexpr auto self = [](OrtSyncNotificationImpl* base) { return static_cast<Notification*>(base); };
    ort_version_supported = host.api_version;
    Release = [](OrtSyncNotificationImpl* base) noexcept { destroy(self(base)); };
    Activate = [](OrtSyncNotificationImpl* base) noexcept { return guarded([&] { self(base)->activate(); }); };
    WaitOnHost = [](OrtSyncNotificationImpl* base) noexcept { return guarded([&] { self(base)->wait(nullptr); }); };
    WaitOnDevice = [](OrtSyncNotificationImpl* base, OrtSyncStream* consumer) noexcept {
      return guarded([&] { self(base)->wait(consumer); });
    };
  }

  ~Notification() {
    if (event_) ignoring_errors([&] { stream_.give_back(std::move(event_)); });
  }

 private:
  // The usual notification follows a copy to the host, which has left the stream idle: it then costs no driver call.
  void activate() {
    const WorkQueue& queue = stream_.queue();
    if (!event_ && !queue.is_exposed() && queue.timeline()->is_idle()) return;
    const ContextScope scope(queue.context());
    if (!event_) event_ = stream_.take_event();
    KILN_CUDA(cuEventRecord, event_.get(), queue.stream());
  }

  void wait(OrtSyncStream* consumer) {
    if (!event_) return;
    const ContextScope scope(stream_.queue().context());
    auto* const handle = static_cast<CUstream>(consumer != nullptr ? ort().SyncStream_GetHandle(consumer) : nullptr);
    if (const auto queue = stream_.gpu().find_queue(handle)) {
      KILN_CUDA(cuStreamWaitEvent, handle, event_.get(), 0);
      queue->note_work();
    } else {
      KILN_CUDA(cuEventSynchronize, event_.get());  // the handle need not be CUDA's
    }
  }

  SyncStream& stream_;
  Event event_;
};

SyncStream::SyncStream(std::shared_ptr<Gpu> gpu, std::shared_ptr<WorkQueue> queue)
    : OrtSyncStreamImpl{}, gpu_(std::move(gpu)), queue_(std::move(queue)) {
  static constexpr auto self = [](OrtSyncStreamImpl* base) { return static_cast<SyncStream*>(base); };
  ort_version_supported = host.api_version;
  Release = [](OrtSyncStreamImpl* base) noexcept { destroy(self(base)); };
  GetHandle = [](OrtSyncStreamImpl* base) noexcept -> void* { return self(base)->queue().stream(); };
  CreateNotification = [](OrtSyncStreamImpl* base, OrtSyncNotificationImpl** out) noexcept {
    return guarded([&] { *out = new Notification(*self(base)); });
  };
  OnSessionRunEnd = [](OrtSyncStreamImpl* base) noexcept {
    return guarded([&] { self(base)->queue().synchronize(); });
  };
  // An error from here is only logged, so faults are left for a call that reports them.
  Flush = [](OrtSyncStreamImpl* base) noexcept { return guarded([&] { self(base)->queue().wait(); }); };
}

}  // namespace

OrtSyncStreamImpl* make_sync_stream(std::shared_ptr<Gpu> gpu, std::shared_ptr<WorkQueue> queue) {
  return new SyncStream(std::move(gpu), std::move(queue));
}

NodeStream::NodeStream(Gpu& gpu, CUstream stream) : queue_(gpu.find_queue(stream)), is_foreign_(!queue_) {
  if (is_foreign_) {
    queue_ = std::make_shared<WorkQueue>(gpu.context(), stream != nullptr ? stream : CU_STREAM_PER_THREAD);
  } else if (ThreadRun& run = thread_run(); run.is_open) {
    const auto is_same = [&](const auto& listed) { return listed.lock() == queue_; };
    if (std::ranges::none_of(run.queues, is_same)) run.queues.push_back(queue_);
  }
}

NodeStream::NodeStream(Gpu& gpu, const OrtKernelContext* context)
    : NodeStream(gpu, static_cast<CUstream>(ask<void*>(ort().KernelContext_GetGPUComputeStream, context))) {}

void NodeStream::finish() const {
  if (is_foreign_) queue_->synchronize();
}

// ONNX Runtime never ends a run in which it has thrown, and a custom operator may start one inside another. So a new
// run closes the old one, whose streams are then waited for by ONNX Runtime alone.
void begin_run() {
  ThreadRun& run = thread_run();
  if (run.is_open) end_run(false);
  run.is_open = true;
}

bool is_in_run() { return thread_run().is_open; }

void end_run(bool synchronize) {
  ThreadRun& run = thread_run();
  std::exception_ptr failure;
  for (const auto& listed : run.queues) {
    const auto queue = listed.lock();
    if (!queue) continue;
    try {
      if (synchronize) queue->synchronize();
    } catch (...) {
      if (!failure) failure = std::current_exception();
    }
    queue->release_faults();
  }
  run.queues.clear();
  run.is_open = false;
  if (failure) std::rethrow_exception(failure);
}

}  // namespace kiln::provider
