#include "runtime/tuning/trial.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <optional>

#include "base/cancellation.hpp"
#include "base/error.hpp"
#include "base/integer.hpp"
#include "base/small_float.hpp"
#include "base/stopwatch.hpp"
#include "kernels/kernel_reports.hpp"
#include "kernels/limits.hpp"
#include "runtime/launch/submitter.hpp"

namespace kiln {
namespace {

// Offsets in the bench's fixtures.
constexpr int64_t kStamps = 0;
constexpr int64_t kReports = kOffsetAlignment;
constexpr int64_t kReportBytes = TestData::kMostReports * sizeof(TestData::Report);
constexpr int64_t kKernelReports = kReports + kReportBytes;
constexpr int64_t kFixtureBytes = kKernelReports + sizeof(KernelReports);

// A measurement repeats a step until it lasts about this long, which is short enough for a run that has to wait for it.
// A coarse clock needs over a hundred ticks to tell the least gain that counts.
constexpr double kSliceMicroseconds = 80;
constexpr double kLeastTicks = 128;
constexpr int kMostRepeats = 12;
constexpr int kMostRepeatsOnCoarseClock = 64;
constexpr int kMostWarmingSteps = 16;
constexpr int kRounds = 4;
// After the first two rounds, a candidate that is this much slower than the best gets no more.
constexpr double kHopeless = 1.5;

std::vector<std::pair<BufferId, DType>> tensors_of(const Step& step) {
  auto tensors = step.operands;
  tensors.insert(tensors.end(), step.results.begin(), step.results.end());
  return tensors;
}

bool has_part(const Step& step, const std::function<bool(const Expr&)>& is_wanted) {
  bool is_found = false;
  std::vector<Expr> expressions = expressions_of(step.problem->group);
  for (const Group& producer : step.problem->group.producer)
    std::ranges::copy(expressions_of(producer), std::back_inserter(expressions));
  for (const Expr& expr : expressions) visit(expr, [&](const Expr& part) { is_found = is_found || is_wanted(part); });
  return is_found;
}

// A row of signed data sums to almost nothing, whose root or logarithm is NaN or magnifies the order of summing.
bool wants_signed_data(const Step& step) {
  return step.problem->group.kind != Group::Kind::Rows || !has_part(step, [](const Expr& part) {
           return part.op() == Op::Sqrt || part.op() == Op::Rsqrt || part.op() == Op::Log || part.op() == Op::Pow;
         });
}

// Tactics differ in their order of summing, and in whether they use TF32. So a float may differ by a share of the
// largest result, and one that is then quantised may land on the next code.
double tolerance(const Step& step, DType type, Precision precision, double largest) {
  const auto involves = [&](const std::function<bool(DType)>& is_wanted) {
    return std::ranges::any_of(tensors_of(step), [&](const auto& tensor) { return is_wanted(tensor.second); });
  };
  if (!is_float(type)) return is_integer(type) && bits_of(type) <= 8 && involves(is_float) ? 1 : 0;
  if (is_small_float(type)) return std::ldexp(largest, -SmallFloat::of(type).mantissa_bits);
  const auto rounds_to = [&](DType narrow) {
    return involves([&](DType other) { return other == narrow; }) ||
           has_part(step, [&](const Expr& part) { return part.op() == Op::Cast && part.storage_type() == narrow; });
  };
  const Graph& graph = step.problem->graph;
  const auto may_quantize = [&](const Node& node) {
    const auto* matmul = std::get_if<MatMul>(&node.primitive);
    return matmul && may_quantize_rows(graph, *matmul, precision);
  };
  if (rounds_to(DType::BF16) || std::ranges::any_of(graph.nodes, may_quantize)) return 0x1p-5 * largest;
  // Tensor cores add up products of small floats with fewer bits than an F32 has.
  if (involves(is_small_float)) return 0x1p-7 * largest;
  const bool is_half = rounds_to(DType::F16);
  if (is_half && precision == Precision::Fp16Accumulate) return 0x1p-5 * largest;
  return (is_half || (type == DType::F32 && precision != Precision::Strict) ? 0x1p-8 : 0x1p-14) * largest;
}

}  // namespace

Candidate::Candidate(const Step& step, StepCode made) : code(std::move(made)) {
  const auto tensors = tensors_of(step);
  std::vector<BufferId> ids;
  for (size_t position = 0; position < code.buffers.size(); ++position) {
    const bool is_tensor = position < tensors.size();
    const auto first = is_tensor ? static_cast<size_t>(std::ranges::find(tensors, tensors[position].first,
                                                                         &std::pair<BufferId, DType>::first) -
                                                       tensors.begin())
                                 : position;
    ids.push_back(first < position ? ids[first] : static_cast<BufferId>(plan.buffers.size()));
    if (first < position) continue;
    const Buffer& own = code.buffers[position];
    plan.buffers.push_back(is_tensor ? Buffer{Buffer::Kind::Input, static_cast<int>(position), own.bytes} : own);
  }
  std::vector<Launch> launches = code.launches;
  for (Launch& launch : launches) {
    replace_buffers(launch, ids);
    launch.reads.clear();
    launch.writes.clear();
  }
  plan.kernels = std::exchange(code.kernels, {});
  plan.stages.push_back({{Step{std::move(launches), step.origins}}});
}

// The candidates of one problem, on one set of tensors.
class Bench::Trial {
 public:
  Trial(Bench& bench, const Plan& whole, const Step& step, std::span<Candidate> candidates,
        std::span<const int64_t> symbols)
      : bench_(bench), step_(step), candidates_(candidates), stream_(bench.stream_.get()) {
    describe_tensors(whole, symbols);
    for (const Candidate& candidate : candidates) {
      bindings_.push_back(candidate.failure.empty() ? std::make_unique<BoundProgram>(candidate.program) : nullptr);
      if (!bindings_.back()) continue;
      BoundProgram& binding = *bindings_.back();
      binding.resize(0, symbols);
      scratch_bytes_ = std::max(scratch_bytes_, binding.scratch_bytes(0));
      counter_bytes_ = std::max(counter_bytes_, binding.counter_bytes(0));
      for (const BufferId id : candidate.program->inputs) {
        Operand& tensor = tensors_[candidate.program->plan.buffers[id].number];
        tensor.room = std::max(tensor.room, round_up(binding.bytes_of(id), kOffsetAlignment));
      }
    }
  }

