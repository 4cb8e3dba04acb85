#pragma once

#include <string>
#include <vector>

#include "kernels/config.hpp"
#include "kernels/launch.hpp"
#include "kernels/problem.hpp"
#include "kernels/sweep.hpp"
#include "target/resources.hpp"
#include "target/target.hpp"

namespace kiln {

// One way to run a problem, and what that takes.
struct Tactic {
  Config config;
  Resources resources;
};

struct TacticName {
  std::string kind;     // tactics of one kind are near variants, of which tuning need only try the best
  std::string variant;  // starts with a space, if there is any

  std::string text() const { return kind + variant; }
};

// Nothing if no kernel can run the problem, or none fits in shared memory.
std::vector<Tactic> offer(const Problem& problem, const Target& target);
TacticName name_of(const Config& config);

// The launches of a step. Its first buffers are the problem's operands and results.
struct StepCode {
  std::vector<Buffer> buffers;
  std::vector<Kernel> kernels;
  std::vector<Launch> launches;
  Slabs slabs;
};

// InBands is for code that has slabs. Their launch's first argument then stands for the number of a band's first
// block. If the slabs have lines, the second stands for their lag.
enum class Launching : uint8_t { Whole, InBands };

StepCode generate(const Problem& problem, const Tactic& tactic, const Target& target,
                  Launching launching = Launching::Whole);

}  // namespace kiln
