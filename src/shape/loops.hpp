#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shape/shape.hpp"

// Reordering and matching loop nests, by what they do to an offset.
namespace kiln {

// Likely values of the symbols. They steer choices between forms that are all correct.
class TypicalSizes {
 public:
  explicit TypicalSizes(size_t symbol_count, std::span<const int64_t> known = {});
  int64_t operator()(const Dim& size) const { return size.evaluate(values_); }
  // How far `offset` moves, on average, for one step along an axis.
  double slope(const Dim& offset, std::span<const Dim> extents, int axis) const;

 private:
  std::vector<int64_t> values_;
};

// The axes of a loop nest, cut into digits wherever an offset divides them.
struct Digits {
  Shape extents;            // the digits are the axes 0, 1, ... with these extents
  std::vector<int> origin;  // the axis that each digit is part of
  Index axes;               // the nest's axes, in terms of the digits

  Digits(std::span<const Dim> nest, std::span<const Dim> offsets);

  // The digits whose extent is not 1, with those that move `offset` the most first.
  std::vector<int> slowest_first(const Dim& offset, const TypicalSizes& typical) const;
  Dim count(std::span<const int> digits) const;
  // Sets `values` of the given digits, most significant first, to those of `number`.
  void assign(std::span<const int> digits, const Dim& number, Index& values) const;
};

Index at(std::span<const Dim> index, std::span<const Dim> axes);

// A flat loop: its length and its variable.
struct Loop {
  Dim count = 1;
  Dim number = 0;
};

// Runs the nest `extents` inside another one. `offset`, a function of the nest's axes, must take each value of `loop`
// exactly once for each value of `rest`; digits that it ignores follow `rest`, in the order that suits `rest_offset`.
// Gives the nest's axes such that offset == loop.number.
std::optional<Index> invert(std::span<const Dim> extents, const Dim& offset, const Loop& loop, const Loop& rest,
                            const Dim& rest_offset, const TypicalSizes& typical);

}  // namespace kiln