  Outcome allocate() {
    int64_t bytes = scratch_bytes_ + counter_bytes_;
    const auto take = [&](int64_t room) { return std::exchange(bytes, bytes + room); };
    for (Operand& tensor : tensors_) {
      if (tensor.weight) tensor.offset = std::exchange(weight_bytes_, weight_bytes_ + tensor.room);
      if (!tensor.weight) tensor.offset = take(tensor.room);
      if (tensor.written) tensor.expected_offset = take(tensor.room);
    }
    // Weights that fill L2 by themselves are cold without help.
    const int64_t flush_bytes = weight_bytes_ > 0 && weight_bytes_ < bench_.flush_bytes_ ? bench_.flush_bytes_ : 0;
    flush_offset_ = take(flush_bytes);
    copies_offset_ = bytes;
    const int64_t spare = bench_.options_.tuning_memory_bytes - kFixtureBytes - bytes;
    if (spare < 0) return Outcome::TooLarge;
    if (flush_bytes > 0)
      copies_ = static_cast<int>(
          std::min<int64_t>(kMostRepeatsOnCoarseClock, std::min(spare, 2 * flush_bytes) / weight_bytes_));
    if (bench_.clock_.tick_microseconds() == 0) copies_ = std::min(copies_, kMostRepeats);
    if (!bench_.reserve(bench_.fixtures_, kFixtureBytes)) return Outcome::NoMemory;
    for (; !bench_.reserve(bench_.memory_, bytes + copies_ * weight_bytes_ + kOffsetAlignment); copies_ /= 2) {
      if (copies_ <= 1) return Outcome::NoMemory;
    }
    base_ = bench_.memory_.address();
    return Outcome::Done;
  }

  void run() {
    prepare_tensors();
    for (size_t number = 0; number < candidates_.size(); ++number) {
      if (bindings_[number]) check(number);
    }
    time();
  }

