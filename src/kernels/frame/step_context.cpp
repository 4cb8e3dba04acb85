#include "kernels/frame/step_context.hpp"

#include <algorithm>

#include "graph/access.hpp"
#include "kernels/kernel_reports.hpp"

namespace kiln {

StepContext::StepContext(const Problem& problem, const Target& target, Launching launching)
    : problem_(problem), group_(&problem.group), target_(target), launching_(launching) {
  for (ValueId id = 0; id < problem.tensor_count(); ++id) {
    const Value& value = graph()[id];
    const Buffer::Kind kind = id >= problem.operand_count       ? Buffer::Kind::Output
                              : value.kind == ValueKind::Weight ? Buffer::Kind::Weight
                                                                : Buffer::Kind::Input;
    add_buffer(kind, end_of(value));
  }
}

int64_t StepContext::start_in(BufferId buffer) const {
  return buffer < problem_.tensor_count() ? graph()[buffer].start_bytes : 0;
}

void StepContext::enter_producer() {
  first_anchor_ = group().anchors.size();
  group_ = group().producer.data();
}

StepContext StepContext::producer() const {
  StepContext context = *this;
  context.enter_producer();
  return context;
}

void StepContext::as_producer(const ptx::Body& body) {
  enter_producer();
  body();
  first_anchor_ = 0;
  group_ = &problem_.group;
}

// Tensor copies take 32-bit coordinates.
bool StepContext::may_use_warpgroups() const {
  return target_.warpgroup_mma && !problem_.settings.wide_indices && !problem_.settings.avoid_tensor_maps;
}

double StepContext::count(const Dim& size) const { return static_cast<double>(std::max<int64_t>(typical(size), 1)); }

Resources StepContext::footprint() const {
  // A slice or a lookup reads only part of its tensor, and a piece of a concatenation writes only part.
  std::vector<double> accesses(graph().values.size());
  double elements = count(product(group().extents));
  for (const Group::Stage& stage : group().stages)
    elements = std::max(elements, count(group().extents[kRowAxis] * stage.columns));
  for (const Expr& expr : expressions_of(group())) {
    for (const Expr& load : loads_in(expr)) accesses[load.id()] += elements;
  }
  if (const auto& left = group().left) {
    const auto* matmul = std::get_if<MatMul>(&anchor().primitive);
    const Dim size = matmul ? group().extents[kRowAxis] * matmul->depth : product(graph()[anchor().inputs[0]].shape);
    for (const Expr& load : loads_in(left->body)) accesses[load.id()] += count(size);
  }
  for (const Store& store : group().stores) accesses[store.value] += elements;
  for (const Node& node : graph().nodes) {
    for (const ValueId id : values_read_by(node)) accesses[id] = 0;
  }

  Resources resources;
  for (ValueId id = 0; id < problem_.tensor_count(); ++id) {
    double bytes = count(bytes_for(graph()[id].type, product(graph()[id].shape)));
    if (accesses[id] > 0) bytes = std::min(bytes, accesses[id] * bits_of(graph()[id].type) / 8);
    (graph()[id].kind == ValueKind::Weight ? resources.weight_bytes : resources.activation_bytes) += bytes;
  }
  if (const auto& columns = group().columns) {
    constexpr double kRowsOfWarp = 48;  // typically
    ++resources.launches;
    // A stencil's tactics count their own.
    const double parts = group().runs_anchors() ? elements / kRowsOfWarp : 0;
    resources.activation_bytes += 2 * parts * static_cast<double>(columns->statistics.size() * sizeof(float));
  }
  return resources;
}

const StepContext::ColumnPartials& StepContext::add_column_partials(const Dim& slots) {
  const Dim bytes = slots * size_of(DType::F32);
  column_partials_ = {slots, add_scratch(group().runs_anchors() ? bytes : bytes * group().columns->width)};
  while (column_partials_.statistics.size() < group().columns->statistics.size())
    column_partials_.statistics.push_back(add_scratch(bytes * group().columns->width));
  return column_partials_;
}

BufferId StepContext::reports() {
  if (reports_ < 0) reports_ = add_buffer(Buffer::Kind::Reports, int64_t{sizeof(KernelReports)});
  return reports_;
}

void StepContext::add_launch(Kernel kernel, Launch launch) {
  launch.kernel = static_cast<int>(code_.kernels.size());
  code_.kernels.push_back(std::move(kernel));
  code_.launches.push_back(std::move(launch));
}

void StepContext::note_slabs(const Dim& blocks, const Dim& rows, const Dim& image_rows, int lines) {
  const auto is_weight = [&](BufferId id) { return buffer(id).kind == Buffer::Kind::Weight; };
  const auto prepares_weights = [&](const Launch& launch) { return std::ranges::all_of(launch.reads, is_weight); };
  if (specialized() && has_constant_sizes(problem_) && (!group().runs_anchors() || group().extents[kBatchAxis] == 1) &&
      std::ranges::all_of(code_.launches, prepares_weights)) {
    code_.slabs = {blocks.constant(), rows.constant(), image_rows.constant(), lines, code_.launches.size()};
  }
}

void StepContext::launch_only_if(const Dim& condition) {
  for (Launch& launch : code_.launches) launch.grid[0] *= condition;
}

BufferId StepContext::add_buffer(Buffer::Kind kind, const Dim& bytes) {
  code_.buffers.push_back({kind, 0, bytes});
  return static_cast<BufferId>(code_.buffers.size()) - 1;
}

}  // namespace kiln
