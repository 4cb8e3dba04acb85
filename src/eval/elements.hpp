#pragma once

#include <vector>

#include "base/error.hpp"
#include "base/tensor.hpp"
#include "graph/primitives.hpp"
#include "graph/scalar.hpp"

// How the interpreter reads, combines and writes elements.
namespace kiln::eval {

inline Scalar element_of(const Tensor& tensor, int64_t number) {
  KILN_ASSERT(number >= 0 && number < tensor.element_count());
  return read_scalar(tensor.type, tensor.data.get(), number);
}

// A tensor that is being written.
struct Output {
  Output(DType type, std::vector<int64_t> shape) : tensor{type, std::move(shape), {}} {
    const auto storage = std::make_shared<std::vector<std::byte>>(tensor.byte_count() + 1);
    bytes = storage->data();
    tensor.data = {storage, bytes};
  }

  void set(int64_t number, const Scalar& x) const {
    KILN_ASSERT(number >= 0 && number < tensor.element_count());
    write_scalar(x, tensor.type, bytes, number);
  }

  Tensor tensor;
  std::byte* bytes;
};

// Combines elements, floats in double precision.
class Accumulator {
 public:
  Accumulator(ReduceOp op, DType type)
      : op_(combiner_of(op)), total_(widened(identity_of(op, compute_type(type)).scalar())) {}

  static Scalar widened(const Scalar& x) { return is_float(x.type) ? Scalar{DType::F64, 0, x.real} : x; }
  void add(const Scalar& x) { total_ = compute(op_, total_, widened(x)); }
  void add_product(const Scalar& a, const Scalar& b) {
    add(compute(Op::Mul, convert(a, total_.type), convert(b, total_.type)));
  }
  const Scalar& total() const { return total_; }

 private:
  Op op_;
  Scalar total_;
};

}  // namespace kiln::eval
