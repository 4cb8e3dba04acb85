#include "runtime/execution/flow_data.hpp"

#include <algorithm>
#include <numeric>

#include "base/error.hpp"
#include "base/integer.hpp"
#include "model/regions.hpp"

namespace kiln {
namespace {

// Of the small models below.
constexpr int kOpset = 21;

int64_t count_of(std::span<const int64_t> sizes) {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{1}, std::multiplies<>());
}

Datum integers(const std::vector<int64_t>& values, std::vector<int64_t> shape) {
  return Datum::of(Tensor::copy_of(DType::I64, std::move(shape), values.data()));
}

Datum reshaped(Datum tensor, std::vector<int64_t> shape) {
  tensor.shape = std::move(shape);
  return tensor;
}

class ContainerNode {
 public:
  ContainerNode(FlowDevice& device, const ModelNode& node, const Data& inputs)
      : device_(device), node_(node), inputs_(inputs) {}

  Datum run() const {
    const std::string& type = node_.op_type;
    if (type == "SequenceEmpty" || type == "SequenceConstruct") return Datum::sequence(inputs_);
    if (type == "SequenceInsert") return insert();
    if (type == "SequenceErase") return erase();
    if (type == "SequenceAt") return tensors()[position(1, std::ssize(tensors()) - 1)];
    if (type == "SequenceLength") return Datum::scalar(DType::I64, static_cast<int64_t>(tensors().size()));
    if (type == "SplitToSequence") return split();
    if (type == "ConcatFromSequence") return concatenate();
    if (type == "OptionalHasElement") return Datum::scalar(DType::Bool, has(0));
    if (type == "OptionalGetElement" && !has(0)) reject(node_, "the optional is empty");
    return has(0) ? inputs_[0] : Datum{};  // an optional is what it holds
  }

 private:
  bool has(size_t input) const {
    return input < inputs_.size() && (inputs_[input].items || inputs_[input].type != DType::Undefined);
  }

  const Datum& input(size_t number) const {
    if (!has(number)) reject(node_, format("input {} is missing", number));
    return inputs_[number];
  }

  std::span<const Datum> tensors() const { return tensors_of(node_, input(0)); }

  int64_t attribute(std::string_view name, int64_t fallback) const {
    const auto found = node_.attributes.find(name);
    if (found == node_.attributes.end()) return fallback;
    if (!std::holds_alternative<int64_t>(found->second)) reject(node_, format("attribute {} has the wrong type", name));
    return std::get<int64_t>(found->second);
  }

  // The position in an optional input, which may be at most `last`, as it is by default.
  int64_t position(size_t input, int64_t last) const {
    const int64_t length = std::ssize(tensors());
    const int64_t given = has(input) ? device_.read(node_, inputs_[input]) : last;
    if (given < -length || given > last)
      reject(node_, format("position {} is out of range for {} tensors", given, length));
    return given < 0 ? given + length : given;
  }

  Datum insert() const {
    const std::span<const Datum> old = tensors();
    const int64_t at = position(2, std::ssize(old));
    Datum longer = input(0);
    if (at < std::ssize(old) || longer.items->size() > old.size()) longer = Datum::sequence({old.begin(), old.end()});
    longer.items->insert(longer.items->begin() + at, input(1));
    ++longer.length;
    return longer;
  }

  Datum erase() const {
    Data rest(tensors().begin(), tensors().end());
    rest.erase(rest.begin() + position(1, std::ssize(rest) - 1));
    return Datum::sequence(std::move(rest));
  }

  std::vector<int64_t> part_lengths(int64_t total) const {
    if (has(1) && input(1).items) reject(node_, "a sequence stands where the lengths must be");
    std::vector<int64_t> lengths = has(1) ? device_.read_integers(input(1)) : std::vector<int64_t>{1};
    if (has(1) && !input(1).shape.empty()) {
      const bool are_sizes = std::ranges::all_of(lengths, [&](int64_t own) { return own >= 0 && own <= total; });
      if (!are_sizes || std::accumulate(lengths.begin(), lengths.end(), int64_t{0}) != total)
        reject(node_, format("the lengths [{}] do not add up to {}", join(lengths), total));
      return lengths;
    }
    const int64_t each = lengths[0];
    if (each <= 0) reject(node_, format("the length of the parts is {}", each));
    const int64_t count = ceil_div(total, each);
    if (count > kLongestSplit)
      reject(node_, format("there would be {} parts, and the limit is {}", count, kLongestSplit));
    lengths.assign(count, each);
    if (total % each != 0) lengths.back() = total % each;
    return lengths;
  }

  Datum split() const {
    const Datum& whole = input(0);
    const size_t axis = checked_axis(node_, attribute("axis", 0), whole.shape.size());
    const int64_t outer = count_of(std::span(whole.shape).first(axis));
    const int64_t inner = count_of(std::span(whole.shape).subspan(axis + 1));
    const Model slicer{node_.name,
                       {{"x"}, {"starts"}, {"ends"}},
                       {{"y"}},
                       {},
                       {{node_.name, "", "Slice", kOpset, {"x", "starts", "ends"}, {"y"}}}};
    const Datum rows =
        reshaped(whole.on_host ? device_.stack({&whole, 1}, whole.shape) : whole, {outer, whole.shape[axis] * inner});
    Data parts;
    int64_t start = 0;
    for (const int64_t length : part_lengths(whole.shape[axis])) {
      const int64_t end = start + length * inner;
      Datum part = rows;
      if (outer == 1) {
        part.data = static_cast<const std::byte*>(rows.data) + start * size_of(rows.type);
      } else {
        part = device_.run_piece(format("split {}", rows.type), slicer,
                                 {rows, integers({0, start}, {2}), integers({outer, end}, {2})})[0];
      }
      part.shape = whole.shape;
      part.shape[axis] = length;
      if (!has(1) && attribute("keepdims", 1) == 0) part.shape.erase(part.shape.begin() + static_cast<ptrdiff_t>(axis));
      parts.push_back(std::move(part));
      start = end;
    }
    return Datum::sequence(std::move(parts));
  }

