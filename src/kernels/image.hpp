#pragma once

#include <cstdint>

#include "kernels/launch.hpp"
#include "target/target.hpp"

namespace kiln {

enum class PixelFormat : uint8_t { Rgba8, Bgra8, Rgba16F };

// How an image's pixels lie in a tensor. Channels are in the order red, green, blue, alpha.
struct PixelLayout {
  DType type = DType::F16;  // or F32 or U8
  int channels = 3;         // or 4
  bool channels_last = false;
  bool blue_first = false;  // swaps red and blue
};

inline constexpr int kImageBlockColumns = 32;
inline constexpr int kImageBlockRows = 8;

// Copies an image to a tensor or back, a thread for each pixel, as result = value * scale + bias. A byte counts as 0 to
// 255, and is rounded and clamped. An image gets an alpha of one if the tensor has none. The parameters are the
// surface, the tensor's address, its width and height, and the scale and the bias of each of the tensor's channels in
// turn.
Kernel image_kernel(const Target& target, PixelFormat pixels, const PixelLayout& layout, bool to_tensor);

}  // namespace kiln
