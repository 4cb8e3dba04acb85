#include "generation/round.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "base/integer.hpp"
#include "cuda/launching.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

constexpr int kCopyThreads = 256;
constexpr int kVectorBytes = 16;
constexpr int kVectorsInFlight = 4;
constexpr int kBlockBytes = kCopyThreads * kVectorBytes * kVectorsInFlight;

// A row of blocks for each copy of a list.
KernelPtr load_copy_kernel(KernelLoader& kernels) {
  using namespace ptx;
  Builder builder(kernels.target());
  const Values copy = load_vector(address_parameter(builder).element(block_index(), 32), DType::U64, 4);
  const Address to{Space::Global, copy[0]};
  const Address from{Space::Global, copy[1]};
  const Value bytes = convert(copy[2], Type::I64);
  const auto move = [&](int unit) {
    const int pass = kCopyThreads * unit;
    const Value first = convert(block_index(1) * kVectorsInFlight * pass + thread_index() * unit, Type::I64);
    for_range(first, bytes, convert(block_count(1) * kVectorsInFlight * pass, Type::I64), [&](const Value& at) {
      std::vector<Values> words;
      for (int turn = 0; turn < kVectorsInFlight; ++turn)
        words.push_back(load_words(from + at + turn * pass, unit, (at + turn * pass < bytes) & (copy[1] != 0)));
      for (int turn = 0; turn < kVectorsInFlight; ++turn)
        store_words(to + at + turn * pass, words[turn], unit, at + turn * pass < bytes);
    });
  };
  if_else(((copy[0] | copy[1] | copy[2]) & (kVectorBytes - 1)) == 0, [&] { move(kVectorBytes); }, [&] { move(1); });
  return finish_and_load(builder, kernels, "kiln_copy_list", kCopyThreads);
}

}  // namespace

ptx::Address address_parameter(ptx::Builder& builder) {
  return {ptx::Space::Global, builder.parameter(ptx::Type::U64)};
}

KernelPtr finish_and_load(ptx::Builder& builder, KernelLoader& kernels, const std::string& name, int threads,
                          int shared_bytes) {
  Kernel kernel{name, builder.finish({name, threads}), threads, shared_bytes};
  kernel.key = Fingerprint::of(kernel.ptx);
  return kernels.load(kernel);
}

Round::Round(KernelLoader& kernels, CUstream stream)
    : kernels_(kernels), stream_(stream), copy_kernel_(load_copy_kernel(kernels)) {
  stage(0);
}

// The stream may be the app's, and gone by now.
Round::~Round() { wait(); }

Round::Staged Round::stage(int64_t bytes) {
  constexpr int64_t kPageBytes = 1 << 20;
  bytes = round_up(bytes, sizeof(Copy));
  auto page = std::ranges::find_if(pages_, [&](const Page& each) { return each.used + bytes <= each.bytes; });
  if (page == pages_.end()) {
    Page added{.bytes = std::max(bytes, kPageBytes)};
    added.memory = allocate_pinned(added.bytes);
    KILN_CUDA(cuMemHostGetDevicePointer, &added.address, added.memory.get(), 0);
    page = pages_.insert(page, std::move(added));
  }
  const int64_t offset = std::exchange(page->used, page->used + bytes);
  return {page->memory.get() + offset, page->address + offset};
}

CUdeviceptr Round::stage(std::span<const std::byte> content) {
  const Staged staged = stage(std::ssize(content));
  std::ranges::copy(content, staged.host);
  return staged.device;
}

void Round::copy(CUdeviceptr to, CUdeviceptr from, int64_t bytes) {
  if (bytes > 0) copies_.push_back({to, from, static_cast<uint64_t>(bytes)});
}

void Round::fence() {
  constexpr int64_t kMostBlocks = 1024;
  if (copies_.empty()) return;
  int64_t total = 0;
  for (const Copy& copy : copies_) total += static_cast<int64_t>(copy.bytes);
  const auto largest = static_cast<int64_t>(std::ranges::max(copies_, {}, &Copy::bytes).bytes);
  const int64_t count = std::ssize(copies_);
  add_launch(*copy_kernel_, {count, std::min(ceil_div(largest, kBlockBytes), ceil_div(kMostBlocks, count))},
             {stage(std::as_bytes(std::span(copies_)))}, 2 * total);
  copies_.clear();
}

void Round::add(Task task) {
  fence();
  tasks_.push_back(std::move(task));
}

void Round::launch(const LoadedKernel& kernel, std::array<int64_t, 2> grid, std::vector<uint64_t> arguments) {
  fence();
  add_launch(kernel, grid, std::move(arguments), 0);
}

void Round::add_launch(const LoadedKernel& kernel, std::array<int64_t, 2> grid, std::vector<uint64_t> arguments,
                       int64_t bytes_moved) {
  constexpr double kLeastMicroseconds = 8;
  const double duration =
      kLeastMicroseconds + kernels_.target().machine.dram_microseconds(static_cast<double>(bytes_moved));
  tasks_.emplace_back([this, &kernel, grid, duration, arguments = std::move(arguments)](double& microseconds) mutable {
    std::vector<void*> pointers;
    for (uint64_t& argument : arguments) pointers.push_back(&argument);
    launch_kernel({kernel.function,
                   {static_cast<unsigned>(grid[0]), static_cast<unsigned>(grid[1]), 1},
                   static_cast<unsigned>(kernel.threads),
                   static_cast<unsigned>(kernel.shared_bytes),
                   pointers.data()},
                  stream_);
    microseconds -= duration;
    return true;
  });
}

// Without the event, the round would look finished while its kernels still read what it has staged.
CUresult Round::mark_end() {
  const CUresult result = driver().cuEventRecord(queued_.get(), stream_);
  if (result != CUDA_SUCCESS) driver().cuStreamSynchronize(stream_);
  return result;
}

void Round::queue(double microseconds) {
  double left = microseconds;
  try {
    while (!is_queued() && tasks_[next_task_](left)) {
      ++next_task_;
      if (left <= 0) break;
    }
  } catch (...) {
    mark_end();
    throw;
  }
  if (std::isfinite(microseconds)) expected_microseconds_ += microseconds - left;
  check_driver(mark_end(), "cuEventRecord");
  kernels_.context().flush(stream_);
}

void Round::wait() const { driver().cuEventSynchronize(queued_.get()); }

bool Round::has_finished() const {
  if (!is_queued()) return false;
  const CUresult result = driver().cuEventQuery(queued_.get());
  if (result != CUDA_ERROR_NOT_READY) check_driver(result, "cuEventQuery");
  return result == CUDA_SUCCESS;
}

void Round::clear() {
  for (Page& page : pages_) page.used = 0;
  copies_.clear();
  tasks_.clear();
  next_task_ = 0;
  expected_microseconds_ = 0;
}

}  // namespace kiln
