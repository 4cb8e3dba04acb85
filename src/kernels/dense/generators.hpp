#pragma once

#include "kernels/frame/kernel_writer.hpp"
#include "ptx/cooperation.hpp"

// One generator for each primitive of graph/dense_primitives.hpp, and what they share.
namespace kiln::dense {

inline constexpr int kThreads = 256;
inline constexpr int kWarps = kThreads / ptx::kWarpSize;

// The node that a step computes.
struct Job {
  const Node& node;
  StepContext& context;

  const Value& input(int number) const { return context.graph()[node.inputs[number]]; }
  const Value& output(int number) const { return context.graph()[node.outputs[number]]; }
  BufferId input_buffer(int number) const { return context.buffer_of(node.inputs[number]); }
  BufferId output_buffer(int number) const { return context.buffer_of(node.outputs[number]); }
  int processors() const { return context.machine().processors; }

  // The least power of two that holds a typical value of `size`, within limits that are powers of two.
  int fit(const Dim& size, int least, int most) const;
  // For Geometry::parts, where a launch has so many `pieces` that each take up to this `work`, and make so many atomic
  // updates of one word.
  Dim parts_for(const Dim& pieces, const Work& work, double rival_atomics = 0) const;
  // Scratch of this many U64s, which a launch of its own clears.
  BufferId add_cleared_words(const Dim& count) const;
};

void generate(const Scan& scan, const Job& job);
void generate(const Sort& sort, const Job& job);
void generate(const Scatter& scatter, const Job& job);
void generate(const Compact& compact, const Job& job);
void generate(const Suppress& suppress, const Job& job);
void generate(const QuantizeRows& quantize, const Job& job);
void generate(const Recurrence& recurrence, const Job& job);
void generate(const CustomCall& call, const Job& job);

// 1 or 0. As a factor of a grid, it decides at run time whether the launch happens.
inline Dim is_above(const Dim& a, const Dim& b) { return clamp(a - b, 0, 1); }

// What every kernel here starts with.
void start_kernel();
// The thread's number in a one-dimensional grid of blocks of kThreads.
ptx::Value grid_thread(ptx::Type type);
ptx::Combine combine_with(ReduceOp op, DType type);

}  // namespace kiln::dense
