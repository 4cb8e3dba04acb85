#include "runtime/launch/slice_clock.hpp"

#include <algorithm>

namespace kiln {
namespace {

constexpr double kLeastMicroseconds = 3;
// Until a call has been timed, a slice that is too short does less harm than one that is too long.
constexpr double kCaution = 2;
// A time that rose may include a turn of the renderer's, so it counts only in part.
constexpr double kWeightOfSlowerTimes = 0.25;

}  // namespace

// Time grows at most in proportion to the activations or the multiply-adds, but need not shrink with them.
double SliceClock::Estimate::now() const {
  return microseconds * std::max({bytes / at_bytes, growth / at_growth, 1.0});
}

SliceClock::SliceClock(const BoundProgram& binding, int stage, std::span<const int64_t> symbols, const Target& target)
    : binding_(binding),
      first_call_(binding.program().sections[stage].first_call),
      estimates_(binding.program().sections[stage].end_call - first_call_) {
  note_new_sizes(symbols);
  for (size_t call = 0; call < estimates_.size(); ++call) {
    const Program::Call& planned = binding.program().calls[first_call_ + call];
    const Step& step = *planned.step;
    Estimate& estimate = estimates_[call];
    const double microseconds =
        std::max(step.estimate.microseconds * estimate.growth / static_cast<double>(step.launches.size()),
                 target.machine.dram_microseconds(estimate.bytes));
    estimate.microseconds = kCaution * std::max(planned.share * microseconds, kLeastMicroseconds);
    estimate.at_bytes = estimate.bytes;
    estimate.at_growth = estimate.growth;
  }
  for (Measurement& measurement : measurements_) {
    measurement = {make_event(true), make_event(true)};
    measurement.predicted.reserve(estimates_.size());
  }
}

void SliceClock::note_new_sizes(std::span<const int64_t> symbols) {
  const Program& program = binding_.program();
  for (size_t call = 0; call < estimates_.size(); ++call) {
    estimates_[call].bytes = 1;
    estimates_[call].growth = std::max(program.calls[first_call_ + call].step->growth(symbols), 1.0);
  }
  for (BufferId id = 0; id < std::ssize(program.plan.buffers); ++id) {
    if (program.plan.buffers[id].kind == Buffer::Kind::Weight) continue;
    for (const int call : program.users[id]) {
      if (call >= first_call_ && call < first_call_ + std::ssize(estimates_))
        estimates_[call - first_call_].bytes += static_cast<double>(binding_.bytes_of(id));
    }
  }
}

bool SliceClock::is_known_to_fit(double microseconds) {
  learn();
  for (int call = 0; call < std::ssize(estimates_); ++call) {
    const Estimate& estimate = estimates_[call];
    if (binding_.is_skipped(first_call_ + call)) continue;
    if (!estimate.measured || estimate.bytes != estimate.at_bytes) return false;
    microseconds -= estimate.microseconds;
  }
  return microseconds >= 0;
}

int SliceClock::slice_end(int first_call, double microseconds) {
  learn();
  bool has_kernel = false;
  int end = first_call;
  for (; end < first_call_ + std::ssize(estimates_); ++end) {
    if (binding_.is_skipped(end)) continue;
    microseconds -= estimates_[end - first_call_].now();
    if (microseconds < 0 && has_kernel) break;
    has_kernel = true;
  }
  return end;
}

double SliceClock::microseconds(int first_call, int end_call) const {
  double total = 0;
  for (int call = first_call; call < end_call; ++call)
    total += binding_.is_skipped(call) ? 0 : estimates_[call - first_call_].now();
  return total;
}

void SliceClock::start(CUstream stream) {
  if (has_room()) KILN_CUDA(cuEventRecord, measurements_[started_ % measurements_.size()].start.get(), stream);
}

void SliceClock::stop(int first_call, int end_call, CUstream stream) {
  if (!has_room()) return;
  Measurement& measurement = measurements_[started_ % measurements_.size()];
  KILN_CUDA(cuEventRecord, measurement.end.get(), stream);
  measurement.first_estimate = first_call - first_call_;
  const auto first = estimates_.begin() + measurement.first_estimate;
  measurement.predicted.assign(first, first + (end_call - first_call));
  for (int call = first_call; call < end_call; ++call) {
    if (binding_.is_skipped(call)) measurement.predicted[call - first_call].microseconds = 0;
  }
  ++started_;
}

// A slice's time is shared among its calls as it was predicted. Those that were last timed without any call outside it
// have a known sum, so a surprise is put down to the others.
void SliceClock::learn() {
  for (; learnt_ < started_; ++learnt_) {
    const Measurement& measurement = measurements_[learnt_ % measurements_.size()];
    float milliseconds = 0;
    if (driver().cuEventElapsedTime(&milliseconds, measurement.start.get(), measurement.end.get()) != CUDA_SUCCESS)
      return;
    const int first = measurement.first_estimate;
    const int end = first + static_cast<int>(measurement.predicted.size());
    const auto is_known = [&](const Estimate& each) {
      return each.measured && each.bytes == each.at_bytes && each.first_beside >= first && each.end_beside <= end;
    };
    double known = 0;
    double unknown = 0;
    for (const Estimate& predicted : measurement.predicted) (is_known(predicted) ? known : unknown) += predicted.now();
    const double total = 1000.0 * milliseconds;
    const bool keeps_known = unknown > 0 && total > known;
    const double factor = keeps_known ? (total - known) / unknown : total / (known + unknown);
    auto estimate = estimates_.begin() + first;
    for (const Estimate& predicted : measurement.predicted) {
      Estimate& own = *estimate++;
      if (predicted.microseconds <= 0 || milliseconds <= 0) continue;
      const double before = predicted.now();
      const double seen = keeps_known && is_known(predicted) ? before : before * factor;
      own.microseconds = is_known(predicted) && seen > before ? before + kWeightOfSlowerTimes * (seen - before) : seen;
      own.first_beside = first;
      own.end_beside = end;
      own.at_bytes = predicted.bytes;
      own.at_growth = predicted.growth;
      own.measured = true;
    }
  }
}

}  // namespace kiln