 private:
  struct Operand {
    DType type = DType::Undefined;
    const Weight* weight = nullptr;
    bool read = false;
    bool written = false;
    int64_t bytes = 0;
    int64_t room = 0;
    int64_t offset = 0;  // for a weight, in each copy of the weights
    int64_t expected_offset = 0;
  };

  // A buffer that the step lists twice lives at its first position.
  void describe_tensors(const Plan& whole, std::span<const int64_t> symbols) {
    const auto listed = tensors_of(step_);
    tensors_.resize(listed.size());
    for (size_t position = 0; position < listed.size(); ++position) {
      const auto [id, type] = listed[position];
      Operand& tensor = tensors_[std::ranges::find(listed, id, &std::pair<BufferId, DType>::first) - listed.begin()];
      const Buffer& buffer = whole.buffers[id];
      tensor.type = type;
      (position < step_.operands.size() ? tensor.read : tensor.written) = true;
      // A streamed weight is on the GPU by the time it is read, so test data stands in for it.
      if (buffer.kind == Buffer::Kind::Weight && !bench_.weights_[buffer.number].on_host)
        tensor.weight = &bench_.weights_[buffer.number];
      tensor.bytes = tensor.weight ? tensor.weight->bytes : buffer.bytes.evaluate(symbols);
      tensor.room = round_up(tensor.bytes, kOffsetAlignment);
    }
  }

  // Copy 0 of a weight is the engine's own, which is only read.
  CUdeviceptr address_of(const Operand& tensor, int copy) const {
    if (!tensor.weight) return base_ + tensor.offset;
    return copy == 0 ? tensor.weight->address() : base_ + copies_offset_ + (copy - 1) * weight_bytes_ + tensor.offset;
  }

  void reset(const Operand& tensor) {
    if (tensor.bytes == 0) return;
    const auto seed = static_cast<uint32_t>(&tensor - tensors_.data()) * 0x3779b1U;
    if (tensor.read)
      return bench_.test_data(tensor.type)
          .fill(address_of(tensor, 0), tensor.bytes, seed, wants_signed_data(step_), stream_);
    KILN_CUDA(cuMemsetD8Async, address_of(tensor, 0), 0, tensor.bytes, stream_);
  }

  void prepare_tensors() {
    if (counter_bytes_ > 0) KILN_CUDA(cuMemsetD8Async, base_ + scratch_bytes_, 0, counter_bytes_, stream_);
    for (const Operand& tensor : tensors_) {
      if (!tensor.weight && !tensor.written) reset(tensor);
      for (int copy = 1; tensor.weight && tensor.bytes > 0 && copy <= copies_; ++copy) {
        KILN_CUDA(cuMemcpyDtoDAsync, address_of(tensor, copy), address_of(tensor, 0), tensor.bytes, stream_);
      }
    }
  }

  void for_each_call(size_t number, int copy, const std::function<void(const KernelCall&)>& use) {
    BoundProgram& binding = *bindings_[number];
    const Program& program = binding.program();
    binding.place(0, base_, base_ + scratch_bytes_);
    for (const BufferId id : program.inputs)
      binding.set_address(id, address_of(tensors_[program.plan.buffers[id].number], copy));
    for (const BufferId id : program.reports) binding.set_address(id, bench_.fixtures_.address() + kKernelReports);
    binding.refresh(0);
    for (int call = 0; call < std::ssize(program.calls); ++call) {
      if (!binding.is_skipped(call)) use(binding.call(call));
    }
  }

