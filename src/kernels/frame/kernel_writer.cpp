#include "kernels/frame/kernel_writer.hpp"

#include <algorithm>
#include <utility>

#include "base/error.hpp"
#include "kernels/expressions/operation.hpp"
#include "kernels/frame/argument_table.hpp"
#include "ptx/cooperation.hpp"
#include "ptx/listing.hpp"
#include "ptx/math.hpp"
#include "shape/atom.hpp"

namespace kiln {
namespace {

using ptx::Type;

enum ParameterKind : uint8_t { kAddress, kSize, kDivisor, kFault };

// Constants this small tend to be the same in all layers, and to decide how a kernel is best compiled.
constexpr int64_t kLargestBuiltInSize = 16;

void add_once(std::vector<BufferId>& buffers, BufferId buffer) {
  if (std::find(buffers.begin(), buffers.end(), buffer) == buffers.end()) buffers.push_back(buffer);
}

ptx::Combine combiner_for(ReduceOp op) { return op == ReduceOp::Max ? ptx::max_or_nan : ptx::min_or_nan; }

}  // namespace

KernelWriter::KernelWriter(StepContext& context) : context_(context), builder_(context.target()) {
  for (const Store& store : context.group().stores) {
    if (const std::optional<ReduceOp> op = context.graph()[store.value].extreme)
      extremes_.try_emplace(store.value, Extreme{ptx::Variable(emit_constant(identity_of(*op, DType::F32).scalar()))});
  }
}

void KernelWriter::add_to_extreme(ValueId value, const ptx::Value& x, const ptx::Value& guard) {
  Extreme& extreme = extremes_.at(value);
  const ptx::Value before = extreme.so_far.get();
  extreme.so_far.set(ptx::select(guard, combiner_for(*context_.graph()[value].extreme)(before, x), before));
  extreme.is_used = true;
}

void KernelWriter::publish_extremes() {
  for (const auto& [value, extreme] : extremes_) {
    if (!extreme.is_used) continue;
    const ReduceOp op = *context_.graph()[value].extreme;
    const ptx::Value of_warp = ptx::reduce_lanes(extreme.so_far.get(), combiner_for(op));
    const auto publish = op == ReduceOp::Max ? ptx::raise_atomically : ptx::lower_atomically;
    publish(writes(StepContext::buffer_of(value)), of_warp, ptx::lane_index() == 0);
  }
}

bool KernelWriter::is_built_in(const Dim& size) const {
  return size.is_constant() &&
         (context_.specialized() || (size.offset() >= -kLargestBuiltInSize && size.offset() <= kLargestBuiltInSize));
}

bool KernelWriter::fits_index_type(const Dim& dim) {
  constexpr int64_t kLimit = int64_t{1} << 31;
  if (ptx::bits_of(index_type()) == 64 || (dim.range().min > -kLimit && dim.range().max < kLimit)) return true;
  const Dim lowest = lower_bound(dim);
  const Dim highest = upper_bound(dim);
  for (const Dim& bound : {lowest, highest}) {
    if (bound.offset() <= -kLimit || bound.offset() >= kLimit || (!bound.is_constant() && bound.divisor() >= kLimit))
      return false;
  }
  for (const Dim& bound : {-lowest, highest}) {
    if (bound.range().max >= kLimit) launch_.narrow_sizes.push_back(bound);
  }
  return true;
}

ptx::Address KernelWriter::element(const ptx::Address& start, int element_bytes, const Dim& offset,
                                   std::span<const ptx::Value> axes) {
  // A position in the padding, which is never read, may lie too far away for its bytes to be counted.
  constexpr int64_t kFarthest = int64_t{1} << 48;
  const bool is_near = offset.offset() >= -kFarthest && offset.offset() <= kFarthest;
  const int64_t constant = is_near && is_built_in(offset.offset()) ? offset.offset() : 0;
  return start.element(index(offset - constant, axes), element_bytes) + constant * element_bytes;
}

ptx::Value KernelWriter::address_of(BufferId buffer) {
  ptx::Value& address = parameters_[Fingerprint{kAddress, static_cast<uint64_t>(buffer)}];
  if (!address.exists()) {
    address = builder_.parameter(Type::U64);
    launch_.arguments.emplace_back(AddressArgument{buffer});
  }
  return address;
}

ptx::Address KernelWriter::reads(BufferId buffer) {
  add_once(launch_.reads, buffer);
  // A kernel that starts early overlaps its producer, so only weights stay unchanged for all its life.
  const bool never_changes =
      context_.buffer(buffer).kind == Buffer::Kind::Weight || !context_.target().dependent_launch;
  return {never_changes ? ptx::Space::ReadOnly : ptx::Space::Global, address_of(buffer) + context_.start_in(buffer)};
}

ptx::Address KernelWriter::writes(BufferId buffer) {
  add_once(launch_.writes, buffer);
  return {ptx::Space::Global, address_of(buffer)};
}

ptx::Value KernelWriter::tensor_map(const TensorMapArgument& map, bool written) {
  add_once(written ? launch_.writes : launch_.reads, map.buffer);
  std::get<TensorMapArgument>(launch_.arguments.emplace_back(map)).byte_offset += context_.start_in(map.buffer);
  return builder_.tensor_map_parameter();
}

ptx::Value KernelWriter::size(const Dim& size, Type type) {
  KILN_ASSERT(size.axes() == 0);
  if (is_built_in(size)) return ptx::Value::integer(type, size.constant());
  ptx::Value& parameter = parameters_[size.fingerprint().then(kSize).then(static_cast<uint64_t>(type))];
  if (!parameter.exists()) {
    parameter = builder_.parameter(type).assume_natural(size.range().min >= 0);
    launch_.arguments.emplace_back(IntegerArgument{size, ptx::bits_of(type) / 8});
  }
  return parameter;
}

ptx::Address KernelWriter::reads_value(ValueId value) {
  return shared_values_.contains(value) ? shared_values_.at(value) : reads(StepContext::buffer_of(value));
}

ptx::Address KernelWriter::writes_value(ValueId value) {
  return shared_values_.contains(value) ? shared_values_.at(value) : writes(StepContext::buffer_of(value));
}

ptx::Value KernelWriter::fault_word(int fault) {
  ptx::Value& parameter = parameters_[Fingerprint{kFault, static_cast<uint64_t>(fault)}];
  if (!parameter.exists()) {
    parameter = builder_.parameter(Type::I32);
    launch_.arguments.emplace_back(IntegerArgument{fault + 1, 4});
  }
  return parameter;
}

ptx::Value KernelWriter::open_parameter() {
  launch_.arguments.emplace_back(IntegerArgument{0, 4});
  return builder_.parameter(Type::I32);
}

ptx::Value KernelWriter::divide(const ptx::Value& x, const Dim& divisor) {
  if (divisor == 0 || x.is(0)) return ptx::Value::integer(x.type(), 0);
  if (x.is_constant() && divisor.is_constant()) return x / divisor.constant();
  if (is_built_in(divisor) || ptx::bits_of(x.type()) == 64)
    return x.assume_natural() / size(divisor, x.type()).assume_natural();

  ptx::Value& magic = parameters_[divisor.fingerprint().then(kDivisor)];
  if (!magic.exists()) {
    magic = builder_.parameter(Type::U64);
    launch_.arguments.emplace_back(DivisorArgument{divisor});
  }
  const ptx::Value dividend = ptx::bitcast(x, Type::U32);
  const ptx::Value quotient = (ptx::mul_hi(dividend, ptx::low_half(magic)) + dividend) >> ptx::low_half(magic >> 32);
  return ptx::bitcast(quotient, x.type()).assume_natural();
}

ptx::Values KernelWriter::unflatten(ptx::Value number, std::span<const Dim> shape) {
  ptx::Values position(shape.size(), ptx::Value::integer(number.type(), 0));
  size_t outermost = 0;
  while (outermost < shape.size() && shape[outermost] == 1) ++outermost;
  for (size_t axis = shape.size(); axis-- > outermost;) {
    if (axis == outermost) {
      position[axis] = number;
    } else if (shape[axis] != 1) {
      const ptx::Value quotient = divide(number, shape[axis]);
      position[axis] = (number - quotient * size(shape[axis], number.type())).assume_natural();
      number = quotient;
    }
  }
  return position;
}

ptx::Value KernelWriter::index(const Dim& dim, std::span<const ptx::Value> axes, Type type) {
  if (dim.axes() == 0) return size(dim, type);
  Decomposition parts = decompose(dim);
  // Outer axes first, so that neighbouring elements share most of the sum.
  std::stable_sort(parts.components.begin(), parts.components.end(),
                   [](const Component& a, const Component& b) { return a.varying.axes() < b.varying.axes(); });
  ptx::Value sum = ptx::Value::integer(type, 0);
  for (const Component& component : parts.components) {
    ptx::Value varying = ptx::Value::integer(type, 1);
    for (const AtomPtr& factor : component.varying.terms()[0].factors)
      varying = varying * atom_value(factor, axes, type);
    sum = ptx::fma(varying, size(component.coefficient, type), sum);
  }
  return sum + size(parts.invariant, type);
}

ptx::Value KernelWriter::atom_value(const AtomPtr& atom, std::span<const ptx::Value> axes, Type type) {
  if (atom->kind == AtomKind::Axis) return ptx::convert(axes[atom->id], type);
  KILN_ASSERT(atom->kind == AtomKind::FloorDiv || atom->kind == AtomKind::Min || atom->kind == AtomKind::Max);
  // Sums and products may wrap on their way to a small result, but what is compared or divided may not.
  if (ptx::bits_of(type) == 32 && !(fits_index_type(atom->operands[0]) && fits_index_type(atom->operands[1]))) {
    return ptx::convert(atom_value(atom, axes, Type::I64), type);
  }
  const ptx::Value a = index(atom->operands[0], axes, type);
  const Dim& second = atom->operands[1];
  if (atom->kind == AtomKind::Min) return ptx::min(a, index(second, axes, type));
  if (atom->kind == AtomKind::Max) return ptx::max(a, index(second, axes, type));

  const auto divide_natural = [&](const ptx::Value& x) {
    return second.axes() == 0 ? divide(x, second) : x / ptx::max(index(second, axes, type), 1);
  };
  if (atom->range.min >= 0) return divide_natural(a);
  // floor(a / b) == ~(~a / b) for a negative a.
  const ptx::Value sign = a >> (ptx::bits_of(type) - 1);
  return divide_natural(a ^ sign) ^ sign;
}

ptx::TableSlots KernelWriter::move_sizes_to_table() {
  ptx::TableSlots slots;
  std::vector<Argument> entries;
  int number = 0;
  for (Argument& argument : std::exchange(launch_.arguments, {})) {
    if (std::optional<Argument> entry = table_entry_for(argument)) {
      slots.parameters[number] = static_cast<int>(entries.size());
      entries.push_back(std::move(*entry));
    } else {
      launch_.arguments.push_back(std::move(argument));
    }
    ++number;
  }
  const BufferId table = context_.add_scratch(8 * std::ssize(entries));
  write_table(table, entries, context_.target(),
              [&](Kernel kernel, Launch launch) { context_.add_launch(std::move(kernel), std::move(launch)); });
  launch_.arguments.emplace_back(AddressArgument{table});
  launch_.reads.push_back(table);
  return slots;
}

void KernelWriter::launch(const std::string& name, const Geometry& geometry) {
  if (geometry.shared_bytes > context_.target().shared_bytes_per_block) {
    fail(ErrorKind::Unsupported, "the kernel {} needs {} bytes of shared memory, and may use {}", name,
         geometry.shared_bytes, context_.target().shared_bytes_per_block);
  }
  publish_extremes();
  ptx::Listing listing =
      builder_.list({name, geometry.threads, geometry.min_blocks_per_processor, geometry.cluster_blocks});
  const std::optional<ptx::TableSlots> table =
      launch_.arguments.size() > kMostArguments ? std::optional(move_sizes_to_table()) : std::nullopt;
  Kernel kernel{name, listing.text(table), geometry.threads, geometry.shared_bytes, geometry.cluster_blocks};
  kernel.carve_out_percent = geometry.carve_out_percent;
  kernel.key = key_of(kernel);
  if (!table) kernel.listing = std::make_shared<const ptx::Listing>(std::move(listing));
  launch_.grid = geometry.grid;
  launch_.parts = geometry.parts;
  context_.add_launch(std::move(kernel), std::move(launch_));
}

}  // namespace kiln
