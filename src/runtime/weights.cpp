#include "runtime/weights.hpp"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <set>

#include "base/error.hpp"
#include "base/integer.hpp"
#include "base/parallel.hpp"
#include "graph/access.hpp"
#include "runtime/bound_program.hpp"
#include "runtime/services.hpp"

namespace kiln {
namespace {

Fingerprint fingerprint_of(const Tensor& tensor) {
  return Fingerprint::of({reinterpret_cast<const char*>(tensor.data.get()), static_cast<size_t>(tensor.byte_count())});
}

Fingerprint then_all(Fingerprint key, const Shape& dims) {
  for (const Dim& dim : dims) key = key.then(dim.fingerprint());
  return key.then(dims.size());
}

// What a node computes from operands with the given keys, whatever their numbers in the graph are.
Fingerprint fingerprint_of(const Node& node, std::span<const Fingerprint> keys) {
  Fingerprint key{node.primitive.index(), 0};
  if (const auto* reduce = std::get_if<Reduce>(&node.primitive)) {
    key = then_all(key.then(static_cast<uint64_t>(reduce->op)), reduce->extents);
  } else if (const auto* matmul = std::get_if<MatMul>(&node.primitive)) {
    key = key.then(matmul->depth.fingerprint()).then(static_cast<uint64_t>(matmul->operand_type));
  } else if (!std::holds_alternative<Map>(node.primitive)) {
    static std::atomic<uint64_t> never_shared;
    return key.then(++never_shared);
  }
  std::vector<ValueId> operands;
  for (const Expr& expr : expressions_of(node.primitive)) {
    const Expr renumbered = rewrite(expr, [&](const Expr& part) {
      if (part.op() != Op::Load) return part;
      if (std::ranges::find(operands, part.id()) == operands.end()) operands.push_back(part.id());
      const auto number = static_cast<ValueId>(std::ranges::find(operands, part.id()) - operands.begin());
      return load(number, part.storage_type(), {part.operands().begin(), part.operands().end()});
    });
    key = key.then(renumbered.fingerprint());
  }
  for (const ValueId operand : operands) key = key.then(keys[operand]);
  return key;
}

std::vector<Fingerprint> weight_keys(const Prepared& prepared, const Services& services, int threads) {
  const Graph& recipes = prepared.recipes;
  std::vector<Fingerprint> keys(recipes.values.size());
  const auto with_layout = [&](Fingerprint key, const Value& value) {
    return then_all(then_all(key.then(static_cast<uint64_t>(value.type)), value.shape), strides_of(value));
  };
  parallel_for(recipes.inputs.size(), threads, [&](size_t number) {
    const ValueId id = recipes.inputs[number];
    keys[id] = with_layout(fingerprint_of(prepared.sources[number]), recipes[id]);
  });
  for (const Node& node : recipes.nodes) {
    Fingerprint key = fingerprint_of(node, keys).then(static_cast<uint64_t>(services.options.precision));
    for (const ValueId output : node.outputs) keys[output] = key = with_layout(key, recipes[output]);
  }
  std::vector<Fingerprint> result;
  for (const ValueId output : recipes.outputs) result.push_back(keys[output]);
  return result;
}

int64_t bytes_of(const Value& value) {
  const Shape strides = strides_of(value);
  int64_t elements = 1;
  for (int axis = 0; axis < value.rank(); ++axis) {
    elements = std::max(elements, value.shape[axis].constant() * strides[axis].constant());
  }
  return bytes_for(value.type, elements);
}

// A smaller table may be read many times over, which is slow across the bus.
constexpr int64_t kLeastTableBytes = 256 << 10;

// Marks the weights that only maps read, and only at positions that depend on data.
void mark_tables(const Graph& graph, std::span<Weight> weights) {
  for (Weight& weight : weights) weight.looked_up = weight.bytes >= kLeastTableBytes;
  const auto rule_out = [&](ValueId id) {
    if (graph[id].kind == ValueKind::Weight) weights[graph[id].number].looked_up = false;
  };
  for (const Node& node : graph.nodes) {
    std::ranges::for_each(node.inputs, rule_out);
    const bool is_product =
        !std::holds_alternative<Map>(node.primitive) && !std::holds_alternative<Reduce>(node.primitive);
    for (const Expr& expr : expressions_of(node.primitive)) {
      for (const Expr& load : loads_in(expr)) {
        if (is_product || position_of(load)) rule_out(load.id());
      }
    }
  }
}

// Whether each weight belongs in host memory, under the engine's budget.
std::vector<bool> choose_streamed(std::span<const Weight> weights, Services& services) {
  const WeightBudget& budget = services.options.weight_budget;
  if (budget.keeps_everything()) return std::vector<bool>(weights.size());
  std::vector<WeightUse> uses;
  std::vector<Weight> loaded;
  for (const Weight& weight : weights) {
    uses.push_back({weight.bytes, weight.looked_up});
    loaded.push_back({.content = weight.content});
  }
  // What is on the GPU already needs no room.
  services.shared->weights.find(loaded, &services);
  int64_t available = services.allocator.available_bytes();
  for (const Weight& weight : loaded) available += weight.bytes;
  std::vector<bool> streamed = choose_resident(uses, budget, available);
  streamed.flip();
  return streamed;
}

// Gives the weights their room: one block for those on the GPU, and one for those on the host.
void allocate_blocks(std::span<Weight> weights, Services& services, CUstream stream) {
  for (const bool on_host : {false, true}) {
    const auto block = std::make_shared<WeightBlock>();
    for (Weight& weight : weights) {
      if (weight.on_host != on_host) continue;
      weight.block = block;
      weight.bytes = round_up(weight.bytes, kOffsetAlignment);
      weight.offset = std::exchange(block->bytes, block->bytes + weight.bytes);
    }
    if (block.use_count() == 1) continue;
    // Kernels may read the padding.
    if (on_host) {
      block->pinned = allocate_pinned(block->bytes);
      KILN_CUDA(cuMemHostGetDevicePointer, &block->address, block->pinned.get(), 0);
      std::memset(block->pinned.get(), 0, block->bytes);
    } else {
      block->memory = services.allocator.allocate_weights(block->bytes, stream);
      block->address = block->memory.get();
      KILN_CUDA(cuMemsetD8Async, block->address, 0, block->bytes, stream);
    }
  }
}

// Gives a block to each weight that has none: the store's, or else one from `make`, which gets the distinct ones and
// their numbers.
void complete(std::span<Weight> weights, Services& services,
              const std::function<void(std::span<Weight>, std::span<const size_t>)>& make) {
  services.shared->weights.find(weights, &services);
  std::map<Fingerprint, size_t> positions;
  std::vector<Weight> missing;
  std::vector<size_t> numbers;
  for (size_t number = 0; number < weights.size(); ++number) {
    if (weights[number].block || !positions.try_emplace(weights[number].key(), missing.size()).second) continue;
    missing.push_back(weights[number]);
    numbers.push_back(number);
  }
  if (missing.empty()) return;
  make(missing, numbers);
  for (Weight& weight : weights) {
    if (weight.block) continue;
    const Weight& made = missing[positions.at(weight.key())];
    std::tie(weight.block, weight.offset, weight.bytes) = std::tie(made.block, made.offset, made.bytes);
  }
  services.shared->memory.trim();
}

void count_weights(Services& services) {
  WeightStore& store = services.shared->weights;
  services.counters.streamed_weight_bytes = store.bytes_used_by(&services, true);
  services.allocator.count_weights(store.bytes_used_by(&services, false));
}

// After a failure, the weights are where they were.
void move_weights(std::vector<Weight>& weights, const std::vector<bool>& streamed, Services& services) {
  std::vector<Weight> moved = weights;
  for (size_t number = 0; number < moved.size(); ++number) {
    if (std::exchange(moved[number].on_host, streamed[number]) != streamed[number]) moved[number].block.reset();
  }
  complete(moved, services, [&](std::span<Weight> missing, std::span<const size_t> numbers) {
    const WorkStream stream(services);
    allocate_blocks(missing, services, stream.get());
    for (size_t position = 0; position < missing.size(); ++position) {
      const Weight& from = weights[numbers[position]];
      const Weight& to = missing[position];
      if (to.on_host) {
        KILN_CUDA(cuMemcpyDtoHAsync, to.host_bytes(), from.address(), from.bytes, stream.get());
      } else {
        KILN_CUDA(cuMemcpyHtoDAsync, to.address(), from.host_bytes(), from.bytes, stream.get());
      }
    }
    stream.wait();
  });
  weights = std::move(moved);
}

// Makes all outputs of the recipes; kernels write a streamed one straight to host memory. A source is on the GPU only
// while recipes read it.
class WeightMaker {
 public:
  WeightMaker(const Prepared& prepared, std::span<Weight> weights, Services& services)
      : prepared_(prepared), services_(services), weights_(weights), stream_(services) {}