  void check(size_t number) {
    Candidate& candidate = candidates_[number];
    bench_.throw_if_unwanted();
    for (const Operand& tensor : tensors_) {
      if (tensor.written) reset(tensor);
    }
    try {
      for_each_call(number, 0, [&](const KernelCall& call) { launch_kernel(call, stream_); });
    } catch (const Error& error) {
      if (number == 0 || error.kind() == ErrorKind::OutOfMemory) throw;
      candidate.failure = error.what();
    }
    const CUresult result = driver().cuStreamSynchronize(stream_);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) throw_driver_error(result, "cuStreamSynchronize");
    if (result != CUDA_SUCCESS) {
      fail(ErrorKind::Driver, "the tactic {} failed on {} ({})", candidate.tactic, step_.origins, describe(result));
    }
    for (const Operand& tensor : tensors_) {
      if (!tensor.written || tensor.bytes == 0 || !candidate.failure.empty()) continue;
      if (number == 0) {
        KILN_CUDA(cuMemcpyDtoDAsync, base_ + tensor.expected_offset, address_of(tensor, 0), tensor.bytes, stream_);
      } else {
        candidate.failure = mismatch(tensor);
      }
    }
  }

  std::string mismatch(const Operand& tensor) {
    const CUdeviceptr reports = bench_.fixtures_.address() + kReports;
    const int count =
        bench_.test_data(tensor.type)
            .compare(base_ + tensor.expected_offset, address_of(tensor, 0), tensor.bytes, reports, stream_);
    KILN_CUDA(cuMemcpyDtoHAsync, bench_.results_.get(), reports, count * sizeof(TestData::Report), stream_);
    bench_.stream_.wait();
    float error = 0;
    float magnitude = 0;
    for (const auto& report : std::span(reinterpret_cast<const TestData::Report*>(bench_.results_.get()), count)) {
      error = std::max(error, report.largest_error);
      magnitude = std::max(magnitude, report.largest_magnitude);
    }
    if (error <= tolerance(step_, tensor.type, bench_.options_.precision, magnitude)) return {};
    return format("its results differ by {:.3g}, on values up to {:.3g}", error, magnitude);
  }

  // A step that is repeated first runs once untimed, which brings its code and its activations into the caches.
  KernelGraph timing_graph(size_t number, int repeats) {
    KernelGraph graph;
    bool early = false;
    const auto append = [&](const KernelCall& call) {
      graph.append(call, early);
      early = bench_.options_.dependent_launch;
    };
    if (repeats > 1) for_each_call(number, 0, append);
    Stamps::Arguments stamp{bench_.fixtures_.address() + kStamps};
    graph.append(bench_.stamps_.call(stamp));
    early = false;
    for (int repeat = 0; repeat < repeats; ++repeat)
      for_each_call(number, copies_ == 0 ? 0 : 1 + repeat % copies_, append);
    stamp.address += sizeof(uint64_t);
    graph.append(bench_.stamps_.call(stamp));
    graph.instantiate();
    return graph;
  }

  void time() {
    const auto works = [](const Candidate& candidate) { return candidate.failure.empty(); };
    if (std::ranges::count_if(candidates_, works) < 2) return;
    // Another process can take the GPU in the middle of any measurement, so only the least of several counts.
    const KernelGraph once = timing_graph(0, 1);
    const auto once_us = [&] { return std::min(bench_.microseconds_of(once), bench_.microseconds_of(once)); };
    if (!std::exchange(bench_.is_warm_, true)) {
      const KernelGraph slice = timing_graph(0, repeats_for(once_us(), 0));
      warm_up([&] { return bench_.microseconds_of(slice); });
    }
    const double tick_us = bench_.clock_.tick_microseconds();
    const int repeats = repeats_for(once_us(), tick_us);

    std::vector<std::optional<KernelGraph>> graphs(candidates_.size());
    double best_us = std::numeric_limits<double>::infinity();
    for (int round = 0; round < kRounds; ++round) {
      for (size_t number = 0; number < candidates_.size(); ++number) {
        Candidate& candidate = candidates_[number];
        if (!works(candidate) || (round >= 2 && candidate.microseconds > kHopeless * best_us)) continue;
        if (round == 0) graphs[number] = timing_graph(number, repeats);
        const double each_us =
            bench_.microseconds_of(*graphs[number], copies_ > 0 ? base_ + flush_offset_ : 0) / repeats;
        candidate.uncertainty = tick_us / repeats;
        candidate.microseconds = round == 0 ? each_us : std::min(candidate.microseconds, each_us);
        best_us = std::min(best_us, each_us);
      }
    }
  }

