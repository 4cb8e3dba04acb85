#include "tensors.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "base/bytes.hpp"
#include "graph/scalar.hpp"
#include "model/limits.hpp"

namespace kiln::cli {
namespace {

DType type_of(const HostTensor& tensor) { return static_cast<DType>(tensor.type); }

Scalar element_of(const HostTensor& tensor, int64_t number) {
  return read_scalar(type_of(tensor), reinterpret_cast<const std::byte*>(tensor.bytes.data()), number);
}

template <typename Make>
void fill(HostTensor& tensor, Make make) {
  tensor.bytes.assign(tensor.byte_count(), '\0');
  const int64_t count = tensor.count();
  for (int64_t number = 0; number < count; ++number) {
    write_scalar(convert({DType::F64, 0, make(number)}, type_of(tensor)), type_of(tensor),
                 reinterpret_cast<std::byte*>(tensor.bytes.data()), number);
  }
}

Sizes shape_for(const Input& input, const std::map<std::string, Sizes>& given,
                const std::map<std::string, Sizes>& usual) {
  if (given.contains(input.name)) return given.at(input.name);
  if (usual.contains(input.name)) return usual.at(input.name);
  if (!input.declared)
    fail(ErrorKind::InvalidArgument, "the rank of '{}' is free; give its shape with --shapes", input.name);
  Sizes shape = *input.declared;
  std::ranges::replace(shape, -1, 1);
  if (!input.is_fixed())
    say(Level::Warning, format("--shapes does not name '{}', so it gets {}", input.name, join(shape, "x")));
  return shape;
}

}  // namespace

int64_t HostTensor::count() const {
  return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies<>());
}
int64_t HostTensor::byte_count() const { return bytes_for(type_of(*this), count()); }
bool HostTensor::is_float() const { return kiln::is_float(type_of(*this)); }
double HostTensor::real(int64_t number) const { return convert(element_of(*this, number), DType::F64).real; }

std::string HostTensor::text(int64_t number) const {
  const Scalar element = element_of(*this, number);
  if (type == KILN_UINT64) return format("{}", static_cast<uint64_t>(element.integer));
  if (!is_float()) return format("{}", element.integer);
  return type == KILN_FLOAT64 ? format("{}", element.real) : format("{}", static_cast<float>(element.real));
}

std::vector<HostTensor> make_inputs(const Arguments& arguments, const std::vector<Input>& inputs,
                                    const std::map<std::string, Sizes>& usual) {
  constexpr int64_t kMostFilled = int64_t{1} << 36;
  const auto shapes = shapes_by_input("--shapes", arguments.shapes, inputs);
  const auto files = values_by_input("--loadInputs", arguments.load_inputs, inputs);
  std::mt19937 generator;
  std::vector<HostTensor> tensors;
  for (const Input& input : inputs) {
    if (kiln_data_type_bits(input.type) == 0)
      fail(ErrorKind::Unsupported, "the input '{}' is no tensor of a type that Kiln has", input.name);
    HostTensor& tensor = tensors.emplace_back(HostTensor{input.name, input.type, shape_for(input, shapes, usual)});
    // As in tensorrt_rtx, --shapes gives the elements of an input that is itself a shape.
    if (input.is_fixed() && tensor.shape != *input.declared && !tensor.is_float() && input.declared->size() <= 1) {
      const Sizes elements = std::exchange(tensor.shape, *input.declared);
      if (std::ssize(elements) != tensor.count())
        fail(ErrorKind::InvalidArgument, "--shapes: '{}' has {} elements, not {}", input.name, tensor.count(),
             elements.size());
      fill(tensor, [&](int64_t number) { return static_cast<double>(elements[number]); });
      continue;
    }
    if (why_impossible(tensor.shape) || tensor.count() > kMostFilled)
      fail(ErrorKind::InvalidArgument, "the shape {} of '{}' is too large", join(tensor.shape, "x"), input.name);
    if (!files.contains(input.name)) {
      // The first is 1, so that a mask hides not everything.
      fill(tensor, [&](int64_t number) {
        const double share = static_cast<double>(generator()) / 0x1p32;
        return tensor.is_float() ? 2 * share - 1 : number == 0 || share < 0.5 ? 1.0 : 0.0;
      });
      continue;
    }
    tensor.bytes = Bytes::of_file(files.at(input.name)).view();
    if (std::ssize(tensor.bytes) != tensor.byte_count()) {
      fail(ErrorKind::InvalidArgument, "--loadInputs: {} has {} bytes, but '{}' ({} {}) takes {}{}",
           files.at(input.name), tensor.bytes.size(), input.name, type_of(tensor), join(tensor.shape, "x"),
           tensor.byte_count(),
           tensor.bytes.starts_with("\x93NUMPY") ? "; write raw elements, with tofile rather than save" : "");
    }
  }
  return tensors;
}

}  // namespace kiln::cli
