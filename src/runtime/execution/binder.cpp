#include "runtime/execution/binder.hpp"

#include <algorithm>

#include "base/error.hpp"

namespace kiln {
namespace {

bool usable_in_place(const void* data, bool on_host) {
  return data && !on_host && device_address(data) % kBufferAlignment == 0;
}

Block& block_at(std::vector<Block>& blocks, size_t position) {
  if (position >= blocks.size()) blocks.resize(position + 1);
  return blocks[position];
}

std::string declared_shape(const std::vector<int64_t>& sizes) {
  return join(sizes, ", ", [](int64_t size) { return size < 0 ? std::string("?") : format("{}", size); });
}

}  // namespace

void check_inputs(const std::vector<ModelValue>& declared, std::span<const RunInput> inputs) {
  if (inputs.size() != declared.size()) {
    fail(ErrorKind::InvalidArgument, "the model has {} inputs, but {} were given", declared.size(), inputs.size());
  }
  for (size_t number = 0; number < declared.size(); ++number) {
    const RunInput& input = inputs[number];
    const auto& [name, type, shape, sensitivity] = declared[number];
    if (input.type != type) {
      fail(ErrorKind::InvalidArgument, "the input '{}' must be of type {}, not {}", name, type,
           is_known(input.type) ? std::string(name_of(input.type)) : format("number {}", static_cast<int>(input.type)));
    }
    bool suits = !shape || shape->size() == input.shape.size();
    double elements = 1;
    for (size_t axis = 0; suits && axis < input.shape.size(); ++axis) {
      const int64_t size = input.shape[axis];
      suits = !shape || (*shape)[axis] < 0 || (*shape)[axis] == size;
      elements *= static_cast<double>(size);
      if (size < 0 || size > kSizeRange.max || elements > kSizeRange.max) {
        fail(ErrorKind::InvalidArgument, "the input '{}' has the impossible shape [{}]", name, join(input.shape));
      }
    }
    if (!suits) {
      fail(ErrorKind::InvalidArgument, "the input '{}' has the shape [{}], but the model declares [{}]", name,
           join(input.shape), declared_shape(*shape));
    }
    if (!input.data && elements > 0) fail(ErrorKind::InvalidArgument, "the input '{}' has no data", name);
  }
}

Binder::Binder(Execution& execution, std::span<const RunInput> inputs, OutputAllocator& outputs)
    : execution_(execution), inputs_(inputs), outputs_(outputs) {
  execution.outputs.assign(execution.variants.model().outputs.size(), {});
  execution.host_copies.clear();
}

void Binder::bind_stage(Replay& replay, int stage, bool uploads_weights) {
  if (stage == 0) bind_inputs(replay);
  bind_outputs(replay, stage);
  bind_scratch(replay, stage);
  if (!replay.feed || stage > 0) return;
  execution_.reserve(execution_.memory.streamed_weights, replay.feed->staging_bytes());
  replay.feed->place(replay.binding, uploads_weights ? execution_.memory.streamed_weights.address() : 0);
}

void Binder::bind_inputs(Replay& replay) {
  const Program& program = replay.binding.program();
  for (const BufferId id : program.reports) replay.binding.set_address(id, execution_.reports());
  bool moved = false;
  for (const BufferId id : program.inputs) {
    const int number = program.plan.buffers[id].number;
    const RunInput& input = inputs_[number];
    const bool is_new = replay.binding.address_of(id) != device_address(input.data);
    if (is_new && !input.on_host)
      execution_.model.device().context->require_reach(input.data, "input",
                                                       execution_.variants.model().inputs[number].name);
    if (usable_in_place(input.data, input.on_host)) {
      if (is_new && !std::exchange(moved, true)) {
        for (Replay::Output& output : replay.outputs) output.checked_at = nullptr;
      }
      replay.binding.set_address(id, device_address(input.data));
      continue;
    }
    const int64_t bytes = bytes_of(input.type, input.shape);
    if (bytes == 0) {
      replay.binding.set_address(id, execution_.placeholder());
      continue;
    }
    Block& staging = block_at(execution_.memory.inputs, number);
    execution_.reserve(staging, bytes);
    replay.binding.set_address(id, staging.address());
    stage_input(input, staging.address(), program.users[id].front());
  }
  if (!reads_pinned_inputs_) return;
  if (!execution_.inputs_read) execution_.inputs_read = make_event();
  KILN_CUDA(cuEventRecord, execution_.inputs_read.get(), execution_.stream);
}

void Binder::stage_input(const RunInput& input, CUdeviceptr staging, int first_reader) {
  const auto bytes = static_cast<size_t>(bytes_of(input.type, input.shape));
  if (!input.on_host) {
    KILN_CUDA(cuMemcpyDtoDAsync, staging, device_address(input.data), bytes, execution_.stream);
    return;
  }
  if (execution_.mode != Execution::Mode::Prepared) {
    execution_.need_host("an input in host memory");
    const bool is_pinned = Staging::may_be_pinned(input.data);
    reads_pinned_inputs_ = reads_pinned_inputs_ || is_pinned;
    if (!is_pinned && bytes > Staging::kInlineBytes)
      return execution_.host_copies.add_upload({as_pointer(staging), input.data, bytes}, first_reader);
  }
  KILN_CUDA(cuMemcpyHtoDAsync, staging, input.data, bytes, execution_.stream);
}

void Binder::wait_until_inputs_are_read() const {
  if (reads_pinned_inputs_) KILN_CUDA(cuEventSynchronize, execution_.inputs_read.get());
}

void Binder::allocate_outputs(Replay& replay, const Checkpoint& checkpoint) {
  const Graph& graph = replay.variant->graph;
  for (const int number : checkpoint.outputs) {
    Execution::Output& output = execution_.outputs[number];
    if (output.allocated) continue;
    const DType type = graph[graph.outputs[number]].type;
    output.bytes = bytes_of(type, replay.outputs[number].shape);
    output.place = outputs_.allocate(number, type, replay.outputs[number].shape);
    output.allocated = true;
    if (output.bytes == 0) continue;
    if (!output.place.data) fail(ErrorKind::InvalidArgument, "output {} was given no memory", number);
    if (output.place.on_host) {
      execution_.need_host("an output in host memory");
    } else if (output.place.data != replay.outputs[number].checked_at) {
      execution_.model.device().context->require_reach(output.place.data, "output",
                                                       execution_.variants.model().outputs[number].name);
    }
  }
}

// An app may bind a state's old and new value to the same memory.
bool Binder::clobbers_input(Replay& replay, BufferId buffer) const {
  const Program& program = replay.binding.program();
  const int number = program.plan.buffers[buffer].number;
  const Execution::Output& output = execution_.outputs[number];
  Replay::Output& known = replay.outputs[number];
  if (std::exchange(known.checked_at, output.place.data) == output.place.data) return known.clobbers_input;
  const CUdeviceptr begin = device_address(output.place.data);
  known.clobbers_input = std::ranges::any_of(program.inputs, [&](BufferId input) {
    const CUdeviceptr address = replay.binding.address_of(input);
    if (address >= begin + output.bytes || program.uses[input].last < program.uses[buffer].first) return false;
    const int source = program.plan.buffers[input].number;
    const int64_t bytes = bytes_of(inputs_[source].type, inputs_[source].shape);
    const bool is_update =
        source == program.plan.buffers[buffer].updated_input && address == begin && bytes == output.bytes;
    return !is_update && begin < address + bytes;
  });
  return known.clobbers_input;
}

// After a stage that is not the last, the run may still fail, or start again and read all its inputs anew. A cache that
// is extended in place is too large to copy on every run, so it is kept only from the latter.
bool Binder::must_keep_input(const Program& program, BufferId buffer, int stage) const {
  const auto later = std::span(program.checkpoints).subspan(stage + 1);
  if (program.plan.stages[stage].reads.empty()) return false;
  const bool may_start_again = std::ranges::any_of(later, [](const auto& each) { return !each.narrow_sizes.empty(); });
  if (!may_start_again && program.plan.buffers[buffer].updated_input >= 0) return false;
  const Execution::Output& output = execution_.outputs[program.plan.buffers[buffer].number];
  const CUdeviceptr begin = device_address(output.place.data);
  return std::ranges::any_of(inputs_, [&](const RunInput& input) {
    const CUdeviceptr address = device_address(input.data);
    return address < begin + output.bytes && begin < address + bytes_of(input.type, input.shape);
  });
}

// An output is also staged when a kernel writes it before its shape is certain.
void Binder::bind_outputs(Replay& replay, int stage) {
  const Program& program = replay.binding.program();
  for (const BufferId id : program.sections[stage].outputs) {
    const int number = program.plan.buffers[id].number;
    Execution::Output& output = execution_.outputs[number];
    const int64_t bytes = replay.binding.bytes_of(id);
    const bool usable = output.allocated && usable_in_place(output.place.data, output.place.on_host);
    output.staged = bytes > 0 && (!usable || must_keep_input(program, id, stage) || clobbers_input(replay, id));
    if (output.staged) {
      Block& staging = block_at(execution_.memory.outputs, number);
      execution_.reserve(staging, bytes);
      replay.binding.set_address(id, staging.address());
      // Only a stage that reads nothing back is sure to be the last.
      if (output.allocated && program.plan.stages[stage].reads.empty())
        hand_over_if_pageable(number, program.users[id].back() + 1);
    } else {
      replay.binding.set_address(id, bytes > 0 ? device_address(output.place.data) : execution_.placeholder());
      if (usable && output.place.is_awaited && program.plan.stages[stage].reads.empty())
        execution_.host_copies.add_awaited(number, bytes, program.users[id].back() + 1);
    }
  }
}

bool Binder::hand_over_if_pageable(size_t number, int end_of_use) {
  Execution::Output& output = execution_.outputs[number];
  const auto bytes = static_cast<size_t>(output.bytes);
  if (!output.place.on_host || !Staging::is_needed(output.place.data, bytes)) return false;
  const Copy copy{output.place.data, as_pointer(execution_.memory.outputs[number].address()), bytes};
  execution_.host_copies.add_download(copy, end_of_use);
  output.staged = false;
  return true;
}

void Binder::bind_scratch(Replay& replay, int stage) {
  BoundProgram& binding = replay.binding;
  Block& scratch = block_at(execution_.memory.scratch, stage);
  Block& counters = block_at(execution_.memory.counters, stage);
  const int64_t limit = execution_.options.max_workspace_bytes;
  void* const lent = stage == 0 ? outputs_.lend_scratch(binding.scratch_bytes(stage)) : nullptr;
  if (!lent && scratch.bytes() < binding.scratch_bytes(stage)) {
    // The layout may still be that of a larger shape.
    if (scratch.bytes() == 0) binding.resize(stage, replay.symbols);
    int64_t wanted = 0;
    for (int earlier = 0; earlier <= stage; ++earlier) wanted += binding.scratch_bytes(earlier);
    if (limit > 0 && wanted > limit) {
      fail(ErrorKind::OutOfMemory, "out of memory: {} bytes of workspace wanted, and the limit leaves {} free", wanted,
           limit);
    }
    execution_.reserve(scratch, binding.scratch_bytes(stage));
  }
  const bool has_counters = !binding.program().sections[stage].counters.empty();
  if (has_counters && execution_.reserve(counters, std::max(binding.counter_bytes(stage), kOffsetAlignment))) {
    KILN_CUDA(cuMemsetD8Async, counters.address(), 0, counters.bytes(), execution_.stream);
  }
  binding.place(stage, lent ? device_address(lent) : scratch.address(), counters.address());
}

void Binder::deliver_outputs() {
  bool on_host = false;
  for (size_t number = 0; number < execution_.outputs.size(); ++number) {
    const Execution::Output& output = execution_.outputs[number];
    KILN_ASSERT(output.allocated);
    if (!output.staged || output.bytes == 0 || hand_over_if_pageable(number, HostCopies::kAfterAllCalls)) continue;
    const CUdeviceptr staging = execution_.memory.outputs[number].address();
    if (output.place.on_host) {
      KILN_CUDA(cuMemcpyDtoHAsync, output.place.data, staging, output.bytes, execution_.stream);
      on_host = true;
    } else {
      KILN_CUDA(cuMemcpyDtoDAsync, device_address(output.place.data), staging, output.bytes, execution_.stream);
    }
  }
  if (execution_.host_copies.has_downloads()) return execution_.host_copies.download_all(execution_.stream);
  if (on_host) KILN_CUDA(cuStreamSynchronize, execution_.stream);
}

}  // namespace kiln
