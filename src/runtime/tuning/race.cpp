#include <algorithm>
#include <deque>
#include <limits>

#include "base/integer.hpp"
#include "kernels/kernel_reports.hpp"
#include "runtime/launch/submitter.hpp"
#include "runtime/tuning/trial.hpp"

namespace kiln {

bool can_race(const Plan& plan, std::span<const Weight> weights) {
  // The data is made up, which an app's operator may not survive.
  const auto is_custom = [](const Kernel& kernel) { return kernel.launcher != nullptr; };
  return plan.stages.size() == 1 && std::ranges::none_of(weights, &Weight::on_host) &&
         std::ranges::none_of(plan.kernels, is_custom);
}

// Whole programs for one graph, on one set of tensors.
class Bench::Race {
 public:
  Race(Bench& bench, std::span<const ProgramPtr> programs, std::span<const int64_t> symbols)
      : bench_(bench), stream_(bench.stream_.get()), bindings_(programs.begin(), programs.end()) {
    int64_t counter_bytes = 0;
    for (BoundProgram& binding : bindings_) {
      binding.resize(0, symbols);
      scratch_bytes_ = std::max(scratch_bytes_, binding.scratch_bytes(0));
      counter_bytes = std::max(counter_bytes, binding.counter_bytes(0));
    }
    bytes_ = scratch_bytes_ + counter_bytes;
    reports_offset_ = take(sizeof(KernelReports));
    lay_out_tensors();
  }

  bool allocate() {
    return bytes_ <= bench_.options_.tuning_memory_bytes && bench_.reserve(bench_.memory_, bytes_ + kOffsetAlignment);
  }

  std::vector<double> run(Start start) {
    constexpr int kRounds = 8;
    constexpr double kLongestMicroseconds = 30000;
    // After the first two, a program that is this much slower than the best gets no more.
    constexpr double kHopeless = 1.03;
    fill_inputs();
    std::vector<Submitter> submitters;
    for (BoundProgram& binding : bindings_) {
      bind(binding);
      submitters.emplace_back(CommandList(binding, 0), SubmitOptions{GraphUse::Fixed, bench_.options_.dependent_launch})
          .build_graphs(stream_);
    }
    std::vector<double> times(submitters.size(), std::numeric_limits<double>::infinity());
    for (int round = 0; round < (start == Start::Idle ? kRounds : kRounds / 2); ++round) {
      for (size_t number = 0; number < times.size(); ++number) {
        if (round < 2 || times[number] < kHopeless * std::ranges::min(times))
          times[number] = std::min(times[number], microseconds_of(submitters[number], start));
      }
      if (std::ranges::min(times) > kLongestMicroseconds) return {};
    }
    return times;
  }

 private:
  const Program& first() const { return bindings_.front().program(); }
  int64_t take(int64_t bytes) { return std::exchange(bytes_, bytes_ + round_up(bytes, kOffsetAlignment)); }

  // A state is updated in place where it can be, as apps do.
  void lay_out_tensors() {
    const BoundProgram& binding = bindings_.front();
    const std::vector<Buffer>& buffers = first().plan.buffers;
    for (const BufferId id : first().inputs) offsets_[id] = take(binding.bytes_of(id));
    for (const BufferId id : first().sections[0].outputs) {
      const auto past = std::ranges::find_if(first().inputs, [&](BufferId input) {
        return buffers[input].number == buffers[id].updated_input && binding.bytes_of(input) == binding.bytes_of(id);
      });
      offsets_[id] = past != first().inputs.end() ? offsets_[*past] : take(binding.bytes_of(id));
    }
  }

  // Integers are ones, because a mask or a length of zeros leaves attention nothing to do.
  void fill_inputs() const {
    const CUdeviceptr base = bench_.memory_.address();
    KILN_CUDA(cuMemsetD8Async, base, 0, bytes_, stream_);
    std::map<BufferId, DType> types;
    for (const Step& step : first().plan.stages[0].steps) types.insert(step.operands.begin(), step.operands.end());
    for (const BufferId id : first().inputs) {
      if (is_float(types[id]) || types[id] == DType::Undefined || bits_of(types[id]) < 8) continue;
      std::vector<uint8_t> ones(bindings_.front().bytes_of(id));
      for (size_t byte = 0; byte < ones.size(); byte += size_of(types[id])) ones[byte] = 1;
      if (!ones.empty()) KILN_CUDA(cuMemcpyHtoDAsync, base + offsets_.at(id), ones.data(), ones.size(), stream_);
    }
  }

  void bind(BoundProgram& binding) const {
    const CUdeviceptr base = bench_.memory_.address();
    const Program& program = binding.program();
    binding.place(0, base, base + scratch_bytes_);
    for (const auto& [id, offset] : offsets_) binding.set_address(id, base + offset);
    for (const BufferId id : program.reports) binding.set_address(id, base + reports_offset_);
    for (const BufferId id : program.weights)
      binding.set_address(id, bench_.weights_[program.plan.buffers[id].number].address());
    binding.refresh(0);
  }

  double microseconds_of(Submitter& submitter, Start start) const {
    bench_.throw_if_unwanted();
    bench_.gate_.measure(stream_, [&] {
      if (start == Start::BehindRun) submitter.submit(stream_);
      KILN_CUDA(cuEventRecord, start_.get(), stream_);
      submitter.submit(stream_);
      KILN_CUDA(cuEventRecord, end_.get(), stream_);
    });
    float milliseconds = 0;
    KILN_CUDA(cuEventElapsedTime, &milliseconds, start_.get(), end_.get());
    return 1000.0 * milliseconds;
  }

  Bench& bench_;
  CUstream stream_;
  std::deque<BoundProgram> bindings_;
  int64_t scratch_bytes_ = 0;
  int64_t bytes_ = 0;
  int64_t reports_offset_ = 0;
  std::map<BufferId, int64_t> offsets_;  // of the inputs and outputs
  Event start_ = make_event(true);
  Event end_ = make_event(true);
};

std::vector<double> Bench::race(std::span<const ProgramPtr> programs, std::span<const int64_t> symbols, Start start) {
  Race race(*this, programs, symbols);
  return race.allocate() ? race.run(start) : std::vector<double>();
}

}  // namespace kiln
