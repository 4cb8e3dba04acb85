#include "plan/depth_first.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>
#include <utility>

#include "graph/access.hpp"
#include "plan/offsets.hpp"
#include "plan/wavefront.hpp"

namespace kiln {
namespace {

constexpr size_t kLongestRun = 32;
constexpr double kMostRounds = 128;
constexpr double kLeastGain = 0.03;
constexpr double kPeakSlack = 0.03;  // for statistics and other small tensors beside the large ones

void for_each_buffer(auto& step, const auto& action) {
  for (auto* tensors : {&step.operands, &step.results}) {
    for (auto& tensor : *tensors) action(tensor.first);
  }
}

// Whether a step's tensors are too large for L2, and its bands need not be.
bool suits_bands(const Step& step, const Machine& machine, const CompileOptions& options) {
  const double fills = step.resources.activation_bytes / (machine.l2_for_bands * machine.l2_bytes);
  return step.slabs.blocks > 0 &&
         (has_words(options.tactics.filter, kWavefrontWord) || (fills > 1 && fills <= kMostRounds));
}

class RunFinder {
 public:
  RunFinder(Plan& plan, std::span<Step> steps, const Machine& machine, const CompileOptions& options)
      : plan_(plan),
        steps_(steps),
        machine_(machine),
        options_(options),
        l2_bytes_(machine.l2_for_bands * machine.l2_bytes),
        is_forced_(has_words(options.tactics.filter, kWavefrontWord)),
        lifetimes_(plan.buffers.size(), kUnused) {
    find_lifetimes();
    for (int step = 0; step < std::ssize(steps); ++step) most_bytes_ = std::max(most_bytes_, bytes_alive({step, step}));
    if (options.tactics.workspace_bytes == 0) most_bytes_ *= 1 + kPeakSlack;
  }

  void run() {
    for (size_t first = 0; first < steps_.size();) {
      std::optional<Run> best = best_run_from(first);
      if (best) adopt(*best);
      first += best ? best->steps.size() : 1;
    }
  }

 private:
  static constexpr Lifetime kUnused{std::numeric_limits<int>::max(), -1};

  struct Run {
    int end() const { return first + static_cast<int>(steps.size()); }

    int first;
    std::vector<SweptStep> steps;
    std::vector<BufferId> places;  // the buffer that stands for each
    std::vector<int> last_uses;    // of those
    int lines_behind = 0;
    double share_behind = 0;  // of the image: a step that cannot lag by lines may stay a whole slab further behind
    Wavefront wavefront;
  };

  // In steps. What another stage or the host uses lives throughout.
  void find_lifetimes() {
    const auto use = [&](BufferId buffer, int step) {
      lifetimes_[buffer] = {std::min(lifetimes_[buffer].first, step), std::max(lifetimes_[buffer].last, step)};
    };
    const auto end = static_cast<int>(steps_.size());
    for (const Stage& stage : plan_.stages) {
      const bool is_own = stage.steps.data() == steps_.data();
      for (int number = 0; number < std::ssize(stage.steps); ++number) {
        for_each_buffer(stage.steps[number], [&](BufferId buffer) {
          use(buffer, is_own ? number : -1);
          use(buffer, is_own ? number : end);
        });
      }
      for (const SymbolRead& read : stage.reads) use(read.buffer, end);
    }
  }

  double scratch_bytes(BufferId id) const {
    const Buffer& buffer = plan_.buffers[id];
    return buffer.kind == Buffer::Kind::Scratch && buffer.bytes.is_constant()
               ? static_cast<double>(buffer.bytes.constant())
               : 0;
  }

  double bytes_alive(const Lifetime& during, std::span<const BufferId> places = {}) const {
    double bytes = 0;
    for (BufferId id = 0; id < std::ssize(lifetimes_); ++id) {
      if (lifetimes_[id].first <= during.last && lifetimes_[id].last >= during.first &&
          (places.empty() || places[id] == id)) {
        bytes += scratch_bytes(id);
      }
    }
    return bytes;
  }

  const Sweep& sweep_for(const Step& step, int lag) {
    const auto [entry, is_new] = sweeps_.try_emplace({step.problem->identity, lag});
    Sweep& sweep = entry->second;
    if (!is_new) return sweep;
    sweep = sweep_of(*step.problem, step.slabs, lag);
    if (lag == 0) sweep.first_blocks.back() = step.launches[step.slabs.launch].grid[0].constant();
    if (step.launches.size() > step.slabs.launch + 1) add_last_slab(step, sweep);
    std::erase_if(sweep.accesses, [&](const Sweep::Access& access) {
      return step.problem->graph[access.tensor].kind == ValueKind::Weight;
    });
    return sweep;
  }

