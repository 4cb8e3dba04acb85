#include <gtest/gtest.h>

#include <algorithm>
#include <functional>
#include <random>

#include "base/integer.hpp"
#include "shape/loops.hpp"

namespace kiln {
namespace {

const Dim kBatch = Dim::symbol(0);
const Dim kLength = Dim::symbol(1);

TEST(Dim, IsEqualByAlgebra) {
  EXPECT_EQ((kBatch + 1) * (kBatch - 1), kBatch * kBatch - 1);
  EXPECT_EQ(floor_div(kBatch * kLength * 384, kLength * 12), kBatch * 32);
  EXPECT_EQ(floor_div(kLength - 1, 2) + 1, ceil_div(kLength, 2));
  EXPECT_NE(kBatch, kLength);
  EXPECT_EQ((kBatch * 24 + 8).divisor(), 8);
}

TEST(Dim, ReshapingThereAndBackLeavesNoDivision) {
  for (const Shape& shape : {Shape{kBatch, kLength, 12, 32}, Shape{kBatch, kLength + 2, kBatch + 3}, Shape{3, 5, 7}}) {
    const Index axes = axes_of(shape);
    EXPECT_EQ(unflatten(flatten(axes, shape), shape), axes) << to_string(shape);
    const Dim number = Dim::axis(0, product(shape));
    EXPECT_EQ(flatten(unflatten(number, shape), shape), number) << to_string(shape);
  }
}

TEST(Dim, ARemainderBesideItsQuotientIsTakenApartAgain) {
  const Dim number = Dim::axis(0, 20 * 1024);
  const Dim transposed = mod(number, 20) * 1024 + floor_div(number, 20);
  EXPECT_EQ(floor_div(transposed, 1024), mod(number, 20));
  EXPECT_EQ(mod(transposed, 32), mod(floor_div(number, 20), 32));
}

TEST(Dim, BroadcastsOnlyWhereItMust) {
  const Dim both = broadcast(kBatch, kLength);
  EXPECT_EQ(broadcast(both, kBatch), both);
  EXPECT_EQ(broadcast_index(Dim::axis(0, kBatch), kBatch), Dim::axis(0, kBatch));
  const Dim index = broadcast_index(Dim::axis(0, both), kBatch);
  EXPECT_EQ(index.evaluate(std::vector<int64_t>{1, 9}, std::vector<int64_t>{5}), 0);
  EXPECT_EQ(index.evaluate(std::vector<int64_t>{9, 1}, std::vector<int64_t>{5}), 5);
}

// An expression, as a Dim and as the value that plain integer arithmetic gives it.
struct Sample {
  Dim dim;
  int64_t value;
};

class RandomExpressions {
 public:
  explicit RandomExpressions(unsigned seed) : random_(seed), symbols{pick(1, 9), pick(1, 9)} {
    extents_ = {kBatch, kLength * 4, 24};
    for (const Dim& extent : extents_) axes.push_back(pick(0, extent.evaluate(symbols) - 1));
  }

  Sample make(int depth) {
    if (depth == 0) return leaf();
    const Sample a = make(depth - 1);
    const Sample b = make(static_cast<int>(pick(0, depth - 1)));
    const Dim divisor = std::vector<Dim>{2, 4, 6, 8, kLength, kLength * 4, kBatch + 2}[pick(0, 6)];
    const int64_t by = divisor.evaluate(symbols);
    switch (pick(0, 7)) {
      case 0: return {a.dim + b.dim, a.value + b.value};
      case 1: return {a.dim - b.dim, a.value - b.value};
      case 2: return {a.dim * divisor + b.dim, a.value * by + b.value};
      case 3: return {floor_div(a.dim, divisor), floor_div(a.value, by)};
      case 4: return {mod(a.dim, divisor), a.value - by * floor_div(a.value, by)};
      case 5: return {min(a.dim, b.dim), std::min(a.value, b.value)};
      case 6: return {max(a.dim, b.dim), std::max(a.value, b.value)};
      default: return {a.dim * b.dim, a.value * b.value};
    }
  }

 private:
  int64_t pick(int64_t low, int64_t high) { return std::uniform_int_distribution<int64_t>(low, high)(random_); }

  Sample leaf() {
    const int64_t kind = pick(0, 5);
    if (kind < 3) return {Dim::axis(static_cast<int>(kind), extents_[kind]), axes[kind]};
    if (kind < 5) return {Dim::symbol(static_cast<int>(kind - 3)), symbols[kind - 3]};
    const int64_t value = pick(-9, 20);
    return {value, value};
  }

  std::mt19937 random_;
  Shape extents_;

 public:
  std::vector<int64_t> symbols;
  std::vector<int64_t> axes;
};

TEST(Dim, SimplifyingKeepsTheValueAndBoundsHold) {
  for (unsigned seed = 0; seed < 3000; ++seed) {
    RandomExpressions expressions(seed);
    const auto [dim, value] = expressions.make(3);
    SCOPED_TRACE(testing::Message() << "seed " << seed << ": " << dim.to_string());
    ASSERT_EQ(dim.evaluate(expressions.symbols, expressions.axes), value);
    ASSERT_LE(dim.range().min, value);
    ASSERT_GE(dim.range().max, value);
    ASSERT_LE(lower_bound(dim).evaluate(expressions.symbols), value);
    ASSERT_GE(upper_bound(dim).evaluate(expressions.symbols), value);
    ASSERT_TRUE(dim == 0 || value % dim.divisor() == 0);
    ASSERT_FALSE(provably_lt(dim, value) || provably_lt(value, dim));
  }
}

TEST(Loops, InvertsAPermutationThatCutsAnAxis) {
  // Heads [2, 5, 4] read as [5, 8].
  const Shape merged{5, 8};
  const Index axes = axes_of(merged);
  const Dim offset = floor_div(axes[1], 4) * 20 + axes[0] * 4 + mod(axes[1], 4);
  const std::optional<Index> inverse = invert(merged, offset, {40, Dim::axis(0, 40)}, {}, 0, TypicalSizes(0));
  ASSERT_TRUE(inverse.has_value());
  EXPECT_EQ(offset.at(*inverse), Dim::axis(0, 40));
}

TEST(Loops, RefusesWhatIsNotOneToOne) {
  const Shape shape{4, 6};
  const Index axes = axes_of(shape);
  for (const Dim& offset :
       {axes[0] * 5 + axes[1], axes[0] * 6 + axes[1] + 1, axes[1], axes[0] * 6 + floor_div(axes[1], 2)}) {
    EXPECT_FALSE(invert(shape, offset, {24, Dim::axis(0, 24)}, {}, 0, TypicalSizes(0))) << offset.to_string();
  }
}

}  // namespace
}  // namespace kiln
