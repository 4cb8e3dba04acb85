#include <cmath>
#include <thread>

#include "base/stopwatch.hpp"
#include "runtime/cache/memory_cache.hpp"
#include "runtime/harness.hpp"
#include "runtime/tuning/playoff.hpp"
#include "runtime/tuning/trial.hpp"

namespace kiln::testing {
namespace {

class Tuners : public EngineTest {
 protected:
  Tuners() {
    options.specialize = Specialize::Eager;
    options.tuning_candidates = 2;
    options.max_aux_streams = 0;
  }
};

TEST_F(Tuners, TakeTurnsOnAGpu) {
  std::atomic<int> at_work = 0;
  std::atomic<int> problems = 0;
  // A tuner logs each problem during its turn.
  const auto linger = [&](Severity, const std::string& message) {
    if (!message.starts_with("Tuning")) return;
    EXPECT_EQ(++at_work, 1);
    ++problems;
    std::this_thread::sleep_for(std::chrono::milliseconds(150));
    --at_work;
  };
  options.logger = Logger(linger, Severity::Verbose);
  {
    std::vector<std::jthread> threads;
    for (unsigned number = 0; number < 3; ++number)
      threads.emplace_back([&, number] { make(Network(number, 3).model); });
  }
  EXPECT_GE(problems, 3);
}

TEST_F(Tuners, DoNotReuseAResultForAnotherLengthOfASum) {
  options.memory_cache = std::make_shared<MemoryCache>();
  const Model model{"product",
                    {{"a", DType::F32, Sizes{16, -1}}, {"b", DType::F32, Sizes{-1, 16}}},
                    {{"y", DType::F32}},
                    {},
                    {node("MatMul", {"a", "b"}, "y")}};
  // The fifth depth makes a plan in which it is free. The record of hot shapes differs with the auxiliary streams.
  const auto last_plan_of = [&](int64_t last_depth) {
    ++options.max_aux_streams;
    Engine engine = make(model);
    EngineStatistics before;
    for (const int64_t depth : Sizes{8, 16, 24, 32, last_depth}) {
      before = engine.statistics();
      caller.run(engine, {random_tensor({16, depth}, 0), random_tensor({depth, 16}, 1)});
    }
    return engine.statistics().problems_tuned - before.problems_tuned;
  };
  constexpr int kProblems = 2;  // the transposition of b, and the product
  EXPECT_EQ(last_plan_of(64), kProblems);
  EXPECT_EQ(last_plan_of(64), 0);
  EXPECT_EQ(last_plan_of(96), kProblems);
}

TEST_F(Tuners, SkipOnlyWhatDoesNotFitAndTryItAgainLater) {
  constexpr int64_t kRows = 256;
  Model model{"two",
              {{"x", DType::F32, Sizes{kRows, 64}}, {"s", DType::F32, Sizes{4, 64}}},
              {{"y", DType::F32}, {"t", DType::F32}}};
  model.initializers = {{"w", random_tensor({64, 64}, 1)}, {"v", random_tensor({64, 16}, 2)}};
  model.nodes = {node("MatMul", {"x", "w"}, "y"), node("MatMul", {"s", "v"}, "t")};
  options.memory_budget_bytes = 3 * kRows * 64 * 4;  // the large problem's tensors alone
  Engine engine = make(model);
  const std::vector<Tensor> inputs{random_tensor({kRows, 64}, 3), random_tensor({4, 64}, 4)};
  const Tensor untuned = caller.run(engine, inputs)[0];
  EXPECT_EQ(engine.statistics().problems_tuned, 1);
  EXPECT_EQ(engine.statistics().plan, "specialized");

  engine.set_memory_budget(0);
  std::this_thread::sleep_for(std::chrono::milliseconds(600));
  for (const Stopwatch watch; engine.statistics().plan != "tuned" && watch.milliseconds() < 60000;)
    expect_close(caller.run(engine, inputs)[0], untuned);
  EXPECT_EQ(engine.statistics().plan, "tuned");
  EXPECT_EQ(engine.statistics().problems_tuned, 2);
}

// Each of these calls fails in turn: for a plan's kernels, for a candidate's, and for the bench's own needs.
TEST_F(Tuners, RecordNothingThatALackOfMemoryDecidedAndTryAgain) {
  NEEDS_SIMULATOR();
  options.compile_threads = 1;
  const Model model{"product",
                    {{"x", DType::F32, Sizes{-1, 16}}},
                    {{"y", DType::F32}},
                    {{"w", random_tensor({16, 16}, 1)}},
                    {node("MatMul", {"x", "w"}, "y")}};
  const Tensor x = random_tensor({16, 16}, 2);
  for (const char* name : {"cuLinkComplete", "cuModuleLoadData", "cuLaunchKernelEx", "cuMemHostAlloc"}) {
    bool has_failed = true;
    for (uint64_t call = 1; has_failed; ++call) {
      SCOPED_TRACE(format("call {} of {}", call, name));
      Engine engine = make(model);
      SIMULATOR(kiln_sim_reset_counts)();
      SIMULATOR(kiln_sim_fail_call)(name, call, CUDA_ERROR_OUT_OF_MEMORY);
      try {
        caller.run(engine, {x});
      } catch (const Error& error) {
        EXPECT_EQ(error.kind(), ErrorKind::OutOfMemory);  // the run's own call
      }
      has_failed = SIMULATOR(kiln_sim_call_count)(name) >= call;
      SIMULATOR(kiln_sim_clear_faults)();
      engine.wait_until_settled();
      caller.run(engine, {x});
      EXPECT_EQ(engine.statistics().plan, "tuned");
      EXPECT_EQ(engine.statistics().problems_tuned, 1);
      EXPECT_THAT(warnings(), ::testing::Each(::testing::HasSubstr("a slower one stays in use")));
    }
  }
}

TEST_F(Tuners, TakeNoMemoryFromOthersForTheirKernels) {
  NEEDS_SIMULATOR();
  const Network network;
  options.persistent_scratch = true;
  options.tune = false;
  Engine idle = make(network.model);  // which has the untuned plan's kernels loaded
  caller.check(idle, network, 3);
  options.tune = true;
  Engine engine = make(network.model);
  SIMULATOR(kiln_sim_fail_call)("cuModuleLoadData", 0, CUDA_ERROR_OUT_OF_MEMORY);
  caller.check(engine, network, 3);
  EXPECT_EQ(engine.statistics().plan, "specialized");
  EXPECT_GT(idle.statistics().scratch_bytes, 0);
}

TEST(Playoffs, IgnoreARaceThatAnotherProcessSlowed) {
  Standing standing;
  const auto winner_of = [&](const std::vector<double>& microseconds) { return standing.judge(microseconds); };
  EXPECT_EQ(winner_of({1000, 1050, 980}), 2U);
  EXPECT_EQ(winner_of({1400, 990, 1300}), 0U);
  EXPECT_EQ(winner_of({1400, 1300, 960}), 2U);
  EXPECT_EQ(winner_of({960, 959}), 0U);  // within noise
  EXPECT_EQ(winner_of({900, 920}), 0U);
  EXPECT_EQ(winner_of({960, 920}), 0U);
}

TEST(Clocks, AreCoarseUntilATimeLiesBetweenTicks) {
  ClockResolution clock;
  for (const uint64_t nanoseconds : {0, 3072, 81920, 5000, 6976, 8032}) clock.note(nanoseconds);
  EXPECT_GE(clock.tick_microseconds(), 1);
  clock.note(2496);
  clock.note(4096);
  EXPECT_EQ(clock.tick_microseconds(), 0);
}

TEST(Clocks, ThatAreCoarseGetEnoughRepeatsToShowTheLeastGain) {
  const double tick_us = ClockResolution().tick_microseconds();
  for (const double once_us : {2.0, 3.0, 10.0, 70.0, 500.0}) {
    EXPECT_LT(tick_us, 0.02 * once_us * repeats_for(once_us, tick_us)) << once_us;
    EXPECT_LE(once_us * repeats_for(once_us, 0), std::max(once_us, 80.0)) << once_us;
  }
  EXPECT_EQ(repeats_for(0, tick_us), 64);
}

TEST(WarmingUp, EndsWhenTimesStopFallingOrAfterALimit) {
  const auto measurements = [](double least_us, double step_ms) {
    int count = 0;
    warm_up([&] { return std::max(std::ldexp(64.0, -count++), least_us); }, step_ms);
    return count;
  };
  EXPECT_EQ(measurements(64, 0), 2);
  EXPECT_EQ(measurements(8, 0), 5);
  EXPECT_EQ(measurements(0, 0), 16);
  const Stopwatch watch;
  measurements(64, 5);
  EXPECT_GE(watch.milliseconds(), 10);
}

}  // namespace
}  // namespace kiln::testing
