#pragma once

#include "graph/access.hpp"
#include "kernels/expression_writer.hpp"
#include "ptx/dequantize.hpp"

namespace kiln {

// The sizes of a Stream group.
struct StreamShape {
  static constexpr int kPiecesPerStep = 4;  // one for each lane that shares a column
  static constexpr int kStepBytes = kPiecesPerStep * kChunkBytes;

  StreamShape(const Group& group, const Graph& graph);

  // Neighbouring rows fall on different banks.
  int row_bytes() const { return steps * runs * kStepBytes | kStepBytes; }
  int padded_rows() const;

  const MatMul& matmul;
  int rows;
  int64_t columns;
  int products;
  int runs;    // of a piece, which is 16 bytes of weights
  int pieces;  // of a column
  int steps;
};

// Computes a Stream group's left operand into the start of shared memory, with all threads of the block.
class RowStager {
 public:
  RowStager(KernelWriter& kernel, const Group& group, const StreamShape& shape, int threads, ptx::RunOrder order);

  void preload(ExpressionWriter::Sources sources);
  // `scratch` has 8 bytes for each warp and reduction.
  void stage(const ptx::Address& scratch);

 private:
  int turns() const;
  ptx::Value vector(const ptx::Value& turn) const;
  ptx::Value exists(const ptx::Value& vector, int batch = 1) const;
  ExpressionWriter::Site site(const ptx::Value& vector) const;
  ptx::Value reduce(const Reduction& reduction, const ptx::Address& scratch);
  void store(ExpressionWriter& writer, const ptx::Value& vector, int batch) const;

  KernelWriter& kernel_;
  const Group& group_;
  const StreamShape& shape_;
  ptx::RunOrder order_;
  int threads_per_row_;
  int vectors_;
  ExpressionWriter writer_;
  ptx::Value own_row_;
  Index axes_;
  std::vector<ptx::Values> results_;
};

}  // namespace kiln