  Datum concatenate() const {
    Data parts(tensors().begin(), tensors().end());
    if (parts.empty()) reject(node_, "the sequence is empty");
    const bool stacks = attribute("new_axis", 0) != 0;
    const size_t rank = parts[0].shape.size();
    const size_t axis = checked_axis(node_, attribute("axis", 0), rank + (stacks ? 1 : 0));
    for (Datum& part : parts) {
      if (part.shape.size() != rank) reject(node_, format("the tensors have ranks {} and {}", rank, part.shape.size()));
      if (stacks) part.shape.insert(part.shape.begin() + static_cast<ptrdiff_t>(axis), 1);
    }
    // As in Concat, the other sizes of an empty part may be anything.
    const auto is_empty = [](const Datum& part) { return part.bytes() == 0; };
    if (!stacks && !std::ranges::all_of(parts, is_empty)) std::erase_if(parts, is_empty);

    std::vector<int64_t> shape = parts[0].shape;
    int64_t total = 0;
    for (const Datum& part : parts) {
      shape[axis] = part.shape[axis];
      if (part.shape != shape || part.type != parts[0].type) {
        reject(node_, format("{} [{}] and {} [{}] do not fit together", parts[0].type, join(parts[0].shape), part.type,
                             join(part.shape)));
      }
      total += shape[axis];
    }
    shape[axis] = total;
    const Datum joined = device_.stack(parts, shape);
    const int64_t outer = count_of(std::span(shape).first(axis));
    return outer == 1 || is_empty(joined) ? joined : interleave(joined, parts, axis, outer);
  }

  // From the parts one after another to their concatenation, in one kernel however many they are.
  Datum interleave(const Datum& joined, const Data& parts, size_t axis, int64_t outer) const {
    std::vector<int64_t> firsts;  // for each position on the axis: its first row in `joined`, and the step to its next
    std::vector<int64_t> steps;
    for (const Datum& part : parts) {
      const int64_t start = std::ssize(firsts) * outer;
      for (int64_t position = 0; position < part.shape[axis]; ++position) firsts.push_back(start + position);
      steps.resize(firsts.size(), part.shape[axis]);
    }
    std::vector<int64_t> counter(outer);
    std::iota(counter.begin(), counter.end(), 0);
    const Model gatherer{node_.name,
                         {{"rows"}, {"counter"}, {"steps"}, {"firsts"}},
                         {{"y"}},
                         {},
                         {{node_.name, "", "Mul", kOpset, {"counter", "steps"}, {"offsets"}},
                          {node_.name, "", "Add", kOpset, {"offsets", "firsts"}, {"indices"}},
                          {node_.name, "", "Gather", kOpset, {"rows", "indices"}, {"y"}}}};
    const int64_t total = std::ssize(firsts);
    const Data operands{reshaped(joined, {outer * total, count_of(std::span(joined.shape).subspan(axis + 1))}),
                        integers(counter, {outer, 1}), integers(steps, {total}), integers(firsts, {total})};
    return reshaped(device_.run_piece(format("interleave {}", joined.type), gatherer, operands)[0], joined.shape);
  }

  FlowDevice& device_;
  const ModelNode& node_;
  const Data& inputs_;
};

}  // namespace

Datum Datum::sequence(std::vector<Datum> tensors) {
  const size_t length = tensors.size();
  return {.items = std::make_shared<Data>(std::move(tensors)), .length = length};
}

int64_t Datum::bytes() const { return bytes_for(type, count_of(shape)); }

int64_t FlowDevice::read(const ModelNode& node, const Datum& tensor) {
  if (tensor.type == DType::Undefined || count_of(tensor.shape) != 1)
    reject(node, format("a condition, a count or a position has the shape [{}]", join(tensor.shape)));
  return read_integers(tensor)[0];
}

void reject(const ModelNode& node, const std::string& reason) {
  fail(ErrorKind::InvalidArgument, "{} '{}': {}", node.op_type, node.name, reason);
}

size_t checked_axis(const ModelNode& node, int64_t axis, size_t rank) {
  const auto count = static_cast<int64_t>(rank);
  if (axis < -count || axis >= count) reject(node, format("the axis {} is out of range for rank {}", axis, rank));
  return static_cast<size_t>(axis < 0 ? axis + count : axis);
}

std::span<const Datum> tensors_of(const ModelNode& node, const Datum& sequence) {
  if (!sequence.items) reject(node, "its input is not a sequence");
  return std::span(*sequence.items).first(sequence.length);
}

Datum run_container_node(FlowDevice& device, const ModelNode& node, const Data& inputs) {
  return ContainerNode(device, node, inputs).run();
}

}  // namespace kiln
