#include "ops/dense.hpp"

#include <algorithm>
#include <limits>

namespace kiln {

Sorted sort(Context& c, const Operand& x, const Dim& count, bool descending) {
  c.require(less_equal(x.shape.back(), Dim(std::numeric_limits<int32_t>::max())),
            "{} elements are too many to sort; the limit is 2^31 - 1", {x.shape.back()});
  const Shape shape = replaced(x.shape, x.rank() - 1, count);
  const std::vector<Operand> results = c.add(Sort{descending}, {x}, {{x.type, shape}, {DType::I64, shape}});
  return {results[0], results[1]};
}

Compacted compact(Context& c, const Operand& flags) {
  const std::vector<Operand> results = c.add(Compact{}, {flags}, {{DType::I64, {flags.count()}}, {DType::I64, {}}});
  return {results[0], c.read_back(results[1], {0, std::min(flags.count().range().max, kSizeRange.max)})};
}

Operand scan(Context& c, const Operand& x, const Scan& how) { return c.add(how, {x}, {{x.type, x.shape}})[0]; }

Operand scatter(Context& c, const Operand& base, const Operand& targets, const Operand& updates,
                std::optional<ReduceOp> op) {
  // Atomic operations need whole words, and 16-bit sums are the better for it.
  DType type = base.type;
  if (op && size_of(type) < 4) type = is_float(type) ? DType::F32 : DType::I32;
  const std::vector<Operand> operands{c.convert(base, type), targets, c.convert(updates, type)};
  return c.convert(c.add(Scatter{op}, operands, {{type, base.shape}})[0], base.type);
}

}  // namespace kiln
