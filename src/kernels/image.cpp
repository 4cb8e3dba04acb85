#include "kernels/image.hpp"

#include "ptx/math.hpp"
#include "ptx/memory.hpp"
#include "ptx/surfaces.hpp"
#include "ptx/threads.hpp"

namespace kiln {
namespace {

using ptx::Type;
using ptx::Value;

constexpr int kTexelChannels = 4;

// The maximum turns a NaN into zero.
Value as_element(const Value& number, DType type) {
  if (type != DType::U8) return number;
  return convert(ptx::round_to_even(min(max(number, 0.0F), 255.0F)), ptx::register_type(type));
}

}  // namespace

Kernel image_kernel(const Target& target, PixelFormat pixels, const PixelLayout& layout, bool to_tensor) {
  ptx::Builder builder(target);
  const Value surface = builder.parameter(Type::U64);
  const ptx::Address tensor{ptx::Space::Global, builder.parameter(Type::U64)};
  const Value width = builder.parameter(Type::I32);
  const Value height = builder.parameter(Type::I32);
  ptx::Values factors;
  for (int number = 0; number < 2 * layout.channels; ++number) factors.push_back(builder.parameter(Type::F32));

  const Value x = ptx::block_index(0) * kImageBlockColumns + ptx::lane_index();
  const Value y = ptx::block_index(1) * kImageBlockRows + ptx::warp_index();
  ptx::exit_if((x >= width) | (y >= height));
  const Value pixel = convert(y * width + x, Type::I64);
  const auto element = [&](int channel) {
    const Value index =
        layout.channels_last ? pixel * layout.channels + channel : convert(width * height, Type::I64) * channel + pixel;
    return tensor.element(index, size_of(layout.type));
  };
  const bool swaps = layout.blue_first != (pixels == PixelFormat::Bgra8);
  const auto in_texel = [&](int channel) { return swaps && channel % 2 == 0 ? 2 - channel : channel; };
  const auto converted = [&](const Value& value, size_t channel, DType type) {
    return as_element(fma(convert(value, Type::F32), factors[2 * channel], factors[2 * channel + 1]), type);
  };

  const DType stored = pixels == PixelFormat::Rgba16F ? DType::F16 : DType::U8;
  if (to_tensor) {
    const ptx::Values texel = ptx::unpack(ptx::load_texel(surface, x, y, size_of(stored)), stored, kTexelChannels);
    for (int channel = 0; channel < layout.channels; ++channel)
      store(element(channel), layout.type, converted(texel[in_texel(channel)], channel, layout.type));
  } else {
    ptx::Values texel(kTexelChannels, stored == DType::U8 ? Value::integer(ptx::register_type(stored), 255)
                                                          : Value::real(Type::F32, 1));
    for (int channel = 0; channel < layout.channels; ++channel)
      texel[in_texel(channel)] = converted(load(element(channel), layout.type), channel, stored);
    ptx::store_texel(surface, x, y, ptx::pack(texel, stored));
  }

  constexpr int kThreads = kImageBlockColumns * kImageBlockRows;
  const std::string name = to_tensor ? "kiln_image_to_tensor" : "kiln_tensor_to_image";
  Kernel kernel{name, builder.finish({name, kThreads}), kThreads};
  kernel.key = Fingerprint::of(kernel.ptx);
  return kernel;
}

}  // namespace kiln