  Bench& bench_;
  const Step& step_;
  std::span<Candidate> candidates_;
  CUstream stream_;
  std::vector<std::unique_ptr<BoundProgram>> bindings_;
  std::vector<Operand> tensors_;
  int64_t scratch_bytes_ = 0;
  int64_t counter_bytes_ = 0;
  int64_t weight_bytes_ = 0;  // of one copy
  int copies_ = 0;
  int64_t copies_offset_ = 0;
  int64_t flush_offset_ = 0;  // of what is written to flush L2
  CUdeviceptr base_ = 0;
};

void ClockResolution::note(uint64_t duration_ns) {
  constexpr uint64_t kJitterNs = 32;
  const auto is_near_multiple_of = [&](uint64_t tick_ns) {
    return (duration_ns + kJitterNs) % tick_ns <= 2 * kJitterNs;
  };
  is_fine_ = is_fine_ || !(is_near_multiple_of(1000) || is_near_multiple_of(1024));
}

int repeats_for(double once_us, double tick_us) {
  const double slice_us = tick_us > 0 ? kLeastTicks * tick_us : kSliceMicroseconds;
  const int most = tick_us > 0 ? kMostRepeatsOnCoarseClock : kMostRepeats;
  return static_cast<int>(std::clamp<double>(slice_us / std::max(once_us, 1.0), 1, most));
}

void warm_up(const std::function<double()>& measure, double step_ms) {
  constexpr double kLeastFall = 0.98;
  double least_us = std::numeric_limits<double>::infinity();
  for (int step = 0; step < kMostWarmingSteps; ++step) {
    const double before_us = least_us;
    const Stopwatch watch;
    do {
      least_us = std::min(least_us, measure());
    } while (watch.milliseconds() < step_ms);
    if (least_us >= kLeastFall * before_us) return;
  }
}

Bench::Bench(const ModelOptions& options, KernelLoader& kernels, Allocator& allocator, RunGate& gate,
             std::span<const Weight> weights, bool cold_weights)
    : options_(options),
      kernels_(kernels),
      allocator_(allocator),
      gate_(gate),
      weights_(weights),
      flush_bytes_(
          cold_weights ? std::min(2 * int64_t{kernels.target().machine.l2_bytes}, options.tuning_memory_bytes / 4) : 0),
      stamps_(kernels),
      turn_(TuningArbiter::of(kernels.context().device())),
      results_(allocate_pinned(kReportBytes)),
      stream_(options.work_stream) {}

Bench::Outcome Bench::compare(const Plan& whole, const Step& step, std::span<Candidate> candidates,
                              std::span<const int64_t> symbols) {
  throw_if_unwanted();
  Trial trial(*this, whole, step, candidates, symbols);
  stream_.wait();
  const Outcome outcome = trial.allocate();
  if (outcome == Outcome::Done) trial.run();
  stream_.wait();
  return outcome;
}

const TestData& Bench::test_data(DType type) { return test_data_.try_emplace(type, kernels_, type).first->second; }

bool Bench::reserve(Block& block, int64_t bytes) {
  if (block.bytes() >= bytes) return true;
  block = {};
  allocator_.trim();
  block = allocator_.try_allocate(bytes, stream_.get());
  return block.bytes() > 0;
}

void Bench::throw_if_unwanted() const {
  throw_if_cancelled();
  if (turn_.must_give_way()) throw GaveWay{};
}

double Bench::microseconds_of(const KernelGraph& graph, CUdeviceptr flushed) {
  throw_if_unwanted();
  std::array<uint64_t, 2> times{};
  gate_.measure(stream_.get(), [&] {
    if (flushed != 0) KILN_CUDA(cuMemsetD8Async, flushed, 0, flush_bytes_, stream_.get());
    graph.launch(stream_.get());
    KILN_CUDA(cuMemcpyDtoHAsync, results_.get(), fixtures_.address() + kStamps, sizeof times, stream_.get());
  });
  std::memcpy(times.data(), results_.get(), sizeof times);
  clock_.note(times[1] - times[0]);
  return static_cast<double>(times[1] - times[0]) / 1000;
}

}  // namespace kiln
