#include "ops/table.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <fstream>
#include <iterator>

#include "model_builder.hpp"
#include "ops/support.hpp"

namespace kiln {
namespace {

using testing::HasSubstr;

std::string verdict(const ModelNode& node, DType type = DType::F32) {
  return why_unsupported(node, std::vector(node.inputs.size(), type), std::vector(node.outputs.size(), type))
      .value_or("supported");
}

ModelNode gelu() { return {"", "", "Gelu", 20, {"x"}, {"y"}, {{"approximate", std::string("tanh")}}}; }

TEST(Table, DeclinesWhatItDoesNotKnow) {
  const auto changed = [](const std::function<void(ModelNode&)>& change) {
    ModelNode node = gelu();
    change(node);
    return verdict(node);
  };
  EXPECT_EQ(verdict(gelu()), "supported");
  EXPECT_EQ(changed([](ModelNode& node) { node.inputs.emplace_back(""); }), "supported");
  EXPECT_THAT(changed([](ModelNode& node) { node.domain = "other"; }), HasSubstr("other::Gelu"));
  EXPECT_THAT(changed([](ModelNode& node) { node.opset = 19; }), HasSubstr("not 19"));
  EXPECT_THAT(changed([](ModelNode& node) { node.opset = 99; }), HasSubstr("not 99"));
  EXPECT_THAT(changed([](ModelNode& node) { node.inputs.emplace_back("more"); }), HasSubstr("input 1"));
  EXPECT_THAT(changed([](ModelNode& node) { node.outputs.emplace_back("more"); }), HasSubstr("output 1"));
  EXPECT_THAT(changed([](ModelNode& node) { node.attributes["alpha"] = 1.0F; }), HasSubstr("alpha"));
  EXPECT_THAT(changed([](ModelNode& node) { node.attributes["approximate"] = std::string("tan"); }),
              HasSubstr("'tan'"));
  EXPECT_THAT(verdict(gelu(), DType::I32), HasSubstr("floats"));
  EXPECT_THAT(verdict(gelu(), static_cast<DType>(14)), HasSubstr("type 14"));
  EXPECT_THAT(verdict(gelu(), DType::F8E4M3), HasSubstr("not supported for e4m3"));
}

TEST(Table, IsWhatThePageShows) {
  std::ifstream file(KILN_OPERATORS_PAGE);
  const std::string page(std::istreambuf_iterator<char>(file), {});
  const size_t start = page.find("| Operator | Opsets |");
  ASSERT_NE(start, std::string::npos);
  const std::string expected = page.substr(0, start) + operator_table_markdown();
  if (std::getenv("KILN_UPDATE_DOCS") != nullptr) {
    std::ofstream(KILN_OPERATORS_PAGE) << expected;
  } else {
    EXPECT_TRUE(page == expected) << "Run this test with KILN_UPDATE_DOCS=1 to rewrite the table";
  }
}

}  // namespace
}  // namespace kiln
