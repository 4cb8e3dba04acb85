#include "sample_model.hpp"

namespace kiln::fuzz {
namespace {

using Sizes = std::vector<int64_t>;

constexpr int64_t kWidth = 8;
constexpr int64_t kHidden = 16;

// Small whole numbers, whose products and sums are exact in any order.
Tensor pattern(Sizes shape) {
  std::vector<float> elements(Tensor{DType::F32, shape}.element_count() + 1);
  for (size_t number = 0; number < elements.size(); ++number) elements[number] = static_cast<float>(number * 5 % 7) - 3;
  return Tensor::copy_of(DType::F32, std::move(shape), elements.data());
}

Tensor list_of(int64_t value) { return Tensor::copy_of(DType::I64, {1}, &value); }

}  // namespace

Model sample_model() {
  return {
      "sample",
      {{"x", DType::F32, Sizes{-1, kWidth}}, {"bias", DType::F32, Sizes{-1, kHidden}}, {"start", DType::I64, Sizes{1}}},
      {{"y", DType::F32}, {"found", DType::I64}},
      {{"weights", pattern({kWidth, kHidden})}, {"end", list_of(1000)}},
      {{"", "", "MatMul", 21, {"x", "weights"}, {"product"}},
       {"", "", "Add", 21, {"product", "bias"}, {"sum"}},
       {"", "", "Slice", 21, {"sum", "start", "end"}, {"y"}},
       {"", "", "NonZero", 21, {"x"}, {"found"}}}};
}

std::vector<Tensor> sample_inputs(int64_t rows, int64_t bias_rows, int64_t start) {
  return {pattern({rows, kWidth}), pattern({bias_rows, kHidden}), list_of(start)};
}

}  // namespace kiln::fuzz
