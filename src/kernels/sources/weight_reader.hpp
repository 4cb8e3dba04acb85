#pragma once

#include <optional>

#include "graph/quantized_weights.hpp"
#include "kernels/frame/kernel_writer.hpp"
#include "ptx/dequantize.hpp"

namespace kiln {

inline constexpr int kPiecesPerStep = 4;  // of mma's left operand: one for each lane that shares a column

// Reads a MatMul's weights, plain or quantised, into registers, a piece of a column at a time. A piece is some runs of
// eight elements. Fetching and expanding are apart, so that many pieces can be on their way.
class WeightReader {
 public:
  static constexpr int kRun = QuantizedWeights::kRun;
  static constexpr int kCarveOutPercent = 40;  // of shared memory; the loads on their way need the rest as L1

  WeightReader(KernelWriter& kernel, const MatMul& matmul, const Dim& columns, int runs);

  // Of the scales and zeros that each piece loads.
  static int parameter_bytes(const Graph& graph, const MatMul& matmul, int runs);

  ptx::RunOrder cheapest_order() const;

  ptx::Address address(const ptx::Value& column, const ptx::Value& piece, int further_pieces = 0) const;
  // Gives zeros where `guard` is false, which expand to something finite.
  ptx::Values fetch(const ptx::Value& column, const ptx::Value& piece, int further_pieces,
                    const ptx::Value& guard) const;
  // The words of one run, in the product's operand type.
  ptx::Values expand(std::span<const ptx::Value> fetched, int run, ptx::RunOrder order) const;
  // Of the first run, as F32.
  ptx::Value scale(std::span<const ptx::Value> fetched) const { return parameter(quantized_->scale, 0, fetched); }
  ptx::Value zero(std::span<const ptx::Value> fetched) const { return parameter(quantized_->zero, 0, fetched); }

 private:
  // A scale or a zero that a piece loads, for the runs from `first_run` on.
  struct Parameter {
    Expr view;
    int first_run;
  };

  static std::vector<Parameter> parameters_of(const Graph& graph, const MatMul& matmul, int runs);
  Index place(int further_pieces, int run) const;
  ptx::Address address_of(const Expr& view, const Index& place, const ptx::Value& column,
                          const ptx::Value& piece) const;
  ptx::Value parameter(const Expr& expr, int run, std::span<const ptx::Value> fetched) const;
  bool works_in_pairs() const;

  KernelWriter& kernel_;
  const MatMul& matmul_;
  std::optional<QuantizedWeights> quantized_;
  Expr elements_;
  Dim columns_;
  int runs_;
  int element_words_;
  std::vector<Parameter> parameters_;  // their words follow those of the elements
};

}  // namespace kiln
