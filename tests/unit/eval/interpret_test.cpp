#include "eval/interpret.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <cstring>
#include <limits>

#include "base/error.hpp"
#include "eval/evaluate.hpp"

namespace kiln {
namespace {

using testing::ElementsAre;
using testing::FloatEq;
using testing::HasSubstr;
using testing::ThrowsMessage;

ValueId add_floats(Graph& graph, std::vector<int64_t> shape, const std::vector<float>& values) {
  return graph.add_constant(Tensor::copy_of(DType::F32, std::move(shape), values.data()));
}

std::vector<float> floats_of(Graph graph, ValueId value) {
  graph.outputs = {value};
  const Tensor tensor = interpret(graph, {})[0];
  std::vector<float> elements(tensor.element_count());
  std::memcpy(elements.data(), tensor.data.get(), tensor.byte_count());
  return elements;
}

TEST(Evaluate, SharedSubexpressionsAreComputedOnce) {
  Expr doubled = cast(Dim::symbol(0), DType::F64);
  for (int step = 0; step < 100; ++step) doubled = doubled + doubled;
  const int64_t symbol = 3;
  EXPECT_EQ(evaluate(doubled, {&symbol, 1}).real, std::ldexp(3, 100));
}

TEST(Interpret, OnlyABranchSkipsALoad) {
  Graph graph;
  const ValueId x = add_floats(graph, {2}, {5, 6});
  const auto padded = [&](Graph copy, auto choose) {
    const ValueId y = copy.add_map(DType::F32, {3}, [&](const Index& i) {
      return choose(less(i[0], Dim(2)), copy.load(x, i), constant(DType::F32, 9));
    });
    return floats_of(copy, y);
  };
  EXPECT_THAT(padded(graph, branch), ElementsAre(5, 6, 9));
  EXPECT_THAT([&] { padded(graph, kiln::select); }, ThrowsMessage<Error>(HasSubstr("position 2 of axis 0")));
}

TEST(Interpret, ReportsAFailedCheck) {
  Graph graph;
  const int fault = graph.add_fault("too far");
  const ValueId y = graph.add_map(DType::F32, {3},
                                  [&](const Index& i) { return cast(check(less(i[0], Dim(2)), fault), DType::F32); });
  EXPECT_THAT([&] { floats_of(graph, y); }, ThrowsMessage<Error>(HasSubstr("too far")));
}

TEST(Interpret, ConvolvesInGroupsWithPadding) {
  Graph graph;
  const ValueId x = add_floats(graph, {1, 2, 4}, {1, 2, 3, 4, 5, 6, 7, 8});
  const ValueId weights = add_floats(graph, {2, 1, 2}, {10, 1, 100, -1});
  const ValueId y = graph.add_node(Conv{{2}, {2}, {1}, 2}, {x, weights}, {{DType::F32, {1, 2, 3}}})[0];
  EXPECT_THAT(floats_of(graph, y), ElementsAre(2, 24, 40, -6, 592, 800));
}

TEST(Interpret, AttendsAndZeroesMaskedRows) {
  Graph graph;
  const ValueId keys = add_floats(graph, {2}, {0, std::log(3.0F)});
  const ValueId values = add_floats(graph, {2}, {4, 8});
  const Dim row = Dim::axis(0, 3);
  const Index key = {Dim::axis(2, 2)};
  const Expr hidden = constant(DType::F32, -std::numeric_limits<double>::infinity());
  const Attention attention{constant(DType::F32, 1),
                            graph.load(keys, key),
                            graph.load(values, key),
                            select(less(key[0], row), result(0, DType::F32), hidden),
                            2,
                            1,
                            DType::F32,
                            ZeroRows::Masked};
  const ValueId y = graph.add_node(attention, {}, {{DType::F32, {3, 1}}})[0];
  EXPECT_THAT(floats_of(graph, y), ElementsAre(0, 4, FloatEq(7)));
}

TEST(Interpret, RotationSpreadsAnOutlierOverItsBlock) {
  Graph graph;
  std::vector<float> row(32);
  row[0] = 48;
  const auto made =
      graph.add_node(QuantizeRows{16}, {add_floats(graph, {32}, row)}, {{DType::I8, {1, 32}}, {DType::F32, {1}}});
  const ValueId codes = graph.add_map(
      DType::F32, {32}, [&](const Index& i) { return cast(graph.load(made[0], Index{0, i[0]}), DType::F32); });
  std::vector<float> expected(32);
  for (int k = 0; k < 16; ++k) expected[k] = (k % 4 == 3) == (k / 4 == 3) ? 127 : -127;
  EXPECT_EQ(floats_of(graph, codes), expected);
  EXPECT_THAT(floats_of(graph, made[1]), ElementsAre(3));
}

}  // namespace
}  // namespace kiln
