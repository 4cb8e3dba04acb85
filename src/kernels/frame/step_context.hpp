#pragma once

#include "kernels/tactic.hpp"
#include "ptx/builder.hpp"

namespace kiln {

// A problem on a target, and the code that a generator has made for it so far.
class StepContext {
 public:
  StepContext(const Problem& problem, const Target& target, Launching launching = Launching::Whole);

  const Graph& graph() const { return problem_.graph; }
  const Group& group() const { return *group_; }
  std::span<const Node> anchors() const {
    return std::span(graph().nodes).subspan(first_anchor_, group().anchors.size());
  }
  const Node& anchor(size_t number = 0) const { return graph().nodes[first_anchor_ + number]; }
  // With the group's producer in its place: to count work, and to generate code.
  StepContext producer() const;
  void as_producer(const ptx::Body& body);
  const Target& target() const { return target_; }
  const Machine& machine() const { return target_.machine; }
  const KernelSettings& settings() const { return problem_.settings; }
  Precision precision() const { return problem_.settings.precision; }
  bool specialized() const { return problem_.settings.specialized; }
  ptx::Type index_type() const { return problem_.settings.wide_indices ? ptx::Type::I64 : ptx::Type::I32; }
  bool may_use_warpgroups() const;
  bool runs_in_bands() const { return launching_ == Launching::InBands; }

  // Guesses, for choosing tactics. `count` is at least 1.
  const TypicalSizes& typical_sizes() const { return *problem_.settings.typical; }
  int64_t typical(const Dim& size) const { return typical_sizes()(size); }
  double count(const Dim& size) const;
  // With only the bytes of the operands and results filled in.
  Resources footprint() const;

  static BufferId buffer_of(ValueId value) { return value; }
  BufferId add_scratch(const Dim& bytes) { return add_buffer(Buffer::Kind::Scratch, bytes); }
  BufferId add_counters(const Dim& bytes) { return add_buffer(Buffer::Kind::Counters, bytes); }
  BufferId reports();
  // For statistics of columns: how many rows each warp or block had, and its part of each statistic. All are F32.
  struct ColumnPartials {
    Dim slots;                         // image by image
    BufferId counts = -1;              // [slots], or for a Rows group [slots, columns]
    std::vector<BufferId> statistics;  // [slots, columns]
  };
  const ColumnPartials& add_column_partials(const Dim& slots);
  const ColumnPartials& column_partials() const { return column_partials_; }
  const Fingerprint& identity() const { return problem_.identity; }
  const Buffer& buffer(BufferId id) const { return code_.buffers[id]; }
  int64_t start_in(BufferId buffer) const;  // of its tensor, in bytes
  void add_launch(Kernel kernel, Launch launch);
  // Of the next launch; see Slabs. It counts only in a specialised plan, if all sizes are constants and the group has
  // no batch.
  void note_slabs(const Dim& blocks, const Dim& rows, const Dim& image_rows = 0, int lines = 0);
  // The launches so far happen only where `condition` is 1, and not where it is 0.
  void launch_only_if(const Dim& condition);

  StepCode& code() { return code_; }

 private:
  BufferId add_buffer(Buffer::Kind kind, const Dim& bytes);
  void enter_producer();

  const Problem& problem_;
  const Group* group_;
  size_t first_anchor_ = 0;
  const Target& target_;
  Launching launching_;
  StepCode code_;
  BufferId reports_ = -1;
  ColumnPartials column_partials_;
};

}  // namespace kiln
