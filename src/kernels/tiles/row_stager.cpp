#include "kernels/tiles/row_stager.hpp"

#include <algorithm>
#include <bit>

#include "base/integer.hpp"
#include "graph/quantized_weights.hpp"
#include "kernels/operation.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Values;
using Sources = ExpressionWriter::Sources;

constexpr int kLaneAxis = 2;
constexpr int kMostHeldTurns = 4;
constexpr int kRun = QuantizedWeights::kRun;
constexpr int kPiecesPerStep = StreamShape::kPiecesPerStep;

}  // namespace

StreamShape::StreamShape(const Group& group, const Graph& graph)
    : matmul(std::get<MatMul>(graph.nodes[group.anchor].primitive)),
      rows(static_cast<int>(group.extents[kRowAxis].constant())),
      columns(group.extents[kColumnAxis].constant()),
      products(static_cast<int>(group.products.size())),
      runs(kChunkBytes / weight_bits(graph, matmul)),
      pieces(static_cast<int>(matmul.depth.constant() / (int64_t{runs} * kRun))),
      steps(static_cast<int>(ceil_div(pieces, kPiecesPerStep))) {}

int StreamShape::padded_rows() const { return static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))); }

RowStager::RowStager(KernelWriter& kernel, const Group& group, const StreamShape& shape, int threads,
                     ptx::RunOrder order)
    : kernel_(kernel),
      group_(group),
      shape_(shape),
      order_(order),
      threads_per_row_(threads / shape.padded_rows()),
      vectors_(shape.pieces * shape.runs),
      writer_(kernel, kLaneAxis, kRun, accuracy_for(kernel.context().graph(), group)),
      own_row_(ptx::thread_index() / threads_per_row_),
      axes_{Dim::axis(0, shape.rows), Dim::axis(1, vectors_) * kRun + Dim::axis(kLaneAxis, kRun)} {}

void RowStager::preload(Sources sources) {
  if (turns() > kMostHeldTurns) return;
  for (int turn = 0; turn < turns(); ++turn) {
    for (const Reduction& reduction : group_.reductions)
      writer_.preload(reduction.body.at(axes_), site(vector(turn)), sources);
    writer_.preload(group_.left.at(axes_), site(vector(turn)), sources);
  }
}

void RowStager::stage(const ptx::Address& scratch) {
  const int warps = threads_per_row_ * shape_.padded_rows() / ptx::kWarpSize;
  for (const Reduction& reduction : group_.reductions)
    results_.push_back({reduce(reduction, scratch + static_cast<int>(results_.size()) * warps * 8)});
  const int batch = std::min(turns(), kMostHeldTurns);
  ptx::for_range(0, turns(), batch, [&](const ptx::Value& first) {
    ExpressionWriter writer = writer_;
    for (int turn = 0; turn < batch; ++turn)
      writer.preload(group_.left.at(axes_), site(vector(first + turn)), Sources::All);
    for (int turn = 0; turn < batch; ++turn) store(writer, vector(first + turn), batch);
  });
}

int RowStager::turns() const { return static_cast<int>(ceil_div(vectors_, threads_per_row_)); }

ptx::Value RowStager::vector(const ptx::Value& turn) const {
  return ptx::thread_index() % threads_per_row_ + turn * threads_per_row_;
}

ptx::Value RowStager::exists(const ptx::Value& vector, int batch) const {
  return vectors_ % (threads_per_row_ * batch) == 0 ? ptx::Value(true) : vector < vectors_;
}

ExpressionWriter::Site RowStager::site(const ptx::Value& vector) const {
  const auto held = [&](const ptx::Value& number, int count) {
    return ptx::convert(ptx::min(number, count - 1), kernel_.index_type()).assume_natural();
  };
  return {{held(own_row_, shape_.rows), held(vector, vectors_)}, results_};
}

ptx::Value RowStager::reduce(const Reduction& reduction, const ptx::Address& scratch) {
  const DType type = reduction.body.type();
  const ptx::Combine combine = [&](const ptx::Value& a, const ptx::Value& b) {
    return emit_operation(combiner_of(reduction.op), type, a, b, ptx::Accuracy::Full);
  };
  Values parts;
  for (int turn = 0; turn < turns(); ++turn) {
    const ptx::Value part = ptx::fold(writer_.evaluate(reduction.body.at(axes_), site(vector(turn))), combine);
    parts.push_back(ptx::select(exists(vector(turn)), part, emit_constant(identity_of(reduction.op, type).scalar())));
  }
  const ptx::Value own = ptx::reduce_lanes(ptx::fold(parts, combine), combine);
  const int warps = threads_per_row_ / ptx::kWarpSize;
  if (warps == 1) return own;
  ptx::store(scratch.element(ptx::warp_index(), size_of(type)), type, own, ptx::lane_index() == 0);
  ptx::sync_block();
  return ptx::fold(ptx::load_vector(scratch.element(own_row_ * warps, size_of(type)), type, warps), combine);
}

// The four lanes of a column find their runs side by side.
void RowStager::store(ExpressionWriter& writer, const ptx::Value& vector, int batch) const {
  const Values elements = writer.evaluate(group_.left.at(axes_), site(vector));
  Values ordered;
  for (int lane = 0; lane < kRun; ++lane)
    ordered.push_back(elements[order_ == ptx::RunOrder::Natural ? lane : lane / 2 + lane % 2 * 4]);
  const ptx::Value piece = vector / shape_.runs;
  const ptx::Value chunk =
      (piece / kPiecesPerStep * shape_.runs + vector % shape_.runs) * kPiecesPerStep + piece % kPiecesPerStep;
  const ptx::Value has_row = shape_.rows == shape_.padded_rows() ? ptx::Value(true) : own_row_ < shape_.rows;
  ptx::store_vector(ptx::shared_memory() + (own_row_ * shape_.row_bytes() + chunk * kChunkBytes),
                    shape_.matmul.operand_type, ordered, has_row & exists(vector, batch));
}

}  // namespace kiln
