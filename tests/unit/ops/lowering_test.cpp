#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "base/error.hpp"
#include "eval/interpret.hpp"
#include "model_builder.hpp"
#include "ops/lower.hpp"

namespace kiln {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

template <typename T>
std::vector<T> elements_of(const Tensor& tensor) {
  std::vector<T> elements(tensor.element_count());
  std::memcpy(elements.data(), tensor.data.get(), tensor.byte_count());
  return elements;
}

int64_t count_symbols(const Graph& graph, Symbol::Kind kind) {
  return std::ranges::count(graph.symbols, kind, &Symbol::kind);
}

const Shape& output_shape(const Graph& graph) { return graph[graph.outputs[0]].shape; }

std::vector<Tensor> run(const Model& model, const std::vector<Tensor>& inputs) {
  Assumptions assumptions;
  Graph graph = lower(model);
  while (graph.open_question) {
    assumptions.answers.push_back(answer_open_question(graph, inputs));
    graph = lower(model, assumptions);
  }
  verify(graph);
  return interpret(graph, inputs);
}

TEST(Lowering, ShapeArithmeticStaysSymbolic) {
  ModelBuilder b;
  const auto x = b.input(DType::F32, {-1, -1, 384});
  const auto batch = b("Unsqueeze", {b("Gather", {b("Shape", {x}), b.scalar(0)}), b.list({0})});
  const Graph graph =
      lower(b.finish({b("Reshape", {x, b("Concat", {batch, b.list({-1, 12, 32})}, {{"axis", int64_t{0}}})})}));

  const Shape& input = graph[graph.inputs[0]].shape;
  EXPECT_EQ(output_shape(graph), (Shape{input[0], input[1], 12, 32}));
  const Index i = axes_of(output_shape(graph));
  EXPECT_EQ(graph.producer_as<Map>(graph.outputs[0])->body,
            graph.load(graph.inputs[0], Index{i[0], i[1], i[2] * 32 + i[3]}));
  EXPECT_EQ(graph.symbols.size(), 2);
  EXPECT_TRUE(graph.requirements.empty());
}

TEST(Lowering, SizesComputedInFloatsStayComparable) {
  ModelBuilder b;
  const auto x = b.input(DType::F32, {-1});
  const auto scaled = b("Mul", {b("Cast", {b("Shape", {x})}, {{"to", int64_t{1}}}), b.constant(reals({}, {1.5F}))});
  const Graph graph =
      lower(b.finish({b("ConstantOfShape", {b("Cast", {b("Floor", {scaled})}, {{"to", int64_t{7}}})})}));
  EXPECT_EQ(output_shape(graph)[0], floor_div(graph[graph.inputs[0]].shape[0] * 3, 2));
  // At this size the float product is no longer exact.
  const Tensor huge{DType::F32, {(1 << 24) + 1}, {}};
  EXPECT_THAT([&] { interpret(graph, {&huge, 1}); }, ThrowsMessage<Error>(HasSubstr("32-bit arithmetic")));
}

TEST(Lowering, EnlargingByAWholeFactorOnlyReindexes) {
  ModelBuilder b;
  const Graph graph = lower(b.finish({b("Resize", {b.input(DType::F32, {-1}), "", b.constant(reals({1}, {3}))})}));
  const Dim position = axes_of(output_shape(graph))[0];
  EXPECT_EQ(graph.producer_as<Map>(graph.outputs[0])->body, graph.load(graph.inputs[0], Index{floor_div(position, 3)}));
}

TEST(Lowering, OnlyWhatTheHostCannotKnowIsReadBack) {
  ModelBuilder b;
  const auto lengths = b.input(DType::I64, {-1});
  const auto given = b.input(DType::I64, {1});
  const auto shape = b("Concat", {b("Shape", {lengths}), given, b("ReduceMax", {lengths})}, {{"axis", int64_t{0}}});
  const Model model = b.finish({b("ConstantOfShape", {shape}), b("ConstantOfShape", {shape})});
  const Graph graph = lower(model);
  EXPECT_EQ(count_symbols(graph, Symbol::Kind::InputElement), 1);
  EXPECT_EQ(count_symbols(graph, Symbol::Kind::ReadBack), 1);
  EXPECT_EQ(output_shape(graph)[0], graph[graph.inputs[0]].shape[0]);
  EXPECT_THAT(run(model, {integers({3}, {2, 7, 1}), integers({1}, {4})})[1].shape, ElementsAre(3, 4, 7));
}

TEST(Lowering, AnAxisFromAnInputIsAQuestion) {
  ModelBuilder b;
  const auto x = b.input(DType::F32, {2, 3});
  const Model model = b.finish({b("Unsqueeze", {x, b.input(DType::I64, {1})})});
  const Graph open = lower(model);
  EXPECT_TRUE(open.open_question && open.outputs.empty());
  const Graph answered = lower(model, {.answers = {-1}});
  EXPECT_EQ(output_shape(answered), (Shape{2, 3, 1}));
  ASSERT_EQ(answered.guards.size(), 1);
  EXPECT_EQ(answered.guards[0].question, open.open_question);
}

TEST(Lowering, ALoopUnrollsUntilItsConditionFails) {
  ModelBuilder b;
  const auto limit = b.input(DType::I64, {});
  ModelBuilder body("body");
  const auto trip = body.input(DType::I64, {});
  body.input(DType::Bool, {});
  const auto carried = body.input(DType::I64, {-1});
  const auto grown = body("Concat", {carried, body("Unsqueeze", {trip, body.list({0})})}, {{"axis", int64_t{0}}});
  const auto total = body("ReduceSum", {grown}, {{"keepdims", int64_t{0}}});
  const auto inner = std::make_shared<const Model>(body.finish({body("Less", {total, limit}), grown, total}));
  Model model = b.finish({b("Loop", {b.scalar(5), "", b.list({10})}, {{"body", inner}}), "totals"});
  model.nodes.back().outputs.emplace_back("totals");

  const std::vector<Tensor> early = run(model, {integers({}, {12})});
  EXPECT_THAT(elements_of<int64_t>(early[0]), ElementsAre(10, 0, 1, 2));
  EXPECT_THAT(elements_of<int64_t>(early[1]), ElementsAre(10, 11, 13));
  EXPECT_THAT(elements_of<int64_t>(run(model, {integers({}, {99})})[1]), ElementsAre(10, 11, 13, 16, 20));
}

class LongChain : public testing::TestWithParam<bool> {};

// Neither recursion nor expressions may grow with the graph.
TEST_P(LongChain, GivesASize) {
  ModelBuilder b;
  const auto x = b.input(DType::I64, {-1});
  auto size =
      b("Cast", {GetParam() ? b("Shape", {x}) : b("Slice", {x, b.list({0}), b.list({1})})}, {{"to", int64_t{1}}});
  const auto one = b.constant(reals({}, {1}));
  for (int link = 0; link < 3000; ++link) size = b("Abs", {b("Add", {size, one})});
  const Model model = b.finish({b("ConstantOfShape", {b("Cast", {size}, {{"to", int64_t{7}}})})});
  EXPECT_THAT(run(model, {integers({2}, {2, 0})})[0].shape, ElementsAre(3002));
}

INSTANTIATE_TEST_SUITE_P(FromSizesOrData, LongChain, testing::Bool());

TEST(Lowering, RefusesDeepNesting) {
  ModelBuilder leaf("leaf");
  auto nested = std::make_shared<const Model>(leaf.finish({leaf.scalar(1)}));
  for (int level = 0; level < 70; ++level) {
    ModelBuilder b("level" + std::to_string(level) + "_");
    const bool yes = true;
    const auto condition = b.constant(Tensor::copy_of(DType::Bool, {}, &yes));
    nested = std::make_shared<const Model>(
        b.finish({b("If", {condition}, {{"then_branch", nested}, {"else_branch", nested}})}));
  }
  EXPECT_THAT([&] { lower(*nested); }, ThrowsMessage<Error>(HasSubstr("nested more than 64 deep")));
}

}  // namespace
}  // namespace kiln