  void make(int threads, const std::string& label) {
    const Graph& recipes = prepared_.recipes;
    Plan plan = compile_recipes(prepared_, services_.target, services_.compile_options(label));
    KILN_ASSERT(plan.stages.size() <= 1);
    for (const Buffer& buffer : plan.buffers) {
      if (buffer.kind != Buffer::Kind::Output) continue;
      weights_[buffer.number].bytes = std::max(weights_[buffer.number].bytes, buffer.bytes.constant());
    }
    allocate_blocks(weights_, services_, stream_.get());
    std::vector<KernelPtr> kernels;
    parallel_for(2, threads, [&](size_t job) {
      if (job == 0) return copy_unchanged_sources();
      kernels = services_.shared->kernels.load(plan.kernels, services_, std::max(threads - 1, 1));
    });
    if (!plan.stages.empty()) run(std::move(plan), std::move(kernels));
    stream_.wait();
    if (fault_ != 0) throw Error(ErrorKind::InvalidArgument, recipes.faults.at(fault_ - 1));
  }

 private:
  void upload(int source, CUdeviceptr address) const {
    const Tensor& tensor = prepared_.sources[source];
    if (tensor.byte_count() > 0)
      KILN_CUDA(cuMemcpyHtoDAsync, address, tensor.data.get(), tensor.byte_count(), stream_.get());
  }