  // The later launches are taken to use all of each tensor that they use.
  static void add_last_slab(const Step& step, Sweep& sweep) {
    sweep.first_blocks.push_back(sweep.first_blocks.back());
    for (Sweep::Access& access : sweep.accesses) access.bytes.push_back(kNoBytes);
    for (int tensor = 0; tensor < step.problem->tensor_count(); ++tensor) {
      const Value& value = step.problem->graph[tensor];
      for (const Launch& launch : std::span(step.launches).subspan(step.slabs.launch + 1)) {
        const bool writes = std::ranges::count(launch.writes, tensor) > 0;
        if (!writes && std::ranges::count(launch.reads, tensor) == 0) continue;
        sweep.accesses.push_back({tensor, writes, {static_cast<size_t>(sweep.slabs()), kNoBytes}});
        sweep.accesses.back().bytes.back() = {0, end_of(value).constant() - 1};
      }
    }
  }

  static BufferId buffer_of(const Step& step, size_t tensor) {
    return (tensor < step.operands.size() ? step.operands[tensor] : step.results[tensor - step.operands.size()]).first;
  }

  Run empty_run(size_t first) const {
    Run run{.first = static_cast<int>(first), .places = std::vector<BufferId>(plan_.buffers.size())};
    std::iota(run.places.begin(), run.places.end(), 0);
    for (const Lifetime& lifetime : lifetimes_) run.last_uses.push_back(lifetime.last);
    return run;
  }

  // A new result takes the buffer of its size that the run was done with last.
  void place_result(Run& run, BufferId result) const {
    if (lifetimes_[result].first != run.end() || run.places[result] != result || scratch_bytes(result) == 0) return;
    int latest = run.first - 1;
    for (BufferId id = 0; id < std::ssize(run.places); ++id) {
      const int last_use = run.last_uses[id];
      if (run.places[id] != id || last_use >= run.end() || last_use <= latest ||
          scratch_bytes(id) != scratch_bytes(result))
        continue;
      latest = last_use;
      run.places[result] = id;
    }
    run.last_uses[run.places[result]] = lifetimes_[result].last;
  }

  // Each convolution lags by what its windows reach below, beyond the lag of the steps before.
  void extend(Run& run) {
    const Step& step = steps_[run.end()];
    for (const auto& [result, type] : step.results) place_result(run, result);
    if (!run.steps.empty()) run.lines_behind += lines_read_below(*step.problem);
    const Slabs& slabs = step.slabs;
    int lag = 0;
    if (slabs.lines > 0) {
      const int64_t height = slabs.image_rows * slabs.lines / slabs.rows;
      run.lines_behind += static_cast<int>(std::ceil(std::exchange(run.share_behind, 0) * static_cast<double>(height)));
      lag = run.lines_behind % slabs.lines;
    }
    SweptStep& swept = run.steps.emplace_back(SweptStep{&step, sweep_for(step, lag), lag});
    for (Sweep::Access& access : swept.sweep.accesses) access.tensor = run.places[buffer_of(step, access.tensor)];
    if (slabs.lines == 0 && run.steps.size() > 1) run.share_behind += 1.0 / swept.sweep.slabs();
  }

  // Its tensors are all alive at once, so it ends where they would raise the plan's peak.
  Run run_of(size_t first, size_t length) {
    Run run = empty_run(first);
    while (run.steps.size() < length) {
      extend(run);
      if (!is_forced_ && run.steps.size() > 1 && bytes_alive({run.first, run.end() - 1}, run.places) > most_bytes_)
        return run_of(first, run.steps.size() - 1);
    }
    return run;
  }

  // The length of the run from `first` that saves the most with these times, or 0 if none saves enough.
  size_t best_length(size_t first, std::span<const double> microseconds) const {
    size_t best = 0;
    double before = 0;
    double saving = 0;
    double most = 0;
    for (size_t length = 1; length <= microseconds.size(); ++length) {
      before += steps_[first + length - 1].estimate.microseconds;
      saving += steps_[first + length - 1].estimate.microseconds - microseconds[length - 1];
      if (length == 1 || saving < std::max(most, kLeastGain * before)) continue;
      best = length;
      most = saving;
    }
    return best;
  }

