#include "provider/allocator.hpp"

#include <algorithm>

#include "base/lifetime.hpp"

namespace kiln::provider {
namespace {

// No valid address has these top bits, nor does any offset that ONNX Runtime adds change them.
constexpr int kFailureShift = 48;
constexpr uint64_t kFailureMark = 0xDEAD;

std::optional<Error>& latest_failure() { return per_thread<std::optional<Error>>(); }

bool is_failure_mark(const void* address) { return device_address(address) >> kFailureShift == kFailureMark; }

OrtOwned<OrtMemoryInfo> copy_of(const OrtMemoryInfo* info) {
  const OrtMemoryDevice* const device = ort_ep().MemoryInfo_GetMemoryDevice(info);
  return OrtOwned<OrtMemoryInfo>(ask<OrtMemoryInfo*>(
      ort().CreateMemoryInfo_V2, ask<const char*>(ort().MemoryInfoGetName, info), OrtMemoryInfoDeviceType_GPU,
      kNvidiaVendorId, static_cast<int32_t>(ort_ep().MemoryDevice_GetDeviceId(device)),
      ort_ep().MemoryDevice_GetMemoryType(device), size_t{0}, ask<OrtAllocatorType>(ort().MemoryInfoGetType, info)));
}

}  // namespace

Allocator::Allocator(const OrtMemoryInfo* info) : OrtAllocator{}, info_(copy_of(info)), place_(place_of(info)) {
  static constexpr auto self = [](OrtAllocator* base) -> Allocator& { return *static_cast<Allocator*>(base); };
  version = host.api_version;
  Info = [](const OrtAllocator* base) -> const OrtMemoryInfo* {
    return static_cast<const Allocator*>(base)->info_.get();
  };
  Alloc = [](OrtAllocator* base, size_t bytes) { return self(base).allocate(bytes, nullptr); };
  AllocOnStream = [](OrtAllocator* base, size_t bytes, OrtSyncStream* stream) {
    return self(base).allocate(bytes, stream);
  };
  Reserve = [](OrtAllocator* base, size_t bytes) {
    ++self(base).reserves_;
    return self(base).allocate(bytes, nullptr);
  };
  Free = [](OrtAllocator* base, void* block) { ignoring_errors([&] { self(base).release(block); }); };
  GetStats = [](const OrtAllocator* base, OrtKeyValuePairs** out) noexcept {
    return guarded([&] { *out = make_pairs(static_cast<const Allocator*>(base)->statistics()).release(); });
  };
  Shrink = [](OrtAllocator* base) noexcept {
    return guarded([&] {
      for (const Source& source : self(base).sources()) source.gpu->shrink_arenas();
    });
  };
}

Allocator::Allocator(const OrtMemoryInfo* info, std::shared_ptr<Gpu> gpu, std::shared_ptr<Arena> arena)
    : Allocator(info) {
  sources_.push_back({std::move(gpu), std::move(arena)});
}

Allocator::Allocator(const OrtMemoryInfo* info, const Device& device, const ArenaOptions& options) : Allocator(info) {
  device_ = &device;
  options_ = options;
}

void* Allocator::allocate(size_t bytes, OrtSyncStream* stream) noexcept {
  if (bytes == 0) return nullptr;
  Source source;
  std::shared_ptr<WorkQueue> queue;
  try {
    auto* const handle = static_cast<CUstream>(stream != nullptr ? ort().SyncStream_GetHandle(stream) : nullptr);
    source = borrow_source(handle);
    const auto size = static_cast<int64_t>(std::min<size_t>(bytes, std::numeric_limits<int64_t>::max()));
    // The host may touch pinned memory at once, whatever stream it was asked for.
    if (place_ == Place::Device) queue = source.gpu->find_queue(handle);
    return source.gpu->allocate(*source.arena, size, queue.get());
  } catch (const Error& error) {
    latest_failure() = error;
  } catch (...) {
    latest_failure().reset();
  }
  ignoring_errors([&] { return_source(source.arena.get()); });
  // On Kiln's own stream the next to see the tensor is Kiln, which can say more than ONNX Runtime would about a null.
  return queue ? as_pointer(kFailureMark << kFailureShift) : nullptr;
}

void Allocator::release(void* block) {
  if (block == nullptr || is_failure_mark(block) || is_process_ending()) return;
  if (device_ == nullptr) {
    sources_.front().arena->free(block);
    return;
  }
  for (const Source& source : sources()) {
    if (source.arena->free(block)) return_source(source.arena.get());
  }
}

Allocator::Source Allocator::borrow_source(CUstream stream) {
  if (device_ == nullptr) return sources_.front();
  const auto gpu = Gpu::of(GpuContext::bind(*device_, stream));
  const std::scoped_lock lock(mutex_);
  auto source = std::ranges::find(sources_, gpu, &Source::gpu);
  if (source == sources_.end()) {
    source = sources_.insert(source, {gpu, gpu->arena(place_, options_)});
  }
  ++source->blocks;
  return *source;
}

// An app may destroy a context of its own once its tensors are gone, so nothing of such a context is kept past that.
void Allocator::return_source(const Arena* arena) {
  if (device_ == nullptr) return;
  Source unused;
  const std::scoped_lock lock(mutex_);
  const auto source = std::ranges::find_if(sources_, [&](const Source& any) { return any.arena.get() == arena; });
  if (source == sources_.end() || --source->blocks > 0 || source->gpu->context()->is_primary()) return;
  unused = std::move(*source);
  sources_.erase(source);
}

std::vector<Allocator::Source> Allocator::sources() const {
  const std::scoped_lock lock(mutex_);
  return sources_;
}

KeyValues Allocator::statistics() const {
  ArenaStatistics total = Arena({}, options_).statistics();
  for (const Source& source : sources()) {
    const ArenaStatistics one = source.arena->statistics();
    total.limit = one.limit;
    total.in_use += one.in_use;
    total.held += one.held;
    total.most_in_use += one.most_in_use;
    total.allocations += one.allocations;
    total.extensions += one.extensions;
    total.shrinkages += one.shrinkages;
    total.largest_allocation = std::max(total.largest_allocation, one.largest_allocation);
  }
  return {{"Limit", std::to_string(total.limit)},
          {"InUse", std::to_string(total.in_use)},
          {"TotalAllocated", std::to_string(total.held)},
          {"MaxInUse", std::to_string(total.most_in_use)},
          {"NumAllocs", std::to_string(total.allocations)},
          {"NumReserves", std::to_string(reserves_.load())},
          {"NumArenaExtensions", std::to_string(total.extensions)},
          {"NumArenaShrinkages", std::to_string(total.shrinkages)},
          {"MaxAllocSize", std::to_string(total.largest_allocation)}};
}

void require_allocated(const TensorView& tensor) {
  if (tensor.data != nullptr && !is_failure_mark(tensor.data)) return;
  if (std::ranges::find(tensor.shape, 0) != tensor.shape.end()) return;
  if (const auto failure = std::exchange(latest_failure(), std::nullopt)) throw Error(*failure);
  fail(ErrorKind::OutOfMemory, "a tensor of shape [{}] has no memory: it is bound to null, or the GPU is out of memory",
       join(tensor.shape));
}

}  // namespace kiln::provider
