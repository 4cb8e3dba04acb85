#include <limits>

#include "base/cancellation.hpp"
#include "runtime/execution/prepared_runs.hpp"
#include "runtime/harness.hpp"

namespace kiln::testing {
namespace {

enum class Lanes : uint8_t { One, InGraph, OnAppsStreams };

// By lanes, the share of the weights on the GPU, and whether there are graphs.
class Combining : public EngineTest, public ::testing::WithParamInterface<std::tuple<Lanes, double, bool>> {
 protected:
  Combining() {
    const auto [lanes, resident, graphs] = GetParam();
    options.fuse = false;
    options.max_aux_streams = lanes == Lanes::One ? 0 : 2;
    if (lanes == Lanes::OnAppsStreams) options.user_aux_streams = {first.stream(), second.stream()};
    options.weight_budget.share = resident;
    options.cuda_graphs = graphs;
  }

  void expect_graphs_and_streams(const Engine& engine) const {
    EXPECT_EQ(engine.statistics().graph_launches > 0, options.cuda_graphs);
    if (!driver().simulated) return;
    EXPECT_EQ(SIMULATOR(kiln_sim_stream_launch_count)(first.stream()) > 0, !options.user_aux_streams.empty());
  }

  const Network network{1, -1, 4};
  const Caller first{*context};
  const Caller second{*context};
};

INSTANTIATE_TEST_SUITE_P(AllWays, Combining,
                         ::testing::Combine(::testing::Values(Lanes::One, Lanes::InGraph, Lanes::OnAppsStreams),
                                            ::testing::Values(1.0, 0.5), ::testing::Bool()));

TEST_P(Combining, WholeRunsFollowShapesAndAddresses) {
  Engine engine = make(network.model);
  unsigned run = 0;
  for (const int64_t rows : {3, 3, 3, 9, 0, 2, 2, 2}) {
    caller.offset = run % 2 * 16;
    caller.check(engine, network, rows, ++run);
  }
  expect_graphs_and_streams(engine);
}

TEST_P(Combining, SlicesAndWholeRunsMayAlternate) {
  Engine engine = make(network.model);
  const auto runs = engine.make_prepared_runs();
  caller.upload({random_tensor({3, Network::kWidth}, 0)});
  runs->prepare(caller.inputs(), caller, caller.stream(), false);
  unsigned run = 0;
  for (const double microseconds : {0.0, std::numeric_limits<double>::infinity(), 25.0, 0.0}) {
    const Tensor x = random_tensor({3, Network::kWidth}, ++run);
    caller.offset = run % 2 * 16;
    caller.upload({x});
    for (runs->begin(caller.inputs(), caller, caller.stream()); !runs->step(microseconds);) {
    }
    expect_close(caller.download().at(0), network.reference(x));
  }
  expect_graphs_and_streams(engine);
}

class Stopping : public EngineTest {
 protected:
  // Stops the engine once a run has asked so many times whether it should stop.
  struct Control final : RunControl {
    Control(StopSwitch& own, int questions) : stop_switch(own), left(questions) {}
    bool may_wait() const override { return true; }
    bool is_stopped() const override {
      if (--left == 0) stop_switch.press();
      return false;
    }
    StopSwitch& stop_switch;
    mutable int left;
  };

  Stopping() {
    options.fuse = false;
    options.stop_switch = std::make_shared<StopSwitch>();
  }
  const Network network{1, -1, 6};
};

TEST_F(Stopping, ALongRunEndsAfterAFewKernelsAndTheNextIsRight) {
  options.slice_microseconds = 0.01;
  Engine engine = make(network.model);
  const Tensor x = random_tensor({40, Network::kWidth}, 1);
  caller.upload({x});
  for (int round = 0; round < 2; ++round) {
    if (driver().simulated) SIMULATOR(kiln_sim_reset_counts)();
    EXPECT_THROW(engine.run(caller.inputs(), caller, caller.stream(), Control(*options.stop_switch, 3)), Cancelled);
    if (driver().simulated) {
      EXPECT_EQ(SIMULATOR(kiln_sim_launch_count)(), 3U);
    }
    for (int run = 0; run < 3; ++run) {
      engine.run(caller.inputs(), caller, caller.stream(), Control(*options.stop_switch, -1));
      expect_close(caller.download().at(0), network.reference(x));
    }
  }
}

TEST_F(Stopping, ARunThatMayNotWaitIsQueuedWhole) {
  NEEDS_SIMULATOR();
  options.slice_microseconds = 0.01;
  Engine engine = make(network.model);
  for (int run = 0; run < 2; ++run) caller.check(engine, network, 40);
  SIMULATOR(kiln_sim_reset_counts)();
  caller.queue(engine);
  EXPECT_EQ(SIMULATOR(kiln_sim_call_count)("cuGraphLaunch"), 1U);
  EXPECT_EQ(SIMULATOR(kiln_sim_call_count)("cuEventSynchronize"), 0U);
}

TEST_F(Stopping, ARunThatIsCompilingEndsAndALaterOneGetsThePlan) {
  options.specialize = Specialize::Eager;
  options.tune = false;
  options.compile_threads = 1;
  Engine engine = make(network.model);
  caller.upload({random_tensor({4, Network::kWidth}, 1)});
  EXPECT_THROW(engine.run(caller.inputs(), caller, caller.stream(), Control(*options.stop_switch, 3)), Cancelled);
  EXPECT_EQ(engine.statistics().plan, "");
  caller.check(engine, network, 4);
  EXPECT_EQ(engine.statistics().plan, "specialized");
}

}  // namespace
}  // namespace kiln::testing