  void copy_unchanged_sources() const {
    const ContextScope scope(services_.context());
    const RelaxedCaptureScope relaxed;
    for (size_t number = 0; number < weights_.size(); ++number) {
      const Value& value = prepared_.recipes[prepared_.recipes.outputs[number]];
      if (value.kind != ValueKind::Input) continue;
      const Tensor& source = prepared_.sources[value.number];
      if (weights_[number].on_host) {
        std::copy_n(source.data.get(), source.byte_count(), weights_[number].host_bytes());
      } else {
        upload(value.number, weights_[number].address());
      }
    }
  }

  void run(Plan plan, std::vector<KernelPtr> kernels) {
    std::vector<int> sources(plan.buffers.size(), -1);
    for (size_t id = 0; id < plan.buffers.size(); ++id) {
      Buffer& buffer = plan.buffers[id];
      if (buffer.kind == Buffer::Kind::FaultWord) buffer = {Buffer::Kind::Counters, -1, sizeof fault_};
      if (buffer.kind != Buffer::Kind::Input) continue;
      sources[id] = buffer.number;
      buffer.kind = Buffer::Kind::Scratch;
    }
    program_ = std::make_shared<Program>(std::move(plan), std::move(kernels));
    const Program::Section& section = program_->sections[0];
    BoundProgram binding(program_);
    binding.resize(0, {});
    temporary_ = services_.allocator.allocate(binding.scratch_bytes(0) + binding.counter_bytes(0), stream_.get());
    const CUdeviceptr counters = temporary_.address() + binding.scratch_bytes(0);
    if (binding.counter_bytes(0) > 0) KILN_CUDA(cuMemsetD8Async, counters, 0, binding.counter_bytes(0), stream_.get());
    binding.place(0, temporary_.address(), counters);
    for (const BufferId id : section.outputs)
      binding.set_address(id, weights_[program_->plan.buffers[id].number].address());
    binding.refresh(0);

    size_t next = 0;  // scratch buffers are listed in the order of their first use
    for (int call = 0; call < section.end_call; ++call) {
      for (; next < section.scratch.size() && section.lifetimes[next].first == call; ++next) {
        const BufferId id = section.scratch[next];
        if (sources[id] >= 0) upload(sources[id], binding.address_of(id));
      }
      if (!binding.is_skipped(call)) launch_kernel(binding.call(call), stream_.get());
    }
    for (const BufferId id : section.counters) {
      if (program_->plan.buffers[id].number != -1) continue;
      KILN_CUDA(cuMemcpyDtoHAsync, &fault_, binding.address_of(id), sizeof fault_, stream_.get());
    }
  }