  // Small bands fit more surely, and large ones waste less at their ends.
  void schedule(Run& run) const {
    double bytes = 0;
    for (const SweptStep& swept : run.steps) bytes = std::max(bytes, swept.step->resources.activation_bytes);
    std::set<double> choices;
    for (const double share : {1.0, 0.75, 0.5})
      choices.insert(is_forced_ ? kMostRounds : std::min(std::ceil(bytes / (share * l2_bytes_)), kMostRounds));
    for (const double rounds : choices) {
      Wavefront wavefront = plan_wavefront(run.steps, static_cast<int>(rounds), machine_);
      if (run.wavefront.bands.empty() || wavefront.microseconds() < run.wavefront.microseconds())
        run.wavefront = std::move(wavefront);
    }
  }

  // A step's problem and the one before it. Layers repeat.
  Fingerprint pair_at(size_t step) const {
    return steps_[step - 1].problem->identity.then(steps_[step].problem->identity);
  }

  // A step gains no more in other runs, unless it had to wait for all of an earlier one.
  void give_up(const Run& run) {
    const auto& [bands, estimates] = run.wavefront;
    for (size_t number = 1; number < bands.size() && 2 * bands[number].size() > bands[0].size(); ++number) {
      double& least = in_vain_.try_emplace(pair_at(run.first + number), HUGE_VAL).first->second;
      least = std::min(least, estimates[number].microseconds);
    }
  }

  // The microseconds that the steps of the longest run from `first` may take, at best.
  std::vector<double> hopes_from(size_t first) const {
    std::vector<double> hopes;
    for (size_t step = first; step < std::min(first + kLongestRun, steps_.size()); ++step) {
      if (!suits_bands(steps_[step], machine_, options_)) break;
      const auto known = step == 0 ? in_vain_.end() : in_vain_.find(pair_at(step));
      hopes.push_back(known == in_vain_.end() ? estimate(steps_[step].resources, machine_, 0).microseconds
                                              : known->second);
    }
    return hopes;
  }

  std::optional<Run> best_run_from(size_t first) {
    const std::vector<double> hopes = hopes_from(first);
    // A run is shortened until all of it is worth having.
    for (size_t length = is_forced_ ? hopes.size() : best_length(first, hopes); length > 1;) {
      Run run = run_of(first, length);
      schedule(run);
      if (is_forced_) return run;
      std::vector<double> microseconds;
      for (const Estimate& estimate : run.wavefront.estimates) microseconds.push_back(estimate.microseconds);
      length = best_length(first, microseconds);
      if (length == run.steps.size()) return run;
      if (length == 0) give_up(run);
    }
    return std::nullopt;
  }

  void adopt(Run& run) {
    for (size_t number = 0; number < run.steps.size(); ++number) {
      Step& step = steps_[run.first + number];
      step.bands = std::move(run.wavefront.bands[number]);
      step.lag = run.steps[number].lag;
      step.takes_turns_with_previous = number > 0;
      step.estimate = run.wavefront.estimates[number];
    }
    for (BufferId id = 0; id < std::ssize(run.places); ++id) {
      if (run.places[id] == id) continue;
      int& last = lifetimes_[run.places[id]].last;
      last = std::max(last, std::exchange(lifetimes_[id], kUnused).last);
    }
    for (Stage& stage : plan_.stages) {
      for (Step& step : stage.steps) for_each_buffer(step, [&](BufferId& buffer) { buffer = run.places[buffer]; });
      for (SymbolRead& read : stage.reads) read.buffer = run.places[read.buffer];
    }
  }

  Plan& plan_;
  std::span<Step> steps_;
  const Machine& machine_;
  const CompileOptions& options_;
  double l2_bytes_;
  bool is_forced_;
  double most_bytes_ = 0;
  std::map<Fingerprint, double> in_vain_;  // the least microseconds of a step in runs that were given up, by pair_at
  std::vector<Lifetime> lifetimes_;
  std::map<std::pair<Fingerprint, int>, Sweep> sweeps_;  // by problem and lag
};

}  // namespace

void run_depth_first(Plan& plan, const Machine& machine, const CompileOptions& options) {
  if (std::ranges::count(options.tactics.disabled, kWavefrontWord) > 0) return;
  for (Stage& stage : plan.stages) {
    if (std::ranges::any_of(stage.steps, [&](const Step& step) { return suits_bands(step, machine, options); }))
      RunFinder(plan, stage.steps, machine, options).run();
  }
}

}  // namespace kiln
