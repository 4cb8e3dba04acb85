#include "runtime/weights.hpp"

#include <algorithm>
#include <atomic>

#include "base/error.hpp"
#include "base/integer.hpp"
#include "base/parallel.hpp"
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

// Makes all outputs of the recipes, in one block. A source is on the GPU only while recipes read it.
class WeightMaker {
 public:
  WeightMaker(const Prepared& prepared, Services& services)
      : prepared_(prepared), services_(services), stream_(services) {}

  std::vector<Weight> make(int threads, const std::string& label) {
    const Graph& recipes = prepared_.recipes;
    Plan plan = compile_recipes(prepared_, services_.target, services_.compile_options(label));
    KILN_ASSERT(plan.stages.size() <= 1);
    allocate(plan);
    std::vector<KernelPtr> kernels;
    parallel_for(2, threads, [&](size_t job) {
      if (job == 0) return upload_unchanged_sources();
      kernels = services_.shared->kernels.load(plan.kernels, services_, std::max(threads - 1, 1));
    });
    if (!plan.stages.empty()) run(std::move(plan), std::move(kernels));
    stream_.wait();
    if (fault_ != 0) throw Error(ErrorKind::InvalidArgument, recipes.faults.at(fault_ - 1));
    return weights_;
  }

 private:
  void allocate(const Plan& plan) {
    for (const ValueId output : prepared_.recipes.outputs)
      weights_.push_back({{}, 0, bytes_of(prepared_.recipes[output])});
    for (const Buffer& buffer : plan.buffers) {
      if (buffer.kind != Buffer::Kind::Output) continue;
      weights_[buffer.number].bytes = std::max(weights_[buffer.number].bytes, buffer.bytes.constant());
    }
    const auto block = std::make_shared<WeightBlock>();
    for (Weight& weight : weights_) {
      weight = {block, block->bytes, round_up(weight.bytes, kOffsetAlignment)};
      block->bytes += weight.bytes;
    }
    block->memory = services_.allocator.allocate_weights(block->bytes, stream_.get());
    // Kernels may read the padding.
    KILN_CUDA(cuMemsetD8Async, block->memory.get(), 0, block->bytes, stream_.get());
  }

  void upload(int source, CUdeviceptr address) const {
    const Tensor& tensor = prepared_.sources[source];
    if (tensor.byte_count() > 0)
      KILN_CUDA(cuMemcpyHtoDAsync, address, tensor.data.get(), tensor.byte_count(), stream_.get());
  }

  void upload_unchanged_sources() const {
    const ContextScope scope(services_.context());
    const RelaxedCaptureScope relaxed;
    for (size_t number = 0; number < weights_.size(); ++number) {
      const Value& value = prepared_.recipes[prepared_.recipes.outputs[number]];
      if (value.kind == ValueKind::Input) upload(value.number, weights_[number].address());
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
  std::vector<Weight> weights_;
  ProgramPtr program_;
  Block temporary_;
  uint32_t fault_ = 0;
  WorkStream stream_;
};

}  // namespace

std::vector<Weight> WeightStore::find(std::span<const Fingerprint> keys, const void* user) {
  const std::lock_guard lock(mutex_);
  std::erase_if(entries_, [](const auto& entry) { return entry.second.block.expired(); });
  std::map<const WeightBlock*, int64_t> wanted_bytes;
  std::vector<Fingerprint> distinct(keys.begin(), keys.end());
  std::ranges::sort(distinct);
  distinct.erase(std::ranges::unique(distinct).begin(), distinct.end());
  for (const Fingerprint key : distinct) {
    for (auto [entry, end] = entries_.equal_range(key); entry != end; ++entry) {
      wanted_bytes[entry->second.block.lock().get()] += entry->second.bytes;
    }
  }
  const auto& held = blocks_by_user_[user];
  std::vector<Weight> weights(keys.size());
  for (size_t number = 0; number < keys.size(); ++number) {
    for (auto [entry, end] = entries_.equal_range(keys[number]); entry != end && !weights[number].block; ++entry) {
      auto block = entry->second.block.lock();
      if (block && (held.contains(block.get()) || 2 * wanted_bytes[block.get()] >= block->bytes)) {
        weights[number] = {std::move(block), entry->second.offset, entry->second.bytes};
      }
    }
  }
  return weights;
}

void WeightStore::add(std::span<const Fingerprint> keys, std::span<const Weight> weights, const void* user) {
  const std::lock_guard lock(mutex_);
  for (size_t number = 0; number < keys.size(); ++number) {
    const Weight& weight = weights[number];
    blocks_by_user_[user][weight.block.get()] = weight.block->bytes;
    const auto [first, end] = entries_.equal_range(keys[number]);
    if (std::none_of(first, end, [&](const auto& entry) { return entry.second.block.lock() == weight.block; })) {
      entries_.emplace(keys[number], Entry{weight.block, weight.offset, weight.bytes});
    }
  }
}

void WeightStore::forget_user(const void* user) {
  const std::lock_guard lock(mutex_);
  blocks_by_user_.erase(user);
}

int64_t WeightStore::bytes_used_by(const void* user) {
  const std::lock_guard lock(mutex_);
  int64_t total = 0;
  for (const auto& [block, bytes] : blocks_by_user_[user]) total += bytes;
  return total;
}

std::vector<Weight> load_weights(Prepared prepared, Services& services, int threads, const std::string& label) {
  const ContextScope scope(services.context());
  const RelaxedCaptureScope relaxed;
  WeightStore& store = services.shared->weights;
  const std::vector<Fingerprint> keys = weight_keys(prepared, services, threads);
  std::vector<Weight> weights = store.find(keys, &services);

  const std::vector<ValueId> outputs = std::exchange(prepared.recipes.outputs, {});
  std::map<Fingerprint, size_t> missing;
  for (size_t number = 0; number < keys.size(); ++number) {
    if (!weights[number].block && missing.try_emplace(keys[number], missing.size()).second) {
      prepared.recipes.outputs.push_back(outputs[number]);
    }
  }
  if (!missing.empty()) {
    const std::vector<Weight> made = WeightMaker(prepared, services).make(threads, label);
    for (size_t number = 0; number < keys.size(); ++number) {
      if (!weights[number].block) weights[number] = made[missing.at(keys[number])];
    }
    services.shared->memory.trim();
  }
  store.add(keys, weights, &services);
  services.allocator.count_weights(store.bytes_used_by(&services));
  return weights;
}

}  // namespace kiln
