#pragma once

#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "kernels/tactic.hpp"
#include "runtime/device/allocator.hpp"
#include "runtime/device/work_stream.hpp"
#include "runtime/kernels/instruments.hpp"
#include "runtime/options.hpp"
#include "runtime/plans/bound_program.hpp"

namespace kiln {

// One tactic for a problem.
struct Candidate {
  // Code for the problem of `step`, as a plan of its own. The operands and results are its inputs, in that order.
  Candidate(const Step& step, StepCode made);
  Candidate() = default;

  std::string tactic;
  Resources resources;
  double estimate = 0;  // in microseconds
  StepCode code;        // without its kernels
  Plan plan;
  ProgramPtr program;         // once its kernels are loaded
  std::string failure;        // why it must not be used
  bool lacks_memory = false;  // for its kernels, which says nothing about the tactic
  double microseconds = 0;
  double uncertainty = 0;  // of that time, from the ticks of the clock
};

// Some GPUs' clocks tick only once a microsecond, which shows in every time that they give.
class ClockResolution {
 public:
  void note(uint64_t duration_ns);
  double tick_microseconds() const { return is_fine_ ? 0 : 1.024; }

 private:
  bool is_fine_ = false;
};

// How often one measurement repeats a step that takes so long. `tick_us` is 0 for a fine clock.
int repeats_for(double once_us, double tick_us);
// An idle GPU has lowered its clocks, and raises them in steps over tens of milliseconds. This keeps it at work, with a
// function that gives the time of that work, until `step_ms` bring no further fall.
void warm_up(const std::function<double()>& measure, double step_ms = 15);

// Whether the plan as a whole can be timed on a bench.
bool can_race(const Plan& plan, std::span<const Weight> weights);

// Checks and times candidates on memory of its own. It holds the GPU's turn for tuning, and needs its context current.
class Bench {
 public:
  // Thrown when other work needs the memory that the bench has. A lack of it can also be an OutOfMemory error.
  struct GaveWay {};
  enum class Outcome : uint8_t {
    Done,
    TooLarge,  // for the memory that tuning may use
    NoMemory,  // for the time being
  };

  // With `cold_weights`, every launch finds its weights outside L2.
  Bench(const ModelOptions& options, KernelLoader& kernels, Allocator& allocator, RunGate& gate,
        std::span<const Weight> weights, bool cold_weights);

  // The first candidate is `step` of `whole`, and the others must match its results.
  Outcome compare(const Plan& whole, const Step& step, std::span<Candidate> candidates,
                  std::span<const int64_t> symbols);

  // From an idle GPU, the host's cost of launching counts too. Right behind an untimed run, no delay of the host does.
  enum class Start : uint8_t { Idle, BehindRun };
  // The time of each of several programs for one graph and stage, or nothing if they are too slow for the difference to
  // matter or need too much memory.
  std::vector<double> race(std::span<const ProgramPtr> programs, std::span<const int64_t> symbols, Start start);

 private:
  class Trial;
  class Race;
  bool reserve(Block& block, int64_t bytes);
  void throw_if_unwanted() const;
  const TestData& test_data(DType type);
  double microseconds_of(const KernelGraph& graph, CUdeviceptr flushed = 0);  // which is written first, if given

  const ModelOptions& options_;
  KernelLoader& kernels_;
  Allocator& allocator_;
  RunGate& gate_;
  std::span<const Weight> weights_;
  int64_t flush_bytes_;
  Stamps stamps_;
  TuningArbiter::Turn turn_;
  std::map<DType, TestData> test_data_;
  ClockResolution clock_;
  bool is_warm_ = false;
  PinnedMemory results_;
  Block fixtures_;  // two stamps, a fault word, and reports
  Block memory_;
  WorkStream stream_;
};

}  // namespace kiln
