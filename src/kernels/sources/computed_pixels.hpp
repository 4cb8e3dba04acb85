#pragma once

#include "kernels/expressions/expression_writer.hpp"
#include "kernels/sources/product.hpp"

namespace kiln {

// For a convolution whose group computes its input, as a norm and an activation do: the tensor that the input is made
// from is copied as it is, and each thread then changes in shared memory what it has copied.
class ComputedPixels {
 public:
  // Of a Left's body, the Load to copy. Null if there is none of the same layout and type, or another as large.
  static Expr source_in(const Graph& graph, const Expr& body, const Value& input);

  // For one chunk of the channels of one image.
  ComputedPixels(KernelWriter& kernel, const Product& product, const ptx::Value& image, const ptx::Value& chunk);
  void compute(const ptx::Address& chunk) const;

  static Work work_of_chunks(const StepContext& context, const Product& product, double chunks);

 private:
  DType type_;
  Expr body_;  // Result 0 is the source's element
  ExpressionWriter writer_;
  ExpressionWriter::Site site_;
};

}  // namespace kiln
