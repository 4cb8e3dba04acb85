#pragma once

#include <array>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "kernels/frame/step_context.hpp"
#include "ptx/memory.hpp"

namespace kiln {

namespace ptx {
struct TableSlots;
}

// Builds one kernel together with its launch: asking for an address or a size adds the parameter and its argument.
// Call ptx::wait_for_previous_kernel() in every thread before touching any memory but weights.
class KernelWriter {
 public:
  explicit KernelWriter(StepContext& context);

  StepContext& context() const { return context_; }
  ptx::Type index_type() const { return context_.index_type(); }

  ptx::Address reads(BufferId buffer);
  ptx::Address writes(BufferId buffer);  // and may read
  // A value of the problem, which is its tensor unless it is kept in shared memory.
  ptx::Address reads_value(ValueId value);
  ptx::Address writes_value(ValueId value);
  void keep_in_shared_memory(ValueId value, const ptx::Address& start) { shared_values_.emplace(value, start); }
  // For marks that any launch may leave at any time, so that it orders none.
  ptx::Address reports() { return {ptx::Space::Coherent, address_of(context_.reports())}; }
  ptx::Value tensor_map(const TensorMapArgument& map, bool written = false);

  // A Dim without axes, in index_type() or in `type`.
  ptx::Value size(const Dim& size) { return this->size(size, index_type()); }
  ptx::Value size(const Dim& size, ptx::Type type);
  // What a failed Check reports. It is never built in, so that layers which differ only in this share their kernel.
  ptx::Value fault_word(int fault);
  // An I32 whose argument the plan sets.
  ptx::Value open_parameter();
  // x / divisor for an x that is not negative, without a division instruction where it can.
  ptx::Value divide(const ptx::Value& x, const Dim& divisor);
  // The position in `shape` of the element with this row-major number.
  ptx::Values unflatten(ptx::Value number, std::span<const Dim> shape);
  // Whether index_type() holds every value of a Dim; where that depends on symbols, the launch will require it.
  bool fits_index_type(const Dim& dim);
  // The element at `offset`, with the offset's constant part as an immediate.
  ptx::Address element(const ptx::Address& start, int element_bytes, const Dim& offset,
                       std::span<const ptx::Value> axes);
  // A Dim, given the values of its axes.
  ptx::Value index(const Dim& dim, std::span<const ptx::Value> axes) { return index(dim, axes, index_type()); }
  ptx::Value index(const Dim& dim, std::span<const ptx::Value> axes, ptx::Type type);

  // Takes an F32 into a value that is an extreme. Every warp that does so must reach the kernel's end whole.
  void add_to_extreme(ValueId value, const ptx::Value& x, const ptx::Value& guard);

  struct Geometry {
    std::array<Dim, 3> grid{1, 1, 1};  // y and z stay below 65536
    int threads = 0;
    int shared_bytes = 0;
    int min_blocks_per_processor = 1;
    int cluster_blocks = 1;
    // Of a processor's shared memory, where kernels overlap; L1 gets the rest. -1 leaves it to the plan.
    int carve_out_percent = -1;
    Dim parts = 1;  // see Launch; 1 leaves it to the cost model
  };
  void launch(const std::string& name, const Geometry& geometry);

 private:
  bool is_built_in(const Dim& size) const;
  ptx::TableSlots move_sizes_to_table();
  void publish_extremes();
  ptx::Value address_of(BufferId buffer);
  ptx::Value atom_value(const AtomPtr& atom, std::span<const ptx::Value> axes, ptx::Type type);

  StepContext& context_;
  ptx::Builder builder_;
  Launch launch_;
  std::map<Fingerprint, ptx::Value> parameters_;
  std::map<ValueId, ptx::Address> shared_values_;

  struct Extreme {
    ptx::Variable so_far;  // of the thread
    bool is_used = false;
  };
  std::map<ValueId, Extreme> extremes_;
};

}  // namespace kiln
