#include "graph/graph.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "base/error.hpp"

namespace kiln {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

Graph doubled_transpose() {
  Graph graph;
  graph.origin = "twice";
  const ValueId x = graph.add_input("x", DType::F16, {2, 3});
  graph.outputs = {graph.add_map(DType::F16, {3, 2}, [&](const Index& at) {
    return graph.load(x, Index{at[1], at[0]}) * constant(DType::F16, 2);
  })};
  return graph;
}

TEST(Graph, PrintsEachNodeWithItsOrigin) {
  EXPECT_THAT(to_string(doubled_transpose()), HasSubstr("[3, 2] = mul(v0[i1, i0], 2f)  # \"twice\"\nreturn v1"));
}

TEST(Graph, VerifierNamesTheBrokenRule) {
  EXPECT_NO_THROW(verify(doubled_transpose()));
  const Expr zero = Dim(0);
  const std::vector<std::pair<Expr, std::string>> faults{
      {load(1, DType::F16, {zero, zero}), "not computed yet"},
      {load(0, DType::F32, {zero, zero}), "wrong type"},
      {load(0, DType::F16, {zero}), "wrong rank"},
      {load(0, DType::F16, {zero, Dim::axis(2, 3)}), "an axis that it lacks"},
      {result(0, DType::F32), "nothing supplies"},
      {zero, "not the output's"},
  };
  for (const auto& [body, rule] : faults) {
    Graph graph = doubled_transpose();
    graph.nodes[0].primitive = Map{body};
    EXPECT_THAT([&] { verify(graph); }, ThrowsMessage<Error>(HasSubstr(rule)));
  }
}

TEST(Expr, FoldsOnlyWhatHoldsForNaN) {
  const Expr x = result(0, DType::F32);
  EXPECT_TRUE(x * constant(DType::F32, 1) == x);
  EXPECT_EQ((x * constant(DType::F32, 0)).op(), Op::Mul);
  EXPECT_EQ((x - x).op(), Op::Sub);
  EXPECT_EQ(equal(x, x).op(), Op::Eq);
  EXPECT_EQ(cast(x, DType::F16).op(), Op::Cast);
}

TEST(Expr, DropsABoundsTestThatCannotFail) {
  const Dim size = Dim::symbol(0);
  EXPECT_TRUE(in_range(Dim::axis(0, size), size).is_constant(1));
  EXPECT_EQ(in_range(Dim::axis(0, size) - 1, size).op(), Op::Le);
}

}  // namespace
}  // namespace kiln
