#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/launcher.hpp"
#include "graph/primitives.hpp"

// The primitives that are not fused. They read their node's inputs and write its outputs as dense row-major tensors.
namespace kiln {

// A tensor -> the running `op` along one axis.
struct Scan {
  int axis = 0;
  ReduceOp op = ReduceOp::Sum;
  bool exclusive = false;
  bool reverse = false;
};

// [rows..., length] -> the first `count` values [rows..., count] of each row in order, and their I64 positions. Equal
// values keep their order, and NaN is the largest. The length is below 2^31.
struct Sort {
  bool descending = false;
};

// base, I64 targets [i...], updates [i..., j...] -> base, with element number targets[i] + j replaced by or
// combined with updates[i, j]. A negative target is skipped, and the others are in range. Which of several updates
// replaces an element is not defined. Combining needs a type of 32 or 64 bits.
struct Scatter {
  std::optional<ReduceOp> op;
};

// n Bools, of any shape -> I64 [n] that starts with the numbers of the true elements in order, and their I64 count [].
struct Compact {};

// F32 boxes [rows, n, 4] (two low coordinates, then two high ones), Bool eligible [rows, n] (true, then false), I64
// limit [], F32 threshold [] -> Bool kept [rows, n]. In order, until `limit` of its row are kept, an eligible box is
// kept unless its intersection over union with one that was kept exceeds the threshold.
struct Suppress {};

// Floats, of any shape -> as many I8 codes [rows, depth], and what each row's largest code stands for, as F32 [rows].
// Each block of a row is first multiplied by a Hadamard matrix and divided by its length, which cannot overflow. The
// matrix is a Kronecker power of the 4 x 4 one of ones with -1 on its antidiagonal. Its rows have equal sums, so an
// offset makes no outlier.
struct QuantizeRows {
  static constexpr int kMostDepth = 1 << 15;  // a row stays in registers
  static constexpr float kLargestCode = 127;
  static constexpr float kLeastPeak = 1e-30F;
  int block;  // 16, 64 or 256, which divides the constant depth
};

// drive [steps, batch, directions, gates, units], weights [directions, gates, units, units], initial states
// [states, directions, batch, units], I32 lengths [batch], and optionally parameters [count, directions, units]
// -> state 0 after each step [steps, directions, batch, units], and the final states, unless there are no steps.
// `units` is constant. The weights and the first output may be of a storage type; the rest are of its compute type.
// Steps beyond a sequence's length leave its states alone and give zeros.
struct Recurrence {
  // A step is made of phases. Each multiplies one state by the weights of some gates, and then updates all states.
  struct Phase {
    int source;
    int first_gate;
    int end_gate;
    // For each direction and state. These have no loads, only Results, which are numbered by `Inputs`.
    std::vector<std::vector<Expr>> next;
  };
  struct Inputs {
    int states;
    int gates;
    int state(int number) const { return number; }
    int product(int gate) const { return states + gate; }
    int drive(int gate) const { return states + gates + gate; }
    int parameter(int number) const { return states + 2 * gates + number; }
  };

  Inputs inputs;
  std::vector<Phase> phases;
  std::vector<bool> backward;  // for each direction
  bool is_exact = false;       // as in a MatMul
};

// An app's operator. Its launcher gets the address and then the sizes of each input, and then of each output.
struct CustomCall {
  std::string name;
  std::shared_ptr<const Launcher> launcher;
};

}  // namespace kiln