  const Prepared& prepared_;
  Services& services_;
  std::span<Weight> weights_;
  ProgramPtr program_;
  Block temporary_;
  uint32_t fault_ = 0;
  WorkStream stream_;
};

}  // namespace

void WeightStore::find(std::span<Weight> weights, const void* user) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.block.expired(); });
  std::map<const WeightBlock*, int64_t> wanted_bytes;
  std::set<Fingerprint> seen;
  for (const Weight& weight : weights) {
    if (!seen.insert(weight.key()).second) continue;
    for (auto [entry, end] = entries_.equal_range(weight.key()); entry != end; ++entry) {
      wanted_bytes[entry->second.block.lock().get()] += entry->second.bytes;
    }
  }
  const auto& held = blocks_by_user_[user];
  for (Weight& weight : weights) {
    for (auto [entry, end] = entries_.equal_range(weight.key()); entry != end && !weight.block; ++entry) {
      auto block = entry->second.block.lock();
      if (block && (held.contains(block.get()) || 2 * wanted_bytes[block.get()] >= block->bytes)) {
        weight.block = std::move(block);
        weight.offset = entry->second.offset;
        weight.bytes = entry->second.bytes;
      }
    }
  }
}

void WeightStore::add(std::span<const Weight> weights, const void* user) {
  const std::lock_guard lock(mutex_);
  for (const Weight& weight : weights) {
    blocks_by_user_[user][weight.block.get()] = {weight.block->bytes, weight.on_host};
    const auto [first, end] = entries_.equal_range(weight.key());
    if (std::none_of(first, end, [&](const auto& entry) { return entry.second.block.lock() == weight.block; })) {
      entries_.emplace(weight.key(), Entry{weight.block, weight.offset, weight.bytes});
    }
  }
}

void WeightStore::forget_user(const void* user) {
  const std::lock_guard lock(mutex_);
  blocks_by_user_.erase(user);
}

int64_t WeightStore::bytes_used_by(const void* user, bool on_host) {
  const std::lock_guard lock(mutex_);
  int64_t total = 0;
  for (const auto& [block, use] : blocks_by_user_[user]) total += use.second == on_host ? use.first : 0;
  return total;
}

std::vector<Weight> load_weights(Prepared prepared, const Graph& graph, Services& services, int threads,
                                 const std::string& label) {
  const ContextScope scope(services.context());
  const RelaxedCaptureScope relaxed;
  const std::vector<Fingerprint> keys = weight_keys(prepared, services, threads);
  const std::vector<ValueId> outputs = std::exchange(prepared.recipes.outputs, {});
  std::vector<Weight> weights;
  for (size_t number = 0; number < keys.size(); ++number)
    weights.push_back(
        {.bytes = round_up(bytes_of(prepared.recipes[outputs[number]]), kOffsetAlignment), .content = keys[number]});
  mark_tables(graph, weights);
  const std::vector<bool> streamed = choose_streamed(weights, services);
  for (size_t number = 0; number < weights.size(); ++number) weights[number].on_host = streamed[number];

  complete(weights, services, [&](std::span<Weight> missing, std::span<const size_t> numbers) {
    for (const size_t number : numbers) prepared.recipes.outputs.push_back(outputs[number]);
    WeightMaker(prepared, missing, services).make(threads, label);
  });
  services.shared->weights.add(weights, &services);
  count_weights(services);
  return weights;
}

// The weights go by way of the host, so that the GPU never holds both the old ones and the new.
void apply_weight_budget(std::span<std::vector<Weight>* const> sets, Services& services) {
  std::vector<std::vector<bool>> wanted;
  bool differs = false;
  for (const std::vector<Weight>* weights : sets) {
    const std::vector<bool>& streamed = wanted.emplace_back(choose_streamed(*weights, services));
    differs = differs || !std::ranges::equal(*weights, streamed, {}, &Weight::on_host);
  }
  if (!differs) return;
  const auto move = [&](size_t set, const std::vector<bool>& streamed) {
    move_weights(*sets[set], streamed, services);
    services.shared->weights.forget_user(&services);
    for (const std::vector<Weight>* weights : sets) services.shared->weights.add(*weights, &services);
    services.shared->memory.trim();
    count_weights(services);
  };
  for (size_t set = 0; set < sets.size(); ++set) move(set, std::vector<bool>(sets[set]->size(), true));
  for (size_t set = 0; set < sets.size(); ++set) move(set, wanted[set]);
}

}  // namespace kiln
